"""A run that is killed outright, at any moment, resumes to the same result. kill_and_resume.py does the killing."""

import json
import sys
from pathlib import Path

import pytest

import launching
from ding_rlhf.config.layers import merge
from faulting import assert_same_run, checkpoints

DRIVER = str(Path(__file__).with_name("kill_and_resume.py"))


@pytest.mark.slow
def test_twenty_kills_at_random_moments_lose_no_finished_checkpoint_and_change_no_result(configs):
    changes = {
        "max_iter": 36,
        "learn": {"kl_target": 0.01, "kl_horizon": 8, "lr_schedule": "cosine", "batch_size": 5, "reward_norm": True},
        "checkpoint": {"freq": 2, "keep": 1},
    }
    command = [sys.executable, DRIVER, "train", launching.write(merge(configs["train"], changes))]
    launching.finish(launching.start(command, env={"CUDA_VISIBLE_DEVICES": ""}))
    kills = json.loads(Path("kills.json").read_text())
    print(*kills, sep="\n")
    assert [kill["code"] for kill in kills] == [-9] * 20
    assert all(max(kill["kept"], default="") >= kill["finished"] for kill in kills)
    cut_short = {kill["phase"] for kill in kills if kill["scratch"]}
    assert cut_short >= {"save", "prune", "best", "model"}  # these kills did fall in the middle of a write
    assert_same_run("run", "whole")
    assert checkpoints("run") == checkpoints("whole")
