"""Remembering the places that a history has dropped, so that going back to one is still a return.

Each is kept as a short hash of its id, which is stored in about a byte and a half.
"""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from roamcast.models.tables import Array

# When the set is full, its oldest generation is forgotten. The other seven hold a year of 60 new
# places a day.
GENERATIONS, GENERATION_PLACES = 8, 3200
# A full set takes 1 in 125 other ids for one of its own.
HASHES = 125 * GENERATIONS * GENERATION_PLACES


class DroppedPlaces:
    """An immutable set of place ids, which forgets the oldest and may claim one that it lacks.

    Attributes:
        entries: For each id, its hash times `GENERATIONS` plus its age in generations, in order.
    """

    __slots__ = ("entries",)

    def __init__(self, entries: Array | None = None) -> None:
        self.entries = np.empty(0, np.uint32) if entries is None else entries

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, name: str) -> bool:
        if not len(entries := self.entries):
            return False
        entry = _entry(name)
        at = entries.searchsorted(np.uint32(entry))
        return bool(at < len(entries) and entries[at] < entry + GENERATIONS)

    def including(self, names: Iterable[str]) -> DroppedPlaces:
        """Return a set that has these ids too, as its newest, even if it had them already."""
        new = np.unique(np.fromiter(map(_entry, names), np.uint32))
        old = self.entries[~np.isin(self.entries - self.entries % GENERATIONS, new, kind="sort")]
        while len(old):
            ages = old % GENERATIONS
            if len(old) + len(new) <= (int(ages.max()) + 1) * GENERATION_PLACES:
                break
            old = old[ages < GENERATIONS - 1] + 1
        return DroppedPlaces(np.sort(np.concatenate([old, new])))


def _entry(name: str) -> int:
    """Return the entry of an id in the newest generation."""
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest()) % HASHES * GENERATIONS
