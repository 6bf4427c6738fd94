from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.distributed import Sharding
from ding_rlhf.distributed.hardware import Precision, compute_dtype, default_device, tuning
from ding_rlhf.errors import InputError
from ding_rlhf.model.causal import ComputePath, Network
from ding_rlhf.model.classifier import Classifier
from ding_rlhf.model.loading import ModelSource, loading_dtype
from ding_rlhf.model.lora import LoRA, add_adapters
from ding_rlhf.model.pairs import Pair
from ding_rlhf.model.scalar import ADDED_HEADS, saved_head


class LanguageScorer(nn.Module):
    """A reward model to train: `base`, a hub id or folder, as a sequence classifier with one output."""

    def __init__(
        self,
        base: Any,
        *,
        precision: Precision = "auto",
        gradient_checkpointing: bool = False,
        token_budget: int | None = None,
        path: ComputePath = "auto",
        lora: LoRA | None = None,
        sharding: Sharding | None = None,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
    ) -> None:
        super().__init__()
        self.device, self.sharding = default_device(), sharding or Sharding()
        self.compute_dtype, self.lora = compute_dtype(precision, self.device), lora
        self.token_budget = token_budget or tuning(self.device).token_budget
        self.has_set_budget = token_budget is not None  # else a learner on a GPU sizes it from free memory
        self.trust_remote_code = trust_remote_code
        source = ModelSource(base, trust_remote_code)
        if source.adapter is not None:
            raise InputError(f"{source.adapter} is an adapter. A reward model must start from a merged model.")
        tokenizer, dtype = source.tokenizer(), loading_dtype(self.compute_dtype, self.sharding, frozen=bool(lora))
        model = source.load(AutoModelForSequenceClassification, dtype, self.device, new_head=True)
        _name_a_pad_token(model.config.get_text_config(), tokenizer)
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        self.chat = ChatFormat(tokenizer, None, chat_template_kwargs, system_prompt)
        _take_added_head(source, model)
        heads = {
            name for name, child in model.named_children() if child is not model.base_model and [*child.parameters()]
        }
        heads |= {name.rpartition(".")[0] for name in model.new_weights if name.partition(".")[0] not in heads}
        self.scorer = Classifier(add_adapters(model, lora, sorted(heads)), path, gradient_checkpointing)
        self.scorer.new_weights = [f"hf.{name}" for name in model.new_weights]  # type: ignore[assignment]
        if "score.weight" in model.new_weights:  # after the probe, which a head of zeros would always pass
            torch.nn.init.zeros_(model.score.weight)
        self.packed, self.context = self.scorer.packed, min(self.scorer.context, tokenizer.model_max_length)

    @property
    def networks(self) -> list[Network]:
        return [self.scorer]

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        """[pairs], for the pairs of `whole_sequences`."""
        return self.scorer(pairs)[:, 0]


def _take_added_head(source: ModelSource, model: Any) -> None:
    """A base saved with a `value_head` or the like goes on from it. A bias shifts all scores alike, and is left out."""
    if name := saved_head(source, ADDED_HEADS):
        weight = source.tensor(f"{name}.weight")
        if "score.weight" not in model.new_weights or weight.shape != model.score.weight.shape:
            raise InputError(f"The {name} of '{source.name}' does not fit a sequence classifier with one output.")
        model.score.weight.data.copy_(weight)
        model.new_weights.remove("score.weight")


def _name_a_pad_token(config: Any, tokenizer: Any) -> None:
    """Stock transformers cannot score a batch without one. The end token serves, so the vocabulary stays as it is."""
    if tokenizer.pad_token is None:
        known = getattr(config, "pad_token_id", None)
        is_token = known is not None and 0 <= known < len(tokenizer)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(known) if is_token else tokenizer.eos_token
    config.pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"  # on the left it would shift a causal model's positions
