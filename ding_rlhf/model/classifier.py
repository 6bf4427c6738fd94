"""Reward models, which give a score to a whole sequence: sequence classifiers, and causal LMs with an added head."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, PreTrainedModel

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
    """A Hugging Face sequence classifier. It takes the pairs of `sequences_to_pairs`, and returns [pairs, labels].

    It runs in the fastest way that gives the same logits as the stock model does for each text alone: its own head on
    hidden states (which allows packing), the stock forward on a padded batch, or one text at a time.

    Attributes:
        takes_batches: False if it must run one text at a time.
    """

    def __init__(self, model: PreTrainedModel, path: ComputePath = "auto", checkpointing: bool = False) -> None:
        super().__init__(model, _ROLE, checkpointing)
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        self._uses_states = (
            isinstance(getattr(model, "score", None), nn.Linear)
            and not is_bidirectional(model, lambda ids: model.base_model(input_ids=ids)[0])
            and self._matches_stock(self._from_states)
        )
        self.takes_batches = self._uses_states or self._matches_stock(self._from_padded_batch)
        if self._uses_states:
            self.choose_path(path)
        elif self.takes_batches:
            log.info("The reward model runs its stock forward on padded batches, since it cannot be packed.")
        else:
            log.info(
                "The reward model scores one text at a time, which is slow, because it fails or differs in a batch."
            )

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        if self._uses_states:
            return self._from_states(pairs)
        return self._from_padded_batch(pairs) if self.takes_batches else self._one_at_a_time(pairs)

    @torch.no_grad()
    def _matches_stock(self, forward: Callable[[Sequence[Pair]], Tensor]) -> bool:
        """Compare `forward` with the stock model, on texts that end in the pad token and on texts that do not."""

        def check() -> str | None:
            decoys, others = probe_pairs(self.hf)
            endings = [2] if self._pad_id is None else [self._pad_id, 2]
            sequences = [[*pair.prompt, *pair.answer, ending] for pair in decoys + others for ending in endings]
            pairs = sequences_to_pairs(sequences, range(len(sequences)))
            return "it differs" if differs(forward(pairs), self._one_at_a_time(pairs), self.hf.dtype) else None

        return failure_reason(check) is None

    def _from_states(self, pairs: Sequence[Pair]) -> Tensor:
        pairs = [self._strip_trailing_pads(pair) for pair in pairs]
        states, head = self.states(pairs)[last_output_indices(pairs)], self.hf.score
        return functional.linear(states.float(), head.weight.float(), None if head.bias is None else head.bias.float())

    def _strip_trailing_pads(self, pair: Pair) -> Pair:
        """The stock model reads its score at the last token that is not the pad token, and was trained that way."""
        ids = [*pair.prompt, *pair.answer[:-1]]
        while len(ids) > 1 and ids[-1] == self._pad_id:
            ids.pop()
        return Pair(ids[: len(pair.prompt)], [*ids[len(pair.prompt) :], 0])

    def _from_padded_batch(self, pairs: Sequence[Pair]) -> Tensor:
        self.count(pairs)
        rows = [[*pair.prompt, *pair.answer[:-1]] for pair in pairs]
        ids = pad(rows, torch.int64, self._pad_id or 0).to(self.device)
        mask = length_mask(torch.tensor([len(row) for row in rows], device=self.device), ids.shape[1])
        return self.hf(input_ids=ids, attention_mask=mask.long()).logits.float()

    def _one_at_a_time(self, pairs: Sequence[Pair]) -> Tensor:
        return torch.cat([self._from_padded_batch([pair]) for pair in pairs])


class LastValue(ScalarModel):
    """A causal LM saved with an added value head, which is read at the last token. It is called as `Classifier` is."""

    takes_batches = True

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        return super().forward(pairs)[last_output_indices(pairs), None]


def has_added_head(source: ModelSource) -> bool:
    """Return True for a model with an added head, and False for a classifier. Refuse one that has no trained head."""
    if saved_head(source, ADDED_HEADS):
        return True
    skeleton, stored = source.skeleton(AutoModelForSequenceClassification), source.tensor_files()
    head = [name for name, _ in skeleton.named_parameters() if not name.startswith(f"{skeleton.base_model_prefix}.")]
    if head and not any(name in stored for name in head):
        raise InputError(
            f"The reward model '{source.name}' has no trained head: it holds no {head[0]}, and no reward_head or "
            "value_head. Its scores would be random."
        )
    return False


def load_scorer(
    source: ModelSource, dtype: torch.dtype | None, device: torch.device, path: ComputePath
) -> Classifier | LastValue:
    """Load a trained reward model of either kind."""
    if has_added_head(source):
        return LastValue.load(source, _ROLE, dtype, device, path=path)
    return Classifier(source.load(AutoModelForSequenceClassification, dtype, device), path)
