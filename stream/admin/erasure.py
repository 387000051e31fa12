"""Erasing users, on request or because they are idle, whether or not workers run.

Claiming a partition fences its worker, which then drops all that it holds in memory.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from roamcast.models.crowd.counts import VISITORS, CountKey, CrowdCounts, negated_counts, places_in
from roamcast.state import codec
from roamcast.state.redis.namespace import RedisNamespace, digest
from roamcast.state.redis.partition import Fenced, ResumeRequired
from roamcast.state.store import Commit, Store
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

USERS_A_COMMIT = 1000


def forget(store: RedisNamespace, user: str, now_ms: Callable[[], int]) -> int:
    """Erase a user, and ignore from now on all that was received until the time returned."""
    store.note_forgotten({digest(user): now_ms() - 1})  # or a backlog would bring them back
    store.disown([user])
    # Before the claims: it can take longer than a worker would leave them alone.
    traces = {n: _traces([user], store.partition(n)) for n in store.partitions()}
    _on_each_partition(store, lambda claim: _erase([user], claim, traces.get(claim.number, {})))
    time_ms = now_ms()  # after the last commit that can have made a visit of theirs
    store.note_forgotten({digest(user): time_ms - 1})
    _on_each_partition(store.hgarn, partial(_erase_memories, [user]))
    store.note_forgotten({digest(user): time_ms})

    def leave_marker(claim: Claim) -> None:
        claim.commit(Commit(claim.stored.offset), [marker(user, time_ms, claim.number)])

    _on_each_partition(store, leave_marker)
    return time_ms


def forget_now(store: RedisNamespace, user: str) -> tuple[bool, int]:
    """Whether the user was known, and when they were forgotten."""
    return bool(store.owned([user])), forget(store, user, clock.now_ms)


def expire(store: RedisNamespace, claim: Claim, users: Sequence[str]) -> None:
    _on_each_partition(store.hgarn, partial(_erase_memories, users))
    for start in range(0, len(users), USERS_A_COMMIT):
        some = users[start : start + USERS_A_COMMIT]
        _erase(some, claim)
        store.disown(some)


def marker(user: str, time_ms: int, partition: int) -> OutgoingRecord:
    """Redis may be lost. On the topic, this outlasts the events that it cancels."""
    headers = ((FORGOTTEN, b"%d" % time_ms),)
    return OutgoingRecord("locations", digest(user), NO_EVENTS, partition, headers=headers)


def markers_in(records: Iterable[KafkaRecord]) -> dict[bytes, int]:
    """When each user was forgotten, by digest."""
    found: dict[bytes, int] = {}
    for record in records:
        is_marker = record.value == NO_EVENTS
        if is_marker and record.key and (time_ms := time_in_header(record, FORGOTTEN)):
            found[record.key] = max(found.get(record.key, 0), time_ms)
    return found


def apply_markers(store: RedisNamespace, markers: dict[bytes, int]) -> None:
    """Forget again those whose forgetting Redis has lost, and if so raise `ResumeRequired`."""
    noted = zip(markers.items(), store.forgotten_ms(list(markers)), strict=True)
    lost = {key: time_ms for (key, time_ms), noted_ms in noted if noted_ms < time_ms}
    if not lost:
        return
    # A millisecond short until it is done, so that a successor would begin it again.
    store.note_forgotten({key: time_ms - 1 for key, time_ms in lost.items()})
    _on_each_partition(store, lambda claim: None)  # so that every worker learns of it
    everyone = chain(
        *(idle_users(store.partition(n)) for n in store.partitions()),
        *(store.hgarn.partition(n).users_with_histories() for n in store.hgarn.partitions()),
    )
    for user in {user for user in everyone if digest(user) in lost}:
        forget(store, user, partial(lost.__getitem__, digest(user)))
    store.note_forgotten(lost)
    raise ResumeRequired("Redis did not know that a user was forgotten")


def _on_each_partition(store: RedisNamespace, work: Callable[[Claim], None]) -> None:
    for number in store.partitions():
        done = False
        while not done:
            with suppress(Fenced):  # its worker has taken it back in the meantime
                work(Claim(number, store))
                done = True


def _traces(users: Sequence[str], stored: Store) -> dict[CountKey, int]:
    """What cancels the counts that are older than these users' histories, found by scanning.

    Their own cannot be told from others', except at the places where there are no others.
    """
    histories = list(map(codec.decode_history, stored.histories(users).values()))
    if all(len(h.visits) == h.n_visits and not h.dropped.bits for h in histories):
        return {}
    added = CrowdCounts()
    for history in histories:
        added.add(negated_counts(history, stored.all_places() if history.dropped.bits else ()))
    places = [count_key for count_key in added.totals if count_key[0] == VISITORS]
    visitors = zip(places, stored.visitors(places), strict=True)
    theirs = {count_key[1] for count_key, n in visitors if n + added.totals[count_key] <= 0}
    return added.totals | {
        count_key: -n
        for count_key, n in stored.all_counts()
        if not theirs.isdisjoint(places_in(count_key))
    }


def without(
    users: Sequence[str], stored: Store, traces: dict[CountKey, int] | None = None
) -> Commit:
    """What takes users out of a store, and their counts out of its crowd."""
    commit = Commit(erased=users)
    if histories := stored.histories(users):
        for data in histories.values():
            commit.crowd_counts.add(negated_counts(codec.decode_history(data)))
        counts, traces = (
            commit.crowd_counts.totals,
            _traces(users, stored) if traces is None else traces,
        )
        counts |= {count_key: min(n, counts.get(count_key, 0)) for count_key, n in traces.items()}
    TrackerCache(stored, Users()).checkpoint(commit)
    return commit


def _erase(users: Sequence[str], claim: Claim, traces: dict[CountKey, int] | None = None) -> None:
    commit = replace(without(users, claim.stored, traces), next_offset=claim.stored.offset)
    _commit_without(users, claim, commit)


def _erase_memories(users: Sequence[str], claim: Claim) -> None:
    _commit_without(users, claim, Commit(claim.stored.offset, erased=users))


def _commit_without(users: Sequence[str], claim: Claim, commit: Commit) -> None:
    keys = {user.encode() for user in users}
    claim.unsent = [record for record in claim.unsent if record.key not in keys]
    claim.commit(commit, [])
