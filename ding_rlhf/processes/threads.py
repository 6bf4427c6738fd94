"""Threads and event loops in the background: for our own coroutines, and for a user's code, which may hang.

A user's tools and envs keep state in this process. On threads they cannot hold up sampling, a timeout or the exit.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import functools
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ding_rlhf.errors import describe
from ding_rlhf.processes.reaper import kill_recent_children_at_exit
from ding_rlhf.user_code import raised_at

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


class DaemonExecutor(ThreadPoolExecutor):
    """Runs each call on a new daemon thread. At exit, Python would wait for a hung call on an ordinary pool."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        threading.Thread(target=run_into, args=(future, lambda: function(*args, **kwargs)), daemon=True).start()
        return future


def run_into(future: Future[Any], function: Callable[[], Any]) -> None:
    """Call `function`, unless `future` is cancelled, and put its result or exception in `future`."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def raise_in_thread(thread_id: int, exception: type[BaseException]) -> None:
    """Raise `exception` in another thread, at its next line of Python.

    Only CPython's C API can do this: the standard library and pebble both leave a timed-out thread running. One that
    is left in an endless loop takes the GIL from the others, and made a loop of short C calls 4 times as slow.
    """
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(exception))


class UserCodeError(Exception):
    """Wraps whatever the user's code raised, so that its own SystemExit or TimeoutError is not taken for ours."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(describe(error))
        self.place = raised_at(error)  # the user's line, as " (at file.py, line 3)"


def on_episode_loop(work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
    """Schedule `work` on the event loop that drives episodes and talks to MCP servers. No user's code runs there."""
    return asyncio.run_coroutine_threadsafe(work, event_loop("episodes"))


class UserCodeRunner:
    """Calls plain functions on one thread of its own, and async ones on an event loop that all runners share."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="user code", daemon=True)

    async def call(self, function: Callable[[], Any], timeout: float) -> Any:
        """Return `function()`, awaited if need be. Raise UserCodeError, or TimeoutError, which ends this runner."""
        job: Future[Any] = Future()
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put((job, lambda: _call(function)))
        began = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                result = await asyncio.wrap_future(job)
                if not inspect.isawaitable(result):
                    return result
                awaited = asyncio.run_coroutine_threadsafe(_await(result), event_loop("user code"))
                return await asyncio.wrap_future(awaited)
        except (TimeoutError, asyncio.CancelledError):
            if job.running():
                raise_in_thread(self._thread.ident or 0, SystemExit)
            kill_recent_children_at_exit(time.monotonic() - began)
            raise

    def close(self) -> None:
        """Let the thread end once its present call has returned."""
        self._jobs.put(None)

    def _serve(self) -> None:
        with contextlib.suppress(SystemExit):
            for job, function in iter(self._jobs.get, None):
                run_into(job, function)


def _call(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except BaseException as error:
        raise UserCodeError(error) from error


async def _await(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except BaseException as error:
        task = asyncio.current_task()
        if task is not None and task.cancelling():  # our own timeout
            raise
        raise UserCodeError(error) from error
