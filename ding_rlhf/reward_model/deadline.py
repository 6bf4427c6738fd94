"""A time limit on a user's code that runs on the calling thread, where its state and its signal handlers work."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import logging
import os
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Self

from ding_rlhf.errors import InputError

log = logging.getLogger(__name__)
GRACE_SECONDS = 30.0  # that interrupted code gets to return, before the process is ended
NOTICE_SECONDS = 30.0  # after which the log names a call that is still running
_REPEAT_SECONDS = 0.5  # between interrupts, since the code may swallow one or block again as it cleans up
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class Overdue(BaseException):
    """Raised inside code that has passed its limit. `except Exception` does not catch it."""


@dataclass
class Timing:
    """One stretch of code under a limit."""

    place: str  # the row that it works on
    began: float
    seconds: float
    next_interrupt: float
    stuck_at: str = ""  # the file and line where it was last seen


class Deadline:
    """Inside this context, code under `limit(seconds)`, at most `longest`, gets `Overdue` when its time is up.

    On the main thread that comes from a signal, which also ends a sleep or a wait. The signal is SIGVTALRM, since
    libraries such as math-verify use SIGALRM. Code that ignores it for `GRACE_SECONDS` ends the whole process.
    """

    def __init__(self, who: str, longest: float) -> None:
        self._who, self._longest, self._thread = who, longest, threading.get_ident()
        self._uses_signal = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
        self._timing: Timing | None = None
        self._is_over = self._has_noticed = False
        self._wake_at = 0.0
        self._changed = threading.Condition()
        self._watcher = threading.Thread(target=self._watch, name="reward deadline", daemon=True)

    def __enter__(self) -> Self:
        if self._uses_signal:
            self._earlier_handler = signal.signal(signal.SIGVTALRM, self._on_signal)
        self._put_off_last_resort()
        self._watcher.start()
        return self

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify()
        self._watcher.join()
        if self._uses_signal:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # this drops a pending signal, which by default is fatal
            if self._earlier_handler is not None:  # Python cannot put back one that C code has set
                signal.signal(signal.SIGVTALRM, self._earlier_handler)

    @contextlib.contextmanager
    def limit(self, seconds: float, place: str) -> Iterator[Timing]:
        began = time.monotonic()
        timing = Timing(place, began, seconds, began + seconds)
        if self._uses_signal:
            # A regular expression keeps the GIL, and so stops the watcher. The kernel's CPU timer needs no GIL.
            signal.setitimer(signal.ITIMER_VIRTUAL, min(seconds, 1.0), _REPEAT_SECONDS)
        try:
            with self._changed:
                self._timing = timing
                if timing.next_interrupt < self._wake_at:
                    self._changed.notify()
            yield timing
        finally:
            if self._timing is timing:
                self._timing = None

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        timing = self._timing
        if timing is not None and time.monotonic() >= timing.next_interrupt:
            timing.next_interrupt = time.monotonic() + _REPEAT_SECONDS
            timing.stuck_at = timing.stuck_at or _position(frame)
            raise Overdue

    def _watch(self) -> None:
        with self._changed:
            while not self._is_over:
                timing, pause = self._timing, _REPEAT_SECONDS
                if timing is not None:
                    self._check(timing)
                    pause = min(pause, max(timing.next_interrupt - time.monotonic(), 0.01))
                self._put_off_last_resort()
                self._wake_at = time.monotonic() + pause
                self._changed.wait(pause)
        faulthandler.cancel_dump_traceback_later()

    def _put_off_last_resort(self) -> None:
        """If C code keeps the GIL and checks no signal, only this timer runs. It prints the stacks, and exits."""
        faulthandler.dump_traceback_later(self._longest + 2 * GRACE_SECONDS, exit=True, file=2)

    def _check(self, timing: Timing) -> None:
        now = time.monotonic()
        spent = now - timing.began
        if spent > timing.seconds + GRACE_SECONDS:
            log.error(
                "Error: %s has run for %.0f s on %s%s, and cannot be interrupted. Set `workers` on it, so that such "
                "a call can be killed.", self._who, spent, timing.place, self._position(),
            )  # fmt: skip
            os._exit(InputError.exit_code)  # the thread that could raise an error is the one that is stuck
        if now >= timing.next_interrupt:
            self._interrupt(timing)
        elif spent > NOTICE_SECONDS and not self._has_noticed:
            self._has_noticed = True
            log.warning(
                "%s has run for %.0f s on %s%s. It has %.0f s in all.",
                self._who, spent, timing.place, self._position(), timing.seconds,
            )  # fmt: skip

    def _interrupt(self, timing: Timing) -> None:
        if self._uses_signal:
            signal.pthread_kill(self._thread, signal.SIGVTALRM)
            return
        timing.next_interrupt = time.monotonic() + GRACE_SECONDS
        timing.stuck_at = self._position()
        if self._timing is timing:  # it is raised at the thread's next line of Python
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(Overdue))

    def _position(self) -> str:
        return _position(sys._current_frames().get(self._thread))


def _position(frame: FrameType | None) -> str:
    """Where a stack is, within the call that this package made."""
    frames: list[tuple[FrameType, int]] = []
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            frames.append((frame, frame.f_lineno))
        elif frames:
            break
        frame = frame.f_back
    return position_in(frames[::-1])


def position_in(frames: list[tuple[FrameType, int]]) -> str:
    """The user's innermost line, or else a library's, as " (at file, line N)". `frames` begin with the outermost."""
    stack = traceback.StackSummary.extract(iter(frames), lookup_lines=False)
    shown = [entry for entry in stack if not entry.filename.startswith(_LIBRARIES)] or stack
    return f" (at {Path(shown[-1].filename).name}, line {shown[-1].lineno})" if shown else ""


def exit_despite_threads() -> None:
    """After a hang: threads that the function left stuck must not keep the interpreter from exiting."""
    if all(thread.daemon or thread is threading.main_thread() for thread in threading.enumerate()):
        return
    exiting = threading.Event()

    def force_exit() -> None:
        exiting.wait()
        time.sleep(GRACE_SECONDS)
        os._exit(InputError.exit_code)

    threading.Thread(target=force_exit, name="forced exit", daemon=True).start()
    hooks: Any = threading  # those of `atexit` run only after every thread has ended
    hooks._register_atexit(exiting.set)
