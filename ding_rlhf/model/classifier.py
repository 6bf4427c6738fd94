"""Whole sequences to numbers, as a direct call of the stock model gives them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from ding_rlhf.data.batch import length_mask, pad
from ding_rlhf.errors import InputError
from ding_rlhf.model.loading import ModelSource
from ding_rlhf.model.network import ComputePath, Network
from ding_rlhf.model.pairs import Pair, last_output_indices, sequences_to_pairs
from ding_rlhf.model.probe import differs, failure_reason, is_bidirectional, probe_pairs
from ding_rlhf.model.scalar import ADDED_HEADS, ScalarModel, saved_head

log = logging.getLogger(__name__)
_ROLE = "reward model"


class Classifier(Network):
    """A Hugging Face sequence classifier. It takes the pairs of `sequences_to_pairs`, and gives [pairs, labels]."""

    def __init__(self, model: Any, path: ComputePath = "auto", checkpointing: bool = False) -> None:
        super().__init__(model, _ROLE, checkpointing)
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        self._by_states = self._by_batch = False
        has_head = isinstance(getattr(model, "score", None), nn.Linear)
        if has_head and not is_bidirectional(model, lambda ids: model.base_model(input_ids=ids)[0]):
            self._by_states = self._agrees(self._from_states)
        if self._by_states:
            self.choose_path(path)
        else:
            self._by_batch = self._agrees(self._from_batch)
            log.info("The %s runs on %s.", _ROLE, "padded rows" if self._by_batch else "one text at a time")

    @property
    def takes_batches(self) -> bool:
        return self._by_states or self._by_batch

    def _agrees(self, way: Callable[[Sequence[Pair]], Tensor]) -> bool:
        @torch.no_grad()
        def compare() -> str | None:
            ends = [*([] if self._pad_id is None else [self._pad_id]), 2]
            pairs = [pair for some in probe_pairs(self.hf) for pair in some]
            sequences = [[*pair.prompt, *pair.answer, end] for pair in pairs for end in ends]
            pairs = sequences_to_pairs(sequences, range(len(sequences)))
            return "it differs" if differs(way(pairs), self._from_direct_calls(pairs), self.hf.dtype) else None

        return failure_reason(compare) is None

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        if self._by_states:
            return self._from_states(pairs)
        return self._from_batch(pairs) if self._by_batch else self._from_direct_calls(pairs)

    def _from_states(self, pairs: Sequence[Pair]) -> Tensor:
        pairs = [self._without_trailing_pads(pair) for pair in pairs]
        states, head = self.states(pairs)[last_output_indices(pairs)], self.hf.score
        return functional.linear(states.float(), head.weight.float(), None if head.bias is None else head.bias.float())

    def _without_trailing_pads(self, pair: Pair) -> Pair:
        """The stock model reads the last token that is not the pad token, and was trained so."""
        ids = _sequence(pair)
        while len(ids) > 1 and ids[-1] == self._pad_id:
            ids.pop()
        return Pair(ids[: len(pair.prompt)], [*ids[len(pair.prompt) :], 0])

    def _from_batch(self, pairs: Sequence[Pair]) -> Tensor:
        self.count(pairs)
        rows = [_sequence(pair) for pair in pairs]
        ids = pad(rows, torch.int64, self._pad_id or 0).to(self.device)
        mask = length_mask(torch.tensor([len(row) for row in rows], device=self.device), ids.shape[1])
        return self.hf(input_ids=ids, attention_mask=mask.long()).logits.float()

    def _from_direct_calls(self, pairs: Sequence[Pair]) -> Tensor:
        return torch.cat([self._from_batch([pair]) for pair in pairs])


def _sequence(pair: Pair) -> list[int]:
    return [*pair.prompt, *pair.answer[:-1]]


class LastValue(ScalarModel):
    """A causal LM saved with an added head, read at the last token. It is called as a `Classifier` is."""

    takes_batches = True

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        return super().forward(pairs)[last_output_indices(pairs), None]


def has_added_head(source: ModelSource) -> bool:
    """Refuses a checkpoint that has neither an added head nor a classifier's, before any weight is loaded."""
    if saved_head(source, ADDED_HEADS):
        return True
    skeleton, saved = source.skeleton(AutoModelForSequenceClassification), source.tensor_files()
    outside = [name for name, _ in skeleton.named_parameters() if not name.startswith(f"{skeleton.base_model_prefix}.")]
    if outside and not any(name in saved for name in outside):
        raise InputError(
            f"The reward model '{source.name}' has no trained head: it holds no {outside[0]}, and no reward_head or "
            "value_head. Its scores would be random."
        )
    return False


def load_scorer(
    source: ModelSource, dtype: torch.dtype | None, device: torch.device, path: ComputePath
) -> Classifier | LastValue:
    if has_added_head(source):
        return LastValue.load(source, _ROLE, dtype, device, path=path)
    return Classifier(source.load(AutoModelForSequenceClassification, dtype, device), path)
