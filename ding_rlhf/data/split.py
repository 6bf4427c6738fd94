"""Holding demonstrations and preferences out so that no prompt is on both sides, and telling rows apart by prompt."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

import numpy as np

from ding_rlhf.data.demonstrations import Demonstration, DemonstrationSet
from ding_rlhf.data.messages import Messages
from ding_rlhf.data.preferences import Preference, PreferenceSet
from ding_rlhf.errors import InputError

log = logging.getLogger(__name__)

Rows = TypeVar("Rows", DemonstrationSet, PreferenceSet)
_GENERIC_ROWS, _GENERIC_SHARE = 20, 0.2  # a prompt with more rows than both is generic


def split_by_prompt(
    dataset: Rows, share: float, seed: int, by: Literal["auto", "prompt"] = "auto"
) -> tuple[Rows, Rows]:
    """Return views for training and for holding out. The second has about `share` of the rows, and at least one.

    Rows with one prompt stay together. Rows with no prompt are split by their answers, and so are those of a generic
    prompt that has too many rows to be held out, unless `by` is "prompt".
    """
    if not 0 < share < 1:
        raise InputError(f"The share to hold out must be between 0 and 1, but is {share}.")
    usable, keys = array("q"), array("q")
    for index, row in dataset.indexed(range(len(dataset))):
        usable.append(index)
        keys.append(prompt_key(row, seed))
    if by == "auto":
        rows_of = Counter(keys)
        too_large = {key for key in generic_prompts(rows_of) if rows_of[key] > share * len(keys)}
        places = [place for place, key in enumerate(keys) if key in too_large]
        for place in places:
            keys[place] = content_key(dataset[usable[place]], seed)
        if places:
            log.info("%d rows share a prompt with too many others, so they are split by their answers.", len(places))
    _, groups, sizes = np.unique(np.array(keys), return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise InputError(f"{dataset.name} has only one prompt, so none can be held out. Set data.held_out to 0.")
    count = 1 + np.abs(np.cumsum(sizes[:-1]) - share * len(usable)).argmin()
    return dataset.select(np.array(usable)[groups >= count]), dataset.select(np.array(usable)[groups < count])


def generic_prompts(rows_of: Counter[int]) -> set[int]:
    """Return the prompts that, like "Review:", open so many rows that they do not tell one example from another."""
    if len(rows_of) == 1:
        return set(rows_of)
    most = max(_GENERIC_ROWS, _GENERIC_SHARE * rows_of.total())
    return {key for key, count in rows_of.items() if count > most}


def prompt_key(row: Any, seed: int = 0) -> int:
    """Return a hash of the row's prompt, or of its content if it has none. It is the same in every process."""
    return _hash([seed, *_texts([row.prompt])]) if row.prompt else content_key(row, seed)


def content_key(row: Any, seed: int = 0) -> int:
    """Return a hash of a row's answers; for a row of prompts, of all its columns."""
    if isinstance(row, Preference):
        return _hash([seed, *_texts(sorted(row.answers))])
    if isinstance(row, Demonstration):
        return _hash([seed, *_texts([row.completion])])
    return _hash([seed, *sorted(f"{name}={_without_addresses(value)}" for name, value in row.columns.items())])


def _without_addresses(value: Any) -> str:
    """An object given from Python may print its address in memory, which differs between ranks."""
    return re.sub(r" at 0x[0-9a-fA-F]+>", ">", repr(value))


def _texts(parts: Iterable[str | Messages]) -> list[str]:
    texts: list[str] = []
    for part in parts:
        texts += [part] if isinstance(part, str) else [turn.get("content") or "" for turn in part]
    return [text.strip() for text in texts]


def _hash(values: list[Any]) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(values).encode(), digest_size=8).digest(), signed=True)
