"""How fast the machine is at this moment, from a fixed workload that uses nothing of this package."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import torch

from ding_rlhf.bench.results import Speed

_CALLS = 5


def _seconds_queued() -> float:
    """How long this thread has been ready to run while others had the processors. Only Linux says."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


class Calibration:
    """Call `lap` after each stretch of timed work. A change to the workload needs a new format version of results."""

    def __init__(self) -> None:
        self._matrix = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
        with torch.random.fork_rng(devices=[]):  # the run's own draws stay as they are
            self._layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0)
        self._time_workload()  # to warm up
        self._seconds = self._time_workload()
        self._began, self._queued = perf_counter(), _seconds_queued()

    def lap(self) -> float:
        """How many calls of the workload a second the machine offered since the last lap."""
        queued, elapsed = _seconds_queued() - self._queued, perf_counter() - self._began
        before, self._seconds = self._seconds, self._time_workload()
        self._began, self._queued = perf_counter(), _seconds_queued()
        return max(1 - queued / elapsed, 1e-3) / math.sqrt(before * self._seconds)

    def _time_workload(self) -> float:
        """The calls are so short that few are interrupted, and the median is of those that are not."""
        seconds = []
        for _ in range(_CALLS):
            began = perf_counter()
            self._workload()
            seconds.append(perf_counter() - began)
        return statistics.median(seconds)

    def _workload(self) -> None:
        """What training spends its time on: the interpreter, calls of small operators, and arithmetic."""
        sorted({number * 7919 % 1009: str(number) for number in range(1000)}.items())
        row = self._matrix[:4]
        for _ in range(10):
            row = torch.cat([row[:, 1:], row[:, :1]], dim=1).tanh() + 1
        for _ in range(2):
            (self._matrix @ self._matrix).softmax(1)
        # Training runs through far more code than those loops, so it loses more to a neighbour that shares its caches.
        with torch.enable_grad():
            loss = self._layer(self._matrix[:16].view(16, 4, 32)).square().mean()
            torch.autograd.grad(loss, list(self._layer.parameters()))


def typical_speed(rates: Sequence[float], laps: Sequence[float]) -> Speed:
    """From the rate of each stretch of work, and its lap."""
    ratios = [rate / lap for rate, lap in zip(rates, laps, strict=True)]
    return Speed(rate=statistics.median(rates), calibrated=statistics.median(ratios))
