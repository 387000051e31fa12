"""Running totals of the events read, the forecasts made, and how often those were right."""

from collections import Counter
from dataclasses import dataclass, field

SHOWN_SHARED = 3  # The summary names this many of the ids that two devices seem to share.
SPARSE_FROM = 5  # It calls a trace sparse only once it has this many fixes that are far apart.


def _counter() -> Counter[str]:
    """Return an empty counter. It skips `Counter.__init__`, since each batch makes two."""
    return Counter.__new__(Counter)


@dataclass(slots=True)
class Summary:
    """Counts events, visits, forecasts, rejections by reason, and correctly forecast moves."""

    events: int = 0
    visits: int = 0
    forecasts: int = 0
    rejections: Counter[str] = field(default_factory=_counter)
    enroute: int = 0  # The forecasts on the way, which are not among `forecasts`.
    # Each move is scored against the last forecast before it.
    moves: int = 0
    right_places: int = 0
    right_decisions: int = 0
    users: int = 0  # The users who were not known before.
    corrections: Counter[str] = field(default_factory=_counter)  # The corrections, by their kind.
    sparse_fixes: int = 0  # The fixes that came over an hour after the one before.
    shared_ids: list[str] = field(default_factory=list)  # Some ids that two devices seem to share.

    def add(self, other: Summary) -> None:
        """Add another summary's counts to this one."""
        self.events += other.events
        self.visits += other.visits
        self.forecasts += other.forecasts
        self.enroute += other.enroute
        self.moves += other.moves
        self.right_places += other.right_places
        self.right_decisions += other.right_decisions
        if other.rejections:
            self.rejections.update(other.rejections)
        self.users += other.users
        self.sparse_fixes += other.sparse_fixes
        if other.corrections:
            self.corrections.update(other.corrections)
        for user in other.shared_ids:
            self.note_shared(user)

    def note_shared(self, user: str) -> None:
        """Note that two devices seem to report under a user's id."""
        if user not in self.shared_ids and len(self.shared_ids) < SHOWN_SHARED:
            self.shared_ids.append(user)

    def score(self, right_place: bool, right_decision: bool) -> None:
        """Count a move, and whether the last forecast before it was right."""
        self.moves += 1
        self.right_places += right_place
        self.right_decisions += right_decision

    def reject_unread(self, reason: str, n: int = 1) -> None:
        """Count `n` events that were rejected before they reached the engine."""
        self.events += n
        self.rejections[reason] += n

    def __str__(self) -> str:
        lines = [f"{self.events:,} events, {self.visits:,} visits, {self.forecasts:,} forecasts"]
        if self.users:
            lines[0] += f", {self.users:,} {'user' if self.users == 1 else 'users'}"
        lines.append(self.rejected())
        if self.enroute:
            lines.append(f"on the way: {self.enroute:,} more")
        if self.corrections:
            lines.append(f"corrected visits: {_listed(self.corrections)}")
        lines += self.warnings()
        if self.moves:
            lines.append(
                f"accuracy over {self.moves:,} moves: "
                f"next place {self.right_places / self.moves:.1%}, "
                f"explore or return {self.right_decisions / self.moves:.1%}"
            )
        return "\n".join(lines)

    def rejected(self) -> str:
        """Return one line that lists the rejections by reason, with the most common first."""
        return f"rejected: {_listed(self.rejections) or 'none'}"

    def warnings(self) -> list[str]:
        """Return a line for each sign that the events cannot give the right stays."""
        lines, used = [], self.events - self.rejections.total()
        if self.sparse_fixes >= max(SPARSE_FROM, (used - self.users) / 2):
            lines.append(
                f"too sparse to find stays in: {self.sparse_fixes:,} fixes came over an hour after "
                "the one before, so each was taken for a stay; have the devices report more often"
            )
        if self.shared_ids:
            lines.append(
                f"two devices seem to share an id ({', '.join(map(repr, self.shared_ids))}): "
                "fixes keep jumping between distant spots; give each device an id of its own"
            )
        return lines


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{n:,} {name}" for name, n in counts.most_common())
