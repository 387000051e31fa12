"""The Bloom filter in which a history of format 1 kept its dropped places. It must never change.

The filter holds each place's id, and the ids of the zones that the place lies in.
"""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

ZONE_SIDES_M = (800, 1000, 2000, 4000)


def bits_of(name: str, cells: Sequence[int]) -> list[list[int]]:
    """Return the numbers of the four bits for a place's id, and of those for each of its zones.

    `cells` has the place's grid cell for each of `ZONE_SIDES_M`.
    """
    zones = (f"zone-{side_m}-{cell}" for side_m, cell in zip(ZONE_SIDES_M, cells, strict=True))
    digests = (blake2b(each.encode(), digest_size=8).digest() for each in (name, *zones))
    return [np.frombuffer(digest, ">u2").tolist() for digest in digests]


def holds(bloom_filter: bytes, bits: np.ndarray[Any, Any]) -> list[bool]:
    """Tell for each place, by its `bits_of`, whether a filter has its id and one of its zones."""
    is_set = np.unpackbits(np.frombuffer(bloom_filter, np.uint8), bitorder="little").view(bool)
    found = is_set[bits].all(axis=2)
    return list((found[:, 0] & found[:, 1:].any(axis=1)).tolist())


def error_rate(bloom_filter: bytes) -> float:
    """Return the share of all other ids that a filter claims to hold."""
    return float(np.unpackbits(np.frombuffer(bloom_filter, np.uint8)).mean() ** 4)
