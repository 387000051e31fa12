"""Decorators that compile a function with Numba, and casts for use in such functions."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core import event
from numba.extending import register_jitable

# Compiled code needs these casts. Numba takes a bare float for a double, and gives an integer
# constant a type of its own, for which it would compile the called function again.
f32 = cast(Callable[[Any], float], np.float32)
i64 = cast(Callable[[Any], int], np.int64)
# With `fastmath`, the order of a sum would depend on whether the code came from the cache.
_OPTIONS = {"error_model": "numpy", "fastmath": False, "no_cfunc_wrapper": True}
_SLOW_TO_COMPILE = tuple(
    f"roamcast.models.{name}" for name in ("tracking", "adaptive", "enroute", "outlook")
)


@cache
def _digest_of_sources() -> bytes:
    """Return a digest of every module in this package, which compiled code anywhere may call."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in paths)).digest()


def jit[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function on first use, and keep the machine code on disk for the next process."""
    dispatcher = numba.njit(**_OPTIONS, _nrt=True)(function)
    # Numba raises this if no folder can be written. Each process then compiles for itself.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
        # Numba checks only the function's own file for changes, yet includes code from other files.
        index = dispatcher._cache._cache_file
        index._source_stamp = index._source_stamp, _digest_of_sources()
    return cast(Function, dispatcher)


def jit_inner[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function for compiled callers only, which takes less time than `jit` does.

    A Python caller runs it as plain Python.
    """
    return cast(Function, register_jitable(**_OPTIONS, _nrt=True)(function))


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small helper into each compiled caller. A Python caller runs it as plain Python.

    It must not create or return an array, because reference counting is turned off for speed.
    """
    return cast(Function, register_jitable(**_OPTIONS, _nrt=False, forceinline=True)(function))


def jit_inline_ir[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function only as part of each caller, for code that mostly calls other code.

    This saves compile time, since each separately compiled level compiles all below it again.
    """
    return cast(Function, numba.njit(inline="always")(function))


class _Announcer(event.Listener):
    """Logs once that the models are being compiled, to explain why the first run is slow."""

    has_spoken = False

    def on_start(self, compiling: Any) -> None:
        module = compiling.data["dispatcher"].py_func.__module__
        if module.startswith(_SLOW_TO_COMPILE) and not self.has_spoken:
            self.has_spoken = True
            logging.getLogger("roamcast").warning(
                "Compiling the models for this machine, which takes half a minute. "
                "Later runs start at once, if the code can be kept (NUMBA_CACHE_DIR)."
            )

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
