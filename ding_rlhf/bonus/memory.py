"""What a run will need, computed from its models' configs. docs/guides/scaling.md gives the formula in words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ding_rlhf.bonus.capacity import refuse_large_batches, refuse_large_models
from ding_rlhf.config.schema import RLConfig
from ding_rlhf.distributed import Sharding
from ding_rlhf.distributed.zero import bucket_size
from ding_rlhf.model.shape import Shape


@dataclass(frozen=True)
class Job:
    trained: tuple[Shape, ...]  # the actor first
    frozen: tuple[Shape, ...]
    dtype: torch.dtype
    token_budget: int
    checkpointing: bool
    sampled_tokens: int  # prompts and answers of an iteration, over all ranks
    overlap: int = 0
    on_servers: bool = False


@dataclass(frozen=True)
class Needs:
    """Bytes on each rank. Of `sampling` and `learning` only the larger counts; what overlaps them is in `held`."""

    job: Job
    held: dict[str, int]
    learning: dict[str, int]
    sampling: dict[str, int]
    start_up: int
    host: int  # on each rank, for what is offloaded
    main_host: int  # more on rank 0, to export, and to hand out unrounded weights
    checkpoint: int

    @property
    def device(self) -> int:
        busy = max(sum(self.learning.values()), sum(self.sampling.values()))
        return max(sum(self.held.values()) + busy, self.start_up)


def estimate(job: Job, sharding: Sharding, ranks: int, device: torch.device) -> Needs:
    size, stage, actor = job.dtype.itemsize, sharding.zero_stage, job.trained[0]
    whole, frozen = (sum(shape.parameters for shape in shapes) for shapes in (job.trained, job.frozen))
    trained = sum(shape.lora_parameters or shape.parameters for shape in job.trained)
    held = {
        "weights": size * whole // (ranks if stage == 3 else 1),
        "gradients": (4 * trained, size * trained, 4 * trained // ranks, 4 * trained // ranks)[stage],
        # Two moments, and fp32 masters unless the weights themselves are those.
        "optimizer": (8 if size == 4 and stage in (0, 3) else 12) * trained // (ranks if stage else 1),
        "frozen models": size * frozen // (1 if sharding.frozen == "whole" else ranks),
    }
    offloaded = ["weights"] * sharding.offload_parameters + ["frozen models"] * (sharding.frozen == "offload")
    offloaded += ["optimizer", *["gradients"] * (stage > 1)] * sharding.offload_optimizer
    host = sum(held.pop(name) for name in offloaded)
    kept = [shape.activations(job.token_budget, size, job.checkpointing, stage == 3) for shape in job.trained]
    learning = {
        "activations": sum(kept) if stage else max(kept),  # without ZeRO, actor and critic take turns
        "output head": actor.output_head(job.token_budget, size, device),
        "communication": size * bucket_size(whole) * (0, 2, 2, 6)[stage],
    }
    cache = 2 * size * actor.layers * actor.key_width * job.sampled_tokens // ranks * (not job.on_servers)
    sampling = {
        "sampling copy": size * actor.parameters * (stage == 3 and job.sampled_tokens > 0),
        "key-value cache": cache,
    }
    if job.overlap and not job.on_servers:  # `sampling` is then evaluation's, which runs beside the thread too
        copied = actor.parameters if stage == 3 else actor.lora_parameters or actor.parameters
        held |= {"overlap: weights": size * copied * min(job.overlap, 2), "overlap: key-value cache": cache}
    is_loaded_as_stored = size == 2 and (stage or actor.lora_parameters)
    loaded = sum(shape.parameters * (shape.stored_itemsize if is_loaded_as_stored else 4) for shape in job.trained)
    start_up = loaded + held.get("frozen models", 0)
    unrounded = 4 * sum(
        shape.parameters
        for shape in job.trained
        if stage and shape.stored_itemsize > size and not shape.lora_parameters
    )
    return Needs(job, held, learning, sampling, start_up, host, max(4 * actor.parameters, unrounded), 12 * trained)


def refuse_if_too_large(agent: Any, ranks: int) -> None:
    """Refuse a run whose batches or models pass this machine's memory."""
    if isinstance(agent.cfg, RLConfig):
        refuse_large_batches(agent.cfg, len(agent._data_sets()["data.train"]), ranks)
    # A model that was handed over loaded has no config to be read by name, and has shown that it fits.
    if not isinstance(getattr(agent, "_model", None), torch.nn.Module):
        refuse_large_models(agent.needs(ranks), agent.cfg, ranks)
