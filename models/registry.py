"""Finding a model by its name: one of the built-in ones, or `package.module:Class`."""

import pkgutil
import re
from collections.abc import Callable
from functools import partial

from roamcast.models.adaptive.model import Adaptive
from roamcast.models.amichi.framework import FRAMEWORKS, Framework, Markov
from roamcast.models.base import Model
from roamcast.models.baselines import Decayed, Frequent
from roamcast.models.errors import ModelError
from roamcast.models.host import ModelHost, blamed_on
from roamcast.models.settings import Settings

BUILT_IN: dict[str, Callable[[], Model]] = {
    "adaptive": Adaptive,
    "markov": Markov,
    **{name: partial(Framework, name) for name in FRAMEWORKS},
    "frequent": Frequent,
    "decayed": Decayed,
}


def make_model(name: str) -> Model:
    """Return a new instance of a built-in model, or of the class `package.module:Class`."""
    if name in BUILT_IN:
        return BUILT_IN[name]()
    if name.partition(":")[0].endswith(".py"):
        raise ModelError(f"name model {name} by its module and class, without .py")
    with blamed_on(f"cannot import model {name}"):
        found = pkgutil.resolve_name(name)
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise ModelError(f"model {name} must be a subclass of roamcast.Model")
    with blamed_on(f"cannot create model {name}"):
        return found()


def host_for(settings: Settings, model: Model | None = None) -> ModelHost:
    """Return a host for `model`, or for a new instance of the one that the settings name."""
    model = make_model(settings.model) if model is None else model
    # The name goes into forecasts' ids, and is the key of the model's stored state.
    if not (isinstance(model.name, str) and re.fullmatch(r"[\w.-]{1,64}", model.name)):
        raise ModelError(
            f"a model's name is up to 64 letters, digits, '.', '_' and '-', not {model.name!r}"
        )
    is_built_in = type(model).__module__.startswith("roamcast.")
    if model.name in (*BUILT_IN, "hgarn") and not is_built_in:
        raise ModelError(f"{model.name} is the name of a built-in model: give yours another")
    return ModelHost(model, settings)
