"""Kills child processes, with all that they started, when their parent ends, even if it ends by SIGKILL.

A killed parent cleans nothing up, and a child that is stuck in C code cannot notice that it is an orphan. So the
parent runs this file as a script, the reaper, and writes to its input the id of each process to kill. For the reaper
to start quickly, this file imports nothing of the package.
"""

import atexit
import contextlib
import functools
import os
import select
import signal
import sys
import threading
import time
from subprocess import DEVNULL, PIPE, Popen
from typing import IO

import psutil

_POLL_SECONDS = 0.2
_CLOCK_SLACK_SECONDS = 1.0  # a process's start time is known only this well
_registered: set[psutil.Process] = set()
_lock = threading.Lock()


def is_alive(process: psutil.Process) -> bool:
    """Return whether the process is still running. A zombie is not."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def kill_tree(process: psutil.Process, grace_seconds: float = 0) -> None:
    """Kill a process, its descendants, and the process group that it leads. It has `grace_seconds` to exit first."""
    tree = [process]
    with contextlib.suppress(psutil.Error):
        tree += process.children(recursive=True)
        if grace_seconds:
            process.wait(grace_seconds)
    _signal_group(process, signal.SIGKILL if os.name == "posix" else 0)
    for member in tree:
        with contextlib.suppress(psutil.Error):
            member.kill()


def _signal_group(leader: psutil.Process, number: int) -> bool:
    """Signal the group that a process leads, which outlasts its leader. Return whether there is such a group."""
    is_pid_reused = psutil.pid_exists(leader.pid) and not leader.is_running()
    with contextlib.suppress(OSError):
        if os.name == "posix" and not is_pid_reused:
            os.killpg(leader.pid, number)
            return True
    return False


def kill_at_exit(process: psutil.Process) -> None:
    """Have `process` killed, with all that it started, when this process exits or is killed."""
    with _lock:
        _registered.difference_update([old for old in _registered if not is_alive(old)])
        _registered.add(process)
        if os.name == "posix":
            with contextlib.suppress(BrokenPipeError):  # someone has killed the reaper; a normal exit still cleans up
                _reaper_input(os.getpid()).write(b"%d\n" % process.pid)


def kill_recent_children_at_exit(seconds: float) -> None:
    """Pass to `kill_at_exit` each child that began in the last `seconds`, as a call that timed out may have left some.

    They are not killed now, since they may belong to other calls that are still running.
    """
    since = time.time() - seconds - _CLOCK_SLACK_SECONDS
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.create_time() >= since:
                kill_at_exit(child)


@atexit.register
def _kill_registered() -> None:
    for process in filter(is_alive, _registered.copy()):
        kill_tree(process)


@functools.cache
def _reaper_input(parent_pid: int) -> IO[bytes]:
    """Start a reaper, and return its input. The cache is keyed by process id so that a fork gets its own."""
    command = [sys.executable, "-P", __file__, str(parent_pid)]
    # In a session of its own, it survives a signal to the parent's whole group.
    starter = Popen(command, bufsize=0, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
    starter.wait()
    assert starter.stdin is not None
    return starter.stdin


def _reap(parent: psutil.Process) -> None:
    """The reaper's main loop: collect process ids until the parent has gone, and then kill those processes."""
    watched: set[psutil.Process] = set()
    with open(0, "rb", buffering=0) as pids:  # unbuffered, so that `select` sees every line
        while True:
            if select.select([pids], [], [], _POLL_SECONDS)[0]:
                if not (line := pids.readline()):
                    break
                with contextlib.suppress(psutil.Error):
                    watched.add(psutil.Process(int(line)))
            elif not is_alive(parent):  # a fork of the parent may be holding the pipe open
                break
            # Once a process and its group have gone, its id may be given to a stranger.
            watched = {process for process in watched if is_alive(process) or _signal_group(process, 0)}
    for process in watched:
        kill_tree(process)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    parent = psutil.Process(int(sys.argv[1]))
    if os.fork() == 0:  # the fork is not the parent's child, so `kill_recent_children_at_exit` never finds it
        _reap(parent)
