"""A run that gets no scores stops and says why. A setting of the reward that could not act is refused."""

from pathlib import Path

import pytest
from click.testing import CliRunner

import launching
import runs
import tiny
from ding_rlhf import InputError
from ding_rlhf import middleware as mw
from ding_rlhf.bonus import PPOF
from ding_rlhf.cli import main
from ding_rlhf.envs import ChatEnv
from ding_rlhf.reward_model import FunctionReward, JudgeReward
from ding_rlhf.run import migration
from serving import completion, serving

REFUSAL = {"choices": [{"message": {"content": None, "refusal": "Not this."}, "finish_reason": "stop"}]}


def command(name, config, **changes):
    return CliRunner().invoke(main, [name, launching.write(config | changes)], catch_exceptions=False)


@pytest.mark.parametrize(("name", "algorithm"), [("train", "ppo"), ("train", "dapo"), ("evaluate", "ppo")])
def test_a_reward_that_is_always_none_stops_even_a_short_run(name, algorithm, config):
    Path("never.py").write_text("def never(response):\n    return None\n")
    collect = config["collect"] | {"answers_per_question": 2}
    reward = [{"function": "never.py:never"}]
    result = command(name, config, algorithm=algorithm, reward=reward, max_iter=2, collect=collect)
    assert (result.exit_code, Path("run/model").exists()) == (2, False)
    assert "('never') was None for every answer" in result.output


@pytest.mark.parametrize(
    ("name", "reply", "code", "reason"),
    [
        ("train", (400, "no such model"), 2, "no such model"),
        ("train", (503, "overloaded"), 75, "overloaded"),
        ("evaluate", REFUSAL, 2, "the judge refused: 'Not this.'"),
    ],
)
def test_a_judge_that_scores_nothing_stops_the_run_with_its_reason(name, reply, code, reason, config):
    with serving(lambda _: reply) as server:
        judge = {"judge": "big", "url": server.url, "rubric": "Kind?", "retries": 0}
        result = command(name, config, reward=[judge], max_iter=2)
    assert (result.exit_code, reason in result.output.rpartition("Error:")[2]) == (code, True)


def test_an_evaluation_judge_that_scores_nothing_stops_the_run_before_it_trains(config):
    with serving(lambda _: (400, "no such model")) as server:
        judge = {"judge": "big", "url": server.url, "rubric": "Kind?", "retries": 0}
        result = command("train", config, eval={"reward": [judge]})
    assert (result.exit_code, "the first evaluation" in result.output) == (2, True)
    assert not Path("run/ckpt").exists()


def iterations_run(reward, iterations, prompts=2):
    done = []
    collector = mw.ChatCollector(runs.make_policy(), ChatEnv(tiny.ROWS), prompts, max_new_tokens=1)
    try:
        runs.run(
            [collector, mw.reward_estimator(lambda prompts: reward(len(done), len(prompts))), done.append], iterations
        )
    except InputError as error:
        assert "No answer in" in str(error)  # noqa: PT017
    return len(done)


def test_a_long_run_stops_early_but_a_few_unscored_batches_do_not_stop_a_healthy_one():
    assert iterations_run(lambda done, count: [None] * count, 50, prompts=8) == 2
    assert iterations_run(lambda done, count: [1 if done < 2 else None] * count, 50, prompts=8) == 4
    assert iterations_run(lambda done, count: [1 if done % 5 == 3 else None] * count, 20) == 20


def test_a_judge_that_stops_answering_in_mid_run_stops_it():
    done = []
    collector = mw.ChatCollector(runs.make_policy(), ChatEnv(tiny.ROWS), 1, max_new_tokens=1)
    with serving(lambda _: REFUSAL if done else completion("Score: 1")) as server:
        steps = [collector, mw.reward_estimator(JudgeReward("big", "Kind?", url=server.url)), done.append]
        with pytest.raises(InputError, match=r"3 batches in a row .* 'judge' failed.*Not this"):
            runs.run(steps, 50)
    assert len(done) == 3


BUILT = FunctionReward(runs.vowels)
SERVER = {"search": {"command": "search", "args": ["${corpus}"]}}
TOOLS = {"tools": [runs.vowels]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": {"function": runs.vowels, "timeout_score": 0}}, "`timeout_score` goes with `timeout`"),
        ({"reward": {"model": "any", "timeout_score": 0}}, "`timeout_score` does not go with `model`"),
        ({"reward": {"function": runs.vowels, "weight": 0}}, "every part has `weight` 0"),
        *(
            ({"reward": {"function": BUILT, key: value}}, f"`{key}` cannot apply to a reward that is already built")
            for key, value in {"args": {"a": 1}, "workers": 2, "timeout": 1, "name": "mine"}.items()
        ),
        (
            {
                "reward": {
                    "judge": "a",
                    "url": "http://127.0.0.1",
                    "rubric": "?",
                    "max_new_tokens": 9,
                    "args": {"max_tokens": 5},
                }
            },
            "cannot both apply",
        ),
        ({"env": TOOLS | {"start_timeout": 5}}, "`start_timeout` goes with `mcp`"),
        ({"env": TOOLS | {"paths": {"here": "."}}}, "`paths` goes with `mcp`"),
        ({"env": {"mcp": SERVER, "paths": {"corpus": ".", "corpsu": "."}}}, "no server has ..corpsu"),
        ({"env": TOOLS | {"max_turns": 1, "call_reward": max}}, "`call_reward` needs `max_turns` of 2"),
    ],
)
def test_a_setting_that_could_not_act_is_refused(changes, message, config):
    with pytest.raises(InputError, match=message):
        PPOF(cfg=config | changes)


def test_a_stored_config_is_given_the_keys_that_keep_its_meaning(tmp_path):
    (tmp_path / "mine.py").write_text("def plain(): ...\nasync def waiting(): ...\n")
    plain, waiting = ({"function": f"{tmp_path}/mine.py:{name}", "timeout": 5} for name in ("plain", "waiting"))
    assert (migration.migrate_reward_part(plain), migration.migrate_reward_part(waiting)) == (
        plain | {"workers": 8},
        waiting,
    )
    assert migration.migrate_reward_part({"model": "any", "timeout_score": 0}) == {"model": "any"}
    assert migration.migrate_env(TOOLS | {"mcp": None, "start_timeout": 5}) == TOOLS | {"mcp": None}
    assert migration.migrate_env({"mcp": SERVER, "paths": {"corpus": "a", "other": "b"}})["paths"] == {"corpus": "a"}
