import json
import random
from collections import Counter

import pytest

from ding_rlhf import InputError
from ding_rlhf.data import PreferenceSet, PromptSet, hold_out, split_by_prompt
from ding_rlhf.data.layouts.row_set import CHECKED_WHOLE
from ding_rlhf.data.order import sample_order
from ding_rlhf.data.splits import TrainedPrompts


def numbered(count, **columns):
    return [{"prompt": f"q{n}", **columns} for n in range(count)]


def prompts(rows):
    return [row.prompt for row in rows]


def pairs(prompt_of, count=200):
    return PreferenceSet(
        [{"prompt": prompt_of(n), "chosen": f"good {n}", "rejected": f"bad {n}"} for n in range(count)]
    )


@pytest.mark.parametrize(
    ("count", "share", "held"),
    [(19, None, 0), (20, None, 2), (200, None, 20), (2000, None, 128), (200, 0, 0), (2000, 0.25, 500), (8, 0.01, 1)],
)
def test_a_tenth_is_held_out_within_bounds_or_else_the_given_share(count, share, held):
    split = hold_out(PromptSet(numbered(count)), share)
    assert (len(split.held_out or ()), len(split.train)) == (held, count - held)


def test_a_held_out_prompt_takes_all_its_rows_with_it_in_whatever_order_or_form_they_come():
    rows = [*numbered(50), *({"prompt": [{"role": "user", "content": f"q{n} "}]} for n in range(50))]
    chosen = []
    for _ in range(2):
        split = hold_out(PromptSet(rows))
        assert (len(split.held_out), len(split.train)) == (5, 90)
        assert split.count_trained(list(PromptSet(rows))) == 90
        chosen.append(split.keys)
        random.Random(0).shuffle(rows)
    assert chosen[0] == chosen[1]


def test_every_source_is_held_out_from_but_none_is_lost_to_training():
    rows = [{"prompt": f"q{n}", "data_source": "rare" if n < 2 else "alone" if n == 2 else "usual"} for n in range(100)]
    split = hold_out(PromptSet(rows))
    assert Counter(row.columns["data_source"] for row in split.held_out) == {"rare": 1, "usual": 9}


def test_a_prompt_that_has_most_of_the_rows_stays_in_training():
    for n in range(20):
        assert len(hold_out(PromptSet(numbered(20) + [{"prompt": f"q{n}"}] * 80)).train) == 98


def test_rows_with_one_placeholder_prompt_are_told_apart_only_where_an_env_reads_them():
    rows = PromptSet([{"prompt": "play", "secret": n % 50, "board": object()} for n in range(100)])
    assert hold_out(rows).held_out is None
    with pytest.raises(InputError, match="only one prompt"):
        hold_out(rows, 0.1)
    split = hold_out(rows, rows_are_tasks=True)
    held, trained = ({row.columns["secret"] for row in side} for side in (split.held_out, split.train))
    assert (len(held), len(trained), held & trained) == (5, 45, set())
    assert split.count_trained(list(rows)) == 90


class Counted:
    """Rows that count how often they are read."""

    reads = 0

    def __len__(self):
        return 2 * CHECKED_WHOLE

    def __getitem__(self, index):
        self.reads += 1
        return {"prompt": f"q{index % CHECKED_WHOLE}", "data_source": "late" if index > 0.99 * len(self) else "early"}


def test_a_large_set_is_split_and_sampled_without_being_read_whole():
    rows = PromptSet(source := Counted())
    split = hold_out(rows)
    assert len(split.held_out) == 128
    assert split.count_trained(list(split.held_out)) == 0
    assert {rows[index].columns["data_source"] for index in sample_order(rows)[:2]} == {"early", "late"}
    trained = TrainedPrompts(rows, by_content=False)
    trained.catch_up(taken=3, seed=0, shuffle=False)
    assert trained.count(rows.take(range(10))) == 3
    assert source.reads < len(source) / 10


def test_a_sample_has_every_file_and_source_and_then_their_proportions(tmp_path):
    files = {"a": numbered(150, data_source="x"), "b": numbered(48, data_source="x"), "c": numbered(2, data_source="y")}
    for name, rows in files.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({**row, "file": name}) + "\n" for row in rows))
    rows = PromptSet(tmp_path)
    order = sample_order(rows).tolist()
    assert sorted(order) == list(range(200))
    assert {row.columns["file"] for row in rows.take(order[:3])} == {"a", "b", "c"}
    assert Counter(row.columns["file"] for row in rows.take(order[:100])) == {"a": 75, "b": 24, "c": 1}
    assert max(index for index in order[:16] if index < 150) > 50


@pytest.mark.parametrize(
    "prompt_of", [lambda n: "Review:", lambda n: f"Stem {n % 2}:", lambda n: "Review:" if n else "Other:"]
)
def test_pairs_under_a_generic_prompt_are_split_by_their_answers(prompt_of):
    train, held_out = split_by_prompt(pairs(prompt_of), 0.1, seed=0)
    assert (len(train), len(held_out)) == (180, 20)


def test_equal_pairs_under_a_generic_prompt_stay_on_one_side():
    rows = [{"prompt": "Review:", "chosen": f"good {n % 50}", "rejected": "bad"} for n in range(200)]
    train, held_out = split_by_prompt(PreferenceSet(rows), 0.1, seed=0)
    assert len(held_out) == 20
    assert not {row.answers for row in train} & {row.answers for row in held_out}


def test_the_splits_of_stored_runs_are_made_again():
    """The expected prompts are those that version 0.2.0 held out."""
    assert set(prompts(split_by_prompt(pairs(lambda n: f"q{n % 40}"), 0.1, seed=3)[1])) == {"q20", "q23", "q24", "q37"}
    assert prompts(split_by_prompt(pairs(lambda n: f"q{n % 2}"), 0.1, seed=3, by="prompt")[1]) == ["q0"] * 100
