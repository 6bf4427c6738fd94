"""A model's sizes, and the memory that they cost in training."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ding_rlhf.distributed.hardware import tuning
from ding_rlhf.model.loading import ModelSource
from ding_rlhf.model.lora import LoRA, lora_for

_BUDGETS = range(512, 2**15 + 1, 512)  # more tokens than that make no product faster
_SPARE = 0.3  # of free memory: for backward's own tensors, and gaps between blocks


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    width: int
    inner: int  # of the feed-forward layers that a token passes through
    key_width: int  # of all key heads together
    vocab: int
    lora_parameters: int | None  # parameters of its LoRA adapters, which are then the only ones trained
    gated: bool  # as in Llama

    stored_itemsize: int = 2  # bytes to a number in its checkpoint

    @classmethod
    def read(cls, name: str, section: Any, auto_class: str = "AutoModel", trained: bool = True) -> Shape:
        """`section` is the part of the config that names the model."""
        source = ModelSource(name, section.trust_remote_code)
        lora = lora_for(name, section.lora and LoRA(section.lora.rank)) if trained else None
        shape = cls.of(source.skeleton(getattr(transformers, auto_class)), lora)
        return dataclasses.replace(shape, stored_itemsize=(source.config.dtype or torch.float32).itemsize)

    @classmethod
    def of(cls, skeleton: Any, lora: Any = None) -> Shape:
        config = skeleton.config.get_text_config()

        def setting(*names: str, default: int) -> int:
            return next((value for name in names if isinstance(value := getattr(config, name, None), int)), default)

        linear = [m.weight for m in skeleton.base_model.modules() if type(m).__name__ in ("Linear", "Conv1D")]
        width, heads = config.hidden_size, setting("num_attention_heads", default=1)
        inner = setting("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=4 * width)
        return cls(
            sum(parameter.numel() for parameter in skeleton.parameters()),
            config.num_hidden_layers,
            width,
            inner * setting("num_experts_per_tok", default=1),
            setting("num_key_value_heads", default=heads) * setting("head_dim", default=width // heads),
            config.vocab_size,
            lora and lora.rank * sum(sum(weight.shape) for weight in linear),
            any("gate" in name for name, _ in skeleton.named_parameters()),
        )

    def activations(self, tokens: int, size: int, checkpointing: bool, sharded: bool = False) -> int:
        """What autograd keeps of a micro-batch. A gated layer keeps its product too, if it is sharded or adapted."""
        layer = size * (8 * self.width + (4 if self.gated and (sharded or self.lora_parameters) else 2) * self.inner)
        return tokens * (layer + self.layers * size * self.width if checkpointing else self.layers * layer)

    def output_head(self, tokens: int, size: int, device: torch.device) -> int:
        """A chunk of logits, a part of it in fp32, and the weight's gradient."""
        sizes = tuning(device)
        logits = min(tokens * self.vocab, sizes.head_elements)
        return size * logits + 12 * min(logits, sizes.softmax_elements) + 2 * size * self.vocab * self.width


def budget_that_fits(free: int, shapes: list[Shape], size: int, checkpointing: bool, device: torch.device) -> int:
    """The most tokens that the models can train on together, in `free` bytes, however they are sharded."""

    def fits(tokens: int) -> bool:
        kept = sum(shape.activations(tokens, size, checkpointing, sharded=True) for shape in shapes)
        return kept + shapes[0].output_head(tokens, size, device) <= free * (1 - _SPARE)

    return max(filter(fits, _BUDGETS), default=_BUDGETS[0])
