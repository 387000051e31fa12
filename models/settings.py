"""The settings that decide what is forecast, and the checks on them.

This module imports nothing heavy, so that the command line starts quickly.
"""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from roamcast.models.errors import RoamcastError

if TYPE_CHECKING:
    from roamcast.models.geo.places import NamedPlaces
    from roamcast.models.history.labels import Labels

ModelName = Literal["adaptive", "markov", "stmp-psp", "stmp-jsp", "ieip-psp", "ieip-jsp"]
VisitRule = Literal["stays", "cells"]
type Labeller = Callable[[str], str | None]
ZONE_SIDES_M = (800, 1000, 2000, 4000)


@dataclass(frozen=True)
class Settings:
    """Holds the options that decide what a visit is and how the next one is forecast.

    Each field matches the command-line option of the same name. Raises RoamcastError if a value is
    not allowed.
    """

    model: str = "adaptive"  # A `ModelName`, or the path of a class as `package.module:Class`.
    visits: VisitRule = "stays"  # Whether a visit is a stay, or each change of grid cell.
    radius_m: float = 150.0  # How far the fixes of a stay may be from its centre.
    dwell_s: float = 600.0  # How long a user must remain within the radius to make a stay.
    zone_m: int = 1000  # The side of the zone that a forecast gives for an exploration.
    # A user whose share of explorations is no higher than this is always forecast to return.
    explore_threshold: float = 0.0
    places: NamedPlaces | None = None  # The named places, which take precedence over grid cells.

    def __post_init__(self) -> None:
        if self.model not in get_args(ModelName) and not is_class_path(self.model):
            built_in = ", ".join(get_args(ModelName))
            raise self._refusal("model", f"one of {built_in}, or package.module:Class")
        for name, choices in (("visits", get_args(VisitRule)), ("zone_m", ZONE_SIDES_M)):
            if getattr(self, name) not in choices:
                raise self._refusal(name, f"one of {', '.join(map(str, choices))}")
        for name, low, high in (
            ("radius_m", 10, 500),
            ("dwell_s", 1, 86_400),
            ("explore_threshold", 0, 1),
        ):
            if not low <= getattr(self, name) <= high:
                raise self._refusal(name, f"between {low} and {high}")
        if self.places and self.visits == "cells":
            raise RoamcastError(
                "--places names stays, and --visits cells finds none: leave one of them out"
            )

    @property
    def options(self) -> dict[str, str | float]:
        """Every setting except the named places, as plain data."""
        return {name: value for name, value in vars(self).items() if name != "places"}

    @property
    def visit_rule(self) -> str:
        """The options that define a visit. Stored state and trained models are bound to them."""
        if self.visits == "cells":
            return "--visits cells"
        return f"--visits stays --radius-m {self.radius_m:g} --dwell-s {self.dwell_s:g}"

    @property
    def areas_checksum(self) -> int:
        """A number that changes with the named places, and is 0 if there are none."""
        return self.places.checksum if self.places else 0

    def is_named(self, place: str) -> bool:
        """Tell whether an id is that of one of the named places."""
        return bool(self.places and place in self.places.by_name)

    def labeller(self, labels: Labels) -> Labeller:
        """Return a function that gives the label of one of a user's places, if it has one.

        The user's own name for a place comes first, then that of `--places`, then home or work.
        """
        if not self.places:
            return labels.shown.get
        named = self.places.by_name
        return lambda at: at if at in named and at not in labels.given else labels.shown.get(at)

    def _refusal(self, name: str, allowed: str) -> RoamcastError:
        option = name.replace("_", "-")
        return RoamcastError(f"--{option} must be {allowed}, not {getattr(self, name)}")


def is_class_path(model: object) -> bool:
    """Tell whether a model is named as `package.module:Class`, and so is a user's own."""
    return isinstance(model, str) and bool(re.fullmatch(r"[\w.]+:[\w.<>]+", model))


def inherited_options(
    stored: Mapping[str, Any], given: Container[str], holder: object
) -> dict[str, Any]:
    """Return the options that a state file was last used with, except those that are given now.

    A stored class path is refused, since importing it would run code that a file has chosen.
    """
    inherited = {name: value for name, value in stored.items() if name not in given}
    if is_class_path(model := inherited.get("model")):
        raise RoamcastError(
            f"{holder} was last used with the model {model}, and roamcast imports no code that a "
            "file names: give that model again as --model, or another"
        )
    return inherited


def check_namespace(namespace: str) -> None:
    """Raise RoamcastError unless a namespace is safe to use in Redis keys and Kafka names."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}", namespace):
        raise RoamcastError("--namespace may hold only letters, digits, '.', '_' and '-'")
