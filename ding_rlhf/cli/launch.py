"""Launching this program: on several ranks of this machine (`--nproc`), and again to resume a run.

torch's elastic launcher is not used: importing it took 1.7 s and 220 MB before any rank could start, and it replaces
the ranks' exit codes, which tell a scheduler whether to retry, with its own.
"""

import contextlib
import math
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import click
import psutil

from ding_rlhf.bonus.agent import Agent
from ding_rlhf.config.layers import as_dict, redact_overrides
from ding_rlhf.config.stored import secrets_notice
from ding_rlhf.distributed.watchdog import LAUNCHER_VARIABLE
from ding_rlhf.errors import InputError, ResourceError
from ding_rlhf.framework.signals import handle_signals
from ding_rlhf.processes.reaper import kill_at_exit
from ding_rlhf.processes.worker import describe_exit
from ding_rlhf.run.folder import RunFolder

nproc_option = click.option("--nproc", type=click.IntRange(min=1), help="Start this many ranks on this machine.")
_STOPPED_BY_SIGNAL = (128 + signal.SIGINT, 128 + signal.SIGTERM)  # exit codes
_EXIT_SECONDS = 10.0  # for the other ranks, once one has stopped at a signal
_ABORT_SECONDS = 1.0  # for all ranks, after a second signal


def launch(arguments: Sequence[str], count: int, saves_at_signal: bool = False) -> int:
    """Run `ding-rlhf arguments` on `count` ranks, and return the exit code. When one rank fails, the rest are killed.

    With `saves_at_signal`, Ctrl-C and SIGTERM are passed on, and after the first the ranks have time to save.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("--nproc starts the ranks itself, so it cannot run under another launcher.")
    # A rank is started as this process was, so that it can print the command that resumes.
    program = [sys.argv[0]] if os.path.basename(sys.argv[0]) == "ding-rlhf" else ["-m", "ding_rlhf"]
    shared, ranks = _shared_environment(count), _Ranks(saves_at_signal)
    with handle_signals(ranks.on_signal):
        try:
            for rank in range(count):
                environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                ranks.processes.append(subprocess.Popen([sys.executable, *program, *arguments], env=environment))
                kill_at_exit(psutil.Process(ranks.processes[-1].pid))
            return ranks.wait()
        finally:
            for process in ranks.processes:
                process.kill()
                process.wait()


def _shared_environment(count: int) -> dict[str, str]:
    """Return the environment of every rank. The user's own variables override the first two."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host, free_port = probe.getsockname()
    return {
        "OMP_NUM_THREADS": str(max(cores // count, 1)),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        **os.environ,
        "MASTER_ADDR": host,
        "MASTER_PORT": str(free_port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        LAUNCHER_VARIABLE: str(os.getpid()),
    }


class _Ranks:
    """The ranks' processes, and how long they have left after a signal."""

    def __init__(self, saves_at_signal: bool) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._saves_at_signal = saves_at_signal
        self._exit_code, self._deadline = 0, math.inf

    def on_signal(self, number: signal.Signals) -> None:
        if not self._saves_at_signal:
            sys.exit(128 + number)
        self._exit_within(_ABORT_SECONDS if self._exit_code else math.inf, 128 + number)
        for process in self.processes:
            process.send_signal(number)

    def _exit_within(self, seconds: float, code: int) -> None:
        self._exit_code = self._exit_code or code
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def wait(self) -> int:
        """Return the exit code once all ranks have exited, one has failed, or the time after a signal is up."""
        while time.monotonic() < self._deadline:
            codes = [process.poll() for process in self.processes]
            for rank, code in enumerate(codes):
                if not code:
                    continue
                if code in _STOPPED_BY_SIGNAL:
                    self._exit_within(_EXIT_SECONDS, code)
                elif code > 0:
                    return code
                elif 128 - code == self._exit_code:  # our signal came before the rank had a handler for it
                    return self._exit_code
                else:
                    print(f"Error: rank {rank} {describe_exit(code)}.", file=sys.stderr)
                    return ResourceError.exit_code
            if None not in codes:
                break
            time.sleep(0.1)
        return self._exit_code


def refuse_run_of_another_command(command: str, source: str) -> None:
    """Refuse a run folder of another stage, and name the right command."""
    run = RunFolder(source)
    if os.path.exists(run.versions):
        own = {"rl": "train", "reward": "train-reward"}.get(run.stage(), run.stage())
        if own != command:
            advised = shlex.join([*_program_words(), own, source, "--resume"])
            raise InputError(f"{source} is a run of `{own}`, not of `{command}`. To resume, run:\n  {advised}")


def resume_advice(command: str, source: str, overrides: Sequence[str], agent: Agent) -> str:
    """Return the command that resumes the run, with references in place of secrets.

    It repeats the command as it was given, since the run's stored config lacks any Python objects.
    """
    config = as_dict(agent.cfg)
    shown = redact_overrides(overrides, config)
    notice = f"{secrets_notice(config)} " if list(shown) != list(overrides) else ""
    given = [source, *shown]
    if not agent.cfg.exp_name:
        given.append(f"exp_name={os.path.relpath(agent.folder)}")
    is_own_launch, size = LAUNCHER_VARIABLE in os.environ, os.environ.get("WORLD_SIZE", "1")
    options = ["--resume", "--nproc", size] if is_own_launch else ["--resume"]
    has_dash = any(argument.startswith("-") for argument in given)
    arguments = [command, *options, "--", *given] if has_dash else [command, *given, *options]
    program = _program_words() if is_own_launch or size == "1" else _launcher_words()
    if program is None:
        return f"{notice}To resume, launch it as before, with the arguments:\n  {shlex.join(arguments)}"
    return f"{notice}To resume, run:\n  {shlex.join([*program, *arguments])}"


def _program_words() -> list[str]:
    """Return the words that start this program in a shell."""
    script = sys.argv[0]
    if Path(script).name != "ding-rlhf":
        return [sys.executable, "-m", "ding_rlhf"]
    return ["ding-rlhf" if shutil.which("ding-rlhf") == script else script]


def _launcher_words() -> list[str] | None:
    """Return the words before our own arguments in the parent's command, such as torchrun's. None if unknown."""
    ours = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank=")]
    with contextlib.suppress(psutil.Error):
        words: list[str] = psutil.Process(os.getppid()).cmdline()
        if words[-len(ours) :] == ours and "ding_rlhf" in words[: -len(ours)]:
            return words[: -len(ours)]
    return None
