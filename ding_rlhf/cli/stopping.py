"""What a training command does when it is stopped: its exit code, and the command that resumes it."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from ding_rlhf.bonus.agent import Agent
from ding_rlhf.config.layers import as_dict
from ding_rlhf.config.stored import redact_overrides, secrets_notice
from ding_rlhf.distributed.watchdog import LAUNCHER_VARIABLE, end_every_rank
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Interrupted
from ding_rlhf.framework.signals import handle_signals
from ding_rlhf.run.folder import RunFolder


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """Exit with 130 for Ctrl-C and 143 for SIGTERM, also while models load and after a second signal."""
    received: list[signal.Signals] = []

    def interrupt(number: signal.Signals) -> None:
        received.append(number)
        raise KeyboardInterrupt

    with handle_signals(interrupt):
        try:
            yield
        except Interrupted as stop:
            sys.exit(stop.code)
        except (KeyboardInterrupt, Exception) as error:  # an import that is cut short may raise anything
            if not received and isinstance(error, Exception):
                raise
            number = received[0] if received else signal.SIGINT
            end_every_rank(f"Stopped by {number.name}.", 128 + number)


def refuse_run_of_another_command(command: str, source: str) -> None:
    """Refuse a run folder of another stage, and name the right command."""
    run = RunFolder(source)
    if os.path.exists(run.versions):
        own = {"rl": "train", "reward": "train-reward"}.get(run.stage(), run.stage())
        if own != command:
            advised = shlex.join([*_program_words(), own, source, "--resume"])
            raise InputError(f"{source} is a run of `{own}`, not of `{command}`. To go on, run:\n  {advised}")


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
        return f"{notice}To go on, launch it as before, with the arguments:\n  {shlex.join(arguments)}"
    return f"{notice}To go on, run:\n  {shlex.join([*program, *arguments])}"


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
