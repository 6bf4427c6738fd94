"""The config keys of an env of several turns."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ding_rlhf.bonus.schema_types import Count, Positive, Section, Text, as_list

_OF_TOOLS = ("paths", "parser", "describe_tools", "inline_results", "call_reward", "start_timeout")


class Episodes(Section):
    use: Any = None
    args: dict[str, Any] = Field(default_factory=dict)
    tools: Annotated[list[Any], BeforeValidator(lambda given: as_list(given) or [])] = Field(default_factory=list)
    mcp: Any = None
    paths: dict[str, Text] = Field(default_factory=dict)
    parser: Any = "auto"
    describe_tools: bool = True
    inline_results: Text | None = None
    call_reward: Any = None
    max_turns: Count = 4
    max_observation_tokens: Count = 512
    timeout: Positive = 30.0
    start_timeout: Positive = 60.0
    concurrency: Count = 1024

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.use is not None) == bool(self.tools or self.mcp is not None):
            raise ValueError("it needs either `use`, for an env of your own, or else `tools` or `mcp`")
        changed = [
            key
            for key in _OF_TOOLS
            if getattr(self, key) != Episodes.model_fields[key].get_default(call_default_factory=True)
        ]
        if self.use is not None and changed:
            raise ValueError(f"`{changed[0]}` goes with `tools` or `mcp`, not `use`")
        if self.use is None and self.args:
            raise ValueError("`args` go with `use`")
        if self.inline_results and "{result}" not in self.inline_results:
            raise ValueError("`inline_results` must have {result} in it, where the tool's answer goes")
        return self

    @property
    def gives_rewards(self) -> bool:
        return self.use is not None or self.call_reward is not None
