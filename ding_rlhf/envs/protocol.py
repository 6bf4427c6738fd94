from __future__ import annotations

import math
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ding_rlhf.data.messages import Messages, check_prompt, describe_value
from ding_rlhf.errors import InputError


@dataclass(frozen=True)
class Step:
    """An env's answer to one turn of the model's."""

    observation: str | Messages = ""  # text is a user's turn; the model does not see it once the episode is done
    reward: float | None = 0.0  # None leaves the scoring to the run's reward
    done: bool = False
    counts: Mapping[str, float] = field(default_factory=dict)  # summed over the batch, and logged as env/<name>
    inline: bool = False  # the observation's text goes right after the model's, inside the same turn

    def __post_init__(self) -> None:
        if not isinstance(self.observation, str) and not self.done:
            check_prompt(self.observation, "A step's observation")
        for name, value in [("reward", self.reward or 0), *self.counts.items()]:
            if not hasattr(value, "__float__") or not math.isfinite(value):
                raise InputError(f"A step's {name} must be a finite number, but is {describe_value(value)}.")


class Env(Protocol):
    """One episode of a game or simulator. Its methods may be async, and it may have a `close()`."""

    def reset(self, row: dict[str, Any]) -> str | Messages | Awaitable[str | Messages | None] | None:
        """Begin on a row of the data. Return a prompt, or None for the row's own.

        If it takes a `seed` too, it is given one that the episodes of a group share.
        """

    def step(self, action: str) -> Step | Awaitable[Step]:
        """Answer the text of the model's turn."""
