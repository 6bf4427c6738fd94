"""How a run's stored config differs from the one that resumes it."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ding_rlhf.config.layers import as_dict
from ding_rlhf.config.validation import without_indices
from ding_rlhf.run.fingerprints import Fingerprint
from ding_rlhf.run.identity import OWN_TEMPLATE

_ABSENT = "<absent>"


def is_under(key: str, *sections: str) -> bool:
    """Whether a dotted key is one of these, or lies inside one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


@dataclass(frozen=True)
class Change:
    key: str  # dotted, as in an override
    old: Any
    new: Any

    def is_under(self, *keys: str) -> bool:
        return is_under(self.key, *keys)

    def __str__(self) -> str:
        if self.old is _ABSENT:
            return f"adds {self.key}: {self.new}"
        if self.new is _ABSENT:
            return f"removes {self.key}, which was {self.old}"
        return f"changes {self.key} from {self.old} to {self.new}"


def diff_configs(old: Any, new: Any, section: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    """`new` is the stored form of `section`. A key that `old` predates counts as having had its default."""
    if isinstance(old, dict) and isinstance(new, dict):
        if isinstance(section, BaseModel):
            fields = type(section).model_fields.items()
            old = {n: as_dict(f.get_default(call_default_factory=True)) for n, f in fields if not f.is_required()} | old
        parts = dict(section) if isinstance(section, BaseModel) else {}
        for name in {**new, **old}:
            yield from diff_configs(old.get(name, _ABSENT), new.get(name, _ABSENT), parts.get(name), (*path, str(name)))
    elif isinstance(old, list) and isinstance(section, list) and any(isinstance(x, BaseModel) for x in section):
        for index in range(max(len(old), len(new))):
            before, after, part = (items[index] if index < len(items) else _ABSENT for items in (old, new, section))
            yield from diff_configs(before, after, part, (*path, str(index)))
    elif old != new:
        yield Change(".".join(path), old, new)


_FIXED = ("seed", "algorithm", "model.lora")  # a change of starting weights is caught by the checkpoint itself
_HOW_IT_RUNS = ("workers", "timeout", "start_timeout", "concurrency", "retries", "api_key_env", "trust_remote_code")
HOW_REWARDS_RUN = tuple(f"{section}.{key}" for section in ("reward", "eval.reward", "env") for key in _HOW_IT_RUNS)
_NO_BEARING_ON_SCORES = (
    *HOW_REWARDS_RUN,
    *("reward.name", "eval.reward.name"),
    *("eval.freq", "eval.n_prompts", "eval.pass_score", "eval.stop_value"),
    *("collect.n_prompts", "collect.answers_per_question"),
)
_ONLY_TRAINING_DATA = ("data.shuffle", "data.ptx")
_SCORES = ("data", "reward", "eval", "env", "learn.beta", "learn.centring_weight")
_PROMPTS = ("system_prompt", "chat_template", "chat_template_kwargs", OWN_TEMPLATE)

ADDED_STEP = "the added step "  # and its name: a part for each step that a script puts into `agent.middleware`


class Verdict(enum.Enum):
    HARMLESS = enum.auto()
    IF_MEANT = enum.auto()  # refused without allow_changes
    NEVER = enum.auto()


@dataclass(frozen=True)
class ResumeChange:
    key: str
    text: str  # completes "The resumed run ..."
    verdict: Verdict = Verdict.HARMLESS
    new_scale: bool = False  # whether earlier evaluations no longer compare with later ones


def classify_changes(
    settings: list[Change], before: Mapping[str, Fingerprint], now: Mapping[str, Fingerprint], cfg: Any
) -> Iterator[ResumeChange]:
    """Each change of a setting or of the content behind one. Where the content is known, it decides, not the path."""
    known = [key for key in now if key in before]
    for change in settings:
        if change.is_under("data.encoding", "data.quoting") and "data.train" in known:
            yield ResumeChange(change.key, str(change))  # the rows' digest tells whether that has changed them
        elif not change.is_under(*known):
            yield _setting(change, cfg)
    for key in known:
        own = [change for change in settings if change.is_under(key)]
        if before[key].meaning == now[key].meaning:
            yield from (ResumeChange(change.key, f"{change}, with the same content") for change in own)
            if not own and before[key].text != now[key].text:
                yield ResumeChange(key, f"has other comments or formatting in the code of {_named(key, cfg)}")
        elif own:
            yield from (_setting(change, cfg) for change in own)
        else:
            yield _content(key, cfg)
    for key in now:
        if key.startswith(ADDED_STEP) and before and key not in before:
            yield ResumeChange(key, f"has {key}, which it lacked")
    for key in before:
        if key.startswith(ADDED_STEP) and key not in now:
            yield ResumeChange(key, f"lacks {key}, which the run's script put into its list")


def _setting(change: Change, cfg: Any) -> ResumeChange:
    key, bare = change.key, without_indices(change.key.split("."))
    if change.is_under(*_FIXED):
        return ResumeChange(key, f"has {key}: {change.old}, and cannot be resumed with {change.new}", Verdict.NEVER)
    if is_under(bare, *_NO_BEARING_ON_SCORES) or _is_address_of_judge(key, cfg):
        return ResumeChange(key, str(change))
    if is_under(bare, "collect"):  # a setting of training, like a rate, which evaluation follows unless it has its own
        return ResumeChange(key, str(change), new_scale=getattr(cfg.eval, bare.split(".")[1], None) is None)
    verdict = Verdict.IF_MEANT if is_under(bare, *_SCORES, *_PROMPTS) else Verdict.HARMLESS
    return ResumeChange(key, str(change), verdict, _is_new_scale(key, cfg))


def _content(key: str, cfg: Any) -> ResumeChange:
    if key == "algorithm":  # whatever the preset sets is compared as a setting of its own
        return ResumeChange(key, f"has other code in the file of {_named(key, cfg)}")
    if key.startswith(ADDED_STEP):
        return ResumeChange(key, f"changes {key}", Verdict.IF_MEANT)
    if key == OWN_TEMPLATE:
        return ResumeChange(key, f"changes {key}", Verdict.IF_MEANT, new_scale=True)
    what = "other rows, or another order of rows," if is_under(key, "data") else "other content"
    return ResumeChange(key, f"has {what} in {_named(key, cfg)}", Verdict.IF_MEANT, _is_new_scale(key, cfg))


def _is_new_scale(key: str, cfg: Any) -> bool:
    if is_under(key, "reward") and cfg.eval.reward:
        return False
    if is_under(key, *_ONLY_TRAINING_DATA) or (key == "data.train" and cfg.data.eval is not None):
        return False
    return is_under(key, *_SCORES, *_PROMPTS)


def _is_address_of_judge(key: str, cfg: Any) -> bool:
    """A judge is known by its model's name. Of a served reward model, the address is all that is known."""
    return key.endswith(".url") and bool(getattr(_value(key.removesuffix(".url"), cfg), "judge", None))


def _value(key: str, cfg: Any) -> Any:
    for name in key.split("."):
        if isinstance(cfg, list):
            cfg = cfg[int(name)] if int(name) < len(cfg) else None
        else:
            cfg = cfg.get(name) if isinstance(cfg, dict) else getattr(cfg, name, None)
    return cfg


def _named(key: str, cfg: Any) -> str:
    """The key, with the file or function that it names."""
    value = _value(key, cfg)
    items = value if isinstance(value, list) else [value]
    names = [item if isinstance(item, str) else getattr(item, "__name__", "") for item in items[:3]]
    return f"{key} ({', '.join(names)})" if all(name and "\n" not in name for name in names) else key
