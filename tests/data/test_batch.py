"""A per-token field of the user's own, on the batch. tests/policy/test_token_fields.py follows it into the loss."""

import copy
import dataclasses
import pickle

import pytest
import torch

from ding_rlhf import InputError
from ding_rlhf.data.batch import EpisodeBatch, length_mask
from ding_rlhf.run.checkpoint import dump_state, load_state


def make_batch(*lengths):
    count, sizes = len(lengths), torch.tensor(lengths, dtype=torch.int64)
    mask = length_mask(sizes, max(lengths, default=0))
    return EpisodeBatch(
        prompts=["p"] * count,
        prompt_ids=[[1]] * count,
        responses=["r"] * count,
        rows=[{}] * count,
        origins=["row"] * count,
        finish_reasons=["stop"] * count,
        lengths=sizes,
        group_ids=torch.arange(count),
        policy_versions=torch.zeros_like(sizes),
        response_ids=mask.cumsum(1) * mask,
        mask=mask,
        log_probs=-1.0 * mask,
    )


def with_field(*lengths):
    batch = make_batch(*lengths)
    batch.position = batch.response_ids.clone()
    return batch


@pytest.mark.parametrize(
    "move",
    [
        lambda batch: batch.select([2, 0]),
        lambda batch: batch.select(batch.lengths > 9),
        lambda batch: EpisodeBatch.concat([batch, with_field(5), make_batch()]),
        lambda batch: dataclasses.replace(batch, temperature=0.5),
        copy.deepcopy,
        lambda batch: pickle.loads(pickle.dumps(batch)),
        lambda batch: load_state(dump_state({"replay": batch}), "state")["replay"],
    ],
)
def test_a_field_stays_with_its_answers_and_keeps_its_dtype(move):
    moved = move(with_field(1, 3, 2))
    torch.testing.assert_close(moved.position, moved.response_ids)


def test_a_field_set_on_a_copy_leaves_the_original_alone():
    batch = with_field(2)
    other = dataclasses.replace(batch)
    other.position = other.extra = torch.zeros(1, 2, requires_grad=True)
    assert (batch.position.tolist(), hasattr(batch, "extra")) == ([[1, 2]], False)
    assert not other.extra.requires_grad


def test_batches_of_which_only_some_have_a_field_are_not_joined_unless_asked():
    parts = [with_field(2), make_batch(1)]
    with pytest.raises(InputError, match=r"Only some of the batches .* 'position'"):
        EpisodeBatch.concat(parts)
    assert EpisodeBatch.concat(parts, fill_missing=True).position.tolist() == [[1, 2], [0, 0]]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weight", torch.ones(2), r"weight must be an \[answers, tokens\] tensor of \[2, 3\], but is \[2\]. For one"),
        ("weight", torch.ones(3, 2), r"but is \[3, 2\]"),
        ("weight", [[1, 1, 1]] * 2, "but is a list"),
        ("select", torch.ones(2, 3), "'select' is a method of the batch"),
        ("advantage", torch.ones(2, 3), "Did you mean 'advantages'"),
        ("reward", torch.ones(2, 3), "Did you mean 'rewards'"),
    ],
)
def test_a_wrong_shape_a_taken_name_or_a_misspelt_built_in_field_is_refused(name, value, message):
    with pytest.raises(InputError, match=message):
        setattr(make_batch(1, 3), name, value)


def test_a_misspelt_read_names_the_field():
    with pytest.raises(AttributeError, match=r"no field 'positon'\. Did you mean 'position'"):
        _ = with_field(1).positon


def test_a_batch_stored_before_there_were_such_fields_loads_and_takes_one(monkeypatch):
    batch = make_batch(2)
    fields = {f.name: getattr(batch, f.name) for f in dataclasses.fields(batch) if f.name != "token_fields"}
    monkeypatch.setattr(EpisodeBatch, "__getstate__", lambda self: (None, fields), raising=False)
    stored = load_state(dump_state({"replay": batch}), "state")["replay"]
    stored.position = stored.response_ids
    assert list(stored.token_fields) == ["position"]
