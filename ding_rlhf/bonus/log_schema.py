"""The config's `log` section."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ding_rlhf.bonus.schema_types import Count, Section, Whole, as_list


class Log(Section):
    every: Count = 1


class RolloutLog(Log):
    rollouts: bool = False
    examples: Whole = 4
    ignore_warnings: Annotated[
        list[Literal["truncation", "flat_reward", "unscored", "overlong", "sampler_gap", "tool_faults", "no_tool_use"]],
        BeforeValidator(as_list),
    ] = Field(default_factory=list)
