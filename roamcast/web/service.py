"""What the HTTP API stands on."""

from collections.abc import Sequence
from typing import Any, Protocol

from roamcast.models.history.history import History
from roamcast.state.position_reader import UserPositions
from roamcast.stream.messages.decoding import Decoded
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.web.broadcast import Broadcast

MAPPED_USERS = 10_000


class Unavailable(Exception):
    """The store or the broker has failed. Nothing was acknowledged, and trying again is safe."""


class Service(Protocol):
    monitor: Monitor
    broadcast: Broadcast

    async def post(self, decoded: Decoded) -> Sequence[tuple[int, str]]:
        """Return once the events are durable, with those that are already known to be rejected."""

    async def forecast(self, user: str, at_ms: int = 0) -> bytes | None: ...

    async def history(self, user: str) -> History | None: ...

    async def export(self, user: str) -> dict[str, Any] | None: ...

    async def forget(self, user: str) -> bool:
        """Returns whether the user was known."""

    async def positions(self) -> list[UserPositions]: ...

    async def watch(self, wait: bool = True) -> None:
        """Someone is looking at the board: keep it fed for a while, and `wait` until it is."""

    async def recheck(self) -> None:
        """Find out whether a failure has passed."""

    async def close(self) -> None: ...
