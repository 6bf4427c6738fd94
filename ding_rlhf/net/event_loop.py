"""Event loops on background threads, through which synchronous code runs coroutines."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")


@functools.cache
def event_loop(name: str = "async work") -> asyncio.AbstractEventLoop:
    """Return the event loop of this name, which runs on a daemon thread until the process ends.

    Clients can stay bound to it between calls, and it does not clash with a notebook's own loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop


def run_in_background(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a coroutine on the default background loop, and block until it returns. Ctrl-C cancels it."""
    future = asyncio.run_coroutine_threadsafe(work, event_loop())
    try:
        return future.result()
    finally:
        future.cancel()
