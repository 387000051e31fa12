"""What every model answers, and how it is asked."""

from typing import NamedTuple, TypedDict

from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history.history import Arrival, History
from roamcast.models.jit import jit_inline
from roamcast.models.tables import Array

TOP_PLACES = 10


@jit_inline
def published(p: float) -> float:
    """A probability to four decimals, rounded down so that a list never sums to more than 1."""
    return int(p * 10_000 + 1e-9) / 10_000


class Query(NamedTuple):
    """When a forecast is made, and what else is known by then."""

    time_ms: int
    start_ms: int = 0  # of the next visit, if that is given
    places: int = TOP_PLACES  # how many to rank


class Candidate(TypedDict):
    place: str
    lat: float
    lon: float
    p: float
    new: bool


class Zone(TypedDict):
    lat: float
    lon: float
    side_m: int
    p: float | None


class Activity(TypedDict):
    category: str
    p: float


class Prediction(NamedTuple):
    """None stands for what the model does not estimate."""

    explore: bool
    places: list[Candidate]
    zone: Zone | None = None
    p_explore: float | None = None
    leave_ms: tuple[int, int, int] | None = None  # the 10th, 50th and 90th percentile
    activity: Activity | None = None


def own_places(history: History, rows: Array, p: Array) -> list[Candidate]:
    spots = map(history.spots.__getitem__, rows.tolist())
    return [
        {"place": name, "lat": lat, "lon": lon, "p": p, "new": False}
        for (name, lat, lon), p in zip(spots, p.tolist(), strict=True)
    ]


class Model:
    """`predict` must change nothing. Only a model that has weights needs `learn`."""

    name: str
    uses_crowd = False

    def predict(self, history: History, crowd: Crowd, query: Query) -> Prediction:
        raise NotImplementedError

    def learn(self, history: History, crowd: Crowd, visit: Arrival) -> None:
        """Learn from a move that neither the history nor the crowd has counted yet."""
