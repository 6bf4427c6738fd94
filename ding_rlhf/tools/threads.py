"""Runs a user's tools and envs on threads, where they cannot hold up sampling, a timeout or the process's exit."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from ding_rlhf.errors import describe
from ding_rlhf.net.event_loop import event_loop
from ding_rlhf.processes.reaper import kill_recent_children_at_exit
from ding_rlhf.processes.threads import raise_in_thread, run_into
from ding_rlhf.user_code import raised_at

_Result = TypeVar("_Result")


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
