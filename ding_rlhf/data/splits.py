"""Holding rows out for evaluation."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from ding_rlhf.data.layouts.demonstrations import Demonstration, DemonstrationSet
from ding_rlhf.data.layouts.preferences import Preference, PreferenceSet
from ding_rlhf.data.layouts.prompts import PromptRow, PromptSet
from ding_rlhf.data.layouts.row_set import CHECKED_WHOLE, RowSet
from ding_rlhf.data.messages import Messages
from ding_rlhf.data.order import Source, row_at, stratified, survey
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


USUAL_SHARE = 0.1
MOST_PROMPTS = 128  # that are held out where no share is given
FEWEST_PROMPTS = 20  # with fewer, none is held out where no share is given


@dataclass(frozen=True)
class Split:
    """Prompts for training and for evaluation. `held_out` has one row of each held-out prompt, or is None.

    A large set is not read whole, so its `train` still has the rows of held-out prompts. Whoever draws from it passes
    over those for which `is_held_out` is true.
    """

    train: PromptSet
    held_out: PromptSet | None = None
    keys: frozenset[int] = frozenset()  # of the held-out prompts
    rows_are_tasks: bool = False  # an env builds each episode from the whole row
    key: Callable[[Any], int] = prompt_key

    def is_held_out(self, row: PromptRow) -> bool:
        return bool(self.keys) and self.key(row) in self.keys

    def count_trained(self, evaluated: Sequence[PromptRow]) -> int:
        """Count the rows whose prompt is trained on. Unless all are held out, this reads every training row."""
        others = [row for row in evaluated if not self.is_held_out(row)]
        if not others:
            return 0
        trained = TrainedPrompts(self.train, self.rows_are_tasks)
        trained.read(range(len(self.train)))
        return trained.count(others)


def hold_out(prompts: PromptSet, share: float | None = None, rows_are_tasks: bool = False) -> Split:
    """Hold out `share` of the distinct prompts, from every source. The choice depends on the rows alone.

    With no share, a tenth is held out, up to MOST_PROMPTS, or none if there are under FEWEST_PROMPTS. With
    `rows_are_tasks`, rows that have only a few prompts between them are told apart by all their columns.
    """
    if share is not None and not 0 <= share < 1:
        raise InputError(f"The share to hold out must be at least 0 and less than 1, but is {share}.")
    nothing_held_out = Split(prompts, rows_are_tasks=rows_are_tasks)
    if share == 0:
        return nothing_held_out
    key: Callable[[Any], int] = prompt_key
    found = _group(prompts, key, whole=share is not None)
    if rows_are_tasks and len(found) < FEWEST_PROMPTS:
        key = content_key
        found = _group(prompts, key, whole=share is not None)
    if share is None and len(found) < FEWEST_PROMPTS:
        return nothing_held_out
    if len(found) < 2:
        raise InputError(f"{prompts.name} has only one prompt, so none can be held out. Set data.held_out to 0.")
    count = min(round(USUAL_SHARE * len(found)), MOST_PROMPTS) if share is None else round(share * len(found))
    chosen = _choose(found, min(max(count, 1), len(found) - 1))
    train = prompts
    if share is not None or len(prompts) <= CHECKED_WHOLE:
        kept = [index for name, group in found.items() if name not in chosen for index in group.indices]
        train = prompts.select(np.sort(kept))
    held_out = prompts.select(np.sort([found[name].indices[0] for name in chosen]))
    return Split(train, held_out, chosen, rows_are_tasks, key)


@dataclass(frozen=True)
class _Group:
    """The rows that have one prompt, and the source of the first."""

    source: Source
    indices: list[int]


def _group(prompts: PromptSet, key: Callable[[Any], int], whole: bool) -> dict[int, _Group]:
    groups: dict[int, _Group] = {}
    for index, row, source in survey(prompts, whole):
        groups.setdefault(key(row), _Group(source, [])).indices.append(index)
    return groups


def _choose(groups: dict[int, _Group], count: int) -> frozenset[int]:
    """Keys are hashes, so their order is random, and it does not change when the rows are shuffled."""
    keys = sorted(groups)
    keys = [keys[place] for place in stratified([groups[key].source for key in keys])]
    # Training must not lose a large part of its rows to one prompt, or a source's only prompt, while others will do.
    generic = generic_prompts(Counter({key: len(group.indices) for key, group in groups.items()}))
    prompts_in = Counter(group.source for group in groups.values())
    keys.sort(key=lambda key: (key in generic, prompts_in[groups[key].source] == 1))
    return frozenset(keys[:count])


class TrainedPrompts:
    """The prompts of the training rows, for counting the evaluated rows that share one.

    With `by_content`, a row with a generic prompt is shared only if the rest of it is the same too.
    """

    def __init__(self, rows: RowSet[Any], by_content: bool) -> None:
        self._rows, self._by_content = rows, by_content
        self._rows_of: Counter[int] = Counter()  # by prompt
        self._contents: set[int] = set()
        self._rows_read = 0

    def read(self, indices: Iterable[int]) -> None:
        view = self._rows.select(np.fromiter(indices, dtype=np.int64))  # what it skips is not counted twice
        for row in view:
            self._rows_of[prompt_key(row)] += 1
            if self._by_content:
                self._contents.add(content_key(row))
        self._rows_read += len(view)

    def catch_up(self, taken: int, seed: int, shuffle: bool) -> None:
        """Read every row; or, of a set too large for that, the `taken` rows that training has drawn so far."""
        size = len(self._rows)
        end = size if size <= CHECKED_WHOLE else min(taken, size)
        self.read(row_at(number, size, seed, shuffle) for number in range(self._rows_read, end))

    def count(self, evaluated: Iterable[Any]) -> int:
        generic = generic_prompts(self._rows_of) if self._by_content else set()
        shared = 0
        for row in evaluated:
            key = prompt_key(row)
            shared += content_key(row) in self._contents if key in generic else key in self._rows_of
        return shared
