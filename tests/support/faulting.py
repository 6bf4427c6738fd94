"""Helpers for tests that break a run and resume it."""

import shlex
from pathlib import Path

from click.testing import CliRunner

import runs
from ding_rlhf.cli import main


def invoke(*arguments, code=0):
    """Run a `ding-rlhf` command in this process, check its exit code, and return its output."""
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def advised(output):
    """Return the words of the resume command that a stopped run printed."""
    return shlex.split(output.partition("To resume, run:\n")[2].splitlines()[0])


def resume_as_advised(output):
    """Run the resume command that a stopped run printed."""
    words = advised(output)
    assert words[1:3] == ["-m", "ding_rlhf"]
    invoke(*words[3:])


def checkpoints(folder):
    """Return the names of a run's checkpoints, oldest first."""
    return sorted(path.name for path in Path(folder, "ckpt").glob("*"))


def litter(folder):
    """Return the hidden temporary files and folders that unfinished writes have left in a run folder."""
    return [path for path in Path(folder).rglob(".*") if path.name != ".lock"]


def contents(folder):
    """Return the bytes of every file under a folder, by relative path."""
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_run(folder, unbroken):
    """Assert that a resumed run has the weights, metrics and samples of an uninterrupted one, and no temporary file."""
    for name in ("model", "best"):
        runs.assert_identical(runs.weights(f"{folder}/{name}"), runs.weights(f"{unbroken}/{name}"))
    assert runs.untimed(folder) == runs.untimed(unbroken)
    ours, theirs = contents(folder), contents(unbroken)
    for path in theirs:
        if path.name.startswith(("rollouts", "samples")):
            assert ours[path] == theirs[path], path
    assert not litter(folder)
