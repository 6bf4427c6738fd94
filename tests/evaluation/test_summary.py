import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_rlhf import InputError
from ding_rlhf.evaluation import paired_difference, summarize
from ding_rlhf.run.evaluation import read_samples, write_samples


def samples(*rows):
    """Each row is a prompt, its scores, and perhaps its source."""
    return [
        {"input": prompt, "score": score, "data_source": source[0] if source else None, "batch_index": index}
        for index, (prompt, scores, *source) in enumerate(rows)
        for score in scores
    ]


def values(table):
    return {name: found["value"] if isinstance(found, dict) else found for name, found in table.items()}


def test_each_source_is_summed_up_by_prompt_and_an_unscored_answer_is_no_zero():
    summary = summarize(
        samples(("a", [1, 0, 0], "x"), ("b", [1, None, 1], "x"), ("c", [None] * 3), ("d", [2, 5, 2], 7))
    )
    x, unscored, other = (summary["data_sources"][name] for name in ("x", "default", "7"))
    measures = {"@1": 2 / 3, "@2": 5 / 6, "@3": 1}
    expected = {kind + k: value for kind in ("pass", "best") for k, value in measures.items()}
    assert values(x) == pytest.approx({"prompts": 2, "answers": 6, "unscored": 1, "mean@3": 2 / 3, **expected})
    assert (x["pass@3"]["prompts"], unscored["mean@3"]) == (1, {"value": None, "interval": None, "prompts": 0})
    assert (other["best@2"]["value"], summary["overall"]["mean@3"]["value"]) == pytest.approx((4, 13 / 9))


def test_more_answers_to_the_same_prompts_do_not_pass_for_more_prompts():
    few, many = (summarize(samples(("a", [0.2] * n), ("b", [0.9] * n)))["overall"][f"mean@{n}"] for n in (1, 50))
    assert few["interval"] == pytest.approx(many["interval"])


def test_a_score_that_was_rounded_to_fp32_still_passes():
    assert summarize(samples(("a", [float(np.float32(0.7)), 0.69])), 0.7)["overall"]["pass@1"]["value"] == 0.5


def test_pairs_are_found_by_prompt_and_what_both_share_drops_out():
    first = samples(("a", [0]), ("b", [10]), ("a", [20]), ("only here", [99]), ("c", [None]))
    second = samples(("c", [5, 5]), ("b", [11, 11]), ("a", [0, 2]), ("a", [21, 21]))
    found = paired_difference(first, second)
    assert found["overall"]["mean"] == {"first": 10, "second": 11, "value": 1, "interval": [1, 1], "prompts": 3}
    assert (found["unpaired"], "pass@2" in found["overall"]) == ({"first": 1, "second": 0}, False)
    with pytest.raises(InputError, match="no prompt in common"):
        paired_difference(first, samples(("z", [1])))


@given(st.lists(st.text("=+-@\N{FULLWIDTH EQUALS SIGN}\t\r\n \"',a\u2028é"), min_size=1))
def test_any_text_survives_both_files_and_no_cell_is_a_formula(tmp_path_factory, texts):
    folder, written = tmp_path_factory.getbasetemp() / "samples", samples(*((text, [-1]) for text in texts))
    write_samples(folder, written)
    assert read_samples(folder / "samples.json") == written
    with (folder / "samples.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [row["input"] for row in csv.DictReader(file)]
    assert all(cell in (text, f"'{text}") for cell, text in zip(cells, texts, strict=True))
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\N{FULLWIDTH EQUALS SIGN}"))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "not valid JSON"),
        ("{}", "an array"),
        ("[1]", "sample 1: it needs"),
        (json.dumps(samples(("a", [1, "1"]))), "sample 2: its 'score'"),
        (json.dumps(samples(("a", [float("nan")]))), "sample 1: its 'score'"),
    ],
)
def test_a_broken_samples_file_is_named(text, message, tmp_path):
    (tmp_path / "samples.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_samples(tmp_path / "samples.json")
