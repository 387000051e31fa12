"""What the engine returns for a batch."""

from dataclasses import dataclass, field

from roamcast.models.crowd.counts import CrowdCounts
from roamcast.models.errors import ModelError
from roamcast.stream.engine.records import Departure
from roamcast.stream.engine.summary import Summary
from roamcast.stream.messages.schema import Correction, Enroute, Forecast, Visit


@dataclass(slots=True)
class Output:
    """All that came of one batch, each list in the order in which it happened.

    Attributes:
        forecasts: The forecasts, unless the caller gave a sink to receive them.
        enroute: The forecasts on the way.
        news: Every arrival, departure and correction.
        rejected: The index of each event that was not used, with the reason.
        stale: The users whose latest forecast no longer holds, and has no successor.
        crowd_counts: What the batch added to the crowd.
        model_error: The first failure of a model. Every event has been learned all the same, but
            forecasts are missing, so the caller must report it.
    """

    forecasts: list[Forecast] = field(default_factory=list)
    enroute: list[Enroute] = field(default_factory=list)
    news: list[Visit | Departure | Correction] = field(default_factory=list)
    rejected: list[tuple[int, str]] = field(default_factory=list)
    stale: set[str] = field(default_factory=set)
    crowd_counts: CrowdCounts = field(default_factory=CrowdCounts)
    summary: Summary = field(default_factory=Summary)
    model_error: ModelError | None = None

    @property
    def visits(self) -> list[Visit]:
        """The visits that were announced, including the presumed ones."""
        return [record for record in self.news if type(record) is Visit]

    @property
    def corrections(self) -> list[Correction]:
        """The changes to what was known of earlier visits."""
        return [record for record in self.news if type(record) is Correction]
