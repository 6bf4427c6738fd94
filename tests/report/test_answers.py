import json
import math
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from ding_rlhf.report import write_report
from ding_rlhf.report.answers import scan_line
from ding_rlhf.report.formatting import spread_indices
from ding_rlhf.report.run import LogLine
from ding_rlhf.strict_json import json_line
from made_up_runs import answers_of, data_of, metrics, rollout, words_of, write

TEXTS = st.text() | st.just('", "reward": 7, "reward_parts": ')


@given(st.integers(0, 10**9), TEXTS, TEXTS, st.none() | st.floats(-1e200, 1e200) | st.just(math.nan))
def test_scanning_a_line_finds_what_parsing_does(iteration, prompt, answer, reward):
    text = json_line(rollout(iteration, [answer], reward, prompt)).encode()
    with mock.patch.object(LogLine, "parse", side_effect=AssertionError("the logger's own line was parsed")):
        scanned = scan_line(LogLine(Path(), 1, 0, text))
    assert scanned == scan_line(LogLine(Path(), 1, 0, b" " + text))  # the space forces parsing


@given(st.integers(0, 300), st.integers(2, 70))
def test_a_spread_has_both_ends_and_no_wide_gap(count, most):
    chosen = sorted(spread_indices(count, most))
    assert len(set(chosen)) == len(chosen) == min(count, most)
    if count > 1:
        assert (chosen[0], chosen[-1]) == (0, count - 1)
        assert max(map(int.__sub__, chosen[1:], chosen)) <= math.ceil(2 * count / (len(chosen) - 1))


def test_a_sample_holds_each_shown_iterations_best_and_worst(tmp_path):
    logged = [rollout(n, ["a"], (place * 37) % 101) for n in (1, 2) for place in range(101)]
    shown = data_of(write_report(write(tmp_path / "run", rollouts=logged)))["answers"][0]
    assert shown["total"] == 202
    for iteration in shown["iterations"]:
        assert len(iteration["answers"]) < iteration["total"] == 101
        assert [answer["reward"] for answer in iteration["answers"][:3]] == [100, 0, 50]


def test_a_split_character_is_one_token_with_the_sum_of_the_kl(tmp_path):
    logged = rollout(tokens=["", "", "語", "!"], advantages=[0.0, 0.3, 0.6, None])
    (answer,) = answers_of(write_report(write(tmp_path / "run", rollouts=[logged])))
    assert [token[:4] for token in answer["parts"][0]["tokens"]] == [["語", 3, 0.3, 0.75], ["!", 1, None, 0.25]]


@pytest.mark.parametrize("place", ["model", "best", "ckpt/iter_000002/description", None])
def test_rollouts_without_texts_use_any_tokenizer_in_the_folder(place, tmp_path):
    tokenizer = tiny.byte_tokenizer(None)
    logged = rollout(tokens=["", "é", "語", "", "", "<|end|>"], response_ids=tokenizer.encode("é語<|end|>"))
    del logged["tokens"]
    folder = write(tmp_path / "run", rollouts=[logged])
    if place:
        tokenizer.save_pretrained(folder / place)
    (answer,) = answers_of(write_report(folder))
    texts = [token[0] for token in answer["parts"][0]["tokens"]]
    assert (texts, answer["response"]) == (
        (["é", "語", "<|end|>"], None) if place else ([None] * 6, logged["response"])
    )


def test_a_long_answer_keeps_both_ends_and_counts_the_rest(tmp_path):
    logged = rollout(tokens=[f" {n}" for n in range(5000)], prompt="p" * 10_000)
    (answer,) = answers_of(write_report(write(tmp_path / "run", rollouts=[logged])))
    head, gap, tail = answer["parts"]
    assert (head["tokens"][0][0], tail["tokens"][-1][0], answer["length"], answer["kl"]) == (" 0", " 4999", 5000, 1250)
    assert len(head["tokens"]) + gap["leftOut"] + len(tail["tokens"]) == 5000
    assert "7,000 characters" in answer["prompt"][0][1]


def test_prompts_are_paired_only_with_themselves(tmp_path):
    folder = write(tmp_path / "run", samples=[("a", 0, 1), ("b", 1, 0.5), ("c", None, 1), ("d", 0, 1)])
    latest = folder / "eval/samples.json"
    latest.write_text(json.dumps(json.loads(latest.read_text().replace('"d"', '"other"'))[::-1]))
    found = data_of(write_report(folder))["pairs"][0]
    assert (found["total"], found["rose"], found["fell"]) == (3, 1, 1)
    assert {pair["prompt"][0][1]: pair["gain"] for pair in found["pairs"]} == {"a": 1, "b": -0.5, "c": 0}


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 16])
def test_the_page_stays_under_10_mb_whatever_the_runs_hold(count, tmp_path):
    rows = metrics(1200, **{f"source/{number}": lambda n: -math.pi / n / 1e9 for number in range(520 // count)})
    logged = [rollout(n // 10, ["<語>"] * 1100, prompt="🙂" * 5000) for n in range(200 // count)]
    samples = [(f"{n}" + "🙂" * 5000, 0, 1) for n in range(20)]
    page = write_report(*(write(tmp_path / str(n), rows, logged, {}, samples) for n in range(count)))
    assert page.stat().st_size < 10_000_000
    assert answers_of(page)
    assert "these are not drawn" in words_of(page)


@pytest.mark.slow
def test_100_000_answers_give_a_page_under_10_mb(tmp_path):
    folder = write(tmp_path / "run", metrics(400))
    lines = [json_line(rollout(0, [" word"] * 64, n)).removeprefix('{"iter": 0') for n in range(250)]
    with (folder / "rollouts.jsonl").open("w") as file:
        file.writelines(f'{{"iter": {n}{line}' for n in range(1, 401) for line in lines)
    page = write_report(folder)
    shown = data_of(page)["answers"][0]
    assert (shown["total"], shown["iterations"][0]["number"], shown["iterations"][-1]["number"]) == (100_000, 1, 400)
    assert page.stat().st_size < 10_000_000
