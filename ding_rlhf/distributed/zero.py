"""DeepSpeed's ZeRO behind the `Engine` interface."""

from __future__ import annotations

import copy
import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from ding_rlhf.console import quiet_deepspeed
from ding_rlhf.distributed import ranks, shards
from ding_rlhf.distributed.engine import AdamW, Slot
from ding_rlhf.distributed.group import join_even_alone
from ding_rlhf.distributed.hardware import cast_parameters
from ding_rlhf.distributed.sharding import Sharding
from ding_rlhf.errors import InputError, describe


def _deepspeed() -> Any:
    quiet_deepspeed()
    join_even_alone()
    import deepspeed

    # On a CPU it would run the compiler to probe every op, and then spend a minute building one that only its
    # inference kernels use.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    return deepspeed


def _place(module: nn.Module, dtype: torch.dtype, settings: dict[str, Any]) -> None:
    """Cast, and under stage 3 shard, a layer at a time, so that no whole second copy is ever made."""
    deepspeed = _deepspeed()
    try:
        deepspeed.DeepSpeedConfig(settings)
    except (ValueError, AssertionError, TypeError) as error:
        raise InputError(
            f"DeepSpeed refuses its settings, in distributed.deepspeed_config ({describe(error)})."
        ) from error
    zero, first = settings["zero_optimization"], None
    if zero["stage"] < 3:
        cast_parameters(module, dtype)
        return
    offload = zero.get("offload_param", {})
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype, copy=True)  # sharding broadcasts into it, and it may be shared
        if first is None:
            first = parameter
            where = {"remote_device": offload.get("device"), "pin_memory": offload.get("pin_memory", False)}
            deepspeed.zero.Init(nn.ParameterList([first]), config_dict_or_path=settings, dtype=dtype, **where)
        else:
            first.convert_to_zero_parameters([parameter])  # type: ignore[attr-defined]


def frozen_engine(module: nn.Module, dtype: torch.dtype, sharding: Sharding) -> Callable[..., Any]:
    settings = frozen_settings(sharding, dtype, sum(p.numel() for p in module.parameters()))
    _place(module, dtype, settings)
    return _deepspeed().initialize(model=module, config=settings)[0]


class ZeroEngine:
    def __init__(
        self, module: nn.Module, group_of: Callable[[str], str], dtype: torch.dtype, adam: AdamW, sharding: Sharding
    ) -> None:
        self._parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.names, self.steps = list(self._parameters), 0
        settings = training_settings(sharding, dtype, sum(p.numel() for p in module.parameters()), adam.grad_norm)
        # DeepSpeed makes its masters from the cast weights, which would round an fp32 model for good.
        rounded = {
            n: p.data.cpu() if ranks.is_main() else None for n, p in self._parameters.items() if p.dtype != dtype
        }
        _place(module, dtype, settings)
        self._adam = adam.build(self._parameters, group_of)
        self._engine = _deepspeed().initialize(model=module, optimizer=self._adam, config=settings)[0]
        self._has_moments = False
        self._check_masters()
        while rounded:
            name, exact = rounded.popitem()
            value = torch.empty(shards.full_shape(self._parameters[name])) if exact is None else exact.float()
            dist.broadcast(value := value.to(self._engine.device), 0)
            self._write_shard(self._parameters[name], "weight", value)

    def _check_masters(self) -> None:
        """Some of DeepSpeed's settings lay its masters out in another order than its own accessors expect."""
        for name, parameter in self._parameters.items():
            working = shards.full_tensor(parameter)
            if not torch.equal(self.read(name, "weight").to(working), working):
                raise InputError(
                    f"With these DeepSpeed settings, {name} is not read back as it was stored, so checkpoints would be "
                    "wrong. Take settings out of distributed.deepspeed_config."
                )

    def allocate(self) -> None:
        """DeepSpeed would make the moments inside its first step, but a resume writes them before that."""
        if self._has_moments:
            return
        self._has_moments = True
        zero = self._engine.optimizer
        is_stage_3 = hasattr(zero, "fp32_partitioned_groups_flat")
        for shard in zero.fp32_partitioned_groups_flat if is_stage_3 else zero.single_partition_of_fp32_groups:
            self._adam.state[shard] = AdamW.fresh_state(shard)
        if not is_stage_3:
            zero._lazy_init_hp_params_optimizer_state()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine(*args, **kwargs)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss * ranks.world_size())  # it averages over the ranks, and we want the sum

    def step(self, rates: Mapping[str, float]) -> float:
        self.allocate()
        AdamW.prepare(self._adam, rates, self.steps)
        self._engine.step()
        if not self._engine.was_step_applied():
            return math.nan
        self.steps += 1
        return float(self._engine.get_global_grad_norm())

    def read(self, name: str, slot: Slot) -> Tensor:
        from deepspeed import utils

        if slot == "weight":
            return utils.safe_get_full_fp32_param(self._parameters[name]).detach()
        self.allocate()
        return utils.safe_get_full_optimizer_state(self._parameters[name], slot).detach()

    def write(self, name: str, slot: Slot, value: Tensor) -> None:
        if slot != "weight":
            self.allocate()
        self._write_shard(self._parameters[name], slot, value)
        if slot == "weight":
            shards.assign(self._parameters[name], value)

    @staticmethod
    def _write_shard(parameter: Any, slot: Slot, value: Tensor) -> None:
        from deepspeed import utils

        set_weight, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if hasattr(parameter, "ds_tensor"):  # at stage 3 those fail on a size that the ranks do not divide
            set_weight, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
            size = len(parameter.ds_tensor)
            value = value.flatten()[size * ranks.rank() :][:size]
            value = functional.pad(value, (0, size - len(value)))
        if slot == "weight":
            set_weight(parameter, value)
        else:
            set_moment(parameter, value, slot)


def bucket_size(parameters: int) -> int:
    """DeepSpeed's own buckets, of 5e8 elements, would outweigh what sharding saves on a small model."""
    return min(max(parameters // 256, 64) * 8, 200_000_000)


def _base(sharding: Sharding, dtype: torch.dtype, parameters: int, stage: int) -> dict[str, Any]:
    settings = copy.deepcopy(dict(sharding.deepspeed))
    bucket = bucket_size(parameters)
    zero = {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if stage == 3:
        zero |= {"stage3_prefetch_bucket_size": bucket, "stage3_max_live_parameters": 4 * bucket}
        zero |= {"sub_group_size": 2 * bucket}
        zero |= {"stage3_max_reuse_distance": 4 * bucket, "stage3_param_persistence_threshold": parameters // 500_000}
    return settings | {
        "zero_optimization": zero | settings.get("zero_optimization", {}) | {"stage": stage},
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        # We cut micro-batches by tokens, and say which is the last.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
    }


def _offload(settings: dict[str, Any], key: str, wanted: bool) -> None:
    given = settings["zero_optimization"].pop(key, {})
    if wanted:
        settings["zero_optimization"][key] = {"pin_memory": torch.cuda.is_available(), **given, "device": "cpu"}


def training_settings(
    sharding: Sharding, dtype: torch.dtype, parameters: int, grad_norm: float | None
) -> dict[str, Any]:
    settings = _base(sharding, dtype, parameters, sharding.zero_stage)
    _offload(settings, "offload_optimizer", sharding.offload_optimizer)
    _offload(settings, "offload_param", sharding.offload_parameters)
    if sharding.zero_stage > 1:  # at stage 1 this would cost each rank a whole fp32 gradient
        settings.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    return settings | {"gradient_clipping": grad_norm or 0.0, "zero_force_ds_cpu_optimizer": False}


def frozen_settings(sharding: Sharding, dtype: torch.dtype, parameters: int) -> dict[str, Any]:
    settings = _base(sharding, dtype, parameters, 3)
    _offload(settings, "offload_optimizer", False)
    _offload(settings, "offload_param", sharding.frozen == "offload")
    return settings
