from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Fault = Literal["malformed", "unknown", "error", "timeout", "server_lost"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    malformed: str | None = None  # why the model's text is no call, in words for the model


@dataclass(frozen=True)
class ToolResult:
    text: str  # what the model is told
    fault: Fault | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    run: Callable[[dict[str, Any], float], Awaitable[ToolResult]]  # given the arguments, and the seconds it may take

    @property
    def schema(self) -> dict[str, Any]:
        """In the form that chat templates take."""
        described = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": described}


def failed(fault: Fault, cause: str) -> ToolResult:
    return ToolResult(f"Error: {cause}", fault)


def timed_out(seconds: float) -> ToolResult:
    return failed("timeout", f"the tool did not answer within {seconds:g} s.")
