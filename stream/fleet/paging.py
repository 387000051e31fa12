"""A dictionary that can be read a page at a time, in the order of its keys."""

from bisect import bisect_left, bisect_right, insort


class Pages[Value](dict[str, Value]):
    """Keeps its keys sorted, provided that only `put` and `remove` change it."""

    def __init__(self) -> None:
        self._sorted: list[str] = []

    def put(self, key: str, value: Value) -> Value:
        """Add or replace an entry, and return its value."""
        if key not in self:
            insort(self._sorted, key)
        self[key] = value
        return value

    def remove(self, key: str) -> None:
        """Remove an entry."""
        del self[key], self._sorted[bisect_left(self._sorted, key)]

    def page(self, after: str, limit: int | None) -> tuple[list[str], str | None]:
        """Return up to `limit` keys that follow `after`, and the last of them if more remain."""
        start = bisect_right(self._sorted, after)
        keys = self._sorted[start : limit and start + limit]
        return keys, keys[-1] if start + len(keys) < len(self._sorted) else None
