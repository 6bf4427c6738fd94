"""`--nproc`: several ranks on this machine."""

from __future__ import annotations

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import click

from ding_rlhf.distributed.watchdog import LAUNCHER_VARIABLE
from ding_rlhf.errors import InputError, ResourceError
from ding_rlhf.framework.signals import handle_signals

nproc_option = click.option("--nproc", type=click.IntRange(min=1), help="Start this many ranks on this machine.")
_STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_TO_EXIT = 10.0  # seconds for the other ranks, once one has stopped at a signal
_TO_ABORT = 1.0  # seconds for all, after a second signal


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launch(arguments: Sequence[str], count: int, saves_at_signal: bool = False) -> int:
    """Run `ding-rlhf arguments` on `count` ranks. When one fails the rest are ended. Returns the exit code.

    With `saves_at_signal`, Ctrl-C and SIGTERM are passed on, and after the first the ranks may take their time.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("--nproc starts the ranks itself, so it cannot run under another launcher.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": max(cores // count, 1),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port(), LAUNCHER_VARIABLE: os.getpid()}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    ranks = _Ranks(saves_at_signal)
    with handle_signals(ranks.stop):
        try:
            for rank in range(count):
                variables = {**defaults, **os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
                environment = {name: str(value) for name, value in variables.items()}
                ranks.children.append(subprocess.Popen([*_program(), *arguments], env=environment))
            return ranks.wait()
        finally:
            for child in ranks.children:
                child.kill()
                child.wait()


def _program() -> list[str]:
    """As this process was started, so that a rank can name the command that resumes."""
    is_script = os.path.basename(sys.argv[0]) == "ding-rlhf"
    return [sys.executable, sys.argv[0]] if is_script else [sys.executable, "-m", "ding_rlhf"]


class _Ranks:
    def __init__(self, saves_at_signal: bool) -> None:
        self.children: list[subprocess.Popen[bytes]] = []
        self._saves_at_signal = saves_at_signal
        self._code, self._deadline = 0, math.inf

    def stop(self, number: signal.Signals) -> None:
        if not self._saves_at_signal:
            sys.exit(128 + number)
        self._end_within(_TO_ABORT if self._code else math.inf, 128 + number)
        for child in self.children:
            child.send_signal(number)

    def _end_within(self, seconds: float, code: int) -> None:
        self._code, self._deadline = self._code or code, min(self._deadline, time.monotonic() + seconds)

    def wait(self) -> int:
        while time.monotonic() < self._deadline:
            codes = [child.poll() for child in self.children]
            for rank, code in enumerate(codes):
                if code and code in _STOPPED:
                    self._end_within(_TO_EXIT, code)
                elif code and 128 - code == self._code:  # our signal came before the rank could handle it
                    return self._code
                elif code and code < 0:
                    hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
                    print(f"Error: rank {rank} was ended by {signal.Signals(-code).name}.{hint}", file=sys.stderr)
                    return ResourceError.exit_code
                elif code:
                    return code
            if None not in codes:
                break
            time.sleep(0.1)
        return self._code
