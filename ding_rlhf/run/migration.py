"""A run that began in format 1 (release 0.2.0 or earlier) goes on with the split, decoding and settings it began with.

The command that began it still lacks those settings, so this applies at each of its resumes.
"""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ding_rlhf.config import unused_settings
from ding_rlhf.config.layers import merge, section_of
from ding_rlhf.config.presets import PARTS, apply_preset
from ding_rlhf.config.schema import LearnSection, as_list
from ding_rlhf.config.user_middleware import words_in_code
from ding_rlhf.errors import InputError
from ding_rlhf.run.released_data import released_reading
from ding_rlhf.user_code import load_object

# What format 1 did, for each key that it lacked or whose default has changed since.
_RL: dict[str, dict[str, Any]] = {"data": {"held_out": 0.0, "overlong": "cut"}, "eval": {"shuffle": False}}
_SUPERVISED: dict[str, dict[str, Any]] = {"data": {"split_by": "prompt", "overlong": "cut"}, "eval": {"shuffle": False}}
_DECODING = ("encoding", "quoting")
_ESTIMATOR_STEPS = ("gae_estimator", "return_estimator", "group_estimator", "advantage_estimator")


def migrated(given: Mapping[str, Any], stored: Mapping[str, Any], stage: str) -> dict[str, Any]:
    """Return `given`, with the run's `stored` value of each such key that it leaves out."""
    old = _RL if stage == "rl" else _SUPERVISED
    kept = {
        name: {key: section_of(stored, name).get(key, value) for key, value in section.items()}
        for name, section in old.items()
    }
    data, stored_data = section_of(given, "data"), section_of(stored, "data")
    reading = released_reading(data)
    # The files' encodings are guessed once, as the release did. From then on they are in the stored config.
    guessed = {key: reading.pop(key, None) for key in _DECODING}
    decoding = {key: stored_data.get(key, guessed[key]) for key in _DECODING if key not in data}
    for key, by_file in decoding.items():
        if isinstance(by_file, dict) and not all(map(os.path.exists, by_file)):  # the files have moved
            decoding[key] = guessed[key]
    kept["data"] |= {key: value for key, value in decoding.items() if value is not None}
    given = {key: value for key, value in given.items() if value is not None or key not in kept}
    config = merge(merge(kept, given), {"data": reading})
    return _without_idle_rl_settings(config) if stage == "rl" else _without_idle_supervised_settings(config, stored)


def _without_idle_rl_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Settings that had no effect are refused now."""
    if section_of(config, "eval").get("freq") == 0:
        config = merge(config, {"eval": {"stop_value": None}})
    if isinstance(config.get("env"), dict):
        config = config | {"env": released_env(config["env"])}
    if config.get("reward"):
        config = config | {"reward": _released_parts(config["reward"])}
    if parts := section_of(config, "eval").get("reward"):
        config = config | {"eval": config["eval"] | {"reward": _released_parts(parts)}}
    with contextlib.suppress(InputError):  # code that does not load is refused where it is needed
        config = _without_unread_shaping(config)
    return unused_settings.reset_unused_settings(config)


def _without_unread_shaping(config: dict[str, Any]) -> dict[str, Any]:
    """Turn off what changes `rewards`, where the user's code makes the advantages from `scores` alone."""
    whole = apply_preset(config)
    learn = section_of(whole, "learn")
    edits = [edit for edit in as_list(whole.get("middleware") or []) if isinstance(edit, dict)]
    off: dict[str, Any] = {"reward_norm": False, "reward_clip": None}
    code = [edit.get("use") for edit in edits]
    if any((edit.get("replace") or edit.get("remove")) in _ESTIMATOR_STEPS for edit in edits):
        # The penalties are added to an estimator's result, but nothing adds them to a middleware's.
        off |= {"missing_eos_penalty": 0.0, "overlong_penalty": 0.0}
        if learn.get("kl_in", "reward") == "reward":
            off["kl_penalty_weight"] = 0.0
    elif learn.get("estimator", "gae") in PARTS["estimator"]:
        return config
    else:
        code = [learn["estimator"]]
    usual = LearnSection()
    off = {key: value for key, value in off.items() if learn.get(key, getattr(usual, key)) != value}
    if not off:
        return config
    words = {word for item in code for word in words_in_code(load_object(item) if isinstance(item, str) else item)}
    if "scores" not in words or "rewards" in words:
        return config
    return merge(config, {"learn": off})


def _released_parts(parts: Any) -> list[Any]:
    return [released_part(part) if isinstance(part, dict) else part for part in as_list(parts)]


def _without_idle_supervised_settings(config: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    data, evaluation = section_of(config, "data"), section_of(config, "eval")
    if evaluation.get("freq") == 0 or data.get("eval") is not None:  # the release then made no split
        config = merge(config, {"data": {"held_out": 0.0}})
    held_out = section_of(config, "data").get("held_out", section_of(stored, "data").get("held_out"))
    if not held_out and data.get("eval") is None:
        config = config | {"eval": {"freq": 0} if evaluation.get("freq") == 0 else {}}
    return config


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For a config that is migrated only to be compared or read, and not to be trained with."""

    def nothing(record: logging.LogRecord) -> bool:
        return False

    unused_settings.log.addFilter(nothing)
    try:
        yield
    finally:
        unused_settings.log.removeFilter(nothing)


def corrections(cfg: Any) -> Iterator[str]:
    """The corrections of the maths that bear on this config. They apply to a run of format 1 too."""
    if not hasattr(cfg, "collect"):
        return
    learn, collect = cfg.learn, cfg.collect
    yield "special tokens inside an answer now stay in the text that rewards see"
    if cfg.env is not None or any(part.timeout or part.judge for part in cfg.reward):
        yield "an answer on which a reward or env runs out of time or room now gets the batch's worst score"
    if learn.kl_in == "loss" and learn.kl_estimator == "k1" and learn.kl_penalty_weight:
        yield "k1 in the loss now pulls toward the reference; before, it had no effect"
    is_sampled_apart = (cfg.overlap or cfg.sampler is not None) and learn.importance_cap is None
    if learn.loss == "reinforce" and (learn.epoch_per_collect > 1 or learn.batch_size or is_sampled_apart):
        yield "the REINFORCE loss now has an importance ratio once the weights have moved"
    if collect.top_p < 1 or collect.top_k or collect.repetition_penalty != 1 or collect.min_new_tokens:
        yield "tokens are now scored under the distribution that drew them"
    if learn.estimator not in PARTS["estimator"]:
        yield "if learn.estimator does not read batch.rewards, the KL and length penalties are now added to its result"


def released_env(env: Mapping[str, Any]) -> dict[str, Any]:
    """An `env` section as version 0.2.0 stored it, without the keys that had no effect there."""
    from ding_rlhf.tools.mcp_config import unused_variables

    idle = ["paths", "start_timeout"] if env.get("mcp") is None else []
    if env.get("max_turns") == 1:
        idle.append("call_reward")
    kept = {key: value for key, value in env.items() if key not in idle}
    if paths := kept.get("paths"):
        with contextlib.suppress(OSError):  # the run reports a file that is missing
            unused = unused_variables(kept["mcp"], paths)
            kept["paths"] = {name: path for name, path in paths.items() if name not in unused}
    return kept


def released_part(part: Mapping[str, Any]) -> dict[str, Any]:
    """A reward part as version 0.2.0 stored it, with the keys that make it act as it did then."""
    part = dict(part)
    function, args = part.get("function"), part.get("args") or {}
    if function is None or not part.get("timeout"):
        part.pop("timeout_score", None)  # it had no effect
    elif isinstance(function, str) and not part.get("workers"):
        with contextlib.suppress(InputError):  # the run reports a function that cannot be loaded
            if not inspect.iscoroutinefunction(load_object(function)):
                part["workers"] = 8  # `timeout` alone moved a plain function to that many
    if part.get("judge") and (args.get("max_tokens") or args.get("max_completion_tokens")):
        part.pop("max_new_tokens", None)  # the limit in `args` took its place
    return part
