"""Erasing users, on request or because they are idle, whether or not workers run.

Claiming a partition fences its worker, which then drops all that it holds in memory.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from roamcast.models.tally import VISITORS, Tally, mentions, taken_back
from roamcast.state import codec
from roamcast.state.partition_store import Commit, Fenced
from roamcast.state.redis_store import RedisStore, digest
from roamcast.state.trackers import Trackers
from roamcast.state.users import Users
from roamcast.stream.claim import Claim, Record
from roamcast.stream.outbox import FORGOTTEN, Outgoing

USERS_A_COMMIT = 1000


def forget(store: RedisStore, user: str, now_ms: Callable[[], int]) -> int:
    """Erase a user, and ignore from now on all that was received until the time returned."""
    store.note_forgotten({digest(user): now_ms() - 1})  # or a backlog would bring them back
    store.disown([user])
    _on_each_partition(store, partial(_erase, [user]))
    time_ms = now_ms()  # after the last commit that can have made a visit of theirs
    store.note_forgotten({digest(user): time_ms})
    _on_each_partition(store.hgarn, partial(_erase_memories, [user]))

    def leave_marker(claim: Claim) -> None:
        claim.commit(Commit(claim.stored.offset), [marker(user, time_ms, claim.number)])

    _on_each_partition(store, leave_marker)
    return time_ms


def expire(store: RedisStore, claim: Claim, users: Sequence[str]) -> None:
    """Their trackers go last, so that the next sweep finishes one that was cut short."""
    _on_each_partition(store.hgarn, partial(_erase_memories, users))
    for start in range(0, len(users), USERS_A_COMMIT):
        store.disown(some := users[start : start + USERS_A_COMMIT])
        _erase(some, claim)


def marker(user: str, time_ms: int, partition: int) -> Outgoing:
    """Redis may be lost. On the topic, this outlasts the events that it cancels."""
    return Outgoing(
        "locations", digest(user), None, partition, None, ((FORGOTTEN, b"%d" % time_ms),)
    )


def markers_in(records: Iterable[Record]) -> dict[bytes, int]:
    """When each user was forgotten, by digest."""
    found: dict[bytes, int] = {}
    for record in records:
        if record.value is None and record.key:
            time_ms = dict(record.headers).get(FORGOTTEN) or b""
            if time_ms.isdigit() and len(time_ms) < 15:
                found[record.key] = max(found.get(record.key, 0), int(time_ms))
    return found


def honour(store: RedisStore, markers: dict[bytes, int]) -> None:
    """Forget again those whose forgetting Redis has lost, and if so raise `Fenced`."""
    noted = zip(markers.items(), store.forgotten_ms(list(markers)), strict=True)
    if lost := {key: time_ms for (key, time_ms), noted_ms in noted if noted_ms < time_ms}:
        for user in [user for user in store.users() if digest(user) in lost]:
            forget(store, user, partial(lost.__getitem__, digest(user)))
        store.note_forgotten(lost)
        raise Fenced("Redis did not know that a user was forgotten")


def _on_each_partition(store: RedisStore, work: Callable[[Claim], None]) -> None:
    for number in store.partitions():
        done = False
        while not done:
            with suppress(Fenced):  # its worker has taken it back in the meantime
                work(Claim(number, store))
                done = True


def _erase(users: Sequence[str], claim: Claim) -> None:
    stored = claim.stored
    histories = list(map(codec.decode_history, stored.histories(users).values()))
    tally = Tally()
    for history in histories:
        tally.add(taken_back(history))
    # Counts older than a history cannot be told from others', except where there are no others.
    visitors = stored.counts([counted for counted in tally.counts if counted[0] == VISITORS])
    theirs = {counted[1] for counted, n in visitors.items() if n + tally.counts[counted] <= 0}
    left = stored.counts([counted for h in histories for counted in mentions(h, theirs)])
    tally.counts |= {counted: -n for counted, n in left.items()}

    commit = Commit(stored.offset, tally=tally, erased=users)
    Trackers(stored, Users()).checkpoint(commit)
    _commit_without(users, claim, commit)


def _erase_memories(users: Sequence[str], claim: Claim) -> None:
    _commit_without(users, claim, Commit(claim.stored.offset, erased=users))


def _commit_without(users: Sequence[str], claim: Claim, commit: Commit) -> None:
    keys = {user.encode() for user in users}
    claim.unsent = [record for record in claim.unsent if record.key not in keys]
    claim.commit(commit, [])
