import asyncio
import math

import numpy as np
import pytest
import torch

import runs
from ding_rlhf import InputError
from ding_rlhf.envs import ChatEnv
from ding_rlhf.middleware import ChatCollector
from ding_rlhf.middleware.reward import add_scores
from ding_rlhf.reward_model import FunctionReward, WeightedReward

ASKED = [{"role": "user", "content": "two"}]
ROWS = [
    {"prompt": "one", "code": "007", "data_source": "s", "reward_model": {"ground_truth": "1"}, "extra_info": {"i": 0}},
    {"prompt": ASKED, "code": "008", "data_source": "t", "reward_model": {"ground_truth": "2"}, "extra_info": None},
]


@pytest.fixture(scope="module")
def batch():
    return runs.run([ChatCollector(runs.make_policy(), ChatEnv(ROWS, shuffle=False), 2, max_new_tokens=4)])[
        0
    ].train_data


def scores(function, batch, **options):
    return [found and found["score"] for found in FunctionReward(function, **options).score(batch)]


def test_a_function_gets_what_it_names(batch):
    seen = []

    def reward(prompt, response, messages, code, is_eval, if_val, unknown="default", *, scale):
        seen.append((prompt, response, messages, code, is_eval, if_val, unknown, scale))
        return 0

    FunctionReward(reward, args={"scale": 2}).score(batch, is_eval=True)
    reply = {"role": "assistant", "content": batch.responses[1]}
    assert seen[1] == (ASKED, batch.responses[1], [*ASKED, reply], "008", True, True, "default", 2)


def test_a_function_cannot_change_the_data(batch):
    scores(lambda messages, extra_info: (messages[0].clear(), (extra_info or {}).clear(), 0)[2], batch)
    assert (batch.prompts[1][0]["content"], batch.rows[0]["extra_info"]) == ("two", {"i": 0})


def test_verls_signature(batch):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": int(ground_truth) + (solution_str == batch.responses[0]), "pred": data_source}

    assert FunctionReward(compute_score).score(batch) == [{"score": 2.0}, {"score": 2.0}]


def test_trls_signature(batch):
    def reward(completions, code, **kwargs):
        assert completions == [batch.responses[0], [{"role": "assistant", "content": batch.responses[1]}]]
        assert (kwargs["prompts"], kwargs["completion_ids"]) == (["one", ASKED], batch.answer_ids())
        assert kwargs["data_source"] == ["s", "t"]
        return [float(code[0]), None]

    assert scores(reward, batch) == [7.0, None]


def test_async_calls_overlap_up_to_the_bound_even_inside_a_running_loop(batch):
    running, peaks = [], []

    async def reward(code):
        running.append(code)
        await asyncio.sleep(0.01)
        peaks.append(len(running))
        running.remove(code)
        return int(code)

    async def notebook():
        return scores(reward, batch.select([0, 1] * 4), concurrency=3)

    assert asyncio.run(notebook()) == [7, 8] * 4
    assert max(peaks) == 3


@pytest.mark.parametrize("value", [True, 1, np.float32(1), torch.tensor(1.0), {"score": 1, "other": 5}])
def test_numbers_of_any_type(value, batch):
    assert scores(lambda: value, batch) == [1.0, 1.0]


@pytest.mark.parametrize("value", [math.nan, math.inf, "1", [1, 2], {"reward": 1}, {"score": math.nan}])
def test_a_bad_result_names_the_function_and_the_row(value, batch):
    with pytest.raises(InputError, match=r"'judge' returned .* row 2"):
        scores(lambda code: 0 if code == "007" else value, batch, name="judge")


def test_an_exception_names_the_function_the_row_and_the_line(batch):
    def plain(code):
        return 1 / (int(code) - 8)

    async def waiting(code):
        return plain(code)

    for function in (plain, waiting):
        with pytest.raises(InputError, match=rf"'{function.__name__}' failed on .*row 2: ZeroDivisionError.*line \d+"):
            scores(function, batch)


@pytest.mark.parametrize(("name", "value"), [("concurrency", 0), ("workers", -1)])
def test_a_count_that_would_run_no_call_is_refused(name, value):
    with pytest.raises(InputError, match=f"{name} must be 1 or more"):
        FunctionReward(lambda: 1, **{name: value})


def test_a_batched_function_must_score_every_answer(batch):
    with pytest.raises(InputError, match="list of 2 scores"):
        scores(lambda completions: [1.0], batch)


def test_a_sum_weighs_the_parts_that_apply_and_keeps_each(batch):
    def some(code):
        return {"score": 2, "extra": 9} if code == "007" else None

    def every():
        return 1

    assert WeightedReward([(some, 0.5), every, every]).score(batch) == [
        {"score": 3.0, "some": 2.0, "some/extra": 9.0, "every": 1.0, "every_2": 1.0},
        {"score": 2.0, "every": 1.0, "every_2": 1.0},
    ]


def test_a_sum_logs_the_score_that_a_subclass_has_replaced(batch):
    class Halved(FunctionReward):
        def score(self, batch, is_eval=False):
            found = super().score(batch, is_eval)
            found[:] = [{"score": each["score"] / 2} for each in found]
            return found

    assert WeightedReward([Halved(lambda: 4, "part")]).score(batch) == [{"score": 2, "part": 2}] * 2


def test_figures_beside_no_score_are_logged_and_the_part_still_does_not_apply(batch):
    def some(code):
        return {"score": 2 if code == "007" else None, "tried": int(code), "why": "none"}

    metrics = add_scores(batch, WeightedReward([some]), is_eval=False)
    assert (metrics["reward/mean"], metrics["reward/unscored"], metrics["reward/some/tried/mean"]) == (2, 1, 7.5)
    assert batch.score_notes[1] == {"some/why": "none"}
    assert FunctionReward(some).score(batch)[1] is None
