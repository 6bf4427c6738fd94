"""Async work, called from code that is not."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")


@functools.cache
def event_loop(name: str = "async work") -> asyncio.AbstractEventLoop:
    """A lasting loop on its own thread: a client may stay bound to it, and a notebook's loop is not in the way."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop


def run_in_background(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Wait for `work` on that loop. An interrupt cancels it."""
    future = asyncio.run_coroutine_threadsafe(work, event_loop())
    try:
        return future.result()
    finally:
        future.cancel()
