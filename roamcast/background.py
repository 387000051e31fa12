"""This module lets synchronous or busy callers run asynchronous code on another thread."""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Self

import uvloop


class Background:
    """Runs an event loop on its own thread, from its creation to the end of its `with` block."""

    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if not sys.is_finalizing():  # At interpreter shutdown, the thread is already gone.
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def wait_for[Result](self, work: Awaitable[Result]) -> Result:
        """Run `work` on the loop, block until it ends, and return its result or raise its error.

        If the caller is interrupted, the work is cancelled and given five seconds to finish.
        """
        done = threading.Event()

        async def run() -> Result:
            try:
                return await work
            finally:
                done.set()

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        finally:  # If the caller was interrupted, the work is still running.
            future.cancel()
            done.wait(5)

    @contextmanager
    def entered[Result](self, context: AbstractAsyncContextManager[Result]) -> Iterator[Result]:
        """Enter an asynchronous context manager on the loop, for the length of a `with` block.

        An exception in the block is not passed to `context`, which exits as if all went well.
        """
        value = self.wait_for(context.__aenter__())
        try:
            yield value
        finally:
            if not sys.is_finalizing():
                self.wait_for(context.__aexit__(None, None, None))
