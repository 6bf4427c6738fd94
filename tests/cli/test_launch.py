"""How `--nproc` ends its ranks. A stub stands in for the command, so no rank loads torch."""

import subprocess
import sys
import time

import psutil
import pytest

from ding_rlhf.processes.reaper import is_alive

# The launcher starts its ranks with its own script if that has the command's name.
STUB = """
import os, signal, sys, time

if "RANK" not in os.environ:
    from ding_rlhf.cli.launch import launch
    sys.exit(launch(sys.argv[1:], 2))
os.write(1, b"%d\\n" % os.getpid())
if os.environ["RANK"] == "1":
    exec(sys.argv[1])
time.sleep(300)
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "ding-rlhf").write_text(STUB)
    return [sys.executable, tmp_path / "ding-rlhf"]


@pytest.mark.parametrize(
    ("failure", "code", "message"),
    [("sys.exit(2)", 2, ""), ("signal.raise_signal(signal.SIGKILL)", 75, "Error: rank 1 was ended by SIGKILL.")],
)
def test_one_ranks_failure_ends_the_rest_with_its_code(failure, code, message, command):
    done = subprocess.run([*command, failure], capture_output=True, text=True, timeout=60)
    assert (done.returncode, message in done.stderr) == (code, True)


def test_ranks_that_are_still_starting_end_with_a_launcher_that_is_killed(command):
    with subprocess.Popen([*command, "time.sleep(1); os.write(1, b'up\\n')"], stdout=subprocess.PIPE) as launcher:
        try:
            lines = [launcher.stdout.readline() for _ in range(3)]
            ranks = [psutil.Process(int(line)) for line in lines if line != b"up\n"]
        finally:
            launcher.kill()
    deadline = time.monotonic() + 30
    while any(map(is_alive, ranks)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
