"""The settings for how weights and optimizer state are spread over the ranks. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ding_rlhf.errors import InputError
from ding_rlhf.extras import require_extra

Frozen = Literal["whole", "shard", "offload"]


@dataclass(frozen=True)
class Sharding:
    """How weights and optimizer state are spread over the ranks.

    Attributes:
        zero_stage: 0 keeps everything on every rank. With DeepSpeed's ZeRO, 1 shards the optimizer's state, 2 also the
            gradients, and 3 also the weights.
        offload_optimizer: Whether the optimizer's state is kept in host memory. It needs stage 1 or above.
        offload_parameters: Whether the weights are kept in host memory. It needs stage 3.
        frozen: Where the reference and reward models go: "whole" on each rank, "shard" or "offload". By default they
            are placed as the trained weights are.
        deepspeed: Further settings, in DeepSpeed's own format.
    """

    zero_stage: int = 0
    offload_optimizer: bool = False
    offload_parameters: bool = False
    frozen: Frozen | None = None
    deepspeed: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.zero_stage not in (0, 1, 2, 3):
            raise InputError(f"zero_stage must be 0, 1, 2 or 3, but is {self.zero_stage!r}.")
        if self.offload_optimizer and not self.zero_stage:
            raise InputError("offload_optimizer needs a zero_stage of 1, 2 or 3.")
        if self.offload_parameters and self.zero_stage != 3:
            raise InputError("offload_parameters needs zero_stage 3.")
        if self.frozen not in (None, *get_args(Frozen)):
            raise InputError(f"frozen must be 'whole', 'shard' or 'offload', but is {self.frozen!r}.")
        if self.frozen is None:
            on_device = "shard" if self.zero_stage == 3 else "whole"
            object.__setattr__(self, "frozen", "offload" if self.offload_parameters else on_device)

    def check_installed(self) -> None:
        """Raise an error that says how to install DeepSpeed, if these settings need it and it is missing."""
        if self.zero_stage or self.frozen != "whole":
            require_extra("deepspeed", "ZeRO")
