"""Options that several commands share. Each is also a ROAMCAST_* variable."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from roamcast.cli.groups import Group
from roamcast.models.settings import ModelName, Settings, VisitRule

DEFAULT = Settings()


def common(name: str, help: str, **more: Any) -> Any:
    variable = f"ROAMCAST_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=help, **more)


Model = Annotated[
    str,
    common(
        "model",
        f"The model to forecast with: {', '.join(get_args(ModelName))}, or your own as "
        "package.module:Class.",
        metavar="NAME",
    ),
]
Visits = Annotated[VisitRule, common("visits", "Stays, or the first paper's changes of cell.")]
RadiusM = Annotated[float, common("radius-m", "How far a stay's fixes lie from its centre.")]
DwellS = Annotated[float, common("dwell-s", "How long it takes to become a stay.")]
ZoneM = Annotated[int, common("zone-m", "The side of a zone: 800, 1000, 2000 or 4000.")]
ExploreThreshold = Annotated[
    float, common("explore-threshold", "Users who explore no more than this always get `return`.")
]

Kafka = Annotated[str, common("kafka", "Brokers, with commas between.", metavar="HOST:PORT")]
Namespace = Annotated[str, common("namespace", "Prefix of the topics, group and Redis keys.")]
Partitions = Annotated[int, common("partitions", "For topics not yet created.", min=1, max=4096)]
State = Annotated[str, common("state", "Where state is kept.", metavar="redis://HOST:PORT")]
SessionTimeoutS = Annotated[
    float,
    common(
        "session-timeout-s",
        "Until a silent worker is replaced; 6 or more for Kafka.",
        min=1,
        max=1800,
    ),
]
HeartbeatFile = Annotated[
    Path | None, common("heartbeat-file", "Touched each second while all is well.")
]
NAMESPACE, PARTITIONS, SESSION_TIMEOUT_S = "roamcast", 8, 10

Seed = Annotated[int, typer.Option(help="The same seed gives the same city.", min=0)]
Hgarn = Annotated[
    Path | None, typer.Option(help="A trained HGARN, to forecast beside the others.", metavar="DIR")
]


def _visiting(
    visits: Visits = DEFAULT.visits,
    radius_m: RadiusM = DEFAULT.radius_m,
    dwell_s: DwellS = DEFAULT.dwell_s,
    places: Annotated[
        Path | None, common("places", "Named areas in GeoJSON, ahead of grid cells.")
    ] = None,
) -> Settings:
    settings = Settings(visits=visits, radius_m=radius_m, dwell_s=dwell_s)
    if places is None:
        return settings

    from roamcast.traces.places import read_places

    return replace(settings, places=read_places(places))


Visiting = Annotated[Settings, Group(_visiting)]


def _deciding(
    settings: Visiting,
    zone_m: ZoneM = DEFAULT.zone_m,
    explore_threshold: ExploreThreshold = DEFAULT.explore_threshold,
) -> Settings:
    return replace(settings, zone_m=zone_m, explore_threshold=explore_threshold)


Deciding = Annotated[Settings, Group(_deciding)]


def _forecasting(*, model: Model = DEFAULT.model, settings: Deciding) -> Settings:
    return replace(settings, model=model)


Forecasting = Annotated[Settings, Group(_forecasting)]
