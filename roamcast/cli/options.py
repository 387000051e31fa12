"""Options that several commands share.

Those declared with `common` can also be set by a ROAMCAST_* environment variable.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from roamcast.cli.groups import Group
from roamcast.models.settings import ModelName, Settings, VisitRule

DEFAULT = Settings()


def common(name: str, help: str, **more: Any) -> Any:
    """Declare an option with an environment variable, such as ROAMCAST_ZONE_M for `--zone-m`."""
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
Visits = Annotated[
    VisitRule,
    common(
        "visits",
        "How visits are found in GPS fixes: `stays` (time spent in one spot) or `cells` "
        "(each change of 200 m grid cell).",
    ),
]
RadiusM = Annotated[
    float,
    common(
        "radius-m",
        "How far, in metres, a user may stray from the centre of a stay and still be there.",
    ),
]
DwellS = Annotated[
    float,
    common("dwell-s", "How many seconds a user must remain in one spot for it to count as a stay."),
]
ZoneM = Annotated[
    int,
    common(
        "zone-m",
        "The side, in metres, of the square in which a forecast expects the user's next "
        "new place: 800, 1000, 2000 or 4000.",
    ),
]
ExploreThreshold = Annotated[
    float,
    common(
        "explore-threshold",
        "Always forecast a return to a known place for users whose share of visits to new "
        "places is at most this, from 0 to 1.",
    ),
]

Kafka = Annotated[
    str,
    common(
        "kafka",
        "The address of a Kafka broker, or several separated by commas.",
        metavar="HOST:PORT",
    ),
]
Namespace = Annotated[
    str,
    common(
        "namespace",
        "The prefix of the Kafka topics, consumer group and Redis keys. Use different "
        "ones to keep deployments apart.",
    ),
]
Partitions = Annotated[
    int,
    common(
        "partitions",
        "How many partitions to give Kafka topics that do not exist yet. At most this "
        "many workers can share the work.",
        min=1,
        max=4096,
    ),
]
State = Annotated[
    str,
    common(
        "state",
        "The URL of the Redis server that stores what has been learned about users.",
        metavar="redis://HOST:PORT",
    ),
]
SessionTimeoutS = Annotated[
    float,
    common(
        "session-timeout-s",
        "How many seconds a worker may be silent before others take over its partitions. "
        "By default, Kafka refuses less than 6.",
        min=1,
        max=1800,
    ),
]
HeartbeatFile = Annotated[
    Path | None,
    common(
        "heartbeat-file",
        "A file to touch every second while the worker has partitions and is healthy, for "
        "health checks.",
    ),
]
NAMESPACE, PARTITIONS, SESSION_TIMEOUT_S = "roamcast", 8, 10

Seed = Annotated[
    int, typer.Option(help="The random seed. The same seed gives the same city and people.", min=0)
]
Hgarn = Annotated[
    Path | None,
    typer.Option(
        help="Also forecast with the HGARN model in this folder, made by `roamcast hgarn train`.",
        metavar="DIR",
    ),
]


def _visiting(
    visits: Visits = DEFAULT.visits,
    radius_m: RadiusM = DEFAULT.radius_m,
    dwell_s: DwellS = DEFAULT.dwell_s,
    places: Annotated[
        Path | None,
        common(
            "places",
            "A GeoJSON file of named areas, such as depots or shops. A stay inside one takes "
            "its name instead of a grid cell's id.",
        ),
    ] = None,
) -> Settings:
    """Build settings from the options that decide how visits are found."""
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
    """Add the options for zones and for the explore-or-return decision to the settings."""
    return replace(settings, zone_m=zone_m, explore_threshold=explore_threshold)


Deciding = Annotated[Settings, Group(_deciding)]


def _forecasting(*, model: Model = DEFAULT.model, settings: Deciding) -> Settings:
    """Add the choice of model to the settings."""
    return replace(settings, model=model)


Forecasting = Annotated[Settings, Group(_forecasting)]
