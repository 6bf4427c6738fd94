"""Weights, gradients and AdamW behind one small interface, so that the learner never asks how they are stored."""

from __future__ import annotations

import functools
import logging
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from ding_rlhf import defaults
from ding_rlhf.distributed import ranks
from ding_rlhf.distributed.gradients import summing_into
from ding_rlhf.distributed.hardware import cast_parameters
from ding_rlhf.errors import describe

log = logging.getLogger(__name__)
Slot = Literal["weight", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Slot, ...] = ("exp_avg", "exp_avg_sq")
SLOTS: tuple[Slot, ...] = ("weight", *MOMENTS)


@functools.cache
def fuses(device: torch.device) -> bool:
    """Whether the fused AdamW runs here, and moves a weight as the plain one does."""

    def moved(**kernel: Any) -> Tensor:
        weight = torch.linspace(-1, 1, 99, device=device)
        optimizer = torch.optim.AdamW([weight], lr=0.1, **kernel)
        for _ in range(2):
            weight.grad = weight.cos()
            optimizer.step()
        return weight

    try:
        torch.testing.assert_close(moved(fused=True), moved(foreach=False))
    except (RuntimeError, AssertionError) as error:
        log.info("AdamW is not fused, because trying it raised %s.", describe(error))
        return False
    return True


@dataclass(frozen=True)
class AdamW:
    betas: tuple[float, float] = defaults.ADAM_BETAS
    eps: float = 1e-8
    weight_decay: float = 0.0
    grad_norm: float | None = defaults.GRAD_NORM  # of all gradients together

    def build(self, weights: Mapping[str, Tensor], group_of: Callable[[str], str]) -> torch.optim.AdamW:
        groups: dict[str, list[Tensor]] = {}
        for name, weight in weights.items():
            groups.setdefault(group_of(name), []).append(weight)
        named = [{"params": members, "name": group} for group, members in groups.items()]
        kernel: dict[str, Any] = {"fused": True} if fuses(next(iter(weights.values())).device) else {"foreach": False}
        return torch.optim.AdamW(named, betas=self.betas, eps=self.eps, weight_decay=self.weight_decay, **kernel)

    @staticmethod
    def fresh_state(master: Tensor) -> dict[str, Tensor]:
        return {"step": master.new_zeros(()), **{slot: torch.zeros_like(master) for slot in MOMENTS}}

    @staticmethod
    def prepare(optimizer: torch.optim.Optimizer, rates: Mapping[str, float], steps: int) -> None:
        """One step count serves all weights, so that a checkpoint needs only that."""
        for group in optimizer.param_groups:
            group["lr"] = rates[group["name"]]
        for state in optimizer.state.values():
            state["step"].fill_(steps)


class Engine(Protocol):
    """Every rank makes the same calls in the same order."""

    names: list[str]  # of the trained parameters
    steps: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The module's forward."""

    def allocate(self) -> None:
        """Make now what the first step would, so that the memory left can be measured."""

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradients, which are summed over calls and ranks. `last` ends a step's calls."""

    def step(self, rates: Mapping[str, float]) -> float:
        """Update each group at its rate. Returns the gradient's norm; if that is not finite, nothing was updated."""

    def read(self, name: str, slot: Slot) -> Tensor:
        """The whole fp32 tensor."""

    def write(self, name: str, slot: Slot, value: Tensor) -> None: ...


class ReplicatedEngine:
    """Data parallel: each rank holds everything. The module computes in `dtype`; updates go to fp32 master weights.

    The fp32 gradient is summed over the ranks once a step. torch's DDP wrapper would sum the low-precision one.
    """

    def __init__(self, module: nn.Module, group_of: Callable[[str], str], dtype: torch.dtype, adam: AdamW) -> None:
        self._module, self._group_of, self._adam = module, group_of, adam
        self._working = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._masters = {name: p.detach().float() for name, p in self._working.items()}
        self.names, self.steps = list(self._working), 0
        cast_parameters(module, dtype)
        self._is_summing = False
        take = weakref.WeakMethod(self._take_gradient)  # the garbage collector sees no cycle through a tensor's hook
        for name, parameter in self._working.items():
            parameter.register_post_accumulate_grad_hook(lambda p, name=name: (alive := take()) and alive(name, p))

    @functools.cached_property
    def _flat_gradient(self) -> Tensor:
        """One buffer, made on first use: a policy that only samples pays for no gradients or moments."""
        masters = list(self._masters.values())
        flat = masters[0].new_zeros(sum(master.numel() for master in masters))
        for master, part in zip(masters, flat.split([master.numel() for master in masters]), strict=True):
            master.grad = part.view_as(master)
        return flat

    @functools.cached_property
    def _optimizer(self) -> torch.optim.AdamW:
        optimizer = self._adam.build(self._masters, self._group_of)
        for master in self._masters.values():
            optimizer.state[master] = AdamW.fresh_state(master)
        return optimizer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def allocate(self) -> None:
        _ = self._flat_gradient, self._optimizer

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        # Summed in fp32, and freed at once, so that low-precision gradients never pile up.
        if parameter.grad is not None:
            self._begin_sum()
            self.gradient(name).add_(parameter.grad)
            parameter.grad = None

    def _begin_sum(self) -> None:
        if not self._is_summing:
            self._flat_gradient.zero_()
            self._is_summing = True

    def discard_gradients(self) -> None:
        """Start this step's sum again, after a backward that failed half way."""
        self._is_summing = False
        for parameter in self._working.values():
            parameter.grad = None

    def gradient(self, name: str) -> Tensor:
        """Whole after the last `backward`."""
        _ = self._flat_gradient
        gradient = self._masters[name].grad
        assert gradient is not None
        return gradient

    def backward(self, loss: Tensor, last: bool) -> None:
        self._begin_sum()
        with summing_into((parameter, self.gradient(name)) for name, parameter in self._working.items()):
            loss.backward()
        if last:
            self._is_summing = False
            if ranks.world_size() > 1:
                torch.distributed.all_reduce(self._flat_gradient)

    def step(self, rates: Mapping[str, float]) -> float:
        # In pieces, because one fp32 sum over millions of squares loses digits.
        norm = math.sqrt(torch.stack([part.dot(part) for part in self._flat_gradient.split(2**22)]).double().sum())
        if not math.isfinite(norm):
            return norm
        if (max_norm := self._adam.grad_norm) and norm > max_norm:
            self._flat_gradient.mul_(max_norm / (norm + 1e-6))
        AdamW.prepare(self._optimizer, rates, self.steps)
        self._optimizer.step()
        self.steps += 1
        for name in self.names:
            self._refresh(name)
        return norm

    def _refresh(self, name: str) -> None:
        working, master = self._working[name], self._masters[name]
        if working.data_ptr() != master.data_ptr():
            working.detach().copy_(master)

    def read(self, name: str, slot: Slot) -> Tensor:
        master = self._masters[name]
        return master.detach() if slot == "weight" else self._optimizer.state[master][slot]

    def write(self, name: str, slot: Slot, value: Tensor) -> None:
        self.read(name, slot).copy_(value)
        if slot == "weight":
            self._refresh(name)
