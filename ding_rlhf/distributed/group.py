"""Connects this process to the other ranks, whichever launcher started them."""

from __future__ import annotations

import atexit
import datetime
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ding_rlhf import defaults
from ding_rlhf.advice import advice
from ding_rlhf.distributed.randomness import random_state, set_random_state
from ding_rlhf.distributed.watchdog import Watchdog
from ding_rlhf.errors import InputError

_GRACE = 15.0  # seconds. A stuck rank must give up before those that wait for it, since only it knows the cause


@dataclass(frozen=True)
class Group:
    """This process's place among the ranks. The defaults describe a run in one process."""

    rank: int = 0
    size: int = 1
    control: Any = None  # a gloo group for Python objects, which NCCL would send through the GPUs
    watchdog: Watchdog | None = None


_SINGLE = Group()
_joined: Group | None = None
_is_single_rank = ContextVar("is_single_rank", default=False)


@contextmanager
def single_rank() -> Iterator[None]:
    """Make this thread act as the only rank inside the block. Collectives from two threads could meet in any order."""
    token = _is_single_rank.set(True)
    try:
        yield
    finally:
        _is_single_rank.reset(token)


def join(timeout: float = defaults.DISTRIBUTED_TIMEOUT) -> Group:
    """Return this process's group, and connect on the first call.

    `timeout` is how many seconds a rank may keep the others waiting. A process group that the user has already
    initialised is used as it is.
    """
    global _joined
    if _is_single_rank.get():
        return _SINGLE
    if _joined is not None:
        return _joined
    owns_group = not (dist.is_available() and dist.is_initialized())
    size = int(os.environ.get("WORLD_SIZE", "1")) if owns_group else dist.get_world_size()
    if size == 1:
        return _SINGLE
    collective_timeout = datetime.timedelta(seconds=timeout + _GRACE)
    if owns_group:
        _connect(size, collective_timeout)
    control = dist.new_group(backend="gloo", timeout=collective_timeout)
    watchdog = Watchdog(dist.group.WORLD.get_group_store().clone(), dist.get_rank(), size, timeout)  # type: ignore[union-attr]
    _joined = Group(dist.get_rank(), size, control, watchdog)
    atexit.register(_leave, watchdog, owns_group)
    states = [random_state()]
    dist.broadcast_object_list(states, 0, control)
    set_random_state(states[0])  # so that a user's middleware draws the same numbers on every rank
    return _joined


def _connect(size: int, collective_timeout: datetime.timedelta) -> None:
    """Initialise the default process group from the launcher's environment variables."""
    from accelerate import PartialState

    missing = [name for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing:
        launcher = advice(python="torchrun", command_line="torchrun, or with --nproc")
        raise InputError(f"WORLD_SIZE is {size}, but {missing[0]} is not set. Launch with {launcher}.")
    on_gpu = torch.cuda.is_available()
    if on_gpu and int(os.environ["LOCAL_RANK"]) >= torch.cuda.device_count():
        raise InputError(f"There are more ranks on this node than its {torch.cuda.device_count()} GPUs.")
    backend = "nccl" if on_gpu else "gloo"
    PartialState(cpu=not on_gpu, backend=backend, timeout=collective_timeout)
    # accelerate can silently end up on one process, or on another backend.
    if not dist.is_initialized() or dist.get_world_size() != size or backend not in dist.get_backend():
        raise InputError(f"The launcher started {size} ranks, but accelerate did not connect them by {backend}.")


def ensure_process_group() -> None:
    """Make a process group even for a single rank, since DeepSpeed needs one."""
    if join().size == 1 and not dist.is_initialized():
        os.environ.setdefault("LOCAL_RANK", str(torch.cuda.current_device() if torch.cuda.is_available() else 0))
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _leave(watchdog: Watchdog, owns_group: bool) -> None:
    watchdog.leave()
    if owns_group and dist.is_initialized():
        dist.destroy_process_group()
