"""An answer that runs a reward out of time or room must not gain by it."""

import asyncio
import dataclasses
import math
import threading

import pytest
import torch

import runs
import tiny
from ding_rlhf import middleware as mw
from ding_rlhf.envs import ChatEnv
from ding_rlhf.middleware import reward as scoring
from ding_rlhf.reward_model import FunctionReward, JudgeReward, LanguageRewardModel, ServedReward, as_reward
from ding_rlhf.reward_model.served import RewardServer
from serving import completion, running, serving

LONG = "a very long answer"
RESPONSES = ["a", LONG, "bb", "ccc"]  # two groups of two


@pytest.fixture(scope="module")
def sampled():
    collector = mw.ChatCollector(runs.make_policy(), ChatEnv(tiny.ROWS, shuffle=False), 2, 2, max_new_tokens=2)
    return runs.run([collector])[0].train_data


@pytest.fixture
def batch(sampled):
    return dataclasses.replace(sampled, responses=RESPONSES)


def slow_on_long(score, **options):
    async def check(response):
        await asyncio.sleep(999 * (response == LONG))
        return score(response)

    return FunctionReward(check, timeout=0.1, **options)


def scores(batch, reward):
    scoring.add_scores(batch, as_reward(reward), is_eval=False)
    return batch.scores.tolist()


def test_a_long_answer_that_times_out_is_trained_against_even_if_all_others_are_right(batch):
    def collect(ctx):
        ctx.train_data = batch

    ctx = runs.run([collect, mw.reward_estimator(slow_on_long(lambda _: 1)), mw.group_estimator()])[0]
    assert ctx.train_data.scores.tolist() == [1, 0, 1, 1]
    assert ctx.train_data.advantages[:, 0].sign().tolist() == [1, -1, 0, 0]
    assert [ctx.metrics[f"reward/{name}"] for name in ("mean", "overruns", "unscored")] == [0.75, 1, 0]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([slow_on_long(lambda text: -len(text))], [-1, -3, -2, -3]),
        ([(slow_on_long(len), -2)], [-2, -6, -4, -6]),
        ([[(slow_on_long(len), -2)]], [-2, -6, -4, -6]),
        ([([slow_on_long(len)], -2)], [-2, -6, -4, -6]),
        ([lambda: 5, (slow_on_long(lambda _: 0), -1)], [5, 0, 5, 5]),  # it does not escape a penalty
        ([(lambda response: len(response), -1), (slow_on_long(len), -1)], [-2, -len(LONG) - 3, -4, -6]),
        ([slow_on_long(len, timeout_score=7)], [1, 7, 2, 3]),
        ([lambda: 5, (slow_on_long(len), 0)], [5, 5, 5, 5]),
    ],
)
def test_it_scores_no_better_than_any_other_answer_or_than_its_own_other_parts(parts, expected, batch):
    assert scores(batch, parts) == expected


def test_an_answer_to_which_no_weighted_part_applies_is_still_left_out(batch):
    parts = [lambda response: None if response == "a" else 2, (lambda: 1, 0)]
    assert scores(batch, parts) == pytest.approx([math.nan, 2, 2, 2], nan_ok=True)


def test_an_evaluation_in_parts_takes_the_worst_score_from_all_of_them(batch):
    parts = [batch.select([place]) for place in range(4)]
    for part in parts:
        scores(part, slow_on_long(lambda text: -len(text)))
    whole = type(batch).concat(parts)
    scoring.finish_evaluation(whole)
    assert whole.scores.tolist() == [-1, -3, -2, -3]


@pytest.mark.parametrize(
    "failure",
    [completion("Score: 9. But", "length"), (400, {"error": {"code": "context_length_exceeded"}}), (504, "late")],
)
def test_a_judge_that_a_long_answer_overruns(failure, batch):
    def reply(request):
        return failure if LONG in request.body["messages"][0]["content"] else completion("Score: 9")

    with serving(reply) as server:
        assert scores(batch, JudgeReward("big", "Kind?", url=server.url, retries=0)) == [9, 0, 9, 9]


def test_a_served_reward_that_one_answer_stalls_scores_the_rest_of_the_request(batch):
    release = threading.Event()

    def reply(request):
        release.wait(20 * (LONG in request.body["responses"]))
        return {"scores": [2] * len(request.body["responses"])}

    with serving(reply) as server:
        found = scores(batch, ServedReward(server.url, timeout=1, retries=0))
        release.set()
    assert found == [2, 0, 2, 2]


def test_a_reward_model_that_has_no_room_for_the_answer(batch):
    model = LanguageRewardModel(tiny.classifier(), tokenizer=tiny.tokenizer(), name="model", max_tokens=12)
    server = RewardServer("127.0.0.1", 0)
    with running(server, lambda: server.serve(model)):
        for reward in (model, ServedReward(server.url, name="model")):
            first, long, *rest = scores(batch, [reward, lambda: 100])
            assert (long, min(first, *rest) > 50) == (0, True)
            assert batch.score_notes[1]["model/failure_kind"] == "too_long"


def test_a_long_system_prompt_does_not_count_against_the_answer(batch):
    tokenizer = tiny.tokenizer(template=tiny.TEMPLATE)
    model = LanguageRewardModel(tiny.classifier(), tokenizer=tokenizer, max_tokens=12, system_prompt=LONG)
    assert [found is None for found in model.score(batch)] == [False, True, False, False]


def test_an_episode_that_hangs_its_env(batch):
    batch.finish_reasons = ["stop", "timeout", "stop", "stop"]
    batch.env_scores = torch.tensor([-1, math.nan, -4, 2])
    assert scores(batch, lambda: 1) == [0, -3, -3, 3]


def test_a_turn_that_was_cut_off_is_penalised_wherever_it_comes(batch):
    def collect(ctx):
        counts = {"cut_turns": torch.tensor([0.0, 2, 0, 1])}
        ctx.train_data = dataclasses.replace(batch, finish_reasons=["stop"] * 3 + ["length"], env_counts=counts)

    ctx = runs.run([collect, mw.reward_estimator(lambda: 1, missing_eos_penalty=3)])[0]
    assert ctx.train_data.rewards.sum(1).tolist() == [1, -2, 1, -2]
