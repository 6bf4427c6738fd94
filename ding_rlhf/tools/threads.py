"""A user's code, run where it can hold up neither sampling, nor a deadline, nor the end of the process."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from ding_rlhf.errors import describe
from ding_rlhf.net.event_loop import event_loop
from ding_rlhf.tools.strays import end_at_exit
from ding_rlhf.user_code import raised_at

_Result = TypeVar("_Result")


class UserCodeError(Exception):
    """Whatever the user's code raised, be it SystemExit or a TimeoutError of its own."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(describe(error))
        self.place = raised_at(error)


def on_episode_loop(work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
    """Runs on the loop that keeps the deadlines and talks to servers. No tool runs there."""
    return asyncio.run_coroutine_threadsafe(work, event_loop("episodes"))


class UserCodeRunner:
    """Calls plain functions on one thread of its own, and async ones on a loop that all callers share."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="user code", daemon=True)

    async def call(self, function: Callable[[], Any], timeout: float) -> Any:
        """Raises UserCodeError or TimeoutError. After the second, this caller is of no more use."""
        job: Future[Any] = Future()
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put((function, job))
        began = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                result = await asyncio.wrap_future(job)
                if not inspect.isawaitable(result):
                    return result
                return await asyncio.wrap_future(
                    asyncio.run_coroutine_threadsafe(_settled(result), event_loop("user code"))
                )
        except (TimeoutError, asyncio.CancelledError):
            end_at_exit(time.monotonic() - began)
            raise
        finally:
            if job.running():  # it ends at its next line of Python, so an endless loop does not keep taking the GIL
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        with contextlib.suppress(SystemExit):
            for function, job in iter(self._jobs.get, None):
                if job.set_running_or_notify_cancel():
                    try:
                        result = function()
                    except BaseException as error:
                        job.set_exception(UserCodeError(error))
                    else:
                        job.set_result(result)


async def _settled(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except BaseException as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise UserCodeError(error) from error
