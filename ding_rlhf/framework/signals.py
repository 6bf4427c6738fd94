"""Ctrl-C and SIGTERM."""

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

_READER_MILLISECONDS = 250  # for a pipe's reader to die of the same signal


class Interrupted(KeyboardInterrupt, SystemExit):
    """A signal stopped the run, and its work is saved. If nothing catches this, the program exits with `code`."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code  # 130 for Ctrl-C, 143 for SIGTERM

    def __reduce__(self) -> tuple[type, tuple[str, object]]:
        return type(self), (str(self), self.code)


@contextmanager
def handle_signals(handler: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Calls `handler` for Ctrl-C and SIGTERM. Off the main thread, where Python runs no handler, it does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # One signal often comes twice: to every process of a job, and again from a launcher that passes it on.
    echo, latest = 0.1 if os.environ.get("WORLD_SIZE", "1") == "1" else 1.0, -math.inf

    def receive(number: int, frame: object) -> None:
        nonlocal latest
        if monotonic() - latest > echo:
            latest = monotonic()
            handler(signal.Signals(number))

    previous = {number: signal.signal(number, receive) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def redirect_broken_pipes() -> None:
    """A signal to the whole job also ends a `| tee log`, and our next line would fail. It goes to the terminal."""
    if not hasattr(select, "poll"):
        return
    with suppress(OSError):
        pipes, closing = [one for one in (1, 2) if stat.S_ISFIFO(os.fstat(one).st_mode)], select.poll()
        for pipe in pipes:
            closing.register(pipe, 0)  # an error or a hang-up is reported unasked
        for pipe, _ in closing.poll(_READER_MILLISECONDS) if pipes else ():
            terminal = _terminal()
            os.dup2(terminal, pipe)
            os.close(terminal)


def _terminal() -> int:
    try:
        return os.open("/dev/tty", os.O_WRONLY)
    except OSError:
        return os.open(os.devnull, os.O_WRONLY)
