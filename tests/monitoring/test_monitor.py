"""What takes too many iterations, or too odd a file, for a real run."""

import json
import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runs
from ding_rlhf import middleware as mw
from ding_rlhf.diagnosis import Monitor, diagnose
from ding_rlhf.distributed import ranks
from ding_rlhf.errors import InputError
from ding_rlhf.monitoring.signs import KEYS


def numbered(rows):
    return [{"iter": number, **row} for number, row in enumerate(rows, 1)]


def truncated(pattern):
    return numbered({"length/truncated": 0.95 if mark == "x" else 0.8} for mark in pattern)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("xx.xx.xx", []),
        ("..xxx", [(3, 5, True)]),
        ("xxx..x..", [(1, 6, True)]),
        ("xxx...xx", [(1, 3, False)]),
        ("xxx...xxxx", [(7, 10, True)]),
    ],
)
def test_a_sign_must_last_to_be_raised_and_stay_away_to_pass(pattern, expected):
    assert [(found.since, found.until, found.holds) for found in diagnose(truncated(pattern))] == expected


def test_a_sign_that_comes_and_goes_is_news_ever_more_rarely_and_the_state_does_not_grow():
    monitor, news, sizes = Monitor(), [], []
    for row in truncated("xxx..." * 100):
        news += monitor.add(dict.fromkeys(["reward/mean", "eval/reward/mean", "eval/reward/std"], 0.5) | row)
        sizes.append(len(json.dumps(monitor.state_dict())))
    assert [found.since // 6 + 1 for found in news] == [1, 2, 4, 8, 16, 32, 64]
    assert max(sizes) < 1.05 * max(sizes[:20])


ODD = st.sampled_from([None, math.nan, math.inf, 1e300, 10**400, "text", [1], True, -1, 0, 0, 0.5, 1, 1, 30])
EVALUATED = ("eval/reward/mean", "eval/reward/std", "eval/data/rows", "eval/reward/a/mean", "eval/reward/a/std")
ROWS = st.fixed_dictionaries({}, optional=dict.fromkeys([*KEYS, *EVALUATED], ODD))


@given(st.lists(st.tuples(ROWS, st.integers(1, 12)), max_size=6), st.integers(0, 40))
def test_any_rows_can_be_read_and_a_break_anywhere_changes_nothing(stretches, cut):
    rows = [{}, {"iter": None}, *numbered(row for row, count in stretches for _ in range(count))]
    whole, resumed = Monitor(), Monitor()
    for row in rows[:cut]:
        whole.add(row)
    state = whole.state_dict()
    news = [whole.add(row) for row in rows[cut:]]
    resumed.load_state_dict(state)
    assert [resumed.add(row) for row in rows[cut:]] == news
    assert resumed.findings() == diagnose(rows)


def evaluated_run(rng, prompts, held_out, evaluations):
    """The training reward climbs throughout. `held_out` gives the chance of a pass from the share of the run done."""
    for number in range(evaluations + 1):
        share = statistics.fmean(rng.random() < held_out(number / evaluations) for _ in range(prompts))
        row = {"eval/reward/mean": share, "eval/reward/std": math.sqrt(share * (1 - share)), "eval/data/rows": prompts}
        yield {"iter": number, **row, **({"reward/mean": number, "reward/std": 0.1} if number else {})}


@pytest.mark.parametrize(("prompts", "chance"), [(2, 0.5), (4, 0.9), (16, 0.05), (16, 0.5), (64, 0.5)])
def test_the_noise_of_small_evaluations_is_not_taken_for_a_fall(prompts, chance):
    rng = random.Random(0)
    assert sum(bool(diagnose(evaluated_run(rng, prompts, lambda done: chance, 50))) for _ in range(100)) <= 2


def test_a_true_fall_is_found_through_that_noise_but_not_without_a_rise():
    rng = random.Random(0)
    falling = [list(evaluated_run(rng, 128, lambda done: 0.7 - 0.6 * abs(done - 0.3), 20)) for _ in range(20)]
    assert all([found.name for found in diagnose(rows)] == ["overoptimisation"] for rows in falling)
    assert not diagnose([row | {"reward/mean": -row["iter"]} for row in falling[0]])


def test_a_saturated_reward_model_does_not_excuse_a_collapse():
    def row(number):
        scores = {"reward/mean": min(0.5 + number / 20, 0.99), "reward/min": 0.01}
        return scores | {"reward/max": 0.999 - number % 3 / 1e4, "policy/entropy": 3 * 0.8**number}

    assert [found.name for found in diagnose(numbered(map(row, range(30))))] == ["entropy_collapse"]


def test_long_answers_may_gather_much_kl_and_a_target_may_ask_for_it():
    def found(**row):
        return bool(diagnose(numbered([{"kl/mean": 40, **row}] * 10)))

    assert [found(**{"length/mean": length}) for length in (100, 2000)] == [True, False]
    assert not found(**{"length/mean": 100, "kl/target": 30})


@pytest.mark.parametrize(
    ("row", "names"),
    [
        ({"env/tool_calls": 20, "env/tool_faults": 19}, ["tool_faults"]),
        ({"env/tool_calls": 20, "env/tool_faults": 10}, []),
        ({"env/tool_calls": 0, "env/tool_faults": 0}, ["no_tool_use"]),
        ({"loss": 2.0, "data/rows": 8, "data/cut": 8}, []),
    ],
)
def test_tools_and_supervised_rows(row, names):
    assert [found.name for found in diagnose(numbered([row] * 3))] == names


@pytest.mark.parametrize(("rank", "ignore", "expected"), [(0, (), 1), (1, (), 0), (0, ["truncation"], 0)])
def test_only_the_first_rank_warns_after_its_patience(rank, ignore, expected, monkeypatch, caplog):
    monkeypatch.setattr(ranks, "rank", lambda: rank)
    runs.run([lambda ctx: ctx.metrics.update({"length/truncated": 1}), mw.health_check(1, ignore)], 2)
    assert len(caplog.records) == expected


def test_bad_arguments_and_a_newer_state_are_refused():
    with pytest.raises(InputError, match="Did you mean 'kl_runaway'"):
        mw.health_check(ignore=["kl_run_away"])
    with pytest.raises(InputError, match="patience"):
        mw.health_check(0)
    with pytest.raises(InputError, match="health_check state was written by a later release"):
        Monitor().load_state_dict({"format_version": 2})
