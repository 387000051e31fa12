"""Running totals of the events read, the forecasts made, and how often those were right."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(slots=True)
class Summary:
    """Counts events, visits, forecasts, rejections by reason, and correctly forecast moves."""

    events: int = 0
    visits: int = 0
    forecasts: int = 0
    rejections: Counter[str] = field(default_factory=Counter)
    # Each move is scored against the last forecast before it.
    moves: int = 0
    right_places: int = 0
    right_decisions: int = 0

    def add(self, other: "Summary") -> None:
        """Add another summary's counts to this one."""
        self.events += other.events
        self.visits += other.visits
        self.forecasts += other.forecasts
        self.moves += other.moves
        self.right_places += other.right_places
        self.right_decisions += other.right_decisions
        if other.rejections:
            self.rejections.update(other.rejections)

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
        lines.append(self.rejected())
        if self.moves:
            lines.append(
                f"accuracy over {self.moves:,} moves: "
                f"next place {self.right_places / self.moves:.1%}, "
                f"explore or return {self.right_decisions / self.moves:.1%}"
            )
        return "\n".join(lines)

    def rejected(self) -> str:
        """Return one line that lists the rejections by reason, with the most common first."""
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in self.rejections.most_common())
        return f"rejected: {reasons or 'none'}"
