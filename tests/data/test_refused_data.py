"""Data that would be read as something other than what it is."""

import json

import datasets
import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from ding_rlhf import errors
from ding_rlhf.data import DemonstrationSet, PreferenceSet, PromptSet
from ding_rlhf.errors import InputError

PAIR = {"prompt": "What is this?", "chosen": "A cat", "rejected": "A dog"}
KINDS = [PromptSet, DemonstrationSet, PreferenceSet]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("column", "value", "prompt"),
    [
        ("images", ["cat.png"], "<image>What is this?"),
        ("images", ["000123"], [{"role": "user", "content": "<image>What is this?"}]),
        ("Image", "https://example.org/cat.JPG?size=2", "What is this?"),
        ("image", {"bytes": b"\x89PNG", "path": None}, "What is this?"),
        ("image_1", np.zeros((2, 2)), "What is in <image 1>?"),
        ("image", "iVBORw0K" * 40, "What is this?"),
        ("videos", '["clips/cat.mp4"]', "What is this?"),
        ("audios", [{"array": [0.0, 0.1], "sampling_rate": 16_000}], "What is this?"),
    ],
)
def test_a_column_of_media_is_refused(kind, column, value, prompt):
    with pytest.raises(InputError, match=f"row 2: the column '{column}' holds (an image|video|audio), but models"):
        kind([PAIR, {**PAIR, "prompt": prompt, column: value}])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]},
        {"role": "user", "content": [{"type": "image", "text": ""}, {"type": "text", "text": "What is this?"}]},
        {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "UklG"}}]},
        {"role": "user", "content": [{"text": "What is this?", "image": "cat.png"}]},
        {"role": "user", "content": "What is this?", "images": ["cat.png"]},
        {"from": "human", "value": "<video>What is this?", "video": "clip-7"},
    ],
)
def test_media_in_a_message_is_refused(kind, message):
    with pytest.raises(InputError, match=r"row 1: 'prompt', message 1.* holds (an image|video|audio), but models"):
        kind([{**PAIR, "prompt": [message]}])


def test_a_dataset_with_an_image_feature_is_refused_without_decoding_it():
    def dataset(images):
        rows = datasets.Dataset.from_list([{"prompt": "q", "figures": images}])
        return rows.cast_column("figures", datasets.Sequence(datasets.Image()))

    with pytest.raises(InputError, match="the column 'figures' holds an image"):
        PromptSet(dataset([{"bytes": b"not decoded", "path": None}]))
    assert PromptSet(dataset([]))[0].prompt == "q"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Fix the bug.", "image": "python:3.12-slim", "video": "a talk about cats", "audios": 3},
        {"prompt": "What does <image> do in SVG?", "images": [], "image": None, "videos": "[]", "audio": np.array([])},
        {"prompt": "What does <image> do in SVG?", "imagery": "cat.png", "image": float("nan")},
    ],
)
def test_a_column_that_is_only_named_like_media_is_kept(row):
    assert PromptSet([row])[0].prompt == row["prompt"]


def folder_of(tmp_path, *names):
    for name in names:
        (tmp_path / name).write_text(json.dumps({"prompt": name}))
    return tmp_path


def test_evaluation_does_not_fall_back_to_the_training_rows(tmp_path):
    with pytest.raises(InputError, match=r"no validation or test files: train\.jsonl is named for the 'train' split"):
        PromptSet(folder_of(tmp_path, "train.jsonl", "more.jsonl"), held_out=True)
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list([{"prompt": "q"}]))
    splits.save_to_disk(tmp_path / "saved")
    with pytest.raises(InputError, match=r"no validation or test split, only: train\. Pass one split"):
        PromptSet(splits, held_out=True)
    with pytest.raises(InputError, match=r"only: train\. .* as in .*saved/train"):
        PromptSet(tmp_path / "saved", held_out=True)


def test_training_does_not_fall_back_to_the_test_files(tmp_path):
    with pytest.raises(InputError, match=r"no training files: test\.jsonl"):
        PromptSet(folder_of(tmp_path, "valid.jsonl", "test.jsonl"))


def test_a_folder_that_names_no_split_serves_either_side(tmp_path):
    assert len(PromptSet(folder_of(tmp_path, "a.jsonl", "b.jsonl"), held_out=True)) == len(PromptSet(tmp_path)) == 2


def test_a_json_file_of_splits_keeps_them_apart(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"train": ["trained"], "test": ["held out"]}))
    assert PromptSet(tmp_path / "a.json")[0].prompt == "trained"
    assert PromptSet(tmp_path / "a.json", held_out=True)[0].prompt == "held out"


def test_a_repeated_column_is_refused_in_every_table(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table([["a"], ["b"]], names=["prompt"] * 2), tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", pandas.DataFrame([["a", "b"]], columns=["prompt"] * 2)):
        with pytest.raises(InputError, match="two columns are named 'prompt'"):
            PromptSet(source)


def test_a_hub_that_is_down_is_not_the_users_fault(monkeypatch):
    def unreachable(*names, split):
        raise ConnectionError("Couldn't reach the hub")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    with pytest.raises(errors.ResourceError, match="cannot be fetched from the hub"):
        PromptSet("someone/sums")
