"""A small run of each stage, with a step that plants a fault."""

import json
from pathlib import Path

import pytest

from ding_rlhf.config.layers import merge

# $PLANT is Python code, run in the middle of iteration $PLANT_AT.
PLANTED = """
import os, signal, time

import psutil

iteration = 0


def step(ctx, policy):
    global iteration
    iteration = ctx.iteration
    if os.environ.get("PLANT_AT") == str(iteration):
        exec(os.environ["PLANT"])
    yield
    iteration = 0


def rising():
    return min(iteration, 32)
"""
PAIRS = [{"prompt": f"q{n}:", "chosen": "good" + "," * (n % 3), "rejected": "bad" + "?" * (n % 5)} for n in range(12)]


@pytest.fixture
def configs(config, models):
    """By command. Each evaluates after iterations 0, 2 and 4, and is best at the last."""
    Path("planted.py").write_text(PLANTED)
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    rl = {
        "max_iter": 4,
        "eval": {"reward": [{"function": "planted.py:rising"}], "max_rows": 2},
        "log": {"rollouts": True},
        "middleware": [{"use": "planted.py:step", "before": "multistep_trainer"}],
    }
    supervised = {
        **{key: config[key] for key in ("exp_name", "precision", "eval")},
        "max_iter": 4,
        "model": {"base": models["actor"]},
        "data": {"train": "pairs.jsonl", "eval": "pairs.jsonl"},
        "learn": {"learning_rate": 1e-3, "batch_size": 4},
        "middleware": [{"use": "planted.py:step", "before": "supervised_trainer"}],
    }
    return {"train": merge(config, rl), **dict.fromkeys(["sft", "dpo", "train-reward"], supervised)}


@pytest.fixture
def plant(monkeypatch):
    def plant(iteration, code=""):
        monkeypatch.setenv("PLANT_AT", str(iteration))
        monkeypatch.setenv("PLANT", code)

    return plant
