"""Divides work among the ranks, and gathers the results.

Every function here also works in a single process. All but `world_size`, `rank`, `is_main` and `balance` are
collectives: every rank must call them, in the same order.
"""

from __future__ import annotations

import contextlib
import heapq
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from ding_rlhf.distributed.group import join
from ding_rlhf.distributed.randomness import random_state, set_random_state
from ding_rlhf.errors import InputError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def world_size() -> int:
    """Return the number of ranks."""
    return join().size


def rank() -> int:
    """Return the number of this rank, from 0."""
    return join().rank


def is_main() -> bool:
    """Return whether this is rank 0, which is the one that should write files."""
    return rank() == 0


def gather(value: _Item) -> list[_Item]:
    """Return every rank's `value`, in rank order. It must be picklable."""
    group = join()
    if group.watchdog is None:
        return [value]
    group.watchdog.collectives += 1
    values: list[Any] = [None] * group.size
    dist.all_gather_object(values, value, group.control)
    return values


def balance(costs: Sequence[int], bins: int) -> list[list[int]]:
    """Split the indices of `costs` into `bins` lists of about equal cost: the costliest first, into the lightest."""
    chosen: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0, number) for number in range(bins)]
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, number = loads[0]
        chosen[number].append(index)
        heapq.heapreplace(loads, (load + costs[index], number))
    return [sorted(indices) for indices in chosen]


def divide(
    items: Sequence[_Item], costs: Sequence[int], work: Callable[[list[_Item]], Sequence[_Result]], what: str
) -> list[_Result]:
    """Return `work(items)` on every rank, though each rank works on only its share of the items.

    The shares are balanced by `costs`. `work` returns one result for each item. `what` names it if it hangs.
    """
    watchdog = join().watchdog
    if watchdog is None:
        return list(work(list(items))) if items else []
    mine = balance(costs, world_size())[rank()]
    with watchdog.time_limit(what):
        done = dict(zip(mine, work([items[index] for index in mine]), strict=True)) if mine else {}
    shares, states = zip(*gather((done, random_state() if is_main() else {})), strict=True)
    set_random_state(states[0])  # the work may have drawn different numbers on each rank
    results = {index: result for share in shares for index, result in share.items()}
    return [results[index] for index in range(len(items))]


def gather_within_deadline(work: Callable[[], _Result], what: str) -> list[_Result]:
    """Run `work` on every rank, within the time limit, and return all the results. `what` names it if it hangs."""
    watchdog = join().watchdog
    with watchdog.time_limit(what) if watchdog else contextlib.nullcontext():
        mine = work()
    return gather(mine)


def on_main(work: Callable[[], _Result]) -> _Result:
    """Run `work` on rank 0 only, and return its result on every rank."""
    return gather(work() if is_main() else None)[0]  # type: ignore[return-value]


def copy_from_main(module: nn.Module) -> None:
    """Give every rank the weights of rank 0. Randomly initialised ones would otherwise differ."""
    if world_size() > 1:
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, 0)


def require_same(value: Any, what: str) -> None:
    """Raise an error on every rank unless `value` is equal on all. `what` names it in the message."""
    if any(other != value for other in gather(value)):
        raise InputError(
            f"The ranks disagree on {what}. Each middleware must do the same on every rank: it may not depend on the "
            "rank, the clock, or a random generator of its own that has no seed."
        )


def require_shared(folder: Path, patience: float = 5.0) -> None:
    """Refuse a folder that is not the same one on every node. A network file system may take a moment to show it."""
    if world_size() == 1:
        return
    marker = folder / on_main(lambda: f".visible-{uuid.uuid4().hex}")
    on_main(lambda: folder.mkdir(parents=True, exist_ok=True))
    on_main(marker.touch)
    deadline = time.monotonic() + patience
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    problem = f"rank {rank()}, on {socket.gethostname()}, does not see it at {folder}"
    problems = [each for each in gather(None if marker.exists() else problem) if each]
    on_main(marker.unlink)
    if problems:
        raise InputError(f"The run folder must be on a file system that every node shares, but {problems[0]}.")
