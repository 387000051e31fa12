"""Counting a store's crowd afresh, once, if format 1 wrote it.

That format counted no guests, kept each place at its first visitor's position, and never subtracted
what a history had dropped. Each step here is an ordinary commit, and all can be repeated, so a
crash only makes the next owner of the store begin again.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import batched, compress

import numpy as np

from roamcast.models.crowd.counts import CrowdCounts, share_of
from roamcast.models.geo import grid
from roamcast.models.history import roles
from roamcast.models.history.dropped import GENERATION_PLACES
from roamcast.models.tables import Array
from roamcast.state import codec
from roamcast.state.checksum import CorruptState, verify_crc
from roamcast.state.formats import v1, v1_filter
from roamcast.state.store import Commit, Store

USERS_PER_COMMIT = 200
MAX_ERROR_RATE = 0.02


def recount(stored: Store, commit: Callable[[Commit], None]) -> None:
    """Convert every history of a store, and replace its crowd with their sum, unless that is done.

    `commit` writes to the store.
    """
    if stored.is_recounted():
        return
    if users := stored.users_with_histories():
        old_places = cache(lambda: _with_filter_bits(stored))
        for histories in _in_groups(stored, users):
            old = {user: data for user, data in histories.items() if _format_of(data) == 1}
            commit(Commit(histories={u: _converted(data, old_places) for u, data in old.items()}))
        latest_ms = stored.latest_ms()
        commit(Commit(recount="begin"))
        for histories in _in_groups(stored, users):
            added = CrowdCounts()
            for data in histories.values():
                added.add(share_of(codec.decode_history(data)))
            added.latest_ms = {at: ms for at, ms in latest_ms.items() if at[0] in added.places}
            latest_ms = {at: ms for at, ms in latest_ms.items() if at[0] not in added.places}
            commit(Commit(crowd_counts=added))
    commit(Commit(recount="end"))


def _in_groups(stored: Store, users: list[str]) -> Iterator[dict[str, bytes]]:
    """Yield the users' histories, without damaged ones, which must not keep the others out."""
    for some in batched(users, USERS_PER_COMMIT, strict=False):
        yield {user: data for user, data in stored.histories(some).items() if _format_of(data)}


def _format_of(value: bytes) -> int | None:
    """Return the format of a stored value, or None if it is damaged."""
    try:
        return verify_crc(value)[0]
    except CorruptState:
        return None


def _converted(data: bytes, old_places: Callable[[], tuple[list[str], Array]]) -> bytes:
    """Return a history of format 1 with the user's roles, and with the places that it dropped.

    Its Bloom filter cannot list those, so each of the crowd's places is looked up in it.
    """
    history = codec.decode_history(data)
    if bloom_filter := v1.decode_history(verify_crc(data)[1]).dropped:
        names, bits = old_places()
        found = list(compress(names, v1_filter.holds(bloom_filter, bits)))
        # A filter that has filled up claims other people's places, and is then worse than none.
        if v1_filter.error_rate(bloom_filter) > MAX_ERROR_RATE and len(found) > history.n_visits:
            found = []
        for some in batched(found, GENERATION_PLACES, strict=False):
            history.dropped = history.dropped.including(some)
        while history.is_full_of_places:
            history.drop_places()
    if history.n_visits:
        roles.judge(history.places.rows, history.visits.rows)
        history.judge_labels()
    return codec.encode_history(history)


def _with_filter_bits(stored: Store) -> tuple[list[str], Array]:
    """Return the id of each of a store's places, and the bits that stand for it in a filter."""
    places = [place for _, place in stored.all_places()]
    bits = [
        v1_filter.bits_of(name, [grid.cell_of(lat, lon, side) for side in v1_filter.ZONE_SIDES_M])
        for name, lat, lon, _ in places
    ]
    return [place.name for place in places], np.array(bits, np.uint16)
