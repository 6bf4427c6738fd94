"""`python guard.py PARENT COMMAND...` runs a server, and ends it with all that it started once PARENT has gone.

A trainer that is killed cleans nothing up, and a server with a hung call does not exit when its input closes.
The SDK starts this script as the leader of a new process group.
"""

import contextlib
import os
import signal
import subprocess
import sys


def guard(parent: int, command: list[str]) -> None:
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"Cannot run '{command[0]}': {error.strerror}.")
    os.close(0)
    os.close(1)  # so that the server's death ends its output
    signal.signal(signal.SIGTERM, lambda *_: None)  # the server has its moment to exit; SIGKILL follows
    while os.getppid() == parent and server.returncode is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(0.1)
    with contextlib.suppress(OSError):
        if server.returncode:
            print(f"It exited with code {server.returncode}.", file=sys.stderr, flush=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    guard(int(sys.argv[1]), sys.argv[2:])
