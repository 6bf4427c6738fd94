import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_rlhf.data import DemonstrationSet, PreferenceSet, PromptSet, split_by_prompt
from ding_rlhf.data.layouts import row_set
from ding_rlhf.data.layouts.columns import split_texts
from ding_rlhf.data.messages import Rendered, said
from ding_rlhf.errors import InputError

Q, A, B = said("user", "q"), said("assistant", "a"), said("assistant", "b")
SYSTEM = said("system", "s")
HH = "\n\nHuman: q\n\nAssistant: a\n\nAssistant: more\n\nHuman: so?\n\nAssistant:"
HUMAN, GPT = {"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}


@pytest.mark.parametrize(
    ("row", "layout", "prompt", "truth"),
    [
        ({"Prompt": " q"}, "trl", " q", None),
        ({"messages": [Q, A, Q, B]}, "trl", [Q, A, Q], None),
        ({"chosen": [Q, A], "rejected": [Q, B]}, "trl", [Q], None),
        ({"prompt": [{**Q, "name": None}], "reward_model": {"ground_truth": "1"}}, "verl", [Q], None),
        (["q", "a", "q"], "moss", [Q, A, Q], None),
        (["q", "a"], "moss", [Q], None),
        ({"chosen": HH + " x", "rejected": HH}, "hh", HH, None),
        ({"prompt": HH, "chosen": " x", "rejected": " y"}, "dahoas", HH, None),
        ({"input": "q", "label": "007"}, "openrlhf", "q", "007"),
        ({"context_messages": [Q], "answer": 0}, "openrlhf", [Q], 0),
        ({"prompt": "q", "answer": "1", "ground_truth": "2"}, "openrlhf", "q", "2"),
        ({"instruction": "i", "input": "c", "output": None}, "alpaca", [said("user", "i\nc")], None),
        ({"instruction": "q", "input": "", "system": "s", "history": [["q", "a"]]}, "alpaca", [SYSTEM, Q, A, Q], None),
        ({"conversations": [HUMAN, GPT], "system": "s"}, "sharegpt", [SYSTEM, Q], None),
        ({"question": "q", "answer": "so\u2028\n#### -1,200"}, "gsm8k", [Q], "-1200"),
        ({"text": "q"}, "text", "q", None),
    ],
)
def test_prompts(row, layout, prompt, truth):
    prompts = PromptSet([row])
    assert (prompts.layouts, prompts[0].prompt, prompts[0].columns.get("ground_truth")) == ([layout], prompt, truth)
    assert isinstance(prompts[0].prompt, Rendered) == (prompt == HH)
    assert ("ground_truth" in prompts.column_names) == (truth is not None)
    assert isinstance(row, list) or row.items() <= prompts[0].columns.items()


def test_a_key_or_a_layout_overrides_the_guess():
    row = {"instruction": "i", "input": "c", "My Ask": "m"}
    assert PromptSet([row], "my_ask")[0].prompt == PromptSet([row], "my ask")[0].prompt == "m"
    assert PromptSet([row], layout="openrlhf")[0].prompt == "c"
    assert isinstance(PromptSet([{"prompt": "[INST] q"}], layout="dahoas")[0].prompt, Rendered)
    with pytest.raises(InputError, match="Did you mean 'alpaca'"):
        PromptSet([row], layout="alpacca")


def test_each_file_has_its_own_layout(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"instruction": "q"}')
    (tmp_path / "b.csv").write_text("prompt\n\"[{'role': 'user', 'content': 'q'}]\"")
    prompts = PromptSet(tmp_path)
    assert (prompts.layouts, [row.prompt for row in prompts]) == (["alpaca", "trl"], [[Q], [Q]])


def test_dropped_answers_are_counted(caplog):
    PromptSet([["q"], ["q", "a"], ["q", "a"]])
    assert "2 of 3 rows end with an answer" in caplog.text


CALL = {"name": "f", "arguments": {"x": 1}}
CALLED = {**said("assistant", ""), "tool_calls": [{"type": "function", "function": CALL}]}
TOOL_USE = [HUMAN, {"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "o"}, GPT]


@pytest.mark.parametrize(
    ("row", "prompt", "completion"),
    [
        ({"prompt": "q", "completion": " a"}, "q", " a"),
        ({"prompt": [Q, A, Q], "completion": [B]}, [Q, A, Q], [B]),
        ({"messages": [SYSTEM, Q, A, Q, B, Q]}, [SYSTEM, Q], [A, Q, B]),
        ({"prompt": "q", "messages": [Q, A]}, [Q], [A]),
        ({"text": "t"}, "", "t"),
        (["q", "a"], [Q], [A]),
        ({"instruction": "q", "output": "b", "history": [["q", "a"]]}, [Q], [A, Q, B]),
        ({"instruction": "q", "output": ["a", "b"]}, [Q], [A]),
        ({"conversations": TOOL_USE}, [Q], [CALLED, said("tool", "o"), A]),
        ({"question": "q", "answer": "#### 1"}, [Q], [said("assistant", "#### 1")]),
        ({"input": "q", "output": "a"}, "q", "a"),
        ({"chosen": HH + " x", "rejected": HH + " y"}, HH, " x"),
    ],
)
def test_demonstrations(row, prompt, completion):
    (read,) = DemonstrationSet([row])
    assert (read.prompt, read.completion) == (prompt, completion)


def test_demonstrations_with_nothing_to_learn_are_counted(caplog):
    rows = [
        {"prompt": "q", "completion": text, "label": label} for text, label in (("a", True), (" ", True), ("b", False))
    ]
    assert [row.completion for row in DemonstrationSet(rows)] == ["a"]
    assert "1 of 3 rows have an empty answer" in caplog.text
    assert "1 of 3 rows are labelled as bad" in caplog.text


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        ({"prompt": "q", "chosen": " a", "rejected": " b"}, "q", (" a", " b")),
        ({"prompt": [Q], "chosen": [A], "rejected": [B]}, [Q], ("a", "b")),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]}, [Q], ("a", "b")),
        ({"chosen": "The sky is blue", "rejected": "The sky is black"}, "The sky is", (" blue", " black")),
        ({"chosen": "Good", "rejected": "Gory"}, "", ("Good", "Gory")),
        ({"chosen": HH + " I can", "rejected": HH + " I won't"}, HH, (" I can", " I won't")),
        ({"chosen": ["q", "a", "q", "a"], "rejected": ["q", "a", "q", "b"]}, [Q, A, Q], ("a", "b")),
        ({"instruction": "q", "output": ["a", "b", "a", "c"]}, [Q], ("a", "b", "c")),
        ({"conversations": [HUMAN], "chosen": GPT, "rejected": {**GPT, "value": "b"}}, [Q], ("a", "b")),
    ],
)
def test_preferences(row, prompt, answers):
    (read,) = PreferenceSet([row])
    assert (read.prompt, read.answers, read.margin) == (prompt, answers, 0)


def pair(prompt="q", chosen="a", rejected="b", **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def test_margins():
    assert [row.margin for row in PreferenceSet([pair(margin=m) for m in (2, "0.5", "1,5", None)])] == [2, 0.5, 1.5, 0]


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        (PreferenceSet, {"prompt": "q", "chosen": "a"}, "there is no 'rejected' column"),
        (PreferenceSet, pair(chosen=True), "'chosen' must be text"),
        (PreferenceSet, pair(chosen=[A]), ".*both be text"),
        (PreferenceSet, pair(margin="1,234"), "'margin' must be a number"),
        (PreferenceSet, {"instruction": "q", "output": list("abcdefghijk")}, "'output' must rank 2 to 10"),
        (DemonstrationSet, {"prompt": "q"}, "there is no answer to learn"),
        (DemonstrationSet, {"conversations": [{"from": "humen", "value": "q"}]}, ".*Did you mean 'human'"),
        (PromptSet, {"instruction": "q", "history": ["q"]}, "'history' must hold"),
        (PromptSet, {"prompt": [Q], "tools": "[{"}, "'tools': not valid JSON"),
    ],
)
def test_broken_rows(kind, row, message):
    with pytest.raises(InputError, match=f"row 1: {message}"):
        kind([row])


def test_useless_pairs_are_counted_at_once_or_on_reading(monkeypatch, caplog):
    rows = [pair(), pair(rejected="a"), pair(chosen=" "), pair(rejected="a"), pair("r")]
    counts = {"have identical answers": 2, "have an empty answer": 1}
    small = PreferenceSet(rows)
    assert (len(small), small[1].origin, small.skipped) == (2, "the given data, row 5", counts)
    assert "2 of 5 rows have identical answers" in caplog.text
    with pytest.raises(InputError, match="no usable rows"):
        PreferenceSet(rows[1:4])
    monkeypatch.setattr(row_set, "CHECKED_WHOLE", 2)
    large = PreferenceSet(rows)
    assert (len(large), large.take(range(5)), large.skipped) == (5, list(small), counts)
    assert "So far, 1 of the rows read have an empty answer" in caplog.text
    assert [len(side) for side in split_by_prompt(large, 0.5, 0)] == [1, 1]


PARTS = st.lists(st.sampled_from(["a", "b", " ", ".", "好", "\n\nHuman:", "\n\nAssistant:"]), max_size=6).map("".join)


@given(PARTS, PARTS, PARTS)
def test_an_implicit_prompt_loses_no_text(start, first, second):
    texts = [start + first, start + second]
    prompt, answers = split_texts(texts)
    assert [prompt + answer for answer in answers] == texts
    assert prompt.endswith("Assistant:") or [bool(a.strip()) for a in answers] == [bool(t.strip()) for t in texts]


JUNK = st.sampled_from(
    [None, "", "t", HH, "#### 1", 3, True, [], ["q"], ["q", "a"], [Q], [A], [Q, A], GPT, [{}], [[]], {}]
)
COLUMNS = "prompt messages chosen rejected instruction output history conversations question answer input text tools"


@given(st.lists(st.dictionaries(st.sampled_from(COLUMNS.split()), JUNK, max_size=4), min_size=10, max_size=10))
def test_any_row_is_read_or_refused_by_name(rows):
    for row in rows:
        for kind in (PromptSet, DemonstrationSet, PreferenceSet):
            try:
                outcome = kind([row])[0].origin
            except InputError as error:
                outcome = str(error)
            assert outcome.startswith("the given data")


def test_no_prompt_is_on_both_sides_of_a_split():
    rows = PreferenceSet([pair(f"q{number % 50}", f"a{number}") for number in range(200)])
    train, held_out = split_by_prompt(rows, 0.2, seed=1)
    assert (len(train), len(held_out)) == (160, 40)
    assert not {row.prompt for row in train} & {row.prompt for row in held_out}
    assert sorted(row.origin for row in [*train, *held_out]) == sorted(row.origin for row in rows)
    assert list(held_out) != list(split_by_prompt(rows, 0.2, seed=2)[1])
    assert {row.origin for row in split_by_prompt(held_out, 0.5, 0)[0]} < {row.origin for row in held_out}
    with pytest.raises(InputError, match="only one prompt"):
        split_by_prompt(PreferenceSet([pair(), pair(chosen="c")]), 0.5, 0, by="prompt")


def test_rows_without_a_prompt_split_by_content_and_alike_in_every_process():
    rows = [{"text": f"t{number % 20}"} for number in range(40)]
    held_out = [row.completion for row in split_by_prompt(DemonstrationSet(rows), 0.25, 3)[1]]
    assert (len(held_out), len(set(held_out))) == (10, 5)
    code = (
        "from ding_rlhf.data import DemonstrationSet, split_by_prompt; "
        f"print([row.completion for row in split_by_prompt(DemonstrationSet({rows}), 0.25, 3)[1]])"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code], text=True, env={**os.environ, "PYTHONHASHSEED": "5"}
    )
    assert printed == f"{held_out}\n"
