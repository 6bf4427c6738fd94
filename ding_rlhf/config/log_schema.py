"""The config's `log` section."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ding_rlhf.config.schema_types import Count, Positive, Section, Text, Whole, as_list, switched
from ding_rlhf.diagnosis import WarningName
from ding_rlhf.extras import require_extra


class Wandb(Section):
    project: Text | None = None
    entity: Text | None = None
    name: Text | None = None
    group: Text | None = None
    tags: Annotated[list[Text] | None, BeforeValidator(as_list)] = None
    mode: Literal["online", "offline"] | None = None
    timeout: Annotated[Positive, Field(le=86_400)] = 60.0


class Log(Section):
    every: Count = 1
    tensorboard: bool = False
    wandb: Annotated[Wandb | None, BeforeValidator(switched)] = None

    def check_installed(self) -> None:
        """Not a validator, because a run's config is also read where nothing is logged."""
        if self.tensorboard:
            require_extra("tensorboard", "log.tensorboard")
        if self.wandb is not None:
            require_extra("wandb", "log.wandb")


class RolloutLog(Log):
    rollouts: bool = False
    examples: Whole = 4
    samples: Whole = 8
    ignore_warnings: Annotated[list[WarningName], BeforeValidator(as_list)] = Field(default_factory=list)
