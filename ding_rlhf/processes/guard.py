"""A script, `python guard.py PARENT_PID COMMAND...`, that runs a command and kills it once the parent has gone.

It stands in for the reaper where a library starts the process and reveals neither its id nor its exit code, as the
MCP SDK does. It must be started as the leader of a new process group, since it ends by killing that group.
"""

import contextlib
import os
import signal
import subprocess
import sys


def guard(parent_pid: int, command: list[str]) -> None:
    """Run `command` until it or the parent exits, report a failure on stderr, and kill all that it started."""
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"Cannot run '{command[0]}': {error.strerror}.")
    os.closerange(0, 2)  # only the child holds the pipes, so the parent sees them close when it dies
    signal.signal(signal.SIGTERM, lambda *_: None)  # the child gets time to exit; the SDK follows with SIGKILL
    while os.getppid() == parent_pid and child.returncode is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0.1)
    if child.returncode:
        with contextlib.suppress(OSError):
            print(f"It exited with code {child.returncode}.", file=sys.stderr, flush=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    guard(int(sys.argv[1]), sys.argv[2:])
