"""Measures the machine's speed at the moment, on a fixed workload that uses nothing of this package."""

import math
import statistics
import timeit
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import torch

from ding_rlhf.bench.results import Speed

_CALLS = 5


def _seconds_queued() -> float:
    """Return how long this thread has waited for a core so far. It is known only on Linux, and 0 elsewhere."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


class Calibration:
    """Call `lap` after each interval of timed work. A change to the workload needs a new `FORMAT_VERSION`."""

    def __init__(self) -> None:
        self._matrix = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
        with torch.random.fork_rng(devices=[]):  # so that the run's own random numbers do not change
            self._layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0)
        self._time_workload()  # to warm up
        self._seconds = self._time_workload()
        self._began, self._queued = perf_counter(), _seconds_queued()

    def lap(self) -> float:
        """Return the machine's speed since the last lap, in calls of the workload a second, less waits for a core."""
        queued, elapsed = _seconds_queued() - self._queued, perf_counter() - self._began
        before, self._seconds = self._seconds, self._time_workload()
        self._began, self._queued = perf_counter(), _seconds_queued()
        return max(1 - queued / elapsed, 1e-3) / math.sqrt(before * self._seconds)

    def _time_workload(self) -> float:
        """Return the median seconds of a call. Calls are so short that few are interrupted."""
        return statistics.median(timeit.repeat(self._workload, timer=perf_counter, repeat=_CALLS, number=1))

    def _workload(self) -> None:
        """Do some of what training spends its time on: Python, calls of small operators, and arithmetic."""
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


def typical_speed(intervals: Sequence[tuple[float, float]]) -> Speed:
    """Return the median speed, from the rate of each interval of work and its `Calibration.lap`."""
    rate = statistics.median(rate for rate, _ in intervals)
    return Speed(rate=rate, calibrated=statistics.median(rate / lap for rate, lap in intervals))
