"""Building the engine's records. Every forecast is made here, and so passes the privacy rule."""

from collections.abc import Sequence
from datetime import datetime

import msgspec
from msgspec.structs import replace

from roamcast.models.base import Activity, Candidate, Place, Prediction, Zone
from roamcast.models.geo import grid
from roamcast.models.history.history import History
from roamcast.models.history.purpose import Profile, profile
from roamcast.models.history.spans import ONGOING, Difference
from roamcast.models.host import failure
from roamcast.models.privacy import Audience, visible_places
from roamcast.models.settings import Labeller
from roamcast.stream.messages.encoding import to_datetime
from roamcast.stream.messages.schema import (
    At,
    Correction,
    Enroute,
    Forecast,
    Leave,
    MoveKind,
    Trigger,
    Visit,
)

MAX_ZONE_M = 100_000


class Departure(msgspec.Struct, frozen=True, gc=False):
    """The end of the visit with this id."""

    visit_id: str
    left_ms: int


class CurrentVisit(msgspec.Struct, gc=False):
    """What every record says of the visit that the user is on.

    `departure` stands for its `departed` trigger in an id. If the visit has resumed, it includes
    the time, since a subscriber would otherwise drop the second departure as a repeat.
    """

    id: str
    user: str
    number: int
    profile: Profile
    at: At
    departure: str = "departed"

    @classmethod
    def in_history(
        cls, user: str, history: History, label_of: Labeller, presumed: bool = False
    ) -> CurrentVisit:
        """Describe the latest visit in a user's history."""
        place, lat, lon = history.spots[history.here]
        move: MoveKind = "explore" if history.stmp.exploring else "return"
        at = At(place, lat, lon, to_datetime(history.since_ms), move, presumed, label_of(place))
        return cls(
            visit_id(user, history.since_ms, place),
            user,
            history.n_visits,
            profile(history.exploration_ratio),
            at,
            f"departed/{history.departed_ms}" if history.is_resumed else "departed",
        )

    @classmethod
    def of(cls, visit: Visit) -> CurrentVisit:
        """Describe the visit that a record announces."""
        where = visit.place, visit.lat, visit.lon
        at = At(*where, visit.since, visit.move, visit.presumed, visit.label)
        return cls(visit.id, visit.user, visit.visit, visit.profile, at)


def visit_id(user: str, since_ms: int, place: str) -> str:
    """Return the id of a visit."""
    return f"{_escaped(user)}/{since_ms}/{_escaped(place)}"


def visit_record(
    current: CurrentVisit, time: datetime, history: History, category: str | None
) -> Visit:
    """Return the record that announces the latest visit in a history."""
    at = current.at
    return Visit(
        current.id,
        current.user,
        current.number,
        time,
        current.profile,
        at.place,
        at.lat,
        at.lon,
        at.since,
        at.move,
        history.utc_offset_min,
        category,
        at.presumed,
        history.revision,
        at.label,
    )


def correction_record(user: str, difference: Difference, time_ms: int, revision: int) -> Correction:
    """Return the record of a correction. `revision` is that of the user's history."""
    kind, was, now = difference
    known_as = visit_id(user, was.since_ms, was.place)
    return Correction(
        f"{known_as}/{kind}/{time_ms}/{revision}",
        user,
        kind,
        to_datetime(time_ms),
        known_as,
        now.place,
        now.lat,
        now.lon,
        to_datetime(now.since_ms),
        to_datetime(now.until_ms) if 0 < now.until_ms < ONGOING else None,
        "explore" if now.explored else "return",
        was.place if kind == "merged" else None,
    )


def forecast_record(
    current: CurrentVisit,
    trigger: Trigger,
    time: datetime,
    model: str,
    prediction: Prediction,
    audience: Audience,
    n_places: int,
    label_of: Labeller,
) -> Forecast:
    """Return a model's answer as a record, without what the audience may not see.

    Raises `ModelError` if the answer is not valid. NumPy's numbers become Python's.
    """
    try:
        if not isinstance(prediction, Prediction):
            raise TypeError(f"expected a Prediction, not {type(prediction).__name__}")
        ranked, explore, p_explore, zone, leave_ms, activity = msgspec.structs.astuple(prediction)
        return Forecast(
            f"{current.id}/{current.departure if trigger == 'departed' else trigger}/{model}",
            current.user,
            current.number,
            trigger,
            time,
            model,
            current.profile,
            current.at,
            "explore" if explore else "return",
            None if p_explore is None else _probability(p_explore),
            _places(ranked, audience, n_places, label_of),
            zone and audience.zone(_checked_zone(zone)),
            None if leave_ms is None else _leave(*leave_ms),
            activity and Activity(str(activity.category), _probability(activity.p)),
        )
    except Exception as error:
        raise failure(f"model {model} gave an invalid prediction", error) from error


def relabelled[Record: (Forecast, Enroute)](record: Record, label_of: Labeller) -> Record:
    """Return a forecast with other labels, and with all else as it was published."""
    places = [replace(each, label=label_of(each.place)) for each in record.places]
    if isinstance(record, Enroute):
        origin = replace(record.origin, label=label_of(record.origin.place))
        return replace(record, places=places, origin=origin)
    return replace(record, places=places, at=replace(record.at, label=label_of(record.at.place)))


def _places(
    ranked: Sequence[tuple[Candidate, float]], audience: Audience, n: int, label_of: Labeller
) -> list[Place]:
    try:
        return visible_places(ranked, audience, n, label_of)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "places must be a list of (Spot, probability) pairs, likeliest first, whose "
            f"probabilities are from 0 to 1 and sum to at most 1 ({error})"
        ) from None


def _probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"a probability must be from 0 to 1, not {p}")
    return float(p)


def _checked_zone(zone: Zone) -> Zone:
    if not isinstance(zone, Zone):
        raise TypeError(f"zone must be a roamcast.Zone, not {type(zone).__name__}")
    lat, lon, side_m, p = float(zone.lat), float(zone.lon), int(zone.side_m), zone.p
    if not (abs(lat) <= 90 and abs(lon) <= 180 and grid.PLACE_M <= side_m <= MAX_ZONE_M):
        raise ValueError(
            f"a zone needs a centre on the globe, and a side of {grid.PLACE_M} to {MAX_ZONE_M:,} m"
        )
    return Zone(lat, lon, side_m, None if p is None else _probability(p))


def _leave(p10_ms: int, p50_ms: int, p90_ms: int) -> Leave:
    if not p10_ms <= p50_ms <= p90_ms:
        raise ValueError("leave_ms must hold the 10th, 50th and 90th percentile, in that order")
    return Leave(to_datetime(p10_ms), to_datetime(p50_ms), to_datetime(p90_ms))


def _escaped(name: str) -> str:
    """Keep a slash in a name from making two ids the same."""
    return name.replace("%", "%25").replace("/", "%2F")
