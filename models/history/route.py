"""A user's memory of routes: the latest waypoints of their trips, in the order of time.

A waypoint belongs to the trip between the two visits that its time lies between. So the memory
follows every amendment of the visits by itself, and what no trip holds any longer is ignored.
A short round trip leaves no visit, since the stay resumes, so a row of its own marks its end.
"""

import numpy as np

from roamcast.models.tables import Table

KEPT_WAYPOINTS = 960
SPARE_WAYPOINTS = 64  # Old waypoints are dropped this many at a time.
# Positions are in millionths of a degree, which takes half the room of floats.
MICRO = 1_000_000
ROUTE_POINT = np.dtype([("time_ms", "i8"), ("lat", "i4"), ("lon", "i4"), ("ends_round_trip", "?")])


class Route(Table):
    """A table of `ROUTE_POINT` rows."""

    __slots__ = ()

    def add(self, time_ms: int, lat: float, lon: float, ends_round_trip: bool) -> None:
        """Add the latest waypoint."""
        self.append((time_ms, round(lat * MICRO), round(lon * MICRO), ends_round_trip))

    def trim(self, room: float) -> None:
        """Drop the oldest waypoints, if the table is full. `room` is the share that it may use."""
        if len(self.rows) >= (kept := int(room * KEPT_WAYPOINTS)) + SPARE_WAYPOINTS:
            super().__init__(self.rows[-kept:].copy())

    def forget_from(self, time_ms: int) -> None:
        """Drop the waypoints from a time on."""
        if len(self.rows):
            self.rows = self.rows[: self.rows["time_ms"].searchsorted(time_ms)]

    def latest(self) -> tuple[int, float, float]:
        """Return the time, latitude and longitude of the latest waypoint, or zeros if none."""
        time_ms, lat, lon, _ = self.rows.item(-1) if len(self.rows) else (0, 0, 0, False)
        return time_ms, lat / MICRO, lon / MICRO
