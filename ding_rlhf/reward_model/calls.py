"""Calls a reward function, plain or async, with a time limit on each call: in this process, or in workers."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import pickle
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import cloudpickle

from ding_rlhf.errors import InputError, RunError, user_error_class
from ding_rlhf.processes.reaper import kill_recent_children_at_exit
from ding_rlhf.processes.threads import DaemonExecutor
from ding_rlhf.processes.worker import Worker, WorkerError
from ding_rlhf.reward_model.arguments import Reply, call_with_logs
from ding_rlhf.reward_model.base import ScoringError
from ding_rlhf.reward_model.deadline import Deadline, Overdue, exit_despite_threads
from ding_rlhf.user_code import awaiting_at, describe_with_line, load_object

_CLEAN_UP_SECONDS = 1.0  # for a cancelled call to end
_SHORTEST_STEP_SECONDS = 0.1  # the least limit of one step of an async call, so that a late call can clean up
_function: Callable[..., Any]  # set only in a worker, by `_load`


class Call(NamedTuple):
    """One call to make."""

    arguments: dict[str, Any]
    origin: str  # names its row or batch in messages


@dataclass(frozen=True)
class Limit:
    """The time limit of a function's calls, and what becomes of a call that passes it or fails."""

    who: str  # names the function in messages
    seconds: float
    stops_run: bool  # true if the user set no `timeout`, so that a call which passes the limit counts as a hang

    def timed_out(self, origin: str, stuck_at: str) -> ScoringError:
        """Return the result of a call that passed the limit at the user's line `stuck_at`, or raise to stop the run."""
        if self.stops_run:
            raise InputError(
                f"{self.who} hangs: it has run for {self.seconds:g} s on {origin}{stuck_at}. "
                "If it needs longer, or if such an answer should get the worst score, set its `timeout`."
            )
        return ScoringError(f"it timed out after {self.seconds:g} s{stuck_at}", "timeout")

    def failure(self, origin: str, cause: str) -> RunError:
        """Return the error for a call that raised, or whose process died."""
        return user_error_class(cause)(f"{self.who} failed on {origin}: {cause}.")


def call_all(function: Callable[..., Any], calls: Sequence[Call], limit: Limit, concurrency: int) -> list[Reply]:
    """Make the calls in order on this thread, and then await any async results, `concurrency` at a time."""
    replies: list[Reply] = []
    try:
        with Deadline(limit.who, limit.seconds) as deadline:
            for call in calls:
                replies.append(_call_one(function, call, deadline, limit))
        pending = deque(
            _AsyncCall(reply, call.origin)
            for call, reply in zip(calls, replies, strict=True)
            if inspect.isawaitable(reply.result)
        )
        if pending:
            _await_all(pending, limit, concurrency)
        return replies
    finally:
        for result in (reply.result for reply in replies):
            if inspect.iscoroutine(result) and inspect.getcoroutinestate(result) == inspect.CORO_CREATED:
                result.close()  # or Python warns that it was never awaited


def _call_one(function: Callable[..., Any], call: Call, deadline: Deadline, limit: Limit) -> Reply:
    began, timing = time.monotonic(), None
    try:
        with deadline.limit(limit.seconds, call.origin) as timing:
            reply = call_with_logs(function, call.arguments)
    except (Exception, SystemExit, Overdue) as error:
        if time.monotonic() - began < limit.seconds:  # later, it may be `Overdue` wrapped in another exception
            raise limit.failure(call.origin, describe_with_line(error)) from error
    spent = time.monotonic() - began
    if spent < limit.seconds:
        return reply
    return Reply(_abandon(limit, call.origin, timing.stuck_at if timing else "", spent))


def _abandon(limit: Limit, origin: str, stuck_at: str, seconds: float) -> ScoringError:
    """Give up on a call that has run for `seconds`, so that what it left running cannot outlast the run."""
    kill_recent_children_at_exit(seconds)
    if limit.stops_run:
        exit_despite_threads()
    return limit.timed_out(origin, stuck_at)


@dataclass
class _AsyncCall:
    """A call whose result is being awaited, and the time that it has used."""

    reply: Reply  # its `result` is the awaitable, until that is replaced by the outcome
    origin: str
    began: float | None = None  # on the loop's `waiting_clock`; None unless the call is running
    own_seconds: float = 0.0  # for which its own code has held the loop
    stuck_at: str = ""


_CURRENT_CALL: contextvars.ContextVar[_AsyncCall] = contextvars.ContextVar("reward call")


class _TimedLoop(asyncio.SelectorEventLoop):
    """An event loop that times each step of a call, and of the tasks that the call starts.

    `asyncio.timeout` is not enough: it cannot interrupt a call that blocks the loop, and it would time out the
    innocent calls that were kept waiting.
    """

    deadline: Deadline
    limit: Limit

    def __init__(self) -> None:
        super().__init__()
        self.set_default_executor(DaemonExecutor())  # for `asyncio.to_thread`
        self.in_use = threading.Lock()
        self._held_seconds = 0.0

    def waiting_clock(self) -> float:
        """Return the time on a clock that stands still while any call's code runs."""
        return time.monotonic() - self._held_seconds

    def time_left(self, call: _AsyncCall) -> float:
        if call.began is None:  # a task may outlive its call, as a client's connection pool does
            return self.limit.seconds
        return self.limit.seconds - (self.waiting_clock() - call.began) - call.own_seconds

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        if context is None or _CURRENT_CALL not in context:
            return super().call_soon(callback, *args, context=context)
        return super().call_soon(self._timed_step, context[_CURRENT_CALL], callback, *args, context=context)

    def _timed_step(self, call: _AsyncCall, step: Callable[..., Any], *args: Any) -> None:
        began, seconds = time.monotonic(), max(self.time_left(call), _SHORTEST_STEP_SECONDS)
        with contextlib.suppress(Overdue), self.deadline.limit(seconds, call.origin) as timing:
            step(*args)
            call.stuck_at = call.stuck_at or timing.stuck_at
        spent = time.monotonic() - began
        call.own_seconds += spent
        self._held_seconds += spent

    def supervise(self, waiting: deque[_AsyncCall], concurrency: int) -> None:
        """Run the calls, `concurrency` at a time, and cancel each whose time is up.

        One wait serves all running calls. A supervising task for each call took three times the CPU.
        """
        running: dict[asyncio.Task[Any], _AsyncCall] = {}
        late: list[asyncio.Task[Any]] = []
        try:
            while waiting or running:
                while waiting and len(running) < concurrency:
                    call, context = waiting.popleft(), contextvars.copy_context()
                    context.run(_CURRENT_CALL.set, call)
                    call.began = self.waiting_clock()
                    running[self.create_task(_result_and_error(call.reply.result), context=context)] = call
                soonest = min(map(self.time_left, running.values()))
                self.run_until_complete(asyncio.wait(running, timeout=soonest, return_when=asyncio.FIRST_COMPLETED))
                for task, call in list(running.items()):
                    if self.time_left(call) <= 0:
                        stuck_at = call.stuck_at or awaiting_at(call.reply.result)
                        call.reply.result = _abandon(self.limit, call.origin, stuck_at, self.limit.seconds)
                        task.cancel()
                        late.append(task)
                    elif task.done():
                        call.reply.result, error = task.result()
                        if error is not None:
                            raise self.limit.failure(call.origin, describe_with_line(error)) from error
                    else:
                        continue
                    running.pop(task).began = None
        finally:
            for task, call in running.items():
                call.began = None
                task.cancel()
            if late or running:  # a task that ignores its cancellation is left behind
                self.run_until_complete(asyncio.wait([*late, *running], timeout=_CLEAN_UP_SECONDS))


@cache
def _loop() -> _TimedLoop:
    """Return the one lasting loop, since a function's HTTP client stays bound to the loop that first used it."""
    return _TimedLoop()


def _await_all(calls: deque[_AsyncCall], limit: Limit, concurrency: int) -> None:
    """Put each call's outcome in its reply. The first call that fails cancels the rest."""
    if asyncio._get_running_loop() is not None:  # a notebook's loop has this thread
        DaemonExecutor().submit(_await_all, calls, limit, concurrency).result()
        return
    loop = _loop()
    with loop.in_use, Deadline(limit.who, limit.seconds) as loop.deadline:
        loop.limit = limit
        loop.supervise(calls, concurrency)


async def _result_and_error(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """Return errors in place of raising them, since a SystemExit that left the task would stop the loop too."""
    try:
        return await awaitable, None
    except (Exception, SystemExit, Overdue, asyncio.CancelledError) as error:
        return None, error


class WorkerPool:
    """Workers that each hold the function: a "file.py:name", which each one loads, or a callable, which is pickled."""

    def __init__(self, function: str | Callable[..., Any], size: int) -> None:
        source = function if isinstance(function, str) else cloudpickle.dumps(function)
        self._workers = [Worker(setup=partial(_load, source)) for _ in range(size)]
        self._in_use = threading.Lock()

    def map(self, calls: Sequence[Call], limit: Limit) -> list[Reply]:
        """Return each call's reply. If one fails, the others are killed."""
        waiting, replies = list(enumerate(calls)), dict[int, Reply]()
        remaining = iter(waiting)  # shared by the threads; it ends once `waiting` is cleared

        def drain(worker: Worker) -> None:  # a future for each call would double the trainer's CPU time
            for index, call in remaining:
                replies[index] = _call_in(worker, call, limit)

        threads = DaemonExecutor()
        with self._in_use:
            try:
                for drained in as_completed([threads.submit(drain, worker) for worker in self._workers[: len(calls)]]):
                    drained.result()
            except BaseException:
                waiting.clear()
                for worker in self._workers:
                    worker.stop()
                raise
        return [replies[index] for index in range(len(calls))]


def _call_in(worker: Worker, call: Call, limit: Limit) -> Reply:
    try:
        return worker.call(partial(_call, call.arguments), limit.seconds, print_stack=limit.stops_run)
    except TimeoutError:
        return Reply(limit.timed_out(call.origin, " (its stack is above)" if limit.stops_run else ""))
    except WorkerError as error:
        raise limit.failure(call.origin, str(error)) from None


def _load(source: str | bytes) -> None:
    global _function
    _function = load_object(source) if isinstance(source, str) else pickle.loads(source)


def _call(arguments: dict[str, Any]) -> Reply:
    reply = call_with_logs(_function, arguments)
    if inspect.isawaitable(reply.result):
        reply.result = _loop().run_until_complete(reply.result)
    return reply
