"""LoRA: adding adapters to a stock model with peft, using the model without them, and merging and saving them."""

from __future__ import annotations

import copy
import dataclasses
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ding_rlhf import defaults
from ding_rlhf.errors import InputError, describe
from ding_rlhf.extras import require_extra
from ding_rlhf.model.loading import adapter_folder, first_names

_TRAINED, _INITIAL = "default", "start"  # adapter names; the second is a frozen copy of where training began
_ADAPTER_FILE = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."  # of the names in an adapter's file
_UNSUPPORTED = "use_dora", "modules_to_save", "rank_pattern", "alpha_pattern", "lora_bias", "trainable_token_indices"


@dataclass(frozen=True)
class LoRA:
    """The settings of LoRA adapters.

    Attributes:
        rank: The rank of each adapter.
        alpha: An adapter's output is scaled by `alpha / rank`.
        target_modules: The names of the layers to adapt. By default, every linear layer but the output layer.
        start: The folder of an adapter to continue training. Its own settings then replace the three above.
    """

    rank: int = defaults.LORA_RANK
    alpha: float = defaults.LORA_ALPHA
    target_modules: Sequence[str] | None = None
    start: Path | None = None

    def __post_init__(self) -> None:
        require_extra("peft", "LoRA")


def lora_for(model: str | os.PathLike[str] | nn.Module, lora: LoRA | None) -> LoRA | None:
    """Return the LoRA settings to train `model` with. If it names an adapter's folder, that adapter is trained on."""
    if isinstance(model, nn.Module):
        if lora is not None or hasattr(model, "peft_config"):
            raise InputError(
                "For LoRA, give the model or adapter by hub id or folder: export reads the base from there."
            )
        return None
    start = adapter_folder(model)
    return dataclasses.replace(lora or LoRA(), start=start) if start else lora


def is_trained_adapter(name: str) -> bool:
    """Return whether a parameter's name is that of an adapter that is being trained."""
    return name.endswith((f".lora_A.{_TRAINED}.weight", f".lora_B.{_TRAINED}.weight"))


def _is_within(name: str, modules: Sequence[str]) -> bool:
    """Return whether `name` is one of `modules`, or names something inside one."""
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def add_adapters(model: PreTrainedModel, lora: LoRA | None, heads: Sequence[str] = ()) -> PreTrainedModel:
    """Add adapters in place, if `lora` is given. Then only they, and the modules named in `heads`, are trainable."""
    if lora is not None:
        _inject(model, lora, heads)
        if lora.start is not None:
            _load_initial_adapter(model, lora.start)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(is_trained_adapter(name) or _is_within(name, heads))
    return model


def check_adapters(skeleton: PreTrainedModel, lora: LoRA) -> int:
    """Raise the errors that `add_adapters` would, on a model that has no weights yet. Return the adapters' size."""
    with torch.device("meta"):
        model = copy.deepcopy(skeleton)
        _inject(model, lora, heads=())
    return sum(parameter.numel() for name, parameter in model.named_parameters() if is_trained_adapter(name))


def _inject(model: PreTrainedModel, lora: LoRA, heads: Sequence[str]) -> None:
    """Have peft add the adapters, and refuse any that could not be merged afterwards."""
    import peft

    base = os.path.abspath(model.name_or_path) if os.path.isdir(model.name_or_path) else model.name_or_path
    try:
        config = _new_config(model, lora, heads) if lora.start is None else _stored_config(lora.start)
        peft.inject_adapter_in_model(config, model, _TRAINED)
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"LoRA cannot be applied to '{base}' ({describe(error)}).") from error
    config.base_model_name_or_path, config.modules_to_save = base, list(heads) or None
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for name, layer in _adapted_layers(model).items():
        if type(layer.base_layer) not in (nn.Linear, Conv1D):
            raise InputError(f"LoRA is supported on linear layers, but it would adapt {name}. Set target_modules.")
        if uses[id(layer.base_layer.weight)] > 1:
            raise InputError(f"LoRA cannot adapt {name}: its weight is tied to another, so it could not be merged.")


def _new_config(model: PreTrainedModel, lora: LoRA, heads: Sequence[str]) -> Any:
    from peft import LoraConfig

    linear = {name: layer for name, layer in model.base_model.named_modules() if type(layer) in (nn.Linear, Conv1D)}
    targets = lora.target_modules or {name.rpartition(".")[2] for name in linear if "pooler" not in name}
    task_without_heads = "CAUSAL_LM" if model.can_generate() else None
    return LoraConfig(
        task_type="SEQ_CLS" if heads else task_without_heads,
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(targets),
        exclude_modules=[name for name, _ in model.named_modules() if _is_within(name, heads)] or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear.values()),
    )


def _stored_config(folder: Path) -> Any:
    from peft import LoraConfig

    config = LoraConfig.from_pretrained(str(folder))
    for name in (*_UNSUPPORTED, "bias"):
        if (getattr(config, name, None) or "none") != "none":
            raise InputError(f"The adapter {folder} uses {name}. Merge it into its base, and start from that.")
    return dataclasses.replace(config, inference_mode=False, init_lora_weights=True)


def read_adapter(folder: Path) -> dict[str, Tensor]:
    """Return the weights in an adapter's folder, under the names that they have in a model from `add_adapters`."""
    stored = load_file(folder / _ADAPTER_FILE)
    return {re.sub(r"\.lora_[AB]\.", rf"\g<0>{_TRAINED}.", n.removeprefix(_PEFT_PREFIX)): w for n, w in stored.items()}


@torch.no_grad()
def _load_initial_adapter(model: PreTrainedModel, folder: Path) -> None:
    """Load a stored adapter twice: as the one to train, and as a frozen copy for the reference model."""
    try:
        stored = read_adapter(folder)
        for name, layer in _adapted_layers(model).items():
            for part in ("lora_A", "lora_B"):
                adapters, weight = getattr(layer, part), stored.pop(f"{name}.{part}.{_TRAINED}.weight")
                adapters[_TRAINED].float().weight.copy_(weight)
                adapters[_INITIAL] = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device=model.device)
                adapters[_INITIAL].weight.copy_(weight)
        if stored:
            raise LookupError(f"{next(iter(stored))} has no place in the model")
    except Exception as error:  # safetensors has its own error type
        raise InputError(f"The adapter {folder} does not fit its base model ({describe(error)}).") from error


@contextmanager
def initial_weights(model: nn.Module) -> Iterator[None]:
    """Inside the block, the model is the reference model: the base, with the initial adapter if there was one.

    peft's own switches change `requires_grad`, which the training engines have already acted on.
    """
    layers = _adapted_layers(model).values()
    with_initial = [layer for layer in layers if _INITIAL in layer.lora_A]
    scales = {layer: layer.scaling[_TRAINED] for layer in layers if _INITIAL not in layer.lora_A}

    def swap_adapters() -> None:
        for layer in with_initial:
            for adapters in (layer.lora_A, layer.lora_B):
                adapters[_TRAINED], adapters[_INITIAL] = adapters[_INITIAL], adapters[_TRAINED]

    swap_adapters()
    for layer in scales:
        layer.scaling[_TRAINED] = 0.0
    try:
        yield
    finally:
        swap_adapters()
        for layer, scale in scales.items():
            layer.scaling[_TRAINED] = scale


def _merge(
    model: nn.Module, weights: Mapping[str, Tensor], config: Mapping[str, Any], read: Callable[[Tensor], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yield `weights` under their stock names, with each adapter among them added to its layer in fp32.

    `config` is the adapters' peft config. `model`, with or without adapters, shows how each layer stores its weight.
    """
    for name, tensor in weights.items():
        if ".lora_" in name:
            continue
        name, weight = name.replace(".base_layer.", "."), read(tensor)
        layer_name = name.removesuffix(".weight")
        if f"{layer_name}.lora_A.{_TRAINED}.weight" in weights:
            down, up = (read(weights[f"{layer_name}.lora_{part}.{_TRAINED}.weight"]).float() for part in "AB")
            scale = config["lora_alpha"] / (config["r"] ** 0.5 if config["use_rslora"] else config["r"])
            delta, layer = scale * up @ down, model.get_submodule(layer_name)
            weight = weight.float() + (delta.T if isinstance(getattr(layer, "base_layer", layer), Conv1D) else delta)
        yield name, weight


def merged_weights(model: PreTrainedModel, read: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of a stock model that computes what `model` does, one at a time, and a tied weight once.

    `read` returns the full value of a parameter that may be sharded.
    """
    config = vars(model.peft_config[_TRAINED]) if hasattr(model, "peft_config") else {}
    return _merge(model, {name: tensor for tensor, name in first_names(model).items()}, config, read)


def save_adapter_config(model: PreTrainedModel, folder: Path) -> None:
    """Write the config of the model's adapters, if it has any."""
    if hasattr(model, "peft_config"):
        model.peft_config[_TRAINED].save_pretrained(folder)


def save_and_merge(trained: Mapping[str, Tensor], base: PreTrainedModel, folder: Path) -> None:
    """Save the `trained` adapters and heads for peft, beside their config in `folder`, and merge them into `base`."""
    config = json.loads((folder / "adapter_config.json").read_bytes())
    heads = config["modules_to_save"] or ()
    trained = {name: weight for name, weight in trained.items() if is_trained_adapter(name) or _is_within(name, heads)}
    for_peft = {_PEFT_PREFIX + name.replace(f".{_TRAINED}.", "."): w.contiguous() for name, w in trained.items()}
    save_file(for_peft, folder / _ADAPTER_FILE)
    state = base.state_dict()
    for name, weight in _merge(base, {**state, **trained}, config, read=lambda tensor: tensor):
        if weight is not state[name]:
            state[name].copy_(weight)
