"""Sees to it that a penalty in `batch.rewards` is never lost because the advantages were made from `batch.scores`.

- For an estimator function, `ValueUse` finds out whether it used the rewards. If not, `penalties_to_go` are added.
- A whole step cannot be patched like that, so the trainer refuses it by `check_rewards_were_read`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.errors import InputError

# Torch functions whose result does not depend on a tensor's values.
_SHAPE_ONLY = {"shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device", "rand_like", "randn_like"}
_SHAPE_ONLY |= {"zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full"}
# Those that only pass on their first argument's values. Whether that is a use depends on what becomes of the result.
_COPIES = {"__getitem__", "clone", "detach", "cpu", "float", "double", "to", "type_as", "expand_as"}


def check_rewards_were_read(batch: EpisodeBatch) -> None:
    """Refuse to train if some setting has changed `rewards` and no step has read them since."""
    if batch.shaped_by and not batch.rewards_were_read:
        raise InputError(
            f"{batch.shaped_by[-1]} would have no effect: it changes ctx.train_data.rewards, but the advantages "
            "were made without reading those. Make them from `rewards`, not `scores`, or turn that off."
        )


class ValueUse(TorchFunctionMode):
    """A context manager that notes whether its block computes anything from the values of `tensor`.

    Watching the batch's attribute would not do: `torch.zeros_like(batch.rewards)` reads it, and uses only its shape.
    """

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self._copies = {id(tensor): tensor}  # kept alive, so that no other object gets their ids
        self._is_used = False

    def is_used(self, result: object) -> bool:
        """Return whether the block used the values, or its `result` is simply a copy of them."""
        return self._is_used or self._holds_copy(result)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property, such as `shape`
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if name in _COPIES and args:
            if id(args[0]) in self._copies:
                self._copies[id(result)] = result
        elif name not in _SHAPE_ONLY and not self._is_used:
            self._is_used = self._holds_copy([*args, *(kwargs or {}).values()])
        return result

    def _holds_copy(self, value: object) -> bool:
        return any(map(self._holds_copy, value)) if isinstance(value, list | tuple) else id(value) in self._copies


def penalties_to_go(batch: EpisodeBatch, scores: Tensor, estimator: str) -> Tensor:
    """Return what `rewards` hold besides `scores`, summed from each token to its answer's end: [answers, tokens].

    It refuses where that difference is not a penalty that can be added afterwards. `estimator` is named in the error.
    """
    rewards = batch.require("rewards")
    for setting in ("reward_norm", "reward_clip"):
        if setting in batch.shaped_by:
            raise InputError(
                f"{setting} would have no effect, since the estimator '{estimator}' does not read batch.rewards. Use "
                f"batch.rewards.sum(1) in place of batch.scores, or turn {setting} off."
            )
    if batch.given_scores is not None and not torch.equal(scores, batch.given_scores):
        # A step has changed the scores, and adding the difference would undo its change.
        if batch.shaped_by:
            raise InputError(
                f"{batch.shaped_by[-1]} would have no effect, since a step has changed batch.scores and the estimator "
                f"'{estimator}' does not read batch.rewards. Change and read batch.rewards, or turn that off."
            )
        return torch.zeros_like(rewards)
    step_rewards = torch.zeros_like(rewards) if batch.step_rewards is None else batch.step_rewards
    penalties = rewards - (step_rewards + batch.on_last_token(scores - step_rewards.sum(1)))
    return penalties.flip(1).cumsum(1).flip(1) * batch.mask
