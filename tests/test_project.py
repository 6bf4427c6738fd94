import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import runs
import tiny
from ding_rlhf.bonus import PPOF
from ding_rlhf.cli import main

ROOT = Path(__file__).parents[1]


def test_imports_point_down():
    # In a process of its own, since the linter turns off every logger that exists.
    program = "from importlinter.cli import lint_imports; exit(lint_imports(no_cache=True))"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


@pytest.fixture
def stand_ins(models, tmp_path, monkeypatch):
    """Tiny models in folders named like the real ones, so that the examples run unchanged."""
    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.lm(max_position_embeddings=256), "distilbert/distilgpt2")
    judge = tiny.classifier(num_labels=2, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    tiny.save(judge, "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    Path("dizoo").symlink_to(ROOT / "dizoo")


def test_the_readmes_pipeline_trains(stand_ins):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example.replace("max_step=100", "max_step=2"), {})
    assert [row["iter"] for row in runs.lines("runs/demo/metrics.jsonl")] == [0, 1, 2]
    assert runs.weights("runs/demo/model").keys() == runs.weights("distilbert/distilgpt2").keys()


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_sampling_example_runs(stand_ins):
    names = {}
    exec(examples("sampling.md", "python")[0], names)
    assert len(names["samples"]) == len(names["mask"]) == 8


def test_the_reward_and_middleware_examples_train(stand_ins, config):
    Path("my_rewards.py").write_text(examples("rewards.md", "python")[0])
    Path("mine.py").write_text(examples("middleware.md", "python")[0])
    for page in ("rewards.md", "middleware.md"):
        config |= yaml.safe_load(examples(page, "yaml")[0])
    PPOF(cfg={**config, "data": {"train": [{"prompt": "a", "importance": 2}]}}).train(step=1)
    metrics = runs.lines("run/metrics.jsonl")[-1]
    assert (metrics["importance/mean"], metrics["reward/brevity/mean"]) == (2, 1)


def test_the_own_algorithm_example_trains(config):
    Path("mine.py").write_text(examples("algorithms.md", "python")[0])
    PPOF(cfg={**config, "algorithm": "mine.py:MINE"}).train(step=1)
    assert runs.lines("run/metrics.jsonl")[-1]["learn/grad_norm"] > 0


def test_the_recipes_three_commands_run_in_a_row(stand_ins):
    asked = [[{"role": "user", "content": "q" * number}] for number in range(1, 5)]
    answers = {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    Path("preferences.jsonl").write_text("\n".join(json.dumps({"prompt": prompt, **answers}) for prompt in asked))
    Path("demonstrations.jsonl").write_text(json.dumps({"messages": asked[0] + answers["chosen"]}))
    for config in examples("recipe.md", "yaml"):
        *_, command, file = config.splitlines()[0].split()
        Path(file).write_text(config)
        small = ["collect.max_new_tokens=2"] if command == "train" else []
        assert CliRunner().invoke(main, [command, file, "max_iter=1", *small], catch_exceptions=False).exit_code == 0
    assert "value/mean" in runs.lines("runs/ppo/metrics.jsonl")[-1]


@pytest.mark.parametrize(("number", "file", "metric"), [(0, "my_tools.py", "tool_calls"), (1, "my_game.py", "turns")])
def test_the_tool_and_game_examples_train(number, file, metric, config):
    Path(file).write_text(examples("agents.md", "python")[number])
    actor = tiny.save(tiny.lm(max_position_embeddings=512), "actor")
    PPOF(model=actor, cfg=config | yaml.safe_load(examples("agents.md", "yaml")[number])).train(step=1)
    assert {f"env/{metric}", "reward/env_steps/mean"} <= runs.lines("run/metrics.jsonl")[-1].keys()
