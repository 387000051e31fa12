"""Decorators that compile a function with Numba, and casts for use in such functions."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])


# Casts for compiled code, where a bare number is a double, or a type of its own.
f32 = cast(Callable[[Any], float], np.float32)
i64 = cast(Callable[[Any], int], np.int64)


@cache
def _digest_of_sources() -> bytes:
    """Return a digest of every module in this package, which compiled code anywhere may call."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _compiler(function: Function, **options: Any) -> Function:
    # Unless `fastmath` is stated, a function takes that of whichever caller compiles it first.
    options = {"error_model": "numpy", "fastmath": False, "no_cfunc_wrapper": True} | options
    dispatcher = numba.njit(**options)(function)
    with suppress(RuntimeError):  # no folder can be written, so each process compiles for itself
        dispatcher.enable_caching()
        # Numba checks only the function's own file, although it compiles in others' code too.
        index = dispatcher._cache._cache_file
        index._source_stamp = index._source_stamp, _digest_of_sources()
    return cast(Function, dispatcher)


def jit(function: Function) -> Function:
    """Compile on first use, and keep the machine code on disk for the next process."""
    return _compiler(function)


def jit_inline(function: Function) -> Function:
    """Compile into each compiled caller: for helpers that cost less than a call would."""
    return _compiler(function, forceinline=True)


def jit_inline_ir(function: Function) -> Function:
    """Compile only as part of each caller: for glue, as each level compiles all below it again."""
    return _compiler(function, inline="always")


def jit_fastmath(function: Function) -> Function:
    """Compile, and let sums be reordered: for estimates, where the last bit means nothing."""
    return _compiler(function, fastmath={"reassoc", "contract", "nsz", "arcp"})


class _Announcer(event.Listener):
    """Says why the first run waits."""

    has_spoken = False

    def on_start(self, compiling: Any) -> None:
        module = compiling.data["dispatcher"].py_func.__module__
        if (
            module.startswith(("roamcast.models.tracking", "roamcast.models.adaptive"))
            and not self.has_spoken
        ):
            self.has_spoken = True
            logging.getLogger("roamcast").warning(
                "Compiling the models for this machine, which takes half a minute. "
                "Later runs start at once, if the code can be kept (NUMBA_CACHE_DIR)."
            )

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
