"""A streaming next-place predictor. What is named here is the Python API, loaded on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from roamcast.clients import Publisher, subscribe
    from roamcast.forecaster import Forecaster
    from roamcast.models.errors import RoamcastError
    from roamcast.stream.messages.schema import Event, Forecast

__all__ = ["Event", "Forecast", "Forecaster", "Publisher", "RoamcastError", "subscribe"]

_MODULES = {
    "Event": "stream.messages.schema",
    "Forecast": "stream.messages.schema",
    "Forecaster": "forecaster",
    "Publisher": "clients",
    "RoamcastError": "models.errors",
    "subscribe": "clients",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'roamcast' has no attribute {name!r}")
        return getattr(import_module(f"roamcast.{_MODULES[name]}"), name)
