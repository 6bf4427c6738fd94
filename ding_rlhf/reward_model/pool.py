"""Calls a reward function in worker processes, which use several cores and can be killed whatever they do."""

from __future__ import annotations

import asyncio
import inspect
import pickle
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import cloudpickle

from ding_rlhf.processes.worker import Worker, WorkerError
from ding_rlhf.reward_model.arguments import Reply, call_with_logs
from ding_rlhf.reward_model.calls import Call, Limit
from ding_rlhf.user_code import load_object

# These two are set only in a worker, by `_load`.
_function: Callable[..., Any]
_loop: asyncio.AbstractEventLoop


class WorkerPool:
    """Workers that each hold the function: a "file.py:name", which each one loads, or a callable, which is pickled."""

    def __init__(self, function: str | Callable[..., Any], size: int) -> None:
        source = function if isinstance(function, str) else cloudpickle.dumps(function)
        self._workers = [Worker(setup=partial(_load, source)) for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # last in, first out, so few calls start few workers
        for worker in self._workers:
            self._idle.put(worker)

    def map(self, calls: Sequence[Call], limit: Limit) -> list[Reply]:
        """Return each call's reply. If one fails, the others are killed."""
        threads = ThreadPoolExecutor(len(self._workers))
        try:
            return list(threads.map(partial(self._call_on_idle_worker, limit), calls))
        except BaseException:
            threads.shutdown(wait=False, cancel_futures=True)
            for worker in self._workers:
                worker.stop()
            raise
        finally:
            threads.shutdown(wait=False)

    def _call_on_idle_worker(self, limit: Limit, call: Call) -> Reply:
        worker = self._idle.get()
        try:
            return worker.call(partial(_call, call.arguments), limit.seconds, print_stack=limit.stops_run)
        except TimeoutError:
            return Reply(limit.timed_out(call.origin, " (its stack is above)" if limit.stops_run else ""))
        except WorkerError as error:
            raise limit.failure(call.origin, str(error)) from None
        finally:
            self._idle.put(worker)


def _load(source: str | bytes) -> None:
    global _function, _loop
    _function = load_object(source) if isinstance(source, str) else pickle.loads(source)
    _loop = asyncio.new_event_loop()


def _call(arguments: dict[str, Any]) -> Reply:
    reply = call_with_logs(_function, arguments)
    if inspect.isawaitable(reply.result):
        reply.result = _loop.run_until_complete(reply.result)
    return reply
