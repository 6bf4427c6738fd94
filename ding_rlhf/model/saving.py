"""Plain Hugging Face model folders."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from ding_rlhf.atomic_files import atomic_folder
from ding_rlhf.console import quiet_deepspeed
from ding_rlhf.model.loading import ModelSource, quiet_transformers
from ding_rlhf.model.lora import describe_adapter, save_and_merge

ADAPTER = "adapter"  # the subfolder; beside the merged weights, transformers would apply it a second time


def describe_model(model: Any, tokenizer: Any, template: str | None, folder: Path) -> None:
    """The config, the tokenizer with the template trained with, and any adapter's config."""
    config, tokenizer = copy.deepcopy(model.config), copy.deepcopy(tokenizer)
    config.architectures = [type(model).__name__]
    for part in (config, config.get_text_config()):
        part.dtype = torch.float32  # loaded in bf16, the weights would lose every small update
    tokenizer.chat_template = template or tokenizer.chat_template
    with quiet_transformers():
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    describe_adapter(model, folder / ADAPTER)


def describe_generation(model: Any, stop_ids: Sequence[int], folder: Path) -> None:
    """The original generation config, with the stop ids trained with."""
    generation, stops = copy.deepcopy(model.generation_config), list(dict.fromkeys(stop_ids))
    if stops and stops not in (generation.eos_token_id, [generation.eos_token_id]):
        generation.eos_token_id = stops
        generation._from_model_config = False  # or transformers would derive the stop ids from the config again
    # Not save_pretrained, which refuses many published configs, such as top_k without do_sample.
    generation.to_json_file(folder / "generation_config.json", use_diff=True)


def auto_class_of(architecture: str) -> Any:
    return AutoModelForSequenceClassification if "SequenceClassification" in architecture else AutoModelForCausalLM


def write_trained(
    model: Any, weights: Mapping[str, Tensor], describe: Callable[[Path], object], folder: Path, trust_remote_code: bool
) -> None:
    """`model` gives only the architecture. `weights` has a tied weight once; under LoRA, only what was trained."""
    quiet_deepspeed()
    with atomic_folder(folder) as draft, quiet_transformers():
        describe(draft)
        if (draft / ADAPTER).exists():
            auto_class, source = auto_class_of(type(model).__name__), ModelSource(draft / ADAPTER, trust_remote_code)
            model = source.load(auto_class, torch.float32, torch.device("cpu"), auto_class is not AutoModelForCausalLM)
            save_and_merge(weights, model, draft / ADAPTER)
            weights = model.state_dict()
        _save_weights(model, weights, draft)
        describe(draft)  # again, over the configs that save_pretrained has written


def _save_weights(model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    first_names: dict[int, str] = {}
    state = {
        n: weights[first_names.setdefault(id(tensor), n)] for n, tensor in model.state_dict(keep_vars=True).items()
    }
    generation = vars(model).get("generation_config")
    try:
        if generation is not None:
            model.generation_config = type(generation)()
        model.save_pretrained(folder, state_dict=state)
    finally:
        if generation is not None:
            model.generation_config = generation
