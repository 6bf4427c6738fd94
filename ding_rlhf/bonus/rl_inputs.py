"""What `PPOF` is given beside its config, made ready without importing torch."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ding_rlhf.config.schema import RLConfig
from ding_rlhf.data import PromptSet
from ding_rlhf.data.splits import FEWEST_PROMPTS, Split, hold_out
from ding_rlhf.errors import InputError, blaming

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


def adopted(env: ChatEnv, cfg: RLConfig) -> ChatEnv:
    """Give an env that the user built the config's seed and `data.overlong`, and refuse the keys that cannot reach it.

    Evaluation follows the env's own rules too. Only the keys for reading files apply, to `data.eval` and `data.ptx`.
    """
    data = cfg.data
    given = data.model_dump(exclude_defaults=True, exclude={"train", "eval", "ptx", "held_out"})
    if "overlong" in given and env.overlong == "drop_turns":
        env.overlong = data.overlong
    applied = {key for key in ("shuffle", "max_prompt_tokens", "overlong") if getattr(env, key) == getattr(data, key)}
    if data.eval is not None:
        applied |= {"layout", "prompt_key", "encoding", "quoting"}
    if data.ptx is not None:
        applied |= {"encoding", "quoting"}
    if unused := sorted(given.keys() - applied):
        raise InputError(f"data.{unused[0]} cannot apply to an env that is already built. Pass it to the env.")
    env.seed = cfg.seed if env.seed is None else env.seed
    return env


def split_prompts(prompts: PromptSet, cfg: RLConfig, env: ChatEnv | None) -> Split:
    """Hold out the prompts that the config asks for, and log what evaluation will use."""
    rows_are_tasks = env.rows_are_tasks if env else cfg.env is not None and cfg.env.use is not None
    with blaming("data.train"):
        split = hold_out(prompts, cfg.data.held_out if cfg.data.eval is None else 0, rows_are_tasks)
    if split.held_out is not None:
        log.info("%d prompts of %s are held out for evaluation, and never trained on.", len(split.keys), prompts.name)
    elif cfg.data.eval is None and cfg.data.held_out is None:
        log.info(
            "%s has fewer than %d different prompts, too few to hold some out, so evaluation is on training prompts.",
            prompts.name, FEWEST_PROMPTS,
        )  # fmt: skip
    return split
