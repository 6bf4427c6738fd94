"""`python reaper.py TRAINER` kills the processes that the trainer lists, once the trainer has gone.

A trainer that is killed cleans nothing up, and a process that is stuck in C code cannot notice by itself. Each line
of input is "+PID" to list a process, or "-PID" to take it off the list. This file imports nothing of the package.
"""

import contextlib
import os
import select
import signal
import sys

import psutil

_POLL_SECONDS = 0.2


def kill_family(process: psutil.Process) -> None:
    """Kill a process, its descendants, and the process group that it leads, if any."""
    family = [process]
    with contextlib.suppress(psutil.Error):
        family += process.children(recursive=True)
    is_pid_reused = psutil.pid_exists(process.pid) and not process.is_running()
    if not is_pid_reused and hasattr(os, "killpg"):
        with contextlib.suppress(OSError):  # the group also holds the children of a leader that has exited
            os.killpg(process.pid, signal.SIGKILL)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def reap(trainer: psutil.Process) -> None:
    listed: dict[int, psutil.Process] = {}
    with open(0, "rb", buffering=0) as orders:  # unbuffered, so that `select` sees every line
        while True:
            if select.select([orders], [], [], _POLL_SECONDS)[0]:
                line = orders.readline()
                if not line:
                    break
                pid = int(line[1:])
                listed.pop(pid, None)
                if line.startswith(b"+"):
                    with contextlib.suppress(psutil.Error):
                        listed[pid] = psutil.Process(pid)
            elif not _is_alive(trainer):  # a fork of the trainer may be holding the pipe open
                break
    for process in listed.values():
        kill_family(process)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    watched = psutil.Process(int(sys.argv[1]))
    if os.fork() == 0:  # no longer the trainer's child, so it never lists this process as a stray
        reap(watched)
