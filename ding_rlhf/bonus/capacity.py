"""Refusing a run that cannot fit this machine, before it loads any weights.

Only what a run cannot do without is counted. The sampler's cache and the micro-batches shrink to fit, so they are not.
"""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import torch

from ding_rlhf.config.schema import RLConfig
from ding_rlhf.distributed import ranks
from ding_rlhf.errors import InputError

if TYPE_CHECKING:
    from ding_rlhf.bonus.memory import Needs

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


def refuse_large_models(needs: Needs, cfg: Any, rank_count: int) -> None:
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


def _remedies(needs: Needs, cfg: Any) -> str:
    remedies = ["lower model.lora.rank" if needs.job.trained[0].lora_parameters else "set model.lora=true"]
    if needs.job.dtype.itemsize == 4:
        remedies.append("set precision=bf16")
    if torch.cuda.is_available() and cfg.distributed.zero_stage != 3:
        remedies.append("shard it over several GPUs with distributed.zero_stage=3")
    if torch.cuda.is_available() and not needs.host:
        remedies.append("set distributed.offload_optimizer=true")
    return f"To make it fit: {'; '.join(remedies)}; or choose a smaller model."
