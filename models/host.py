"""The engine's side of the model interface: calling a model, and keeping its state."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from roamcast.models.base import Model, Prediction, Query
from roamcast.models.context import Context
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.errors import ModelError, RoamcastError
from roamcast.models.history.arrival import Arrival
from roamcast.models.history.history import History, ModelState
from roamcast.models.settings import Settings

MAX_USER_STATE_BYTES = 4096  # With a full history, a user's state then stays under 64 kB.
_NOT_MODELS = sys.stdlib_module_names | {"roamcast"}


class ModelHost:
    """Runs one model with some settings. Whatever the model raises becomes a `ModelError`.

    Attributes:
        has_learned: Whether the model may have changed since it was last dumped or loaded.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.name, self._settings = model, model.name, settings
        self.has_learned = False
        self._learns = type(model).learn_one is not Model.learn_one
        self._no_state = model.state_version, b""
        self._initial_state, self._is_initial = self.dump(), True

    def predict(self, history: History, crowd: Crowd, query: Query) -> Prediction:
        """Return the model's answer, to which the privacy rule has not been applied yet."""
        context = self._context(history, crowd)
        try:
            return self.model.predict_one(context, query)
        except Exception as error:
            raise failure(f"model {self.name} failed in predict_one", error) from error

    def learn(self, history: History, crowd: Crowd, arrival: Arrival) -> None:
        """Teach the model a move, and put the user state that it returns into the history."""
        if not self._learns:
            return
        context, self.has_learned, self._is_initial = self._context(history, crowd), True, False
        try:
            user_state = self.model.learn_one(context, arrival)
        except Exception as error:
            raise failure(f"model {self.name} failed in learn_one", error) from error
        if user_state is not None:
            if not isinstance(user_state, bytes) or len(user_state) > MAX_USER_STATE_BYTES:
                raise ModelError(
                    f"learn_one of model {self.name} must return None or up to "
                    f"{MAX_USER_STATE_BYTES:,} bytes"
                )
            history.model_states[self.name] = self.model.state_version, user_state

    def dump(self) -> dict[str, ModelState]:
        """Return what the model has learned across users, by its name, if it defines `dump`."""
        if type(self.model).dump is Model.dump:
            return {}
        with blamed_on(f"model {self.name} failed in dump"):
            data = self.model.dump()
        if not isinstance(data, bytes):
            raise ModelError(f"dump of model {self.name} must return bytes")
        self.has_learned = False
        return {self.name: (self.model.state_version, data)}

    def load(self, states: Mapping[str, ModelState]) -> None:
        """Give the model its entry among stored states, or else the state that it started with."""
        stored = states.get(self.name)
        if state := stored or (None if self._is_initial else self._initial_state.get(self.name)):
            version, data = state
            self._refuse_later(version)
            self._is_initial = False
            with blamed_on(f"model {self.name} failed in load"):
                self.model.load(data, version)
        self.has_learned, self._is_initial = False, not stored

    def _context(self, history: History, crowd: Crowd) -> Context:
        state = history.model_states.get(self.name)
        if state:
            self._refuse_later(state[0])
        return Context(history, crowd, self._settings, *state or self._no_state)

    def _refuse_later(self, version: int) -> None:
        if version > self.model.state_version:
            raise ModelError(
                f"the stored state of model {self.name} has version {version}, and this code reads "
                f"up to version {self.model.state_version}: upgrade the model"
            )


def failure(what: str, error: Exception) -> ModelError:
    """Return a one-line error that says what failed, why, and where in the model's own code."""
    theirs = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_MODELS
    ]
    why = " ".join(f"{type(error).__name__}: {error}".split())
    return ModelError(f"{what}: {why}{''.join(theirs[:1])}")


@contextmanager
def blamed_on(what: str) -> Iterator[None]:
    """Turn an exception of a model's code into a `ModelError` that begins with `what`."""
    try:
        yield
    except RoamcastError:
        raise
    except Exception as error:
        raise failure(what, error) from error
