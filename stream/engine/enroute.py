"""Making the record of a forecast on the way."""

from typing import cast

from roamcast.models.adaptive.model import Adaptive
from roamcast.models.enroute.model import EnrouteModel
from roamcast.models.history.history import History
from roamcast.models.host import ModelHost
from roamcast.models.settings import Settings
from roamcast.stream.engine.records import visit_id
from roamcast.stream.messages.encoding import to_datetime
from roamcast.stream.messages.schema import Destination, Enroute, Eta, Origin


def enroute_host(settings: Settings) -> ModelHost:
    """Return the model that forecasts on the way, with its starting weights."""
    return ModelHost(EnrouteModel(), settings)


def enroute_record(host: ModelHost, settings: Settings, user: str, history: History) -> Enroute:
    """Return the forecast at the latest waypoint of a history that `is_on_the_way`."""
    p_explore, ranked, zone = cast(EnrouteModel, host.model).predict_end(history, settings.zone_m)
    origin, (time_ms, lat, lon) = history.names[history.here], history.route.latest()
    places, label_of = [], settings.labeller(history.labels)
    for row, p, left_ms in ranked:
        name, place_lat, place_lon = history.spots[row]
        eta = Eta(*[to_datetime(time_ms + each_ms) for each_ms in left_ms])
        places.append(Destination(name, label_of(name), place_lat, place_lon, p, False, eta))
    return Enroute(
        f"{visit_id(user, history.since_ms, origin)}/enroute/{time_ms}/{Adaptive.name}",
        user,
        "enroute",
        to_datetime(time_ms),
        Adaptive.name,
        lat,
        lon,
        Origin(origin, to_datetime(history.trip_start_ms), label_of(origin)),
        p_explore,
        places,
        zone,
    )
