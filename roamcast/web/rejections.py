"""The rejections that a post's reply lists, and the latest ones, which `serve` keeps."""

from collections import deque
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice

import msgspec
import orjson

from roamcast.stream import clock
from roamcast.stream.messages.decoding import Decoded
from roamcast.stream.messages.encoding import to_datetime

EVENT_BYTES = 500  # A rejection quotes this much of its event.
KEPT = 10_000  # How many rejections are kept, of all users together.
LISTED = 1_000  # The most of those that one reply lists.


class Rejection(msgspec.Struct, gc=False):
    """An event that was not used, with the reason. `event` holds its first 500 bytes."""

    received: datetime
    user: str | None
    reason: str
    detail: str | None
    event: str


def rejections_in(decoded: Decoded, rejected: Sequence[tuple[int, str]]) -> Iterator[Rejection]:
    """Describe what was unusable in a post just received, and then its `rejected` events."""
    received = to_datetime(clock.now_ms())
    for unusable in decoded.unusable:
        user, reason = decoded.user_of(unusable), unusable.reason.name.lower()
        yield Rejection(received, user, reason, unusable.detail, _start(unusable.data))
    for event, reason in rejected:
        user = decoded.events.users[event]
        yield Rejection(received, user, reason, None, _start(decoded.sources[event]))


class LatestRejections:
    """Holds the last `KEPT` rejections in memory."""

    def __init__(self) -> None:
        self._kept: deque[Rejection] = deque(maxlen=KEPT)

    def add(self, decoded: Decoded, rejected: Sequence[tuple[int, str]]) -> None:
        """Keep the rejections of a post, in place of the oldest."""
        self._kept.extend(rejections_in(decoded, rejected))

    def of(self, user: str | None) -> list[Rejection]:
        """Return the latest rejections of one user, or of everyone, newest first."""
        return list(islice((r for r in reversed(self._kept) if user in (None, r.user)), LISTED))

    def forget(self, user: str) -> None:
        """Drop a user's rejections, with any that quote their id but were too broken to tell."""
        quoted = orjson.dumps(user).decode()
        others = (r for r in self._kept if r.user != user and not (r.detail and quoted in r.event))
        self._kept = deque(others, KEPT)


def _start(data: bytes) -> str:
    return data[:EVENT_BYTES].decode(errors="replace")
