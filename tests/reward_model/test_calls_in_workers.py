import asyncio
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import runs
import tiny
from ding_rlhf import InputError
from ding_rlhf.envs import ChatEnv
from ding_rlhf.middleware import ChatCollector
from ding_rlhf.reward_model import FunctionReward


@pytest.fixture(scope="module")
def batch():
    return runs.run([ChatCollector(runs.make_policy(), ChatEnv(tiny.ROWS, shuffle=False), 3, max_new_tokens=2)])[
        0
    ].train_data


def test_calls_run_side_by_side_and_give_the_same_scores(batch, tmp_path):
    def meeting(code):
        print("this must not disturb the replies")
        (tmp_path / code).touch()
        while len(list(tmp_path.iterdir())) < 3:  # passes only if all three are running
            time.sleep(0.01)
        return {"score": int(code), "process": os.getpid()}

    scores = FunctionReward(meeting, workers=3, timeout=60).score(batch)
    assert [found["score"] for found in scores] == [0, 1, 2]
    assert len({found["process"] for found in scores} - {os.getpid()}) == 3


def test_a_call_that_holds_the_interpreter_is_ended_with_its_children_and_the_next_one_runs(batch, tmp_path, caplog):
    def stuck(level):
        if level == 1:
            (tmp_path / "child").write_text(
                str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"]).pid)
            )
            re.match("(a+)+$", "a" * 99 + "b")
        return level

    assert FunctionReward(stuck, workers=1, timeout=1).score(batch) == [{"score": 0}, None, {"score": 2}]
    assert "The first is the given data, row 2: it timed out after 1 s" in caplog.text
    status = Path("/proc", (tmp_path / "child").read_text(), "status")
    assert not status.exists() or "zombie" in status.read_text()


def test_a_failure_does_not_wait_for_an_earlier_call_that_is_slow(batch):
    def reward(level):
        time.sleep(600 * (level == 0))
        return 1 / (level - 1)

    with pytest.raises(InputError, match="row 2: ZeroDivisionError"):
        FunctionReward(reward, workers=2, timeout=300).score(batch)


def test_an_async_call_has_a_deadline_and_can_be_given_a_score_for_missing_it(batch):
    async def stuck(level):
        await asyncio.sleep(999 * (level == 1))
        return 1

    scores = FunctionReward(stuck, timeout=0.2, timeout_score=-1).score(batch)
    assert [(found["score"], found["timed_out"]) for found in scores] == [(1, 0), (-1, 1), (1, 0)]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("1 / (level - 1)", "ZeroDivisionError.*line 3"),
        ("level and os._exit(7)", "code 7"),
        ("level and input()", "EOFError"),
    ],
)
def test_a_failure_in_a_worker_names_the_function_the_row_and_the_cause(body, cause, batch, tmp_path):
    (tmp_path / "bad.py").write_text(f"import os\ndef judge(level):\n    return {body}\n")
    with pytest.raises(InputError, match=f"'judge' failed on .*row 2: .*{cause}"):
        FunctionReward(f"{tmp_path}/bad.py:judge", workers=1).score(batch)


@pytest.mark.parametrize("workers", [None, 1])
def test_what_a_trl_function_logs_is_kept(workers, batch):
    def reward(completions, level, trainer_state, log_metric, **kwargs):
        log_metric("step", trainer_state.global_step)
        kwargs["log_extra"]("double", [2 * number for number in level])
        return level

    assert FunctionReward(reward, workers=workers).score(batch)[2] == {"score": 2, "step": 0, "double": 4}
