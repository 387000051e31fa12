"""Groups of options that are declared once and handed to a command as one value."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple


class Group(NamedTuple):
    """Marks a command's parameter as a group of options, as in `Annotated[Type, Group(make)]`.

    Each parameter of `make` becomes an option, and the command receives what `make` returns. A
    parameter of `make` may itself be a group.
    """

    make: Callable[..., Any]


def ungrouped(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a command so that it has one parameter for each option, as Typer requires.

    The wrapper builds each group's value from its options, and then calls the command.
    """
    groups: dict[str, Callable[..., Any]] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        (about, *_) = getattr(parameter.annotation, "__metadata__", [None])
        if isinstance(about, Group):
            groups[name] = ungrouped(about.make)
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(command, updated=())
    def call(**given: Any) -> Any:
        for name, make in groups.items():
            given[name] = make(**{n: given.pop(n) for n in inspect.signature(make).parameters})
        return command(**given)

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
