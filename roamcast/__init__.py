"""roamcast is a streaming next-place predictor. The names in `__all__` are its Python API.

Each is imported when it is first used, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from roamcast.clients import Publisher, subscribe
    from roamcast.forecaster import Forecaster
    from roamcast.models.base import Activity, Model, Prediction, Query, Zone
    from roamcast.models.context import Context, PastVisit, Spot
    from roamcast.models.errors import ModelError, RoamcastError
    from roamcast.models.history.arrival import Arrival
    from roamcast.stream.messages.schema import Enroute, Event, Forecast

__all__ = [
    "Activity",
    "Arrival",
    "Context",
    "Enroute",
    "Event",
    "Forecast",
    "Forecaster",
    "Model",
    "ModelError",
    "PastVisit",
    "Prediction",
    "Publisher",
    "Query",
    "RoamcastError",
    "Spot",
    "Zone",
    "subscribe",
]

_NAMES_BY_MODULE = {
    "clients": ("Publisher", "subscribe"),
    "forecaster": ("Forecaster",),
    "models.base": ("Activity", "Model", "Prediction", "Query", "Zone"),
    "models.context": ("Context", "PastVisit", "Spot"),
    "models.errors": ("ModelError", "RoamcastError"),
    "models.history.arrival": ("Arrival",),
    "stream.messages.schema": ("Enroute", "Event", "Forecast"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"roamcast.{module}"), name)
        raise AttributeError(f"module 'roamcast' has no attribute {name!r}")
