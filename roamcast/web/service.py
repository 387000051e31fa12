"""The interface between the HTTP handlers and the engine and storage behind them."""

from collections.abc import Sequence
from typing import IO, Any, Protocol

from roamcast.models.history.history import History
from roamcast.state.position_reader import UserPositions
from roamcast.stream.messages.decoding import Decoded
from roamcast.stream.messages.schema import Stay
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.web.broadcast import Broadcast, Stream
from roamcast.web.fleet_keeper import FleetKeeper, FleetSource
from roamcast.web.rejections import Rejection

MAPPED_USERS = 10_000  # Roughly the most users that the map shows.
# A model's own error may hold positions, so only the log has it.
MODEL_FAILED = "the model failed: see the log"


class Service(FleetSource, Protocol):
    """The operations that the HTTP API and the map need.

    `EmbeddedService` provides them for `serve`, and `ClusterService` for a worker. They raise
    `Unavailable` when storage or Kafka fails.
    """

    monitor: Monitor
    broadcast: Broadcast
    keeper: FleetKeeper

    async def post(self, decoded: Decoded, notifies: bool = True) -> Sequence[tuple[int, str]]:
        """Take in events, and return once they are durable.

        Returns the index and reason of each event that is already known to be rejected. Without
        `notifies`, a relay in this process is told nothing of what comes of the events.
        """

    async def rejections(self, user: str | None) -> list[Rejection]:
        """Return the latest rejections of one user, or of everyone, newest first.

        Raises `Refusal`, which says where they are, if this service does not keep them.
        """

    async def forecast(self, user: str, at_ms: int = 0) -> bytes | None:
        """Return the user's latest forecast as JSON, or None if they have made no visit.

        With `at_ms`, forecast where they would go if they moved at that time.
        """

    async def enroute(self, user: str) -> bytes | None:
        """Return the user's latest forecast on the way as JSON, or None if no trip is under way."""

    async def history(self, user: str) -> History | None:
        """Return the user's history, or None if they have none."""

    async def stays(self, user: str) -> list[Stay]:
        """Return the stays that the user's history remembers, oldest first."""

    async def name_place(self, user: str, place: str, name: str | None) -> str:
        """Name the user's place that has an id or a label, and return its id once that is stored.

        With None, take its name away. Raises `BadRequest` as `Engine.labels_with` does.
        """

    async def export(self, user: str) -> dict[str, Any] | None:
        """Return all that is stored about the user, or None if nothing is."""

    async def forget(self, user: str) -> bool:
        """Erase the user, and return whether they were known."""

    async def backup(self) -> IO[bytes]:
        """Return a state file with all that has been acknowledged, for the caller to close.

        Raises `Refusal` if the state is not in a file.
        """

    async def positions(self) -> list[UserPositions]:
        """Return the positions of recently active users, with one item for each partition."""

    async def watch(self, stream: Stream, wait: bool = True) -> None:
        """Keep `broadcast` supplied with a stream for a while, because someone is watching.

        With `wait`, return only once new records are sure to reach it.
        """

    async def recheck(self) -> None:
        """Check whether an earlier failure has passed, and if so clear it from `monitor`."""

    async def close(self) -> None:
        """Release the service's connections when the server shuts down."""
