"""The interface that every model implements: `Model`, and the types of its answers."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from roamcast.models.context import Context
from roamcast.models.history.arrival import Arrival
from roamcast.models.history.history import PlainSpot
from roamcast.models.jit import jit_inline
from roamcast.models.tables import Array

TOP_PLACES = 10

type Lat = Annotated[float, msgspec.Meta(ge=-90, le=90)]
type Lon = Annotated[float, msgspec.Meta(ge=-180, le=180)]
type Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
# A built-in model names a place of the user's own by its row, which saves looking it up.
type Candidate = PlainSpot | int


class Place(msgspec.Struct, frozen=True, gc=False):
    """A place that may be next, with its probability `p`. It is `new` if the user never went.

    `label` is `home`, `work` or the name that the place was given, if it has one of those.
    """

    place: str
    lat: Lat
    lon: Lon
    p: Probability
    new: bool
    label: str | None = None


class Zone(msgspec.Struct, frozen=True, gc=False):
    """A square, given by its centre and its side.

    `p` is the probability that the next place is in the square, if the user explores.
    """

    lat: Lat
    lon: Lon
    side_m: int
    p: Probability | None


class Activity(msgspec.Struct, frozen=True, gc=False):
    """The likeliest category of the next visit, with its probability `p`."""

    category: str
    p: Probability


class Query(msgspec.Struct, frozen=True, gc=False):
    """Says when a forecast is made, and how many places it should rank.

    `start_ms` is 0, unless the caller asks where the user would go if the next visit began at
    that time. Times are milliseconds since the epoch.
    """

    time_ms: int
    start_ms: int = 0
    n_places: int = TOP_PLACES


class Prediction(msgspec.Struct, frozen=True):
    """A model's answer about one user's next move. A model leaves out what it does not estimate.

    `places` pairs each candidate with its probability, likeliest first. `explore` says whether
    the next place will be new to the user, and `p_explore` is the probability of that. `zone` is
    where a new place would be. `leave_ms` holds the 10th, 50th and 90th percentile of the time at
    which the current visit will end.
    """

    places: Sequence[tuple[Candidate, float]]
    explore: bool = False
    p_explore: float | None = None
    zone: Zone | None = None
    leave_ms: tuple[int, int, int] | None = None
    activity: Activity | None = None


class Model:
    """The base class of every forecasting model. A subclass must be callable with no arguments.

    Only `predict_one` is required. This model expects the user to go wherever they go most:

    >>> from roamcast import Forecaster, Model, Prediction
    >>> class Favourite(Model):
    ...     def predict_one(self, context, query):
    ...         places = context.places()
    ...         total = sum(places.values())
    ...         return Prediction([(spot, visits / total) for spot, visits in places.items()])
    >>> forecaster = Forecaster(Favourite())
    >>> for hour, place in enumerate(["depot", "shop", "depot", "depot"]):
    ...     time = f"2024-05-01T{hour:02}:00Z"
    ...     event = {"user": "van-7", "time": time, "lat": 45.76, "lon": 4.84, "place": place}
    ...     (forecast,) = forecaster.learn_one(event)
    >>> forecast.model, forecast.places[0].place, forecast.places[0].p
    ('Favourite', 'depot', 0.75)

    Attributes:
        name: The name in the model's forecasts, and the key of its stored state. It defaults to
            the name of the class.
        state_version: The version of the bytes that `dump` and `learn_one` return. Raise it when
            their layout changes. State of a later version than this is refused.
        uses_crowd: Whether the model reads the crowd. If not, a replay skips counting it.
        shares_positions: Whether anything that the model learns from one user could put their
            position into another's forecast. If so, its zones are moved onto a fixed grid.
    """

    name = "Model"
    state_version = 1
    uses_crowd = True
    shares_positions = True

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):  # An inherited name would share its parent's stored state.
            cls.name = cls.__name__

    def predict_one(self, context: Context, query: Query) -> Prediction:
        """Forecast the next move of the user whom `context` describes, and change nothing."""
        raise NotImplementedError("a model must define predict_one")

    def learn_one(self, context: Context, arrival: Arrival) -> bytes | None:
        """Learn that the user moved from `context.here` to `arrival`.

        `context` does not include the arrival yet. Return up to 4,096 bytes to have them stored
        with this user, in place of `context.user_state`, or None to leave that as it is.
        """
        return None

    def dump(self) -> bytes:
        """Return all that the model has learned across users, to be stored."""
        return b""

    def load(self, data: bytes, version: int) -> None:
        """Replace what the model has learned with what `dump` returned at that `state_version`."""


@jit_inline
def round_down(p: float) -> float:
    """Round a probability down to four decimals, so that a list never sums to more than 1."""
    return int(p * 10_000 + 1e-9) / 10_000


def paired(rows: Array, p: Array) -> list[tuple[int, float]]:
    """Pair rows of the user's places with their probabilities, as a `Prediction` lists them."""
    return list(zip(rows.tolist(), p.tolist(), strict=True))
