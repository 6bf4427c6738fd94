"""`Pair`, the unit of input to every model, and what a list of pairs has in common."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ding_rlhf.data.messages import common_prefix_length

MIN_SHARED_PREFIX = 16  # fewer tokens save less than their own attention call costs


class Pair(NamedTuple):
    """The token ids of a prompt and of one answer to it. Neither is empty.

    A model gives one output for each answer token, computed from the tokens before it.
    """

    prompt: Sequence[int]
    answer: Sequence[int]


def group_by_prompt(pairs: Sequence[Pair]) -> list[list[int]]:
    """Return the indices of the pairs, in one list for each distinct prompt."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, pair in enumerate(pairs):
        groups.setdefault(tuple(pair.prompt), []).append(index)
    return list(groups.values())


def shared_prefix_length(prompts: Iterable[Sequence[int]]) -> int:
    """Return the length of the prefix that all the distinct prompts share, such as a system prompt.

    It never includes a prompt's last token. It is 0 for a single prompt, or if the prefix is too short to pay off.
    """
    distinct = set(map(tuple, prompts))
    length = common_prefix_length(*(prompt[:-1] for prompt in distinct)) if len(distinct) > 1 else 0
    return length if length >= MIN_SHARED_PREFIX else 0


def answer_tokens(pairs: Sequence[Pair], device: torch.device) -> Tensor:
    """Return the ids of all the answers, concatenated: [answer tokens]."""
    return torch.tensor([token for pair in pairs for token in pair.answer], device=device)


def sequences_to_pairs(sequences: Sequence[Sequence[int]], groups: Sequence[Hashable]) -> list[Pair]:
    """Turn sequences to be scored into pairs whose last output has seen the whole sequence.

    Sequences with equal entries in `groups` get their common prefix as their prompt, so that it is computed once.
    """
    members: dict[Hashable, list[Sequence[int]]] = {}
    for sequence, group in zip(sequences, groups, strict=True):
        members.setdefault(group, []).append(sequence)
    shared = {group: max(common_prefix_length(*alike), 1) for group, alike in members.items()}
    # A model never reads an answer's last token, so the 0 is only a place for the last output.
    return [Pair(ids[: shared[key]], [*ids[shared[key] :], 0]) for ids, key in zip(sequences, groups, strict=True)]


def last_output_indices(pairs: Sequence[Pair]) -> list[int]:
    """Return the index of each pair's last output among the concatenated outputs of all pairs."""
    return [end - 1 for end in itertools.accumulate(len(pair.answer) for pair in pairs)]
