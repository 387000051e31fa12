"""This module reads GPX files."""

from collections.abc import Iterator
from xml.parsers import expat

import polars as pl

from roamcast.models.errors import RoamcastError
from roamcast.traces.formats.raw import LINE, Record, tables_of
from roamcast.traces.hints import Hints
from roamcast.traces.sources import Source

_FIELDS = {"time": "time", "accuracy": "accuracy_m", "hAcc": "accuracy_m"}


def read(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield a file's track points, or if it has none, its waypoints and route points with a time.

    Raises `RoamcastError` if the XML is malformed or cut short.
    """
    return tables_of(_Points(source))


class _Points:
    """Iterates over the points of a GPX file as records, parsing the XML piece by piece."""

    def __init__(self, source: Source) -> None:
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
                if has_track:
                    self._others.clear()
            self._parser.Parse("", True)
        except expat.ExpatError as error:
            raise RoamcastError(f"{self._source} is not whole GPX: {error}") from None
        yield from () if has_track else (point for point in self._others if "time" in point)

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._text.clear()
        if (name := name.rpartition(":")[2]) in ("trkpt", "wpt", "rtept"):
            self._point = {LINE: self._parser.CurrentLineNumber, "user": self._source.user}
            self._point |= {"lat": attributes.get("lat"), "lon": attributes.get("lon")}

    def _end(self, name: str) -> None:
        if (name := name.rpartition(":")[2]) in _FIELDS:
            self._point[_FIELDS[name]] = "".join(self._text).strip()
        elif name in ("trkpt", "wpt", "rtept"):
            (self._track if name == "trkpt" else self._others).append(self._point)
            self._point = {}
