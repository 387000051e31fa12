"""Working out the commit that erases users from a store."""

from collections.abc import Sequence

from roamcast.models.crowd.counts import negated_counts
from roamcast.state import codec
from roamcast.state.store import Commit, UserStore


def removal_of(users: Sequence[str], stored: UserStore) -> Commit:
    """Return a commit that removes users' trackers and histories, and their part of the crowd."""
    commit, names = Commit(erased=users), set(users)
    for data in stored.histories(users).values():
        commit.crowd_counts.add(negated_counts(codec.decode_history(data)))
    entries = (codec.journal_entry_without(names, data) for data in stored.journal())
    commit.journal_edits = {index: entry for index, entry in enumerate(entries) if entry}
    return commit
