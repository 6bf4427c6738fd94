"""The config's `distributed` section, a user's DeepSpeed file and `accelerate launch`'s flags, made to agree."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ding_rlhf.config.files import read_mapping
from ding_rlhf.distributed import Sharding
from ding_rlhf.errors import InputError, blaming

_ACCELERATE_FLAG = "ACCELERATE_DEEPSPEED_"
_OFFLOADS = {"offload_optimizer": "offload_optimizer", "offload_parameters": "offload_param"}  # ours, DeepSpeed's


class _Agreement:
    """Settings that several places may give. They must not differ."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._sources: dict[str, str] = {}

    def add(self, key: str, value: Any, source: str) -> None:
        if value is not None and self.values.setdefault(key, value) != value:
            raise InputError(f"{source} gives {key} as {value}, but {self._sources[key]} gives {self.values[key]}.")
        if value is not None:
            self._sources.setdefault(key, source)


def resolve_sharding(cfg: Any, batch_size: int) -> tuple[Sharding, str]:
    """The sharding, and the precision, which a DeepSpeed file or the launcher settles where the config says `auto`."""
    agreed, section = _Agreement(), cfg.distributed
    for key in ("zero_stage", *_OFFLOADS, "deepspeed_config"):
        agreed.add(f"distributed.{key}", getattr(section, key), "the config")
    agreed.add("precision", None if cfg.precision == "auto" else cfg.precision, "the config")
    _from_accelerate(agreed)
    settings: dict[str, Any] = {}
    if given := agreed.values.get("distributed.deepspeed_config"):
        name = given if isinstance(given, str) else "distributed.deepspeed_config"
        settings = _without_auto(read_mapping(Path(given)) if isinstance(given, str) else given)
        _from_deepspeed(settings, agreed, name, cfg.learn, batch_size)
    stage, *offloads = (agreed.values.get(f"distributed.{key}") for key in ("zero_stage", *_OFFLOADS))
    if not stage and (given or _is_set("ACCELERATE_USE_DEEPSPEED")):
        raise InputError("DeepSpeed was asked for, but with no ZeRO stage. Set distributed.zero_stage to 1, 2 or 3.")
    with blaming("distributed"):
        sharding = Sharding(stage or 0, bool(offloads[0]), bool(offloads[1]), section.frozen, settings)
    return sharding, agreed.values.get("precision", "auto")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def _from_accelerate(agreed: _Agreement) -> None:
    source = "accelerate launch"
    for variable in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM"):
        if _is_set(variable):
            raise InputError(f"{source} has set {variable}, but only DDP and DeepSpeed ZeRO are supported.")
    if (mixed := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) not in ("no", "bf16"):
        raise InputError(f"{source} asks for {mixed}, but precision can only be fp32 or bf16.")
    agreed.add("precision", "bf16" if mixed == "bf16" else None, source)
    if _is_set("ACCELERATE_USE_DEEPSPEED"):
        given = {
            name.removeprefix(_ACCELERATE_FLAG).lower(): value
            for name, value in os.environ.items()
            if name.startswith(_ACCELERATE_FLAG) and value.lower() != "none"
        }
        agreed.add("distributed.zero_stage", int(given["zero_stage"]) if "zero_stage" in given else None, source)
        agreed.add(
            "distributed.deepspeed_config", given.get("config_file") and os.path.abspath(given["config_file"]), source
        )
        for ours, theirs in _OFFLOADS.items():
            agreed.add(f"distributed.{ours}", _offloads(given.get(f"{theirs}_device"), source), source)


def _offloads(device: str | None, source: str) -> bool | None:
    if device not in (None, "none", "cpu"):
        raise InputError(f"{source} offloads to {device}, but only offloading to the cpu is supported.")
    return None if device is None else device == "cpu"


def _without_auto(settings: Mapping[str, Any]) -> dict[str, Any]:
    """In files written for transformers, "auto" means that the trainer decides."""
    return {k: _without_auto(v) if isinstance(v, Mapping) else v for k, v in settings.items() if v != "auto"}


def _from_deepspeed(settings: dict[str, Any], agreed: _Agreement, name: str, learn: Any, batch_size: int) -> None:
    """Takes out of `settings` all that the config decides."""

    def section(parent: dict[str, Any], key: str, keep: bool = False) -> dict[str, Any]:
        found = parent.get(key, {}) if keep else parent.pop(key, {})
        if not isinstance(found, dict):
            raise InputError(f"In {name}, '{key}' must be an object.")
        return found

    zero = section(settings, "zero_optimization", keep=True)
    agreed.add("distributed.zero_stage", zero.pop("stage", None), name)
    for ours, theirs in _OFFLOADS.items():
        agreed.add(f"distributed.{ours}", _offloads(section(zero, theirs, keep=True).get("device"), name), name)
    for key in ("fp16", "amp", "torch_autocast"):
        if section(settings, key).get("enabled"):
            raise InputError(f"{name} enables {key}, but precision can only be fp32 or bf16.")
    for key in ("bf16", "bfloat16"):
        if not isinstance(enabled := section(settings, key).get("enabled"), bool | None):
            raise InputError(f"In {name}, '{key}.enabled' must be true, false or \"auto\", but is {enabled!r}.")
        agreed.add("precision", {True: "bf16", False: "fp32", None: None}[enabled], name)
    if zero.get("round_robin_gradients"):
        raise InputError(
            f"{name} sets round_robin_gradients, with which DeepSpeed reads back wrong weights. Remove it."
        )
    optimizer = section(settings, "optimizer")
    if str(optimizer.get("type", "AdamW")).lower() not in ("adam", "adamw"):
        raise InputError(f"{name} asks for the optimizer {optimizer['type']}, but only AdamW is supported.")
    if section(section(settings, "scheduler"), "params"):
        raise InputError(f"{name} has a scheduler of its own. Use learn.lr_schedule and learn.warmup_iters instead.")
    adam = section(optimizer, "params")
    for key, configured, filed in (
        ("learn.grad_norm", learn.grad_norm or 0, settings.pop("gradient_clipping", None)),
        ("learn.batch_size", batch_size, settings.pop("train_batch_size", None)),
        ("learn.learning_rate", learn.learning_rate, adam.get("lr")),
        ("learn.betas", list(learn.betas), adam.get("betas")),
        ("learn.weight_decay", learn.weight_decay, adam.get("weight_decay")),
        ("AdamW's eps", 1e-8, adam.get("eps")),
    ):
        agreed.add(key, configured, "the config")
        agreed.add(key, filed, name)
    for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
        if settings.pop(key, 1) != 1:
            raise InputError(f'{name} sets {key}, but micro-batches are cut by model.token_budget. Make it "auto".')
