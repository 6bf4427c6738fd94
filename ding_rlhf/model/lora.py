"""LoRA adapters, put into a stock model by peft."""

from __future__ import annotations

import copy
import dataclasses
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ding_rlhf import defaults
from ding_rlhf.errors import InputError, describe
from ding_rlhf.extras import require_extra

_TRAINED, _START = "default", "start"  # the second is a frozen copy of the adapter that training began from
_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class LoRA:
    rank: int = defaults.LORA_RANK
    alpha: float = defaults.LORA_ALPHA
    target_modules: Sequence[str] | None = None  # by default, every linear layer but the output's
    start: Path | None = None  # an adapter to go on from, whose own settings then hold

    def __post_init__(self) -> None:
        require_extra("peft", "LoRA")

    def fresh(self) -> LoRA:
        return dataclasses.replace(self, start=None)


def adapter_folder(name: str | os.PathLike[str]) -> Path | None:
    folder = Path(name).expanduser()
    return folder if (folder / "adapter_config.json").is_file() and not (folder / "config.json").exists() else None


def base_of(adapter: Path) -> str:
    try:
        return os.fspath(json.loads((adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"The adapter {adapter} does not name its base model ({describe(error)}).") from error


def lora_for(model: Any, lora: LoRA | None) -> LoRA | None:
    if isinstance(model, nn.Module):
        if lora is not None or hasattr(model, "peft_config"):
            raise InputError(
                "For LoRA, give the model or adapter by hub id or folder: export reads the base from there."
            )
        return None
    start = adapter_folder(model)
    return dataclasses.replace(lora or LoRA(), start=start) if start else lora


def is_trained_adapter(name: str) -> bool:
    return name.endswith((f".lora_A.{_TRAINED}.weight", f".lora_B.{_TRAINED}.weight"))


def _inside(modules: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{module}." for module in modules)


def _layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _peft_config(model: Any, lora: LoRA, heads: Sequence[str]) -> Any:
    from peft import LoraConfig

    if lora.start is not None:
        config = LoraConfig.from_pretrained(str(lora.start))
        extras = (
            "use_dora",
            "modules_to_save",
            "rank_pattern",
            "alpha_pattern",
            "lora_bias",
            "trainable_token_indices",
        )
        if used := [name for name in extras if getattr(config, name, None)] + ["bias"] * (config.bias != "none"):
            raise InputError(f"The adapter {lora.start} uses {used[0]}. Merge it into its base, and start from that.")
        return dataclasses.replace(config, inference_mode=False, init_lora_weights=True)
    linear = {name: m for name, m in model.base_model.named_modules() if type(m) in (nn.Linear, Conv1D)}
    return LoraConfig(
        task_type="SEQ_CLS" if heads else "CAUSAL_LM" if model.can_generate() else None,
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(
            lora.target_modules or {name.rpartition(".")[2] for name in linear if "pooler" not in name}
        ),
        exclude_modules=[name for name, _ in model.named_modules() if f"{name}.".startswith(_inside(heads))] or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )


def check_adapters(skeleton: Any, lora: LoRA) -> None:
    """Refuse what `add_adapters` would, on a model that has no weights yet."""
    with torch.device("meta"):
        _inject(copy.deepcopy(skeleton), lora, heads=())


def _inject(model: Any, lora: LoRA, heads: Sequence[str]) -> None:
    import peft

    base = os.path.abspath(model.name_or_path) if os.path.isdir(model.name_or_path) else model.name_or_path
    try:
        config = _peft_config(model, lora, heads)
        peft.inject_adapter_in_model(config, model, _TRAINED)
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"LoRA cannot be applied to '{base}' ({describe(error)}).") from error
    config.base_model_name_or_path, config.modules_to_save = base, list(heads) or None
    if others := [name for name, layer in _layers(model).items() if type(layer.base_layer) not in (nn.Linear, Conv1D)]:
        raise InputError(f"LoRA is supported on linear layers, but it would adapt {others[0]}. Set target_modules.")
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    if tied := [name for name, layer in _layers(model).items() if uses[id(layer.base_layer.weight)] > 1]:
        raise InputError(f"LoRA cannot adapt {tied[0]}: its weight is tied to another, so it could not be merged.")


def add_adapters(model: Any, lora: LoRA | None, heads: Sequence[str] = ()) -> Any:
    """In place. Afterwards only the adapters are trainable, and the modules named in `heads`."""
    if lora is None:
        return model
    _inject(model, lora, heads)
    if lora.start is not None:
        _load_start(model, lora.start)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_trained_adapter(name) or name.startswith(_inside(heads)))
    return model


@torch.no_grad()
def _load_start(model: Any, folder: Path) -> None:
    try:
        saved = load_file(folder / "adapter_model.safetensors")
        for name, layer in _layers(model).items():
            for part in ("lora_A", "lora_B"):
                adapters, weight = getattr(layer, part), saved.pop(f"{_PEFT_PREFIX}{name}.{part}.weight")
                adapters[_TRAINED].float().weight.copy_(weight)
                adapters[_START] = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device=model.device)
                adapters[_START].weight.copy_(weight)
        if saved:
            raise LookupError(f"{next(iter(saved))} has no place in the model")
    except Exception as error:  # safetensors has its own error type
        raise InputError(f"The adapter {folder} does not fit its base model ({describe(error)}).") from error


@contextmanager
def initial_weights(model: nn.Module) -> Iterator[None]:
    """Inside, the model is what training began from: the base, with the starting adapter if there was one.

    peft's own switches change `requires_grad`, which the optimizer engines have already acted on.
    """
    layers = _layers(model).values()
    scales = [layer.scaling[_TRAINED] for layer in layers]

    def swap() -> None:
        for layer in layers:
            for adapters in (layer.lora_A, layer.lora_B) if _START in layer.lora_A else ():
                adapters[_TRAINED], adapters[_START] = adapters[_START], adapters[_TRAINED]

    swap()
    for layer in layers:
        layer.scaling[_TRAINED] *= _START in layer.lora_A
    try:
        yield
    finally:
        swap()
        for layer, scale in zip(layers, scales, strict=True):
            layer.scaling[_TRAINED] = scale


def merged_weights(model: nn.Module, whole: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The state of a stock model that computes the same, with a tied weight once. `whole` reads a sharded tensor."""
    layers, seen = _layers(model), set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in seen or ".lora_" in name:
            continue
        seen.add(id(tensor))
        weight, (owner, _, part) = whole(tensor), name.partition(".base_layer.")
        if part == "weight":
            layer = layers[owner]
            down, up = (whole(adapters[_TRAINED].weight).float() for adapters in (layer.lora_A, layer.lora_B))
            change = layer.scaling[_TRAINED] * up @ down
            weight = weight.float() + (change.T if isinstance(layer.base_layer, Conv1D) else change)
        yield name.replace(".base_layer.", "."), weight


def describe_adapter(model: Any, folder: Path) -> None:
    if hasattr(model, "peft_config"):
        model.peft_config[_TRAINED].save_pretrained(folder)


def save_and_merge(trained: Mapping[str, Tensor], base: Any, folder: Path) -> None:
    """Write the trained weights beside the adapter's config in `folder`, in peft's form, and add them to `base`."""
    config, state = json.loads((folder / "adapter_config.json").read_bytes()), base.state_dict()
    scale = config["lora_alpha"] / (config["r"] ** 0.5 if config["use_rslora"] else config["r"])
    heads = _inside(config["modules_to_save"] or ())
    saved = {
        name.replace(f".{_TRAINED}.", "."): w
        for name, w in trained.items()
        if is_trained_adapter(name) or name.startswith(heads)
    }
    save_file(
        {_PEFT_PREFIX + name: weight.contiguous() for name, weight in saved.items()},
        folder / "adapter_model.safetensors",
    )
    for name, weight in saved.items():
        layer, is_down, _ = name.partition(".lora_A.")
        if is_down:
            change = scale * saved[f"{layer}.lora_B.weight"].float() @ weight.float()
            state[f"{layer}.weight"] += change.T if isinstance(base.get_submodule(layer), Conv1D) else change
        elif name.startswith(heads):
            state[name].copy_(weight)
