"""The messages as types, for Python programs and for the published specifications."""

from datetime import datetime
from typing import Annotated, Literal, TypeAlias

import msgspec

MoveKind: TypeAlias = Literal["explore", "return"]
Profile: TypeAlias = Literal["routiner", "regular", "scouter"]
Lat: TypeAlias = Annotated[float, msgspec.Meta(ge=-90, le=90)]
Lon: TypeAlias = Annotated[float, msgspec.Meta(ge=-180, le=180)]
P: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    """A position at a time. With `place` it is a check-in, and with `until` a stay."""

    user: str
    time: datetime | float
    lat: float
    lon: float
    accuracy_m: float | None = None
    utc_offset_min: float | None = None
    place: str | None = None
    category: str | None = None
    until: datetime | float | None = None


class At(msgspec.Struct, frozen=True):
    """The current visit."""

    place: str
    lat: Lat
    lon: Lon
    since: datetime
    move: MoveKind


class Place(msgspec.Struct, frozen=True):
    """A place that may be next. It is `new` if the user has never been there."""

    place: str
    lat: Lat
    lon: Lon
    p: P
    new: bool


class Zone(msgspec.Struct, frozen=True):
    """A square, by centre and side. Its `p` is given an exploration."""

    lat: Lat
    lon: Lon
    side_m: int
    p: P | None


class Leave(msgspec.Struct, frozen=True):
    """Percentiles of when the visit will end; for a check-in, of when the next will come."""

    p10: datetime
    p50: datetime
    p90: datetime


class Activity(msgspec.Struct, frozen=True):
    """The likeliest category of the next visit."""

    category: str
    p: P


class Forecast(msgspec.Struct, frozen=True):
    """A user's next move. The answer is `places[0]` for a return, and `zone` for an exploration."""

    id: str
    user: str
    visit: int
    trigger: Literal["arrived", "departed", "asked"]
    time: datetime
    model: str
    profile: Profile
    at: At
    decision: MoveKind
    p_explore: P | None
    places: list[Place]
    zone: Zone | None
    leave: Leave | None
    activity: Activity | None


class Visit(msgspec.Struct, frozen=True):
    """An arrival. `time` is when it became certain."""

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


decode_forecast = msgspec.json.Decoder(Forecast).decode
decode_visit = msgspec.json.Decoder(Visit).decode
