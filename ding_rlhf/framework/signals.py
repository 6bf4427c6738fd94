"""Catching Ctrl-C and SIGTERM, so that a run can save its work before it stops."""

from __future__ import annotations

import math
import os
import select
import signal
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

_READER_EXIT_MS = 250  # how long to wait for a pipe's reader to die of the same signal


class Interrupted(KeyboardInterrupt, SystemExit):
    """A signal stopped the run, and its work is saved. If nothing catches this, the program exits with `code`."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code  # 130 for Ctrl-C, 143 for SIGTERM

    def __reduce__(self) -> tuple[type, tuple[str, object]]:
        return type(self), (str(self), self.code)


@contextmanager
def handle_signals(handler: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Call `handler` on Ctrl-C and SIGTERM within the block. Off the main thread, Python allows none, so do nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # One signal often comes twice: to every process of a job, and again from a launcher that passes it on.
    duplicate_seconds = 0.1 if os.environ.get("WORLD_SIZE", "1") == "1" else 1.0
    latest = -math.inf

    def receive(number: int, frame: object) -> None:
        nonlocal latest
        if monotonic() - latest > duplicate_seconds:
            latest = monotonic()
            handler(signal.Signals(number))

    previous = {number: signal.signal(number, receive) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def redirect_broken_pipes() -> None:
    """Send stdout and stderr to the terminal if they are pipes whose reader has exited.

    A signal to the whole job also ends the `tee` of `... | tee log`, and the next line that we print would then fail.
    """
    if not hasattr(select, "poll"):
        return
    with suppress(OSError):
        pipes = [descriptor for descriptor in (1, 2) if stat.S_ISFIFO(os.fstat(descriptor).st_mode)]
        poller = select.poll()
        for pipe in pipes:
            poller.register(pipe, 0)  # poll always reports errors and hang-ups
        for pipe, _ in poller.poll(_READER_EXIT_MS if pipes else 0):
            terminal = _terminal()
            os.dup2(terminal, pipe)
            os.close(terminal)


def _terminal() -> int:
    """Open the terminal for writing, or the null device if there is none."""
    try:
        return os.open("/dev/tty", os.O_WRONLY)
    except OSError:
        return os.open(os.devnull, os.O_WRONLY)
