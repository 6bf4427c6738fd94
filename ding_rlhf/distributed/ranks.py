"""Work divided among the ranks and put together again. With one process, each call here does the obvious."""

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
    return join().size


def rank() -> int:
    return join().rank


def is_main() -> bool:
    return rank() == 0


def gather(value: _Item) -> list[_Item]:
    """Every rank's value, in rank order."""
    if (watchdog := join().watchdog) is None:
        return [value]
    watchdog.collectives += 1
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, join().control)
    return values


def balance(costs: Sequence[int], bins: int) -> list[list[int]]:
    """Indices in `bins` lists of about equal cost: the dearest first, each into the lightest list."""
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
    """`work(items)` on every rank, with each rank doing only its share. `what` names the work if it hangs."""
    watchdog = join().watchdog
    if watchdog is None:
        return list(work(list(items))) if items else []
    mine = balance(costs, world_size())[rank()]
    with watchdog.time_limit(what):
        done = list(zip(mine, work([items[i] for i in mine]) if mine else [], strict=True))
    shares = gather((done, random_state() if is_main() else {}))
    set_random_state(shares[0][1])  # the work may have drawn different numbers on each rank
    results = {index: result for share, _ in shares for index, result in share}
    return [results[index] for index in range(len(items))]


def gather_within_deadline(work: Callable[[], _Result], what: str) -> list[_Result]:
    """Every rank's result of `work`, which `what` names if it hangs."""
    watchdog = join().watchdog
    with watchdog.time_limit(what) if watchdog else contextlib.nullcontext():
        mine = work()
    return gather(mine)


def on_main(work: Callable[[], _Result]) -> _Result:
    """Rank 0 does the work, and every rank gets its result."""
    return gather(work() if is_main() else None)[0]  # type: ignore[return-value]


def copy_from_main(module: nn.Module) -> None:
    """Give every rank the weights of rank 0. A model that was made on the spot may differ between them."""
    if world_size() > 1:
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, 0)


def require_same(value: Any, what: str) -> None:
    if any(other != value for other in gather(value)):
        raise InputError(
            f"The ranks disagree on {what}. Each middleware must do the same on every rank: it may not depend on the "
            "rank, the clock, or a random generator of its own that has no seed."
        )


def require_shared(folder: Path, patience: float = 5.0) -> None:
    """Refuse a folder that is not the same one on every node. A network file system may take a moment to show it."""
    if world_size() == 1:
        return
    token = folder / on_main(lambda: f".visible-{uuid.uuid4().hex}")
    on_main(lambda: folder.mkdir(parents=True, exist_ok=True))
    on_main(token.touch)
    deadline = time.monotonic() + patience
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    reports = gather(
        None if token.exists() else f"rank {rank()}, on {socket.gethostname()}, does not see it at {folder}"
    )
    on_main(token.unlink)
    if blind := [report for report in reports if report]:
        raise InputError(f"The run folder must be on a file system that every node shares, but {blind[0]}.")
