from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ding_rlhf.distributed import ranks
from ding_rlhf.distributed.hardware import cast_parameters
from ding_rlhf.distributed.sharding import Sharding


def place_frozen(module: nn.Module, dtype: torch.dtype, sharding: Sharding, copy: bool = False) -> Callable[..., Any]:
    """Put a model that is never trained where `sharding` says, in `dtype`, and return its forward.

    With `copy`, it no longer shares memory with anything. Without, it is a model of its own, and gets rank 0's weights.
    """
    module.requires_grad_(False)
    if not copy:
        ranks.copy_from_main(module)
    if sharding.frozen != "whole":
        sharding.check_installed()
        from ding_rlhf.distributed.zero import frozen_engine

        return frozen_engine(module, dtype, sharding)
    cast_parameters(module, dtype, copy)
    return module
