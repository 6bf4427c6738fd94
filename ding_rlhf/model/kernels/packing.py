"""Many pairs as one row, `[prompt A, answer A1, answer A2, prompt B, ...]`, with no padding and each prompt once.

A start that all the prompts share, the stem, comes once before them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ding_rlhf.model.pairs import Pair, group_by_prompt, shared_prefix_length

MAX_QUERIES = 256  # in a block: bounds its mask, and spares long sequences the keys that lie ahead


class Block(NamedTuple):
    """Places in the row: some neighbouring queries, and every key that the last of them may see."""

    queries: range
    keys: tuple[range, ...]

    @property
    def key_count(self) -> int:
        return sum(map(len, self.keys))


@dataclass(frozen=True)
class PackedRow:
    ids: list[int]
    positions: list[int]  # each answer's go on from its prompt's
    blocks: list[Block]  # every place is a query in exactly one
    outputs: list[int]  # for each answer token, in the order of the pairs, the place that predicts it
    prompts: list[list[int]]  # for each pair, the places of its prompt


def pack(pairs: Sequence[Pair]) -> PackedRow:
    ids: list[int] = []
    positions: list[int] = []
    blocks: list[Block] = []
    places: dict[int, tuple[list[int], range]] = {}

    def append(tokens: Sequence[int], first_position: int) -> range:
        ids.extend(tokens)
        positions.extend(range(first_position, first_position + len(tokens)))
        return range(len(ids) - len(tokens), len(ids))

    def add_blocks(own: range, *seen: range) -> None:
        for start in range(0, len(own), MAX_QUERIES):
            blocks.append(Block(own[start : start + MAX_QUERIES], (*seen, own[: start + MAX_QUERIES])))

    stem = append(pairs[0].prompt[: shared_prefix_length(pair.prompt for pair in pairs)], 0)
    add_blocks(stem)
    for first, *others in group_by_prompt(pairs):
        rest = append(pairs[first].prompt[len(stem) :], len(stem))
        prompt = [*stem, *rest]
        for index in (first, *others):
            places[index] = prompt, append(pairs[index].answer[:-1], len(prompt))  # the last token predicts nothing
        # The first answer adjoins its prompt, so the two make one plain causal sequence.
        add_blocks(range(rest.start, places[first][1].stop), stem)
        for index in others:
            add_blocks(places[index][1], stem, rest)
    ordered = [places[index] for index in range(len(pairs))]
    outputs = [place for prompt, answer in ordered for place in (prompt[-1], *answer)]
    return PackedRow(ids, positions, blocks, outputs, [prompt for prompt, _ in ordered])
