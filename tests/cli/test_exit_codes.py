"""How a command ends on an exception that is not the package's own."""

import errno
import subprocess
import sys

import click
import pytest
import torch
from click.testing import CliRunner

from ding_rlhf.cli import main
from ding_rlhf.cli.exit_codes import Commands
from ding_rlhf.distributed.watchdog import Watchdog
from ding_rlhf.errors import InputError, RunError


def too_large():
    try:
        torch.empty(2**60, dtype=torch.uint8)
    except RuntimeError as error:
        return error


def caused(error, cause):
    error.__cause__ = cause
    return error


FAILURES = [
    (MemoryError(), 75, "The machine has run out of memory (MemoryError)."),
    (too_large(), 75, "The machine has run out of memory (RuntimeError: "),
    (torch.OutOfMemoryError("Tried to allocate 2 GiB"), 75, "out of memory (OutOfMemoryError: Tried to allocate 2 GiB"),
    (RuntimeError("CUDA error: out of memory"), 75, "The machine has run out of memory"),
    (OSError(errno.ENOSPC, "No space left on device", "cache/x"), 75, "The disk is full (OSError: [Errno 28]"),
    (caused(InputError("The reward failed."), MemoryError()), 75, "The reward failed."),
    (caused(InputError("The reward failed."), KeyError()), 2, "The reward failed."),
    (RunError("No reply from postgres://me:hush@host"), 1, "postgres://me:<hidden>@host"),
]


@pytest.mark.parametrize(("error", "code", "message"), FAILURES)
def test_a_failure_has_its_code_and_a_plain_message(error, code, message):
    def fail():
        raise error

    done = CliRunner().invoke(Commands(commands=[click.Command("fail", callback=fail)]), ["fail"])
    assert (done.exit_code, message in done.output) == (code, True)


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        *FAILURES,
        (RuntimeError("Timed out waiting 1000ms for recv"), 75, "for another rank"),
        (KeyError("redis://:hush@host"), 1, "KeyError: 'redis://:<hidden>@host'"),
    ],
)
def test_a_rank_ends_the_others_with_the_same(error, code, message):
    class Recording(Watchdog):
        def __init__(self):
            self._rank, self._timeout = 1, 1.0

        def _fail(self, message, code):
            raise SystemExit(message, code)

    with pytest.raises(SystemExit) as ending:
        Recording()._on_error(type(error), error, None)
    assert (ending.value.args[1], message in ending.value.args[0]) == (code, True)


def test_a_traceback_exits_with_1_and_shows_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "hush-hush-hush")
    program = (
        "import os; from ding_rlhf.cli import main\n"
        "main.command('bug')(lambda: {}[os.environ['SERVICE_TOKEN']])\n"
        "main(['bug'])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("Traceback")
    assert done.stderr.endswith("KeyError: '<hidden>'\n")


def test_a_usage_error_shows_no_secret(tmp_path):
    done = CliRunner().invoke(main, ["export", str(tmp_path), "out", "reward.0.args.api_key=hush"])
    assert (done.exit_code, "api_key=<hidden>" in done.output) == (2, True)
