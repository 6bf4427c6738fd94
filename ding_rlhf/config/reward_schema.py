"""The config keys of a reward's parts."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ding_rlhf.config.schema_types import Count, Number, Positive, Section, Text, Whole, as_list

CONNECTION_KEYS = ("api_key_env", "concurrency", "retries", "timeout")
_JUDGE_KEYS = ("rubric", "scale", "max_new_tokens", "args")
_KEYS = {  # that go with each kind of part
    "model": ("label", "max_tokens", "trust_remote_code"),
    "function": ("args", "workers", "timeout", "timeout_score"),
    "judge": (*_JUDGE_KEYS, "trust_remote_code"),
    "judge and url": (*_JUDGE_KEYS, *CONNECTION_KEYS),
    "url": CONNECTION_KEYS,
}


class RewardPart(Section):
    model: Text | None = None
    label: int | str | None = None
    max_tokens: Count | None = None
    trust_remote_code: bool = False
    function: Any = None
    args: dict[str, Any] = Field(default_factory=dict)
    workers: Count | None = None
    timeout: Positive | None = None
    timeout_score: Number | None = None
    judge: Text | None = None
    rubric: Text | None = None
    scale: tuple[Number, Number] | None = None
    max_new_tokens: Count | None = None
    url: Text | None = None
    api_key_env: Text | None = None
    concurrency: Count | None = None
    retries: Whole | None = None
    weight: Number = 1.0
    name: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_function(cls, given: Any) -> Any:
        return {"function": given} if callable(given) or hasattr(given, "check_columns") else given

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [key for key in ("model", "function", "judge", "url") if getattr(self, key) is not None]
        if (kind := " and ".join(kinds)) not in _KEYS:
            raise ValueError("it needs either `model` or `function`, or else `judge`, `url` or both")
        for key, field in type(self).model_fields.items():
            is_set = getattr(self, key) != field.get_default(call_default_factory=True)
            if is_set and key not in (*kinds, *_KEYS[kind], "weight", "name"):
                raise ValueError(f"`{key}` does not go with `{'` and `'.join(kinds)}`{' alone' * (kind == 'judge')}")
            if is_set and key not in ("function", "weight") and hasattr(self.function, "check_columns"):
                raise ValueError(f"`{key}` cannot apply to a reward that is already built. Pass it to that")
        if self.timeout_score is not None and self.timeout is None:
            raise ValueError("`timeout_score` goes with `timeout`")
        if self.judge and not self.rubric:
            raise ValueError("`judge` needs a `rubric`")
        return self


RewardParts = Annotated[list[RewardPart], BeforeValidator(as_list), Field(min_length=1)]
