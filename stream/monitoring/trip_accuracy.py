"""Live accuracy of the forecasts on the way, which is kept apart from that on arrival.

Each trip counts once, by the latest forecast that it had half way through its time.
"""

from collections import OrderedDict
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from river import metrics, stats, utils

from roamcast.stream.messages.schema import Enroute

WINDOW_TRIPS = 1000
MAX_USERS = 20_000  # The forecasts of this many users are remembered until their trips end.
MAX_FORECASTS = 256  # A user's oldest forecasts are dropped beyond this many.
# A forecast is remembered only if its trip has lasted this many times as long as at the last one.
SPACING = 1.05


class _Guess(NamedTuple):
    """What a forecast said of its first place. Times are in epoch seconds."""

    left_s: float
    time_s: float
    place: int  # A hash of the place's id.
    eta_s: float


class TripScore:
    """Scores the latest trips by their first `place`, and the `miss_s` of its time of arrival."""

    def __init__(self) -> None:
        self.trips = 0
        self.place: Any = utils.Rolling(metrics.Accuracy, window_size=WINDOW_TRIPS)
        # This is the median, over the trips whose first place was right.
        self.miss_s = stats.RollingQuantile(0.5, WINDOW_TRIPS)
        self._awaited: OrderedDict[int, list[_Guess]] = OrderedDict()

    def note(self, forecasts: Iterable[Enroute]) -> None:
        """Remember forecasts until their trips end."""
        for f in forecasts:
            guesses = self._awaited.pop(hash(f.user), [])
            top, left_s, time_s = f.places[0], f.origin.left.timestamp(), f.time.timestamp()
            if not guesses or time_s - left_s >= SPACING * (guesses[-1].time_s - left_s):
                guesses.append(_Guess(left_s, time_s, hash(top.place), top.eta.p50.timestamp()))
            self._awaited[hash(f.user)] = guesses[-MAX_FORECASTS:]
            if len(self._awaited) > MAX_USERS:
                self._awaited.popitem(last=False)

    def end(self, user: str, place: str, since: datetime) -> None:
        """Score the trip that led to a visit, if it had a forecast by half way."""
        guesses, end_s = self._awaited.pop(hash(user), []), since.timestamp()
        if later := [each for each in guesses if each.left_s > end_s]:
            self._awaited[hash(user)] = later
        left_s = max((each.left_s for each in guesses if each.left_s <= end_s), default=0)
        if in_time := [e for e in guesses if e.left_s == left_s and 2 * e.time_s <= left_s + end_s]:
            self.trips += 1
            self.place.update(True, hit := in_time[-1].place == hash(place))
            if hit:
                self.miss_s.update(abs(in_time[-1].eta_s - end_s))

    def forget(self, user: str) -> None:
        """Drop the user's forecasts that await their outcome."""
        self._awaited.pop(hash(user), None)
