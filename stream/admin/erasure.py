"""Erasing users, on request or because they are idle, whether or not workers are running.

A partition's worker erases a user when it finds a request for that, and carries on with what it
has in memory. A partition that has no worker is claimed, and changed directly.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from roamcast.models.tables import Array
from roamcast.models.tracking.clock import CLOCK_SKEW_MS, ROLLOVER_MS
from roamcast.models.tracking.loop import Columns
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.redis.partition import HELD_S, Fenced, ResumeRequired
from roamcast.state.removal import removal_of
from roamcast.state.store import Commit, digest
from roamcast.state.tracker_cache import idle_users
from roamcast.stream import clock
from roamcast.stream.kafka.records import (
    FORGOTTEN,
    NO_EVENTS,
    KafkaRecord,
    OutgoingRecord,
    time_in_header,
)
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
    # This comes first, or events that still wait on the topic would bring the user back.
    store.note_forgotten({digest(user): now_ms() - 1})
    was_owned = bool(store.owned([user]))
    store.disown([user])
    partitions = {number: store.partition(number) for number in store.partitions()}
    for stored in partitions.values():
        stored.requests.ask_to_erase(user)
    deadline = time.monotonic() + patience_s
    for number, stored in partitions.items():
        while user in stored.requests.to_erase():
            if stored.is_held() and time.monotonic() < deadline:
                time.sleep(POLL_S)
            else:
                _on_partition(store, number, partial(erase, [user]))
                stored.requests.erased([user])
    time_ms = now_ms()  # This is after the last commit that can have made a visit for the user.
    store.note_forgotten({digest(user): time_ms - 1})
    hgarn = store.hgarn
    if was_owned or any(hgarn.partition(n).histories([user]) for n in hgarn.partitions()):
        erase_hgarn_states([user], store)
    store.note_forgotten({digest(user): time_ms})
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


def dated_ms(events: Columns) -> Array:
    """Return for each event the time by which an erasure of its user cancels it.

    That is its own time, so that a retry cannot bring it back, or its receipt if that is earlier.
    """
    has_rolled_over = abs(events.time_ms + ROLLOVER_MS - events.received_ms) <= CLOCK_SKEW_MS
    time_ms: Array = events.time_ms + ROLLOVER_MS * has_rolled_over
    return time_ms.clip(max=events.received_ms)


def marker(user_digest: bytes, time_ms: int, partition: int) -> OutgoingRecord:
    """Return a record for the locations topic that says when a user was forgotten.

    Redis may lose its own note of that. The marker stays on the topic for longer than the events
    that it cancels, so a rebuild still knows to ignore them.
    """
    headers = ((FORGOTTEN, b"%d" % time_ms),)
    return OutgoingRecord("locations", user_digest, NO_EVENTS, partition, headers=headers)


def markers_in(records: Iterable[KafkaRecord]) -> dict[bytes, int]:
    """Find the markers among records, and return when each user was last forgotten, by digest."""
    found: dict[bytes, int] = {}
    for record in [record for record in records if record.value == NO_EVENTS]:
        if record.key and (time_ms := time_in_header(record, FORGOTTEN)):
            found[record.key] = max(found.get(record.key, 0), time_ms)
    return found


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
