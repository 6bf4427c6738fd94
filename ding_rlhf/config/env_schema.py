"""The config keys of an env of several turns."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ding_rlhf.config.schema_types import Count, Positive, Section, Text, as_list

_OF_SERVERS = ("paths", "start_timeout")
_OF_TOOLS = ("parser", "describe_tools", "inline_results", "call_reward", *_OF_SERVERS)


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
        if self.mcp is None and (idle := [key for key in changed if key in _OF_SERVERS]):
            raise ValueError(f"`{idle[0]}` goes with `mcp`")
        if self.call_reward is not None and self.max_turns == 1:
            raise ValueError("`call_reward` needs `max_turns` of 2 or more, since the last turn's calls are not run")
        if self.use is None and self.args:
            raise ValueError("`args` go with `use`")
        if self.inline_results and "{result}" not in self.inline_results:
            raise ValueError("`inline_results` must have {result} in it, where the tool's answer goes")
        return self

    @property
    def gives_rewards(self) -> bool:
        return self.use is not None or self.call_reward is not None


def released_env(env: Mapping[str, Any]) -> dict[str, Any]:
    """An `env` section as version 0.2.0 stored it, without the keys that had no effect there."""
    from ding_rlhf.tools.mcp_config import unused_variables

    idle = [*_OF_SERVERS] if env.get("mcp") is None else []
    if env.get("max_turns") == 1:
        idle.append("call_reward")
    kept = {key: value for key, value in env.items() if key not in idle}
    if paths := kept.get("paths"):
        with contextlib.suppress(OSError):  # the run reports a file that is missing
            unused = unused_variables(kept["mcp"], paths)
            kept["paths"] = {name: path for name, path in paths.items() if name not in unused}
    return kept
