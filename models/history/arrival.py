"""A visit before it is entered into a history, and the keys that identify places across users."""

from functools import lru_cache
from hashlib import blake2b

import msgspec

from roamcast.models.geo import grid


class Step(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Describes a visit as the tracker found it, or as an event gave it."""

    time_ms: int  # When the visit became known.
    since_ms: int
    until_ms: int  # When the visit ended, or 0 if that is not known yet.
    lat: float
    lon: float
    error_m: float  # How far off the position may be, or 0 unless it was found in fixes.
    place: str | None  # The id of the place, or None until the visit has been located.
    category: str | None
    utc_offset_min: int | None


class Arrival(msgspec.Struct, frozen=True, gc=False):
    """Describes the beginning of a visit.

    The visit began at `since_ms`, and that became certain at `time_ms`. `explored` is true if the
    user had never been to the place. `key` identifies the place across users.
    """

    place: str
    lat: float
    lon: float
    category: str | None
    since_ms: int
    time_ms: int
    utc_offset_min: int
    explored: bool
    key: int


@lru_cache(maxsize=1 << 16)
def key_of(name: str) -> int:
    """Return a signed 64-bit hash of a name, which is the same in every process."""
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), signed=True)


@lru_cache(maxsize=1 << 16)
def place_key(name: str, lat: float, lon: float) -> int:
    """Return the number that identifies a place across users.

    Two users share a place only if both its name and its 200 m cell agree, so each can have their
    own place called `home`.
    """
    return key_of(name) ^ grid.cell_of_place(name, lat, lon)


def category_key(name: str | None) -> int:
    """Return a 32-bit hash of a category's name, or 0 if there is no category."""
    return key_of(name) >> 32 if name else 0
