"""Processes that must end with the trainer, however it ends: workers, and what a timed-out function left running."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import subprocess
import sys
import threading
import time
from typing import IO

import psutil

from ding_rlhf.tools import reaper

_CLOCK_SLACK = 1.0  # a process's start is known to about a second
_listed: set[psutil.Process] = set()
_lock = threading.RLock()  # re-entrant, since the garbage collector may stop a worker at any point


def end_with_trainer(process: psutil.Process) -> None:
    """Have `process` killed, with all that it started, when this process exits or is killed."""
    with _lock:
        _listed.add(process)
        _tell_reaper(f"+{process.pid}")


def end_now(process: psutil.Process) -> None:
    reaper.kill_family(process)
    _forget(process)


def end_at_exit(seconds: float) -> None:
    """List the children that began in the last `seconds`. They live on for now: some may belong to running calls."""
    since = time.time() - seconds - _CLOCK_SLACK
    for process in _listed.copy():
        if not process.is_running():
            _forget(process)
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.create_time() >= since:
                end_with_trainer(child)


def _forget(process: psutil.Process) -> None:
    with _lock:
        _listed.discard(process)
        _tell_reaper(f"-{process.pid}")


def _tell_reaper(order: str) -> None:
    if os.name == "posix":
        with contextlib.suppress(BrokenPipeError):  # someone has killed it; a normal exit still cleans up
            _reaper_input().write(f"{order}\n".encode())


@functools.cache
def _reaper_input() -> IO[bytes]:
    starter = subprocess.Popen(
        [sys.executable, "-P", reaper.__file__, str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,  # it must survive a signal to the trainer's whole group
    )
    starter.wait()
    assert starter.stdin is not None
    return starter.stdin


@atexit.register
def _end_all() -> None:
    for process in _listed.copy():
        end_now(process)
