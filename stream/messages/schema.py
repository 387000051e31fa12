"""The records that roamcast takes and publishes, each defined once.

The engine emits these types. Their JSON, the published specifications and the columns of output
tables all derive from them. docs/messages.md describes each field.
"""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from roamcast.models.base import Activity, Lat, Lon, Place, Probability, Zone
from roamcast.models.history.purpose import Profile

MoveKind = Literal["explore", "return"]
Trigger = Literal["arrived", "departed", "asked"]
CorrectionKind = Literal["retracted", "resumed", "found", "revised", "merged"]


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    """A user's position at a time. With `place` it is a check-in, and with `until` a stay."""

    user: str
    time: datetime | float
    lat: float
    lon: float
    accuracy_m: float | None = None
    utc_offset_min: float | None = None
    place: str | None = None
    category: str | None = None
    until: datetime | float | None = None


class At(msgspec.Struct, frozen=True, gc=False):
    """The user's current visit: where it is, when it began, and whether the place was new.

    It is `presumed` if the user has only fallen silent there, in which case it may be retracted.
    """

    place: str
    lat: Lat
    lon: Lon
    since: datetime
    move: MoveKind
    presumed: bool = False
    label: str | None = None


class Leave(msgspec.Struct, frozen=True, gc=False):
    """Percentiles of when the visit will end, or for a check-in, of when the next will come."""

    p10: datetime
    p50: datetime
    p90: datetime


class Forecast(msgspec.Struct, frozen=True, gc=False):
    """A forecast of a user's next move.

    If the `decision` is `return`, the answer is the first of `places`. If it is `explore`, the
    answer is the `zone`.
    """

    id: str
    user: str
    visit: int
    trigger: Trigger
    time: datetime
    model: str
    profile: Profile
    at: At
    decision: MoveKind
    p_explore: Probability | None
    places: list[Place]
    zone: Zone | None
    leave: Leave | None
    activity: Activity | None


class Origin(msgspec.Struct, frozen=True, gc=False):
    """The place that a trip began at, and when the user left it."""

    place: str
    left: datetime
    label: str | None = None


class Eta(msgspec.Struct, frozen=True, gc=False):
    """Percentiles of when the user will arrive at a place, if they are going there."""

    p10: datetime
    p50: datetime
    p90: datetime


class Destination(msgspec.Struct, frozen=True, gc=False):
    """A place at which a trip may end, with its probability `p` and the time of arrival.

    `label` is `home`, `work` or the name that the place was given, if it has one of those.
    """

    place: str
    label: str | None
    lat: Lat
    lon: Lon
    p: Probability
    new: bool
    eta: Eta


class Enroute(msgspec.Struct, frozen=True, gc=False, rename={"origin": "from"}):
    """A forecast of where and when a trip will end, made at `lat` and `lon` on the way.

    With the probability `p_explore` it ends somewhere new, for which the answer is the `zone`.
    """

    id: str
    user: str
    trigger: Literal["enroute"]
    time: datetime
    model: str
    lat: Lat
    lon: Lon
    origin: Origin
    p_explore: Probability
    places: list[Destination]
    zone: Zone


class Visit(msgspec.Struct, frozen=True, gc=False):
    """A visit that a user has begun. It began at `since`, and that became known at `time`.

    A `presumed` visit may be retracted. `revision` counts how often late events or mergers have
    changed the user's earlier visits, and perhaps the numbers.
    """

    id: str
    user: str
    visit: Annotated[int, msgspec.Meta(ge=1, lt=2**32)]
    time: datetime
    profile: Profile
    place: str
    lat: Lat
    lon: Lon
    since: datetime
    move: MoveKind
    utc_offset_min: Annotated[int, msgspec.Meta(ge=-18 * 60, le=18 * 60)]
    category: str | None
    presumed: bool = False
    revision: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    label: str | None = None


class Correction(msgspec.Struct, frozen=True, gc=False):
    """A change to what was known of a visit, which became known at `time`.

    The visit with the id `visit_id` was `retracted`, since it never took place; or `resumed`, since
    the user came back from a short excursion; or `found` in late events; or `revised` by them.
    The remaining fields describe the visit as it is now known, or as it was if it is retracted.

    If the kind is `merged`, the user's place `was` has become part of `place`, with all its visits.
    The other fields then describe the latest of those.
    """

    id: str
    user: str
    kind: CorrectionKind
    time: datetime
    visit_id: str
    place: str
    lat: Lat
    lon: Lon
    since: datetime
    until: datetime | None
    move: MoveKind
    was: str | None = None


class Stay(msgspec.Struct, gc=False):
    """A visit as it is finally known.

    `until` is null while the visit lasts, and for a check-in. `announced` is the time of its
    `arrived` forecast, or null if it was found afterwards. The place and its position are null
    if the user's history has dropped the place.
    """

    user: str
    place: str | None
    label: str | None
    lat: Lat | None
    lon: Lon | None
    since: datetime
    until: datetime | None
    move: MoveKind
    announced: datetime | None


class OwnPlace(msgspec.Struct, frozen=True, gc=False):
    """One of a user's places, with its label and the number of their visits to it."""

    place: str
    label: str | None
    lat: Lat
    lon: Lon
    visits: int
