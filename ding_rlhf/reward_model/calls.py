"""Calls of a reward function in the trainer's own process, plain or async, each under a time limit."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ding_rlhf.errors import describe
from ding_rlhf.reward_model.arguments import call_with_notes
from ding_rlhf.reward_model.deadline import Deadline, Overdue, position_in
from ding_rlhf.tools.strays import end_at_exit
from ding_rlhf.user_code import raised_at

_CLEAN_UP_SECONDS = 1.0  # that cancelled calls get to end


@dataclass(frozen=True)
class TimedOut:
    """In place of the result of a call that passed its limit."""

    stuck_at: str = ""


class CallError(Exception):
    """The call with this `index` raised, or its worker died."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


class HangError(CallError):
    """The call passed a limit that stops the run. The message is where it was stuck."""


@dataclass(frozen=True)
class Limit:
    seconds: float
    stops_run: bool

    def passed(self, index: int, stuck_at: str) -> TimedOut:
        if self.stops_run:
            raise HangError(index, stuck_at)
        return TimedOut(stuck_at)


Reply = tuple[Any, dict[str, Any]]  # a call's result, and what it logged


def call_all(
    function: Callable[..., Any],
    calls: Sequence[dict[str, Any]],
    places: Sequence[str],
    who: str,
    limit: Limit,
    concurrency: int,
) -> list[Reply]:
    """Call `function` with each set of arguments, on this thread. Async results are awaited side by side."""
    replies: list[Reply] = []
    try:
        with Deadline(who, limit.seconds) as deadline:
            for index, (arguments, place) in enumerate(zip(calls, places, strict=True)):
                call = functools.partial(call_with_notes, function, arguments)
                replies.append(_call(call, index, place, deadline, limit))
        waiting = [
            _AsyncCall(index, places[index], result)
            for index, (result, _) in enumerate(replies)
            if inspect.isawaitable(result)
        ]
        results = _await_all(waiting, who, limit, concurrency) if waiting else {}
        return [(results.get(index, result), notes) for index, (result, notes) in enumerate(replies)]
    finally:
        for result, _ in replies:
            if inspect.iscoroutine(result) and inspect.getcoroutinestate(result) == inspect.CORO_CREATED:
                result.close()


def _call(call: Callable[[], Reply], index: int, place: str, deadline: Deadline, limit: Limit) -> Reply:
    began, timing = time.monotonic(), None
    try:
        with deadline.limit(limit.seconds, place) as timing:
            reply = call()
    except (Exception, SystemExit, Overdue) as error:
        if time.monotonic() - began < limit.seconds:  # later, it may be the interrupt under another name
            raise CallError(index, describe(error) + raised_at(error)) from error
    if (spent := time.monotonic() - began) < limit.seconds:
        return reply
    end_at_exit(spent)
    return limit.passed(index, timing.stuck_at if timing else ""), {}


@dataclass(eq=False)
class _AsyncCall:
    index: int
    place: str
    awaitable: Awaitable[Any]
    began: float = 0.0  # on the loop's `waiting_clock`
    own_seconds: float = 0.0  # for which its own code has held the loop
    is_running: bool = False
    stuck_at: str = ""


_CURRENT_CALL: contextvars.ContextVar[_AsyncCall] = contextvars.ContextVar("reward call")


class _DaemonThreads(ThreadPoolExecutor):
    """For `asyncio.to_thread`. Python would wait at exit for a hung call on an ordinary pool's thread."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="reward thread", daemon=True).start()
        return future


class _TimedLoop(asyncio.SelectorEventLoop):
    """An event loop that times each step of a call, and of the tasks that the call starts.

    So a call that blocks the loop is interrupted, and the calls that it keeps waiting are not charged for the delay.
    """

    deadline: Deadline
    limit: Limit

    def __init__(self) -> None:
        super().__init__()
        self.set_default_executor(_DaemonThreads())
        self.in_use = threading.Lock()
        self._held_seconds = 0.0

    def waiting_clock(self) -> float:
        """Seconds on a clock that stands still while any call's code runs."""
        return time.monotonic() - self._held_seconds

    def time_left(self, call: _AsyncCall) -> float:
        return self.limit.seconds - (self.waiting_clock() - call.began) - call.own_seconds

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        call = None if context is None else context.get(_CURRENT_CALL)
        if call is None:
            return super().call_soon(callback, *args, context=context)
        return super().call_soon(self._timed_step, call, functools.partial(callback, *args), context=context)

    def _timed_step(self, call: _AsyncCall, step: Callable[[], Any]) -> None:
        # A task may outlive its call, as a client's connection pool does.
        seconds = self.time_left(call) if call.is_running else self.limit.seconds
        began = time.monotonic()
        with contextlib.suppress(Overdue), self.deadline.limit(max(seconds, 0.1), call.place) as timing:
            step()
            call.stuck_at = call.stuck_at or timing.stuck_at
        spent = time.monotonic() - began
        call.own_seconds += spent
        self._held_seconds += spent


@functools.cache
def _loop() -> _TimedLoop:
    """One lasting loop, since a function's client stays bound to the loop that first used it."""
    return _TimedLoop()


def _await_all(calls: list[_AsyncCall], who: str, limit: Limit, concurrency: int) -> dict[int, Any]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook's loop has this thread
        return _DaemonThreads().submit(_await_all, calls, who, limit, concurrency).result()
    loop = _loop()
    started: dict[asyncio.Task[Any], _AsyncCall] = {}
    with loop.in_use, Deadline(who, limit.seconds) as loop.deadline:
        loop.limit = limit
        try:
            return _supervise(loop, deque(calls), started, concurrency)
        finally:
            for task, call in started.items():
                call.is_running = False
                task.cancel()
            if started:  # a task that ignores its cancellation is left behind
                loop.run_until_complete(asyncio.wait(started, timeout=_CLEAN_UP_SECONDS))


def _supervise(
    loop: _TimedLoop, waiting: deque[_AsyncCall], started: dict[asyncio.Task[Any], _AsyncCall], concurrency: int
) -> dict[int, Any]:
    """Run the calls, `concurrency` at a time, and cancel each whose time is up. `started` gets their tasks."""
    results: dict[int, Any] = {}
    running: dict[asyncio.Task[Any], _AsyncCall] = {}
    while waiting or running:
        while waiting and len(running) < concurrency:
            call, context = waiting.popleft(), contextvars.copy_context()
            call.began, call.is_running = loop.waiting_clock(), True
            context.run(_CURRENT_CALL.set, call)
            task = loop.create_task(_outcome(call), context=context)
            running[task] = started[task] = call
        soonest = min(map(loop.time_left, running.values()))
        loop.run_until_complete(asyncio.wait(running, timeout=max(soonest, 0), return_when=asyncio.FIRST_COMPLETED))
        for task, call in list(running.items()):
            is_late = loop.time_left(call) <= 0
            if not is_late and not task.done():
                continue
            del running[task]
            call.is_running = False
            if is_late:
                end_at_exit(loop.limit.seconds)
                results[call.index] = loop.limit.passed(call.index, call.stuck_at or _awaiting_at(call.awaitable))
                task.cancel()
                continue
            results[call.index], error = task.result()
            if error is not None:
                raise CallError(call.index, describe(error) + raised_at(error)) from error
    return results


async def _outcome(call: _AsyncCall) -> tuple[Any, BaseException | None]:
    """The result or the error. A SystemExit that left the task would leave the loop too."""
    try:
        return await call.awaitable, None
    except (Exception, SystemExit, Overdue, asyncio.CancelledError) as error:
        return None, error


def _awaiting_at(awaitable: Any) -> str:
    frames = []
    while frame := getattr(awaitable, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        awaitable = awaitable.cr_await
    return position_in(frames)
