"""How models and optimizer state are spread over the ranks. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ding_rlhf.errors import InputError
from ding_rlhf.extras import require_extra

Frozen = Literal["whole", "shard", "offload"]


@dataclass(frozen=True)
class Sharding:
    """Stage 0 keeps everything on every rank. Stages 1 to 3 are DeepSpeed's ZeRO."""

    zero_stage: int = 0
    offload_optimizer: bool = False
    offload_parameters: bool = False
    frozen: Frozen | None = None  # the reference and reward models; by default, as the trained weights
    deepspeed: Mapping[str, Any] = field(default_factory=dict)  # further settings, in DeepSpeed's own form

    def __post_init__(self) -> None:
        if self.zero_stage not in (0, 1, 2, 3):
            raise InputError(f"zero_stage must be 0, 1, 2 or 3, but is {self.zero_stage!r}.")
        if self.offload_optimizer and not self.zero_stage:
            raise InputError("offload_optimizer needs a zero_stage of 1, 2 or 3.")
        if self.offload_parameters and self.zero_stage != 3:
            raise InputError("offload_parameters needs zero_stage 3.")
        if self.frozen is None:
            like_trained = "offload" if self.offload_parameters else "shard" if self.zero_stage == 3 else "whole"
            object.__setattr__(self, "frozen", like_trained)

    @property
    def needs_deepspeed(self) -> bool:
        return bool(self.zero_stage) or self.frozen != "whole"

    def check_installed(self) -> None:
        if self.needs_deepspeed:
            require_extra("deepspeed", "ZeRO")
