"""What `forget` asks of whichever worker holds a partition."""

from collections.abc import Collection
from typing import Any


class Requests:
    """Holds one partition's users who are to be erased, and erasures that lack a marker on Kafka.

    A request is removed only after it has been carried out, so a crash loses none.
    """

    def __init__(self, client: Any, prefix: str) -> None:
        self._client = client
        self._users, self._markers = f"{prefix}:to_erase", f"{prefix}:to_mark"

    def ask_to_erase(self, user: str) -> None:
        """Ask for a user to be erased from the partition."""
        self._client.sadd(self._users, user)

    def to_erase(self) -> list[str]:
        """Return the users who are to be erased."""
        return [user.decode() for user in self._client.smembers(self._users)]

    def erased(self, users: Collection[str]) -> None:
        """Remove the requests to erase these users."""
        self._client.srem(self._users, *users)

    def ask_to_mark(self, user_digest: bytes, time_ms: int) -> None:
        """Ask for a marker that says when a user was forgotten."""
        self._client.zadd(self._markers, {user_digest: time_ms}, gt=True)

    def to_mark(self) -> dict[bytes, int]:
        """Return the time of each erasure that needs a marker, by the digest of the user's id."""
        return dict(self._client.zrange(self._markers, 0, -1, withscores=True, score_cast_func=int))

    def marked(self, digests: Collection[bytes]) -> None:
        """Remove the requests for these markers."""
        self._client.zrem(self._markers, *digests)
