"""Each algorithm as a layer of config under the user's own, so that any of its parts can be changed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ding_rlhf.config.layers import load_layer, merge
from ding_rlhf.config.schema import GROUP_ESTIMATORS, RLConfig
from ding_rlhf.errors import InputError, blaming, suggestion
from ding_rlhf.user_code import load_object

LORA_RATE_FACTOR = 10  # adapters start at zero, and need about this much more than whole weights do


def _group(**learn: Any) -> dict[str, Any]:
    usual = {"estimator": "group_normalized", "adv_norm": False, "aggregation": "sequence_mean", "kl_penalty_weight": 0}
    return {"model": {"critic": None}, "collect": {"answers_per_question": 8}, "learn": usual | learn}


_KL_IN_LOSS = {"kl_in": "loss", "kl_estimator": "k3"}
PRESETS: dict[str, dict[str, Any]] = {
    "ppo": {},
    "grpo": _group(**_KL_IN_LOSS, kl_penalty_weight=0.04),
    "rloo": _group(estimator="leave_one_out", loss="reinforce", aggregation="sequence_sum", kl_penalty_weight=0.05),
    "reinforce_pp": {
        "model": {"critic": None},
        "learn": {"estimator": "returns", "aggregation": "sequence_mean", "kl_penalty_weight": 0.01},
    },
    "dr_grpo": _group(**_KL_IN_LOSS, estimator="group_centred", aggregation="fixed_length_mean"),
    "dapo": _group(
        **_KL_IN_LOSS, aggregation="token_mean", clip_ratio_high=0.28, dynamic_sampling_rounds=4, overlong_penalty=1.0
    ),
    "gspo": _group(**_KL_IN_LOSS, loss="sequence_clipped", clip_ratio=3e-4, clip_ratio_high=4e-4),
}
PARTS = {
    "estimator": ("gae", "returns", *GROUP_ESTIMATORS),
    "loss": ("clipped", "sequence_clipped", "reinforce"),
    "aggregation": ("token_mean", "sequence_mean", "sequence_sum", "fixed_length_mean"),
}


def _named_or_own(key: str, value: Any, names: Any) -> Any:
    if not isinstance(value, str) or value in names:
        return value
    if ":" not in value:
        raise InputError(f"Unknown {key} '{value}'. {suggestion(value, names)} Name your own as 'file.py:name'.")
    with blaming(key):
        return load_object(value)


def apply_preset(given: Mapping[str, Any]) -> dict[str, Any]:
    name = given.get("algorithm", "ppo")
    if (stage := str(name).lower()) in ("dpo", "sft"):
        raise InputError(f"{name} learns from fixed data, so it is no RL algorithm. Run `ding-rlhf {stage}` instead.")
    preset = _named_or_own("algorithm", name, PRESETS) if isinstance(name, str) else {}
    with blaming("algorithm"):
        layer = PRESETS[str(name)] if preset is name else load_layer(preset, RLConfig)
    return merge(layer, {key: value for key, value in given.items() if value is not None or key not in layer})


def apply_lora_rate(given: Mapping[str, Any], usual_rate: float) -> dict[str, Any]:
    """LoRA raises the default learning rate."""
    model = given.get("model")
    if not isinstance(model, Mapping):
        return dict(given)
    is_adapter = os.path.isfile(os.path.join(str(model.get("actor") or model.get("base")), "adapter_config.json"))
    uses_lora = is_adapter or model.get("lora") not in (None, False)
    return merge({"learn": {"learning_rate": usual_rate * LORA_RATE_FACTOR}} if uses_lora else {}, given)


def load_parts(cfg: RLConfig) -> dict[str, Any]:
    """The estimator, loss and aggregation: each a built-in's name, or the user's own function."""
    parts = {key: _named_or_own(f"learn.{key}", getattr(cfg.learn, key), names) for key, names in PARTS.items()}
    for key, part in parts.items():
        if not callable(part) and part not in PARTS[key]:
            raise InputError(f"learn.{key} must be a function, or one of {', '.join(PARTS[key])}, but is {part!r:.60}.")
    return parts
