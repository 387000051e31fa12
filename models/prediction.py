"""What every model answers, and how it is asked."""

from typing import TYPE_CHECKING, NamedTuple, Protocol, TypedDict

from roamcast.models.arrays import inlined

if TYPE_CHECKING:
    from roamcast.models.crowd import Crowd
    from roamcast.models.history import History

TOP_PLACES = 10


@inlined
def published(p: float) -> float:
    """A probability to four decimals, rounded down so that a list never sums to more than 1."""
    return int(p * 10_000 + 1e-9) / 10_000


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


class Prediction(NamedTuple):
    """None stands for what the model does not estimate."""

    explore: bool
    places: list[Candidate]
    zone: Zone | None = None
    p_explore: float | None = None
    leave_ms: tuple[int, int, int] | None = None  # the 10th, 50th and 90th percentile


class Model(Protocol):
    name: str
    uses_crowd: bool

    def predict(self, history: "History", crowd: "Crowd", time_ms: int) -> Prediction:
        """The user's next move, as seen at `time_ms`. It changes nothing."""
