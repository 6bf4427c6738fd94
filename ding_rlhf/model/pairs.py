"""Prompt-answer pairs, and how a list of them is cut into micro-batches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ding_rlhf.data.layouts.pairs import common_prefix_length
from ding_rlhf.distributed import ranks


class Pair(NamedTuple):
    """Token ids; neither part is empty. A model gives one output for each answer token, from the tokens before it."""

    prompt: Sequence[int]
    answer: Sequence[int]


MIN_SHARED_PREFIX = 16  # fewer tokens save less than their own attention call costs
Groups = Sequence[Sequence[int]]  # lists of indices of pairs


def group_by_prompt(pairs: Sequence[Pair]) -> list[list[int]]:
    """Indices of the pairs, in one list for each distinct prompt."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, pair in enumerate(pairs):
        groups.setdefault(tuple(pair.prompt), []).append(index)
    return list(groups.values())


def shared_prefix_length(prompts: Iterable[Sequence[int]]) -> int:
    """Of the start that different prompts all share, such as a system prompt. Each keeps a token of its own."""
    distinct = set(map(tuple, prompts))
    length = common_prefix_length(*(prompt[:-1] for prompt in distinct)) if len(distinct) > 1 else 0
    return length if length >= MIN_SHARED_PREFIX else 0


def plan_micro_batches(
    pairs: Sequence[Pair], budget: int, packed: bool, world: int = 1, together: Groups | None = None
) -> list[list[int]]:
    """Micro-batches of at most `budget` tokens, as many as a multiple of `world`.

    A pair is never split, and nor is a list of `together`, so one of those may pass the budget alone.
    """
    if not pairs:
        return []
    if packed:
        batches = _plan_packed(pairs, together or _shared_prompts(pairs, budget, world), budget, world)
    else:
        batches = _plan_padded(pairs, together or [[row] for row in range(len(pairs))], budget, world)
    return batches + [[] for _ in range(-len(batches) % world)]


def _packed_size(pairs: Sequence[Pair], rows: Sequence[int]) -> int:
    prompts = {tuple(pairs[row].prompt) for row in rows}
    repeats = shared_prefix_length(prompts) * (len(prompts) - 1)
    return sum(map(len, prompts)) - repeats + sum(len(pairs[row].answer) - 1 for row in rows)


def _longest(pairs: Sequence[Pair], rows: Sequence[int]) -> int:
    return max(len(pairs[row].prompt) + len(pairs[row].answer) - 1 for row in rows)


def micro_batch_size(pairs: Sequence[Pair], rows: Sequence[int], packed: bool) -> int:
    """In tokens, with padding."""
    return _packed_size(pairs, rows) if packed else len(rows) * _longest(pairs, rows)


def _shared_prompts(pairs: Sequence[Pair], budget: int, world: int) -> Groups:
    """The answers to each prompt, cut apart only where they pass the budget or a rank's share."""
    groups = group_by_prompt(pairs)
    limit = min(budget, math.ceil(sum(_packed_size(pairs, group) for group in groups) / world))
    units: list[list[int]] = []
    for group in groups:
        size = math.inf
        for row in group:
            size += len(pairs[row].answer) - 1
            if size > limit:
                units.append([])
                size = _packed_size(pairs, [row])
            units[-1].append(row)
    return units


def _plan_packed(pairs: Sequence[Pair], units: Groups, budget: int, world: int) -> list[list[int]]:
    stem = min(shared_prefix_length(pair.prompt for pair in pairs), budget - 1)  # a micro-batch holds it once
    costs, budget = [_packed_size(pairs, unit) - stem for unit in units], budget - stem
    count = world * math.ceil(sum(min(c, budget) for c in costs) / (budget * world))
    while True:
        bins = ranks.balance(costs, count)
        if all(len(chosen) <= 1 or sum(costs[i] for i in chosen) <= budget for chosen in bins):
            return [[row for i in chosen for row in units[i]] for chosen in bins if chosen]
        count += world * max(1, count // (16 * world))


def _plan_padded(pairs: Sequence[Pair], units: Groups, budget: int, world: int) -> list[list[int]]:
    batches: list[list[int]] = []
    room = 0
    for unit in sorted(units, key=lambda unit: _longest(pairs, unit), reverse=True):
        if len(unit) > room:
            batches.append([])
            room = min(math.ceil(len(pairs) / world), budget // _longest(pairs, unit))
        batches[-1] += unit
        room -= len(unit)
    return batches


class MicroBatch(NamedTuple):
    rows: list[int]  # which pairs
    filler: bool  # run only to keep this rank in step with the others; it must count for nothing
    last: bool


def run_in_parts(
    pairs: Sequence[Pair],
    budget: int,
    packed: bool,
    run: Callable[[MicroBatch], Tensor],
    per_token: bool = True,
    together: Groups | None = None,
) -> list[Tensor]:
    """Each pair's outputs on the CPU: [answer tokens, ...], or [1, ...]. `run` gives a micro-batch's, joined.

    The ranks share the micro-batches, each runs equally many, and all get the whole result.
    """
    if ranks.world_size() > 1:  # with different plans, the ranks would hang or mix up their results
        ranks.require_same(hash(tuple((*pair.prompt, -1, *pair.answer) for pair in pairs)), "the batch")
    mine = plan_micro_batches(pairs, budget, packed, ranks.world_size(), together)[ranks.rank() :: ranks.world_size()]
    done: list[tuple[list[int], Tensor]] = []
    for number, rows in enumerate(mine, 1):
        output = run(MicroBatch(rows or list(together[0] if together else [0]), not rows, number == len(mine))).detach()
        if rows:
            done.append((rows, output))
    outputs: dict[int, Tensor] = {}
    for share in ranks.gather([(rows, output.cpu()) for rows, output in done]):
        for rows, output in share:
            sizes = [len(pairs[row].answer) if per_token else 1 for row in rows]
            outputs.update(zip(rows, output.split(sizes), strict=True))
    return [outputs[row] for row in range(len(pairs))]


def answer_tokens(pairs: Sequence[Pair], device: torch.device) -> Tensor:
    return torch.tensor([token for pair in pairs for token in pair.answer], device=device)


def sequences_to_pairs(sequences: Sequence[Sequence[int]], groups: Sequence[Hashable]) -> list[Pair]:
    """Pairs whose last output has seen a whole sequence. Those of a group share their common start as the prompt."""
    members: dict[Hashable, list[Sequence[int]]] = {}
    for sequence, group in zip(sequences, groups, strict=True):
        members.setdefault(group, []).append(sequence)
    shared = {group: max(common_prefix_length(*alike), 1) for group, alike in members.items()}
    return [Pair(s[: shared[g]], [*s[shared[g] :], 0]) for s, g in zip(sequences, groups, strict=True)]


def last_output_indices(pairs: Sequence[Pair]) -> list[int]:
    """Where each pair's last output lies among the joined outputs."""
    return [end - 1 for end in itertools.accumulate(len(pair.answer) for pair in pairs)]
