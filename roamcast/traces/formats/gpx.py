"""This module reads GPX files."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from xml.parsers import expat

import polars as pl

from roamcast.models.errors import RoamcastError
from roamcast.stream.messages.events import parse_time
from roamcast.traces.formats.raw import LINE, Record, tables_of
from roamcast.traces.hints import Hints
from roamcast.traces.sources import Source

_FIELDS = {"time": "time", "accuracy": "accuracy_m", "hAcc": "accuracy_m"}


def read(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield a file's track points, or if it has none, its waypoints and route points with a time.

    Tracks that cover the same hours belong to different users, unless `hints` names the user.
    Raises `RoamcastError` if the XML is malformed or cut short.
    """
    # Counting the tags spares a file with one track from being parsed twice.
    has_several = not hints.user and sum(piece.count("trk>") for piece in source.pieces()) > 2
    if users := _users_of_tracks(source) if has_several else {}:
        source.notes.append(
            f"{source} has tracks over the same hours, so they are {len(set(users.values())):,} "
            f"users, such as {min(users.values())}: pass --user NAME if they are one person's"
        )
    return tables_of(_Points(source, users))


def _users_of_tracks(source: Source) -> dict[int, str]:
    """Return the user of each track by its number, or nothing if no two tracks overlap in time.

    Tracks with the same name share a user, unless those overlap too.
    """
    times_ms: defaultdict[int, list[int]] = defaultdict(list)
    for point in (points := _Points(replace(source), {})):
        if (time_ms := parse_time(point.get("time", ""))[0]) > 0:
            times_ms[point["track"]].append(time_ms)
    # A tenth is cut from each end, so that a stray time or a shared minute is no overlap.
    spans_ms = {
        track: (sorted(ms)[len(ms) // 10], sorted(ms)[~(len(ms) // 10)])
        for track, ms in times_ms.items()
    }

    def overlap(tracks: list[int]) -> bool:
        return any(a[1] > b[0] for a, b in pairwise(sorted(spans_ms[n] for n in tracks)))

    named: defaultdict[str, list[int]] = defaultdict(list)
    for track in spans_ms if overlap(list(spans_ms)) else ():
        named[points.names.get(track) or str(track)].append(track)
    return {
        track: f"{source.user}/{name}" + f" {track}" * is_shared
        for name, tracks in named.items()
        for is_shared in [overlap(tracks)]
        for track in tracks
    }


class _Points:
    """Iterates over the points of a GPX file as records, parsing the XML piece by piece.

    `users` gives the user of each track by its number, and `names` is filled with their names.
    """

    def __init__(self, source: Source, users: Mapping[int, str]) -> None:
        self.names: dict[int, str] = {}
        self._users, self._tracks, self._is_heading = users, 0, False
        self._source, self._parser = source, expat.ParserCreate()
        self._parser.buffer_text = True
        self._parser.StartElementHandler, self._parser.EndElementHandler = self._start, self._end
        self._text: list[str] = []
        self._parser.CharacterDataHandler = self._text.append
        self._point: Record = {}
        self._track: list[Record] = []
        self._others: list[Record] = []

    def __iter__(self) -> Iterator[Record]:
        has_track = False
        try:
            for n, piece in enumerate(self._source.pieces()):
                self._parser.Parse(piece if n else piece.lstrip())
                has_track = has_track or bool(self._track)
                yield from self._track
                self._track.clear()
            self._parser.Parse("", True)
        except expat.ExpatError as error:
            raise RoamcastError(f"{self._source} is not whole GPX: {error}") from None
        used = [] if has_track else [point for point in self._others if "time" in point]
        what = "waypoints and route points " + ("beside tracks" if has_track else "with no time")
        self._source.left_out[what] += len(self._others) - len(used)
        yield from used

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._text.clear()
        if (name := name.rpartition(":")[2]) in ("trkpt", "wpt", "rtept"):
            user = self._users.get(self._tracks, self._source.user)
            self._point = {
                LINE: self._parser.CurrentLineNumber,
                "user": user,
                "track": self._tracks,
            }
            self._point |= {"lat": attributes.get("lat"), "lon": attributes.get("lon")}
            self._is_heading = False
        elif name == "trk":
            self._tracks, self._is_heading = self._tracks + 1, True

    def _end(self, name: str) -> None:
        if (name := name.rpartition(":")[2]) in _FIELDS:
            self._point[_FIELDS[name]] = "".join(self._text).strip()
        elif name == "name" and self._is_heading:
            self.names.setdefault(self._tracks, "".join(self._text).strip())
        elif name in ("trkpt", "wpt", "rtept"):
            (self._track if name == "trkpt" else self._others).append(self._point)
            self._point = {}
