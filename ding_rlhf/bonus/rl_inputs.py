"""What `PPOF` is given beside its config, made ready without importing torch."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ding_rlhf.bonus.schema import RLConfig
from ding_rlhf.errors import InputError

if TYPE_CHECKING:
    from ding_rlhf.envs import ChatEnv

log = logging.getLogger(__name__)


def model_section(model: Any, given: Mapping[str, Any]) -> dict[str, str] | None:
    """The config's `model` section for the `model` argument. A loaded model's name is where its tokenizer is."""
    if model is None or isinstance(model, str | os.PathLike):
        return None if model is None else {"actor": os.fspath(model)}
    if hasattr(model, "actor"):
        return {"actor": model.actor.name}
    if isinstance(given.get("model"), Mapping) and "actor" in given["model"]:
        return None
    if not getattr(model, "name_or_path", None):
        raise InputError("This model does not say where its tokenizer is. Pass LanguageVAC(model, tokenizer=...).")
    return {"actor": model.name_or_path}


def seeded(env: ChatEnv, cfg: RLConfig) -> ChatEnv:
    if own := sorted(cfg.data.model_dump(exclude_defaults=True, exclude={"train", "eval", "ptx"})):
        if cfg.data.eval is None:
            raise InputError(f"data.{own[0]} cannot apply to an env that is already built. Pass it to the env.")
        log.warning("data.%s applies only to data.eval, since the training env is already built.", own[0])
    env.seed = cfg.seed if env.seed is None else env.seed
    return env
