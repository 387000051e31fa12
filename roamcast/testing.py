"""`check_model`: the contract that every model must keep, as checks to run in your own tests."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

import polars as pl
from msgspec.structs import replace

from roamcast.models.base import Model, Prediction, Query
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.errors import ModelError
from roamcast.models.history.history import History
from roamcast.models.host import ModelHost
from roamcast.models.privacy import UserInCrowd, visible_places
from roamcast.models.registry import host_for, make_model
from roamcast.models.settings import Settings
from roamcast.models.units import HOUR_MS
from roamcast.replay import run_engine
from roamcast.simulation import simulate
from roamcast.stream.engine.announcer import QueryPlan
from roamcast.stream.engine.core import Engine
from roamcast.stream.messages.schema import Forecast, Trigger
from roamcast.traces import table

__all__ = ["check_model"]

_USERS, _DAYS = 30, 7
_SETTINGS = Settings()
_MakeHost = Callable[[], ModelHost]


def check_model(model: Callable[[], Model] | str) -> None:
    """Run a model on a simulated town, and raise AssertionError if it breaks the contract.

    `model` is the model's class, a function that makes a new instance, or a name that `--model`
    takes. A model keeps the contract if:

    1. it answers every query with a valid `Prediction`, from a user's first visit on;
    2. it offers each user only their own places and public ones;
    3. two instances give the same forecasts for the same events, however those are batched;
    4. `predict_one` changes nothing;
    5. `dump` and `load` carry all that it has learned, into a new instance or a used one;
    6. what `dump` returns does not name anyone's home, since erasing a user cannot reach that.

    >>> from roamcast import Model, Prediction
    >>> from roamcast.testing import check_model
    >>> class StaysPut(Model):
    ...     def predict_one(self, context, query):
    ...         return Prediction([(context.here, 1.0)])
    >>> check_model(StaysPut)
    """

    if not (isinstance(model, str) or callable(model)):
        raise TypeError("check_model makes several instances: pass the model's class, not one")

    def new_host() -> ModelHost:
        made = make_model(model) if isinstance(model, str) else model()
        _require(isinstance(made, Model), "a model must be a subclass of roamcast.Model")
        return host_for(_SETTINGS, made)

    try:
        host = _CheckingHost(new_host().model, _SETTINGS)
        expected = _forecasts(Engine(_SETTINGS, models=[host]), _events())
        _check_repeatable(new_host, expected)
        _check_predicting_changes_nothing(new_host, expected)
        _check_state_round_trips(new_host, expected)
        _require(
            not any(b"home-user-" in data for _, data in host.dump().values()),
            "dump holds the id of a user's home: return what is about one user from learn_one",
        )
    except ModelError as error:
        raise AssertionError(str(error)) from error


class _CheckingHost(ModelHost):
    """Checks each answer for the faults that the engine would mend in silence."""

    def predict(self, history: History, crowd: Crowd, query: Query) -> Prediction:
        prediction = super().predict(history, crowd, query)
        if not isinstance(prediction, Prediction):
            return prediction  # The engine reports this, and the faults that are passed over below.
        prediction = replace(prediction, places=list(prediction.places))
        audience = UserInCrowd(history, crowd)
        with suppress(TypeError, ValueError):
            spots = [spot for spot, _ in prediction.places]
            hidden = [
                spot
                for spot in spots
                if not visible_places([(spot, 0)], audience, 1, lambda _: None)
            ]
            _require(not hidden, f"predict_one offers {hidden[:1]}, which this user may not see")
            _require(len(set(spots)) == len(spots), "predict_one lists a place twice")
            _require(
                prediction.leave_ms is None or prediction.leave_ms[0] >= history.since_ms,
                "leave_ms is before the visit began: give times since the epoch, not durations",
            )
        return prediction


def _check_repeatable(new_host: _MakeHost, expected: list[Forecast]) -> None:
    engine = Engine(_SETTINGS, Crowd(), [new_host()])  # This one always counts the crowd.
    forecasts = [f for part in _events().iter_slices(97) for f in _forecasts(engine, part)]
    _require(
        forecasts == expected,
        "two instances gave different forecasts for the same events: seed any random numbers, "
        "read no clock, keep no state in the class, and set uses_crowd if you read the crowd",
    )


def _check_predicting_changes_nothing(new_host: _MakeHost, expected: list[Forecast]) -> None:
    host = new_host()

    def ask_more(
        user: str, visit: int, trigger: Trigger, time_ms: int
    ) -> Iterator[tuple[ModelHost, Query]]:
        yield host, Query(time_ms, start_ms=time_ms + HOUR_MS, n_places=1)
        yield host, Query(time_ms)

    plan: QueryPlan = ask_more
    forecasts = _forecasts(Engine(_SETTINGS, models=[host], plan=plan), _events())
    _require(
        forecasts[1::2] == expected,
        "asking for one forecast changed another: predict_one must change nothing",
    )


def _check_state_round_trips(new_host: _MakeHost, expected: list[Forecast]) -> None:
    """Move the state into another instance from time to time, as a restart or a rebalance does."""
    used = new_host()
    _forecasts(Engine(_SETTINGS, models=[used]), _events())
    engine, forecasts = Engine(_SETTINGS, models=[new_host()]), []
    for number, part in enumerate(_events().iter_slices(len(_events()) // 4)):
        successor = used if number == 1 else new_host()
        successor.load(engine.models[0].dump())
        engine.models = [successor]
        forecasts += _forecasts(engine, part)
    _require(
        forecasts == expected,
        "a restart changed the forecasts: dump must return all that the model has learned, and "
        "load must replace all of it",
    )


def _forecasts(engine: Engine, events: pl.DataFrame) -> list[Forecast]:
    return [forecast for output in run_engine(engine, events) for forecast in output.forecasts]


@cache
def _events() -> pl.DataFrame:
    """Return a week of a small town, in which half the people report when they leave, too."""
    traces = map(simulate.stays_of, simulate.lives(_USERS, _DAYS, seed=0))
    mixed = [stays.drop("until") if i % 2 else stays for i, stays in enumerate(traces)]
    events = table.in_time_order(pl.concat(mixed, how="diagonal"))
    # So few people would make no place public in a week, so they all go to a market now and then.
    at_market = pl.int_range(pl.len()).over("user") % 9 == 2
    market = {"place": "market", "lat": events["lat"].mean(), "lon": events["lon"].mean()}
    return events.with_columns(
        pl.when(at_market).then(pl.lit(value)).otherwise(name).alias(name)
        for name, value in market.items()
    )


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)
