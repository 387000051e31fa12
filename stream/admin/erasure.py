"""Erasing users, on request or because they are idle, whether or not workers are running.

A partition's worker erases a user when it finds a request for that, and carries on with what it
has in memory. A partition that has no worker is claimed, and changed directly.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from roamcast.models.tables import Array
from roamcast.models.tracking.clock import CLOCK_SKEW_MS, ROLLOVER_MS
from roamcast.models.tracking.loop import Columns
from roamcast.models.units import SECOND_MS
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.redis.partition import HELD_S, Fenced, ResumeRequired
from roamcast.state.removal import removal_of
from roamcast.state.store import Commit, Store, digest
from roamcast.state.tracker_cache import idle_users
from roamcast.stream import clock
from roamcast.stream.admin import export
from roamcast.stream.worker.claim import Claim

POLL_S = 0.02  # How often `forget` looks whether a worker has carried its request out.


def forget(
    store: RedisNamespace, user: str, now_ms: Callable[[], int], patience_s: float = HELD_S
) -> int:
    """Erase a user from every partition, and return the time at which they count as forgotten.

    From then on, workers ignore the user's events that were dated or received by that time, and
    put a marker that says so on each partition. A worker that has not erased the user after
    `patience_s` loses its claim.
    """

    def hold_off() -> None:
        # The user's events are ignored until the erasure is over, or they would bring them back.
        store.note_forgotten({digest(user): now_ms() + round(2 * patience_s * SECOND_MS) - 1})

    hold_off()
    partitions = {number: store.partition(number) for number in store.partitions()}
    latest_ms = max((latest_event_ms(partitions[n], user) for n in store.owned([user])), default=0)
    for stored in partitions.values():
        stored.requests.ask_to_erase(user)
    for number, stored in partitions.items():
        deadline = time.monotonic() + patience_s
        while user in stored.requests.to_erase():
            hold_off()
            # An upgrade may take minutes, and would have to start again if it lost its claim.
            if stored.is_held() and (time.monotonic() < deadline or not stored.is_recounted()):
                time.sleep(POLL_S)
            else:
                with suppress(Fenced):
                    erase([user], Claim(number, store))
                    stored.requests.erased([user])
    hgarn = store.hgarn
    if store.owned([user]) or any(hgarn.partition(n).histories([user]) for n in hgarn.partitions()):
        erase_hgarn_states([user], store)
    store.disown([user])
    time_ms = erasure_time_ms(now_ms(), latest_ms)
    store.note_forgotten({digest(user): time_ms}, is_final=True)
    for stored in partitions.values():
        stored.requests.ask_to_mark(digest(user), time_ms)
    return time_ms


def forget_now(store: RedisNamespace, user: str) -> tuple[bool, int]:
    """Erase a user, and return whether they were known and when they were forgotten."""
    return bool(store.owned([user])), forget(store, user, clock.now_ms)


def erase(users: Sequence[str], claim: Claim) -> Commit:
    """Erase users from a claimed partition of the locations topic, and return the commit."""
    commit = removal_of(users, claim.stored)
    _commit_without(users, claim, commit)
    return commit


def erase_hgarn_states(users: Sequence[str], store: RedisNamespace) -> None:
    """Erase users from HGARN's partitions, whose workers have nothing to read again."""
    for number in store.hgarn.partitions():
        _on_partition(
            store.hgarn, number, lambda claim: _commit_without(users, claim, Commit(erased=users))
        )


def latest_event_ms(stored: Store, user: str) -> int:
    """Return the time of a user's latest event in a store, or 0 if it has none."""
    return max((tracker["time_ms"] for tracker in export.trackers_in(stored, user)), default=0)


def erasure_time_ms(now_ms: int, latest_event_ms: int) -> int:
    """Return when a user counts as forgotten, which is later than now if their clock is fast."""
    return max(now_ms, min(latest_event_ms, now_ms + CLOCK_SKEW_MS))


def dated_ms(events: Columns) -> Array:
    """Return for each event the time by which an erasure of its user cancels it.

    That is its own time, so that a retry cannot bring it back, or its receipt if that is earlier.
    """
    has_rolled_over = abs(events.time_ms + ROLLOVER_MS - events.received_ms) <= CLOCK_SKEW_MS
    time_ms: Array = events.time_ms + ROLLOVER_MS * has_rolled_over
    return time_ms.clip(max=events.received_ms)


def apply_markers(store: RedisNamespace, markers: dict[bytes, int]) -> None:
    """Erase again the users in `markers` whom Redis does not know to have been forgotten.

    Raises `ResumeRequired` afterwards if there were any.
    """
    noted = zip(markers.items(), store.forgotten_ms(list(markers)), strict=True)
    lost = {key: time_ms for (key, time_ms), noted_ms in noted if noted_ms < time_ms}
    if not lost:
        return
    # The noted time is a millisecond short until the erasure is complete, so that the next worker
    # starts it again if this one dies.
    store.note_forgotten({key: time_ms - 1 for key, time_ms in lost.items()})
    # Claiming every partition refuses the batches that were begun before those times were noted.
    for number in store.partitions():
        _on_partition(store, number, lambda claim: None)
    everyone = chain(
        *(idle_users(store.partition(n)) for n in store.partitions()),
        *(store.hgarn.partition(n).users_with_histories() for n in store.hgarn.partitions()),
    )
    for user in {user for user in everyone if digest(user) in lost}:
        # The caller is a worker, and cannot wait for itself.
        forget(store, user, partial(lost.__getitem__, digest(user)), patience_s=0)
    store.note_forgotten(lost)
    raise ResumeRequired("Redis did not know that a user was forgotten")


def _on_partition(store: RedisNamespace, number: int, work: Callable[[Claim], object]) -> None:
    """Claim a partition and run `work` on it, again if the partition's worker claims it back."""
    while True:
        with suppress(Fenced):
            work(Claim(number, store))
            return


def _commit_without(users: Sequence[str], claim: Claim, commit: Commit) -> None:
    """Store a commit, and drop these users' unsent records from the outbox with it."""
    keys = {user.encode() for user in users}
    claim.unsent = [record for record in claim.unsent if record.key not in keys]
    commit.next_offset = claim.stored.offset
    claim.commit(commit, [])
