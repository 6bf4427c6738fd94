"""A time limit on a user's code that runs on the calling thread, where its state and its signal handlers work.

Timeout libraries move the call to another process or thread, or take SIGALRM, which math-verify uses itself.

Code that passes its limit is stopped by the first of these that works:

1. `Overdue` is raised in it: from SIGVTALRM on the main thread, which also ends a sleep, or else by `raise_in_thread`.
2. If it is still running `GRACE_SECONDS` later, a watcher thread logs where it is stuck and exits the process.
3. If it holds the GIL, so that the watcher cannot run, `faulthandler` prints the stacks and exits the process.
"""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Self

from ding_rlhf.errors import InputError
from ding_rlhf.processes.threads import raise_in_thread
from ding_rlhf.user_code import running_at

log = logging.getLogger(__name__)
GRACE_SECONDS = 30.0  # for interrupted code to return, before the process exits
NOTICE_SECONDS = 30.0  # before the log names a call that is still running
_REPEAT_SECONDS = 0.5  # between interrupts, since the code may swallow one, or block again as it cleans up
_POLL_SECONDS = 0.05


class Overdue(BaseException):
    """Raised inside code that has passed its limit. `except Exception` does not catch it."""


@dataclass
class Timing:
    """One call, or one step of an async call, that runs under a limit. Times are on the monotonic clock."""

    origin: str  # the row that it works on
    began: float
    seconds: float  # its limit
    next_interrupt: float
    stuck_at: str = ""  # the user's line at the first interrupt


class Deadline:
    """A context inside which `limit` puts time limits on blocks of code, one after another.

    `who` names the code in the log. No block's limit may be over `longest` seconds.
    """

    def __init__(self, who: str, longest: float) -> None:
        self._who, self._longest, self._thread_id = who, longest, threading.get_ident()
        self._uses_signal = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
        self._timing: Timing | None = None
        self._has_warned = False
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="reward deadline", daemon=True)

    def __enter__(self) -> Self:
        if self._uses_signal:
            self._earlier_handler = signal.signal(signal.SIGVTALRM, self._on_signal)
        self._restart_faulthandler()
        self._watcher.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._watcher.join()
        faulthandler.cancel_dump_traceback_later()
        if self._uses_signal:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # this drops a pending signal, which by default is fatal
            if self._earlier_handler is not None:  # Python cannot put back a handler that C code has set
                signal.signal(signal.SIGVTALRM, self._earlier_handler)

    @contextlib.contextmanager
    def limit(self, seconds: float, origin: str) -> Iterator[Timing]:
        """Raise `Overdue` in the block once it has run for `seconds`. `origin` names its row in the log."""
        began = time.monotonic()
        timing = Timing(origin, began, seconds, next_interrupt=began + seconds)
        if self._uses_signal:
            # A regular expression holds the GIL, which stops the watcher. The kernel's CPU timer needs no GIL.
            signal.setitimer(signal.ITIMER_VIRTUAL, min(seconds, 1.0), _REPEAT_SECONDS)
        try:
            self._timing = timing
            yield timing
        finally:
            if self._timing is timing:
                self._timing = None

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        timing = self._timing
        if timing is not None and time.monotonic() >= timing.next_interrupt:
            timing.next_interrupt = time.monotonic() + _REPEAT_SECONDS
            timing.stuck_at = timing.stuck_at or running_at(frame)
            raise Overdue

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self._restart_faulthandler()
            if (timing := self._timing) is not None:
                self._check(timing)

    def _restart_faulthandler(self) -> None:
        faulthandler.dump_traceback_later(self._longest + 2 * GRACE_SECONDS, exit=True, file=2)

    def _check(self, timing: Timing) -> None:
        """Warn of the running code, interrupt it or exit the process, by how long it has run."""
        now = time.monotonic()
        spent, line = now - timing.began, running_at(sys._current_frames().get(self._thread_id))
        status = f"{self._who} has run for {spent:.0f} s on {timing.origin}{line}"
        if spent > timing.seconds + GRACE_SECONDS:
            log.error("Error: %s, and cannot be interrupted. Set `workers` on it, so that it can be killed.", status)
            os._exit(InputError.exit_code)  # the thread that could raise an error is the one that is stuck
        if now < timing.next_interrupt:
            if spent > NOTICE_SECONDS and not self._has_warned:
                self._has_warned = True
                log.warning("%s. Its limit is %.0f s.", status, timing.seconds)
        elif self._uses_signal:
            signal.pthread_kill(self._thread_id, signal.SIGVTALRM)
        elif self._timing is timing:
            timing.next_interrupt, timing.stuck_at = now + GRACE_SECONDS, line
            raise_in_thread(self._thread_id, Overdue)


def exit_despite_threads() -> None:
    """Make sure that the process can exit after a hang, though the user's code may have left threads stuck."""
    if all(thread.daemon or thread is threading.main_thread() for thread in threading.enumerate()):
        return
    exiting = threading.Event()

    def force_exit() -> None:
        exiting.wait()
        time.sleep(GRACE_SECONDS)
        os._exit(InputError.exit_code)

    threading.Thread(target=force_exit, name="forced exit", daemon=True).start()
    # Hooks of `atexit` would run only after every thread has ended.
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]
