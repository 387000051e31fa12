"""The records that answer questions with a horizon, about one user and about all of them.

docs/outlook.md describes each field.
"""

from datetime import datetime
from typing import Literal

import msgspec

from roamcast.models.base import Lat, Lon, Probability
from roamcast.stream.messages.schema import MoveKind

UserState = Literal["staying", "moving", "elsewhere"]


class When(msgspec.Struct, frozen=True, gc=False):
    """Percentiles of when something will happen. One that is over two days ahead is null."""

    p10: datetime | None
    p50: datetime | None
    p90: datetime | None


class Presence(msgspec.Struct, frozen=True, gc=False):
    """The chance `p` of being at a place."""

    place: str
    label: str | None
    p: Probability


class Slot(msgspec.Struct, frozen=True, gc=False):
    """Where a user will be at one time. The chances sum to one."""

    time: datetime
    places: list[Presence]
    p_moving: Probability
    p_elsewhere: Probability


class Outlook(msgspec.Struct, frozen=True, gc=False):
    """Where a user will be at each half hour after `time`, and when they will end their stay."""

    user: str
    time: datetime
    state: UserState
    place: str | None
    leave: When | None
    slots: list[Slot]


class TimeToPlace(msgspec.Struct, frozen=True, gc=False):
    """When a user will next arrive at a place, and `p_arrive`, the chance of that `by` a time.

    `p` is the chance of being there at some moment in that time, so it is 1 if they are there now.
    """

    user: str
    time: datetime
    place: str
    label: str | None
    within_min: int
    by: datetime
    is_there: bool
    p: Probability
    p_arrive: Probability
    eta: When


class UserSummary(msgspec.Struct, frozen=True, gc=False):
    """A user's state, their latest visit's place, and what their latest forecast expects next."""

    user: str
    state: UserState
    place: str
    label: str | None
    lat: Lat
    lon: Lon
    since: datetime
    leave: When | None
    decision: MoveKind | None
    next_place: str | None
    next_label: str | None
    eta: When | None


class UserPage(msgspec.Struct):
    """Some users, in the order of their ids. `next` is the next page's `after`, if there is one."""

    time: datetime
    users: list[UserSummary]
    next: str | None


class PlaceSummary(msgspec.Struct, frozen=True, gc=False):
    """A place, with how many `users` have it among their likeliest, and how many are there."""

    place: str
    label: str | None
    lat: Lat
    lon: Lon
    users: int
    now: int


class PlacePage(msgspec.Struct):
    """Some places, in the order of their ids. `next` is the next page's `after`, if any."""

    time: datetime
    places: list[PlaceSummary]
    next: str | None


class Expected(msgspec.Struct, frozen=True, gc=False):
    """A user who may arrive in time, with the chance `p` of that."""

    user: str
    p: Probability
    eta: When


class Arrivals(msgspec.Struct):
    """Who will arrive at a place in time, likeliest first.

    `expected` is the sum of the chances on all pages, and `low` and `high` are the 10th and 90th
    percentiles of the count. `now` is how many are there.
    """

    place: str
    time: datetime
    within_min: int
    now: int
    expected: float
    low: int
    high: int
    users: list[Expected]
    next: str | None


class AreaLoad(msgspec.Struct, frozen=True, gc=False):
    """How many users stay in an area now, how many are `expected` later, and how many `arrivals`.

    The area is a zone with the side `side_m`, or else a named place, whose name is its `label`.
    In a load that may be shared, `now` is null if it is of fewer than five users.
    """

    id: str
    area: str
    label: str | None
    lat: Lat
    lon: Lon
    side_m: int | None
    time: datetime
    within_min: int
    now: int | None
    expected: float
    arrivals: float


class AreaPage(msgspec.Struct):
    """Some areas, in the order of their ids. `next` is the next page's `after`, if there is one."""

    time: datetime
    areas: list[AreaLoad]
    next: str | None
