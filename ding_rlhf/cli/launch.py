"""`--nproc`: several ranks on this machine."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import click

from ding_rlhf.distributed.watchdog import LAUNCHER_VARIABLE
from ding_rlhf.errors import InputError

nproc_option = click.option("--nproc", type=click.IntRange(min=1), help="Start this many ranks on this machine.")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launch(arguments: Sequence[str], count: int) -> int:
    """Run `ding-rlhf arguments` on `count` ranks. When one fails the rest are ended. Returns the exit code."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("--nproc starts the ranks itself, so it cannot run under another launcher.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": max(cores // count, 1),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port(), LAUNCHER_VARIABLE: os.getpid()}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    children: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(count):
            variables = {**defaults, **os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
            environment = {name: str(value) for name, value in variables.items()}
            children.append(subprocess.Popen([sys.executable, "-m", "ding_rlhf", *arguments], env=environment))
        return _first_failure(children)
    finally:
        for child in children:
            child.kill()
            child.wait()


def _first_failure(children: Sequence[subprocess.Popen[bytes]]) -> int:
    while True:
        codes = [child.poll() for child in children]
        for rank, code in enumerate(codes):
            if code and code < 0:
                hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
                print(f"Error: rank {rank} was ended by {signal.Signals(-code).name}.{hint}", file=sys.stderr)
                return 128 - code
            if code:
                return code
        if None not in codes:
            return 0
        time.sleep(0.1)
