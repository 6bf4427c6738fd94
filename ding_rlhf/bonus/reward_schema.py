"""The config keys of a reward's parts."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ding_rlhf.bonus.schema_types import Count, Number, Positive, Section, Text, as_list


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
    weight: Number = 1.0
    name: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_function(cls, given: Any) -> Any:
        return {"function": given} if callable(given) or hasattr(given, "check_columns") else given

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.model is None) == (self.function is None):
            raise ValueError("it needs either `model` or `function`")
        if self.model is None and (self.label is not None or self.max_tokens or self.trust_remote_code):
            raise ValueError("`label`, `max_tokens` and `trust_remote_code` go with `model`, not `function`")
        if self.model is not None and (self.args or self.workers or self.timeout):
            raise ValueError("`args`, `workers` and `timeout` go with `function`, not `model`")
        return self


RewardParts = Annotated[list[RewardPart], BeforeValidator(as_list), Field(min_length=1)]
