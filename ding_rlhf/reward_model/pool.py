"""Reward calls in processes of their own, which use several cores and can be killed whatever they do."""

from __future__ import annotations

import functools
import pickle
import queue
import select
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from ding_rlhf.reward_model.calls import CallError, Limit, Reply
from ding_rlhf.tools.strays import end_now, end_with_trainer

_DUMP_SECONDS = 0.2  # that a hung worker gets to print its stack


class _Worker:
    def __init__(self, function: str | bytes) -> None:
        self._setup = [*sys.path, str(Path(__file__).parents[2])], function
        self._process: Any = None

    def call(self, index: int, arguments: dict[str, Any], limit: Limit) -> Reply:
        if self._process is None:
            # A fresh interpreter, not a fork, which would copy the models. Its own group holds what it starts.
            command = [sys.executable, "-m", "ding_rlhf.reward_model.worker"]
            self._process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
            end_with_trainer(self._process)
            self._exchange(index, self._setup, None)  # its imports do not count toward the deadline
        return self._exchange(index, arguments, limit)

    def _exchange(self, index: int, request: Any, limit: Limit | None) -> Any:
        process = self._process
        if process is None:
            raise CallError(index, "its process was stopped")
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            waiting = select.poll()  # select.select fails in a process with over 1,024 open files
            waiting.register(process.stdout, select.POLLIN)
            if limit is not None and not waiting.poll(limit.seconds * 1000):
                if limit.stops_run:
                    process.send_signal(signal.SIGVTALRM)
                    time.sleep(_DUMP_SECONDS)
                self.stop()
                return limit.passed(index, " (its stack is above)" if limit.stops_run else ""), {}
            reply, failure = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError, psutil.Error):
            self.stop()
            raise CallError(index, f"its process ended with code {int(process.wait() or 0)}") from None
        if failure:
            self.stop()
            raise CallError(index, failure)
        return reply

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            end_now(process)
            process.wait()


def _stop_all(workers: Sequence[_Worker]) -> None:
    for worker in workers:
        worker.stop()


class WorkerPool:
    """`function` is a reference, which each worker loads, or a callable, which is pickled for them."""

    def __init__(self, function: str | Callable[..., Any], size: int) -> None:
        given = function if isinstance(function, str) else cloudpickle.dumps(function)
        self._workers = [_Worker(given) for _ in range(size)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        weakref.finalize(self, _stop_all, self._workers)

    def map(self, calls: Sequence[dict[str, Any]], limit: Limit) -> list[Reply]:
        """Each call's reply. The first call that fails raises a CallError, and ends the others."""
        threads = ThreadPoolExecutor(len(self._workers))
        try:
            return list(threads.map(functools.partial(self._call, limit), range(len(calls)), calls))
        except BaseException:
            threads.shutdown(wait=False, cancel_futures=True)
            _stop_all(self._workers)
            raise
        finally:
            threads.shutdown(wait=False)

    def _call(self, limit: Limit, index: int, arguments: dict[str, Any]) -> Reply:
        worker = self._idle.get()
        try:
            return worker.call(index, arguments, limit)
        finally:
            self._idle.put(worker)
