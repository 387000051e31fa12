"""This module finds the files that are one user's, among those that name no user."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

import polars as pl

from roamcast.traces.sources import Source

OVERLAPS = 0.1  # If a larger fraction of a series' files overlap in time, they are several users'.


class FileUsers:
    """Keeps the span of time of each user that is named after a file."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._series = {source.user: source.series for source in sources}
        self._spans_ms: dict[str, tuple[int, int]] = {}

    def add(self, rows: pl.DataFrame) -> None:
        """Take account of an event table whose users may be named after files."""
        if len(self._series) > 1:
            spans = rows.group_by("user").agg(a=pl.col("time").min(), b=pl.col("time").max())
            for user, first_ms, last_ms in spans.rows():
                if user in self._series:
                    known_ms = first_ms, last_ms, *self._spans_ms.get(user, ())
                    self._spans_ms[user] = min(known_ms), max(known_ms)

    def joined(self, note: Callable[[str], None]) -> dict[str, str]:
        """Return the user who replaces each one that is part of a series, and `note` what is done.

        Files are a series if their names differ only in a date, and they follow each other in time.
        """
        alike: defaultdict[str, list[str]] = defaultdict(list)
        for user in sorted(self._spans_ms, key=self._spans_ms.__getitem__):
            alike[self._series[user]].append(user)
        joined: dict[str, str] = {}
        for name, users in alike.items():
            spans_ms = map(self._spans_ms.__getitem__, users)
            overlaps = sum(before[1] > after[0] for before, after in pairwise(spans_ms))
            if len(users) > 1 and overlaps <= OVERLAPS * len(users):
                joined |= dict.fromkeys(users, name)
        if joined:
            note(
                f"{len(joined):,} files name no user, so those whose names differ only in a date "
                f"are one user, such as {min(joined.values())}"
            )
        elif len(self._spans_ms) > 1:
            note(
                f"{len(self._spans_ms):,} files name no user, so each is one: pass --user NAME if "
                "they are all one person's"
            )
        return joined
