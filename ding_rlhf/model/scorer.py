"""`LanguageScorer`: the reward model that `train-reward` trains."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.distributed import Sharding
from ding_rlhf.distributed.hardware import Precision
from ding_rlhf.errors import InputError
from ding_rlhf.model.classifier import Classifier
from ding_rlhf.model.loading import ModelSource
from ding_rlhf.model.lora import LoRA, add_adapters
from ding_rlhf.model.network import ComputePath, TrainableModel
from ding_rlhf.model.pairs import Pair
from ding_rlhf.model.scalar import ADDED_HEADS, saved_head


class LanguageScorer(TrainableModel):
    """A trainable reward model: `base`, a hub id or a folder, loaded as a sequence classifier with one output.

    The other arguments are those of `LanguageVAC`.
    """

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
        super().__init__(precision, None, token_budget, lora, sharding, trust_remote_code)
        source = ModelSource(base, trust_remote_code)
        if source.adapter is not None:
            raise InputError(f"{source.adapter} is an adapter. A reward model must start from a merged model.")
        tokenizer = source.tokenizer()
        model = source.load(AutoModelForSequenceClassification, self.load_dtype, self.device, new_head=True)
        _set_pad_token(model.config.get_text_config(), tokenizer)
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        self.chat = ChatFormat(tokenizer, None, chat_template_kwargs, system_prompt)
        _load_added_head(source, model)
        self.scorer = Classifier(add_adapters(model, lora, _head_modules(model)), path, gradient_checkpointing)
        self.scorer.new_weights = [f"hf.{name}" for name in model.new_weights]
        if "score.weight" in model.new_weights:  # after the start-up check, which a head of zeros would always pass
            torch.nn.init.zeros_(model.score.weight)
        self.context = min(self.scorer.context, tokenizer.model_max_length)

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        """Return the score of each sequence: [pairs]. The pairs come from `sequences_to_pairs`."""
        return self.scorer(pairs)[:, 0]


def _head_modules(model: Any) -> list[str]:
    """Return the modules that are trained in full under LoRA: those outside the body, and those with new weights."""
    heads = {name for name, child in model.named_children() if child is not model.base_model and [*child.parameters()]}
    with_new_weights = {name.rpartition(".")[0] for name in model.new_weights if name.partition(".")[0] not in heads}
    return sorted(heads | with_new_weights)


def _load_added_head(source: ModelSource, model: Any) -> None:
    """Initialise the classifier's head from a `value_head` or the like, if the base was saved with one.

    Its bias is left out, since shifting all scores alike changes no comparison.
    """
    name = saved_head(source, ADDED_HEADS)
    if name is None:
        return
    weight = source.tensor(f"{name}.weight")
    if "score.weight" not in model.new_weights or weight.shape != model.score.weight.shape:
        raise InputError(f"The {name} of '{source.name}' does not fit a sequence classifier with one output.")
    model.score.weight.data.copy_(weight)
    model.new_weights.remove("score.weight")


def _set_pad_token(config: Any, tokenizer: Any) -> None:
    """Give the model a pad token, without which transformers cannot score a batch. The vocabulary does not grow."""
    if tokenizer.pad_token is None:
        pad_id = getattr(config, "pad_token_id", None)
        is_valid = pad_id is not None and 0 <= pad_id < len(tokenizer)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id) if is_valid else tokenizer.eos_token
    config.pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"  # on the left it would shift a causal model's positions
