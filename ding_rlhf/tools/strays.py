"""Processes that a user's function left running when its time ran out."""

from __future__ import annotations

import atexit
import contextlib
import time

import psutil

_CLOCK_SLACK = 1.0  # a process's start is known to about a second
_strays: set[psutil.Process] = set()


def end_at_exit(seconds: float) -> None:
    """Of the children that began in the last `seconds`. Not now: some may be those of calls that are still running."""
    since = time.time() - seconds - _CLOCK_SLACK
    _strays.difference_update([child for child in _strays if not child.is_running()])
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.create_time() >= since:
                _strays.add(child)


@atexit.register
def _end() -> None:
    for child in list(_strays):
        with contextlib.suppress(psutil.Error):
            for process in [*child.children(recursive=True), child]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
