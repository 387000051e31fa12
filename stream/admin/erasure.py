"""Erasing users, on request or because they are idle, whether or not workers are running.

Erasure claims the partitions that it changes. That makes Redis refuse their workers' next writes,
so the workers drop all that they hold in memory and read the state again.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from roamcast.models.crowd.counts import VISITORS, CountKey, CrowdCounts, negated_counts, places_in
from roamcast.models.tables import Array
from roamcast.models.tracking.clock import CLOCK_SKEW_MS, ROLLOVER_MS
from roamcast.models.tracking.loop import Columns
from roamcast.state import codec
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.redis.partition import Fenced, ResumeRequired
from roamcast.state.store import Commit, Store, digest
from roamcast.state.tracker_cache import TrackerCache, idle_users
from roamcast.state.users import Users
from roamcast.stream import clock
from roamcast.stream.kafka.records import (
    FORGOTTEN,
    NO_EVENTS,
    KafkaRecord,
    OutgoingRecord,
    time_in_header,
)
from roamcast.stream.worker.claim import Claim

# Expiry erases at most this many users in one commit.
USERS_PER_COMMIT = 1000


def forget(store: RedisNamespace, user: str, now_ms: Callable[[], int]) -> int:
    """Erase a user from every partition, and return the time at which they count as forgotten.

    From then on, workers ignore the user's events that were dated or received by that time. A
    marker that says so is left in each partition's outbox.
    """
    # This comes first, or events that still wait on the topic would bring the user back.
    store.note_forgotten({digest(user): now_ms() - 1})
    store.disown([user])
    # Scan before claiming, since a scan can take longer than a worker waits to claim again.
    old_counts = {n: _old_counts([user], store.partition(n)) for n in store.partitions()}
    _on_each_partition(store, lambda claim: _erase([user], claim, old_counts.get(claim.number, {})))
    time_ms = now_ms()  # This is after the last commit that can have made a visit for the user.
    store.note_forgotten({digest(user): time_ms - 1})
    _on_each_partition(store.hgarn, partial(_erase_hgarn_states, [user]))
    store.note_forgotten({digest(user): time_ms})

    def leave_marker(claim: Claim) -> None:
        claim.commit(Commit(claim.stored.offset), [marker(user, time_ms, claim.number)])

    _on_each_partition(store, leave_marker)
    return time_ms


def forget_now(store: RedisNamespace, user: str) -> tuple[bool, int]:
    """Erase a user, and return whether they were known and when they were forgotten."""
    return bool(store.owned([user])), forget(store, user, clock.now_ms)


def expire(store: RedisNamespace, claim: Claim, users: Sequence[str]) -> None:
    """Erase idle users from a claimed partition and from HGARN's, leaving no marker."""
    _on_each_partition(store.hgarn, partial(_erase_hgarn_states, users))
    for start in range(0, len(users), USERS_PER_COMMIT):
        some = users[start : start + USERS_PER_COMMIT]
        _erase(some, claim)
        store.disown(some)


def dated_ms(events: Columns) -> Array:
    """Return for each event the time by which an erasure of its user cancels it.

    That is its own time, so that a retry cannot bring it back, or its receipt if that is earlier.
    """
    has_rolled_over = abs(events.time_ms + ROLLOVER_MS - events.received_ms) <= CLOCK_SKEW_MS
    time_ms: Array = events.time_ms + ROLLOVER_MS * has_rolled_over
    return time_ms.clip(max=events.received_ms)


def marker(user: str, time_ms: int, partition: int) -> OutgoingRecord:
    """Return a record for the locations topic that says when a user was forgotten.

    Redis may lose its own note of that. The marker stays on the topic for longer than the events
    that it cancels, so a rebuild still knows to ignore them.
    """
    headers = ((FORGOTTEN, b"%d" % time_ms),)
    return OutgoingRecord("locations", digest(user), NO_EVENTS, partition, headers=headers)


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
    # Claiming every partition makes every worker resume, and so read the new times.
    _on_each_partition(store, lambda claim: None)
    everyone = chain(
        *(idle_users(store.partition(n)) for n in store.partitions()),
        *(store.hgarn.partition(n).users_with_histories() for n in store.hgarn.partitions()),
    )
    for user in {user for user in everyone if digest(user) in lost}:
        forget(store, user, partial(lost.__getitem__, digest(user)))
    store.note_forgotten(lost)
    raise ResumeRequired("Redis did not know that a user was forgotten")


def _on_each_partition(store: RedisNamespace, work: Callable[[Claim], None]) -> None:
    """Claim each partition in turn and run `work` on it, retrying if the claim is lost."""
    for number in store.partitions():
        done = False
        while not done:
            with suppress(Fenced):  # The partition's worker may have claimed it back meanwhile.
                work(Claim(number, store))
                done = True


def _old_counts(users: Sequence[str], stored: Store) -> dict[CountKey, int]:
    """Return negative crowd counts that also cover what these users' histories have dropped.

    Counts carry no user id, so old moves and arrivals can be removed only at places that have no
    other visitor. Scans the store's counts, unless the histories are complete.
    """
    histories = list(map(codec.decode_history, stored.histories(users).values()))
    if all(len(h.visits) == h.n_visits and not h.dropped.bits for h in histories):
        return {}
    negated = CrowdCounts()
    for history in histories:
        negated.add(negated_counts(history, stored.all_places() if history.dropped.bits else ()))
    places = [count_key for count_key in negated.totals if count_key[0] == VISITORS]
    visitors = zip(places, stored.visitors(places), strict=True)
    deserted = {count_key[1] for count_key, n in visitors if n + negated.totals[count_key] <= 0}
    return negated.totals | {
        count_key: -n
        for count_key, n in stored.all_counts()
        if not deserted.isdisjoint(places_in(count_key))
    }


def without(
    users: Sequence[str], stored: Store, old_counts: dict[CountKey, int] | None = None
) -> Commit:
    """Return a commit that removes users from a store, and their counts from its crowd.

    `old_counts` is the result of `_old_counts`, if the caller has already made that scan.
    """
    commit = Commit(erased=users)
    if histories := stored.histories(users):
        for data in histories.values():
            commit.crowd_counts.add(negated_counts(codec.decode_history(data)))
        counts, old_counts = (
            commit.crowd_counts.totals,
            _old_counts(users, stored) if old_counts is None else old_counts,
        )
        counts |= {
            count_key: min(n, counts.get(count_key, 0)) for count_key, n in old_counts.items()
        }
    TrackerCache(stored, Users()).checkpoint(commit)
    return commit


def _erase(
    users: Sequence[str], claim: Claim, old_counts: dict[CountKey, int] | None = None
) -> None:
    commit = replace(without(users, claim.stored, old_counts), next_offset=claim.stored.offset)
    _commit_without(users, claim, commit)


def _erase_hgarn_states(users: Sequence[str], claim: Claim) -> None:
    _commit_without(users, claim, Commit(claim.stored.offset, erased=users))


def _commit_without(users: Sequence[str], claim: Claim, commit: Commit) -> None:
    """Store a commit, and drop these users' unsent records from the outbox with it."""
    keys = {user.encode() for user in users}
    claim.unsent = [record for record in claim.unsent if record.key not in keys]
    claim.commit(commit, [])
