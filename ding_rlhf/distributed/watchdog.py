"""Ends every rank when one fails, dies or hangs, and prints the first cause once.

The ranks talk through the rendezvous store, from a thread, so this works while a collective is blocked.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NoReturn

from ding_rlhf.errors import ResourceError, explain_failure

LAUNCHER_VARIABLE = "DING_RLHF_LAUNCHER"  # the process id of `--nproc`'s launcher
_BEAT = 0.5  # seconds
_SILENCE = 120.0  # without a beat, a rank counts as dead
_LOST_PEER = ("Connection closed", "Connection reset", "Broken pipe", "remote process exited")
_LOST = ResourceError.exit_code  # of a run that has lost a rank: it may well resume


class Watchdog:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._prefix = f"ding_rlhf/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/"
        self._work: tuple[str, float] | None = None
        self._has_left = False
        self.collectives = 0  # gathers entered: a rank that exits after fewer than another has left too early
        self._ending = threading.Lock()
        sys.excepthook = self._on_error
        self._watcher = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._watcher.start()

    def _count(self, key: str, more: int = 0) -> int:
        return int(self._store.add(self._prefix + key, more))

    @contextlib.contextmanager
    def time_limit(self, what: str) -> Iterator[None]:
        """Work with a deadline. If every rank hung in it, no collective would be there to time out."""
        self._work = what, time.monotonic()
        try:
            yield
        finally:
            self._work = None

    def leave(self) -> None:
        """Rank 0 may hold the store, so it goes last."""
        if self._rank != 0:
            self._stop_watching()
        with contextlib.suppress(RuntimeError):
            self._count(f"left/{self._rank}", 1)
            self._store.compare_set(self._prefix + "first left", "", f"{self._rank} {self.collectives}")
            self._count("left", 1)
            deadline = time.monotonic() + self._timeout
            while self._rank == 0 and self._count("left") < self._size and time.monotonic() < deadline:
                time.sleep(0.05)
        self._stop_watching()

    def _stop_watching(self) -> None:
        """A thread that comes back from the store's C++ while Python shuts down aborts the process, so wait for it."""
        self._has_left = True
        self._watcher.join(10 * _BEAT)

    def _watch(self) -> None:
        neighbour, beats, heard = (self._rank + 1) % self._size, -1, time.monotonic()
        launcher = os.environ.get(LAUNCHER_VARIABLE)
        while not self._has_left:
            try:
                self._count(f"beats/{self._rank}", 1)
                if self._count("failures"):
                    self._follow()
                if self._count("left"):
                    gone, meetings = self._store.get(self._prefix + "first left").decode().split()
                    if int(meetings) < self.collectives:
                        self._fail(f"Error: rank {gone} has exited while the others are still working.", 1)
                if (count := self._count(f"beats/{neighbour}")) != beats or self._count(f"left/{neighbour}"):
                    beats, heard = count, time.monotonic()
            except RuntimeError:
                time.sleep(2)  # a launcher that knows the cause ends us first
                if not self._has_left:
                    self._end(_LOST, "Error: rank 0 or its launcher has died.\n" * _speaks_for_node(self._rank))
            if time.monotonic() - heard > min(_SILENCE, self._timeout + 5):
                self._fail(f"Error: rank {neighbour} has died, or stopped responding.", _LOST)
            if (work := self._work) and time.monotonic() - work[1] > self._timeout:
                cause = f"has spent {self._timeout:g} s (distributed.timeout) in {work[0]}{_main_thread_at()}"
                self._fail(f"Error: rank {self._rank} {cause}.", 1)
            if launcher and os.getppid() != int(launcher):
                self._end(_LOST)
            time.sleep(_BEAT)

    def _on_error(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._fail("Interrupted.", 130)
        if isinstance(error, RuntimeError) and any(sign in str(error) for sign in (*_LOST_PEER, "Timed out")):
            self._fail(f"Error: {self._explain_absence(error)}.", _LOST)
        failure = explain_failure(error)
        gap = "\n" if failure.is_traceback else " "
        self._fail(f"Error on rank {self._rank}:{gap}{failure.message}", failure.exit_code)

    def _explain_absence(self, error: RuntimeError) -> str:
        if "Timed out" in str(error):
            return f"rank {self._rank} has waited over {self._timeout:g} s (distributed.timeout) for another rank"
        try:
            before = [self._count(f"beats/{rank}") for rank in range(self._size)]
            time.sleep(6 * _BEAT)
            silent = [str(rank) for rank, count in enumerate(before) if self._count(f"beats/{rank}") == count]
        except RuntimeError:
            time.sleep(3)  # the watching thread reports a lost store
            silent = ["0"]
        return f"rank {', '.join(silent)} has died" if silent else f"rank {self._rank} lost its connection to another"

    def _fail(self, message: str, code: int) -> NoReturn:
        with contextlib.suppress(RuntimeError):
            if self._count("claims", 1) > 1:
                self._follow()
            with self._ending:
                print(message, file=sys.stderr, flush=True)
                self._store.set(self._prefix + "first", f"{code} {self._rank} {_node()}")
                self._count("failures", 1)
                time.sleep(3 * _BEAT)  # we may hold the store, and the others must read it
                self._exit(code)
        self._end(code, f"{message}\n")

    def _follow(self) -> NoReturn:
        code, rank, node = self._store.get(self._prefix + "first").decode().split()
        is_news = node != _node() and os.environ.get("LOCAL_RANK") == "0"
        self._end(int(code), f"Stopping: rank {rank} has reported a failure, on its own node.\n" * is_news)

    def _end(self, code: int, message: str = "") -> NoReturn:
        with self._ending:
            sys.stderr.write(message)
            self._exit(code)

    @staticmethod
    def _exit(code: int) -> NoReturn:
        # Not sys.exit: the main thread may be blocked for good. Files are replaced whole, so none is left broken.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def end_every_rank(message: str, code: int) -> NoReturn:
    """From any rank, or the only process. The message is printed once."""
    if isinstance(watchdog := getattr(sys.excepthook, "__self__", None), Watchdog):
        watchdog._fail(message, code)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(message, file=sys.stderr)
    sys.exit(code)


def _node() -> str:
    """Named by its first rank."""
    return str(int(os.environ.get("RANK", "0")) - int(os.environ.get("LOCAL_RANK", "0")))


def _speaks_for_node(rank: int) -> bool:
    return rank == max(int(_node()), 1)


def _main_thread_at() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return f" (at {os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno})" if frame else ""
