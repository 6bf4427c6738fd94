"""What a run will need, computed from its models' configs. docs/guides/scaling.md gives the formula in words."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from ding_rlhf.config.schema import RLConfig
from ding_rlhf.distributed import Sharding, ranks
from ding_rlhf.distributed.zero import bucket_size
from ding_rlhf.errors import InputError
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
class MemoryEstimate:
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


def estimate(job: Job, sharding: Sharding, ranks: int, device: torch.device) -> MemoryEstimate:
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
    return MemoryEstimate(
        job, held, learning, sampling, start_up, host, max(4 * actor.parameters, unrounded), 12 * trained
    )


def refuse_if_too_large(agent: Any, ranks: int) -> None:
    """Refuse a run whose batches or models pass this machine's memory."""
    if isinstance(agent.cfg, RLConfig):
        refuse_large_batches(agent.cfg, len(agent._data_sets()["data.train"]), ranks)
    # A model that was handed over loaded has no config to be read by name, and has shown that it fits.
    if not isinstance(getattr(agent, "_model", None), torch.nn.Module):
        refuse_large_models(agent.needs(ranks), agent.cfg, ranks)


log = logging.getLogger(__name__)
# Of a batch in host memory, at the least: an answer's lists and text, and each token's ids, log-probs and advantages.
BYTES_PER_ANSWER, BYTES_PER_TOKEN = 1000, 64
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_bytes() -> int:
    """This machine's memory, or its container's if that is less, with the swap space."""
    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such version of cgroups, or "max"
            limits.append(int(Path(file).read_text()))
    return int(min(limits) + psutil.swap_memory().total)


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _ranks_here(count: int) -> int:
    """How many of `count` ranks share this machine."""
    if count == ranks.world_size():
        return int(os.environ.get("LOCAL_WORLD_SIZE", count))
    return min(count, torch.cuda.device_count() or count)


def refuse_large_batches(cfg: RLConfig, training_rows: int, rank_count: int) -> None:
    """Every rank holds an iteration's whole batch in host memory, and an evaluation's too."""
    collect, evaluation = cfg.collect, cfg.eval
    prompts = min(collect.n_prompts, cfg.max_epochs * training_rows) if cfg.max_epochs else collect.n_prompts
    batches = {
        f"collect.n_prompts ({prompts:,}) x collect.answers_per_question ({collect.answers_per_question:,})": (
            prompts * collect.answers_per_question,
            collect.max_new_tokens,
        )
    }
    if evaluation.freq:
        tokens = evaluation.max_new_tokens or collect.max_new_tokens
        batches[f"eval.n_samples ({evaluation.n_samples:,}), for one prompt alone,"] = evaluation.n_samples, tokens
    if cfg.learn.ptx_weight:
        batches[f"learn.ptx_batch_size ({cfg.learn.ptx_batch_size:,})"] = cfg.learn.ptx_batch_size, 2
    for keys, (count, tokens) in batches.items():
        refuse_many_answers(keys, count, tokens, _ranks_here(rank_count))


def refuse_many_answers(keys: str, count: int, tokens: int, copies: int = 1) -> None:
    """`keys` names the settings that ask for `count` sequences of up to `tokens`."""
    each = BYTES_PER_ANSWER + BYTES_PER_TOKEN * tokens
    if count * each * copies > (available := host_bytes()):
        on_ranks = f" on each of {copies} ranks" if copies > 1 else ""
        raise InputError(
            f"This run cannot fit: {keys} is {count:,} sequences of up to {tokens:,} tokens. At {each:,} bytes each"
            f"{on_ranks}, that is {_size(count * each * copies)}, and this machine has {_size(available)}. Lower it."
        )


def refuse_large_models(needs: MemoryEstimate, cfg: Any, rank_count: int) -> None:
    """The weights, gradients and optimizer state must fit the device, and what is offloaded the host."""
    on_gpu, here = torch.cuda.is_available(), _ranks_here(rank_count)
    if not on_gpu and rank_count != ranks.world_size():
        log.info("There is no GPU here, so this is taken as a plan for another machine, and not held to this one.")
        return
    parts = {name: size for name, size in needs.held.items() if size and "cache" not in name}
    if needs.start_up > sum(parts.values()):
        parts = {"the whole models, while they load": needs.start_up}
    offloaded = {"what is offloaded": needs.host} if needs.host else {}
    if on_gpu:
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        _refuse_above(parts, 1, "each GPU", total, _remedies(needs, cfg))
        _refuse_above(offloaded, here, "this machine", host_bytes(), "Offload less (distributed), or use more nodes.")
    else:
        _refuse_above(parts | offloaded, here, "this machine", host_bytes(), _remedies(needs, cfg))


def _refuse_above(parts: dict[str, int], copies: int, place: str, available: int, remedy: str) -> None:
    if (needed := copies * sum(parts.values())) > available:
        terms = " + ".join(f"{_size(size)} ({name})" for name, size in parts.items())
        terms = f"{copies} ranks x ({terms})" if copies > 1 else terms
        raise InputError(
            f"This run cannot fit: {terms} = {_size(needed)}, and {place} has {_size(available)}. {remedy}"
        )


def _remedies(needs: MemoryEstimate, cfg: Any) -> str:
    remedies = ["lower model.lora.rank" if needs.job.trained[0].lora_parameters else "set model.lora=true"]
    if needs.job.dtype.itemsize == 4:
        remedies.append("set precision=bf16")
    if torch.cuda.is_available() and cfg.distributed.zero_stage != 3:
        remedies.append("shard it over several GPUs with distributed.zero_stage=3")
    if torch.cuda.is_available() and not needs.host:
        remedies.append("set distributed.offload_optimizer=true")
    return f"To make it fit: {'; '.join(remedies)}; or choose a smaller model."
