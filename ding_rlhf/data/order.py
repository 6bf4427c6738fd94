"""The order in which rows are drawn: shuffled by epoch for training, and as a stratified sample for evaluation."""

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ding_rlhf.data.layouts.row_set import CHECKED_WHOLE, RowSet

_SAMPLE_SEED = 0  # not the run's, so that runs with different seeds are evaluated on the same rows
_PROBED_ROWS = 4000  # of a set that is too large to read whole


class Stratum(NamedTuple):
    """A part of the data that must have its share of a sample."""

    file: int  # the index of the row's file
    data_source: str  # the row's `data_source` column


@functools.lru_cache(maxsize=4)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    """Return one epoch's permutation of the rows. RandomState's stream is frozen, so every NumPy gives the same."""
    return np.random.RandomState([seed % 2**32, seed // 2**32 % 2**32, epoch]).permutation(count)


def row_at(number: int, count: int, seed: int, shuffle: bool) -> int:
    """Return the index of the row that training draws after `number` others, over all epochs of `count` rows."""
    epoch, place = divmod(number, count)
    return int(epoch_order(count, seed, epoch)[place]) if shuffle else place


def sample_order(rows: RowSet[Any]) -> np.ndarray:
    """Return every index of `rows`, in an order whose first n are a stratified random sample, for any n."""
    strata = {index: stratum for index, _, stratum in rows_with_strata(rows)}
    shuffled = np.array(list(strata), dtype=np.int64)[epoch_order(len(strata), _SAMPLE_SEED, 0)]
    front = shuffled[stratified_order([strata[index] for index in shuffled.tolist()])]
    everything = epoch_order(len(rows), _SAMPLE_SEED, 0)
    return np.concatenate([front, everything[~np.isin(everything, front)]])


def rows_with_strata(rows: RowSet[Any], read_all: bool = False) -> Iterator[tuple[int, Any, Stratum]]:
    """Yield each usable row between its index and its stratum. A large set gives a few thousand, unless `read_all`."""
    bounds = rows.file_bounds()
    indices = np.arange(len(rows))
    if not read_all and len(rows) > CHECKED_WHOLE:
        random = np.random.RandomState(_SAMPLE_SEED)
        files = [(start, end) for start, end in itertools.pairwise(bounds) if end > start]
        probes = [random.randint(start, end, 1 + _PROBED_ROWS * (end - start) // len(rows)) for start, end in files]
        indices = np.unique(np.concatenate(probes))
    for place, row in rows.select(indices).indexed(range(len(indices))):
        index = int(indices[place])
        yield index, row, Stratum(bisect.bisect_right(bounds, index) - 1, str(row.columns.get("data_source")))


def stratified_order(strata: Sequence[Stratum]) -> list[int]:
    """Order items so that any number from the front is a stratified sample. `strata` has an entry for each item.

    One item of each `data_source` comes first, and one of each file; after that, each stratum has its proportion.
    Within a stratum the items keep their order, which should be random.
    """
    sizes, taken, progress = Counter(strata), Counter[Stratum](), []
    for stratum in strata:
        progress.append((taken[stratum] + 0.5) / sizes[stratum])
        taken[stratum] += 1
    proportional = sorted(range(len(strata)), key=progress.__getitem__)
    leaders, files, names = [], set[int](), set[str]()
    # An item with a new data_source in a new file covers both, so those are taken first.
    for needs_new_name, needs_new_file in ((True, True), (True, False), (False, True)):
        for item in proportional:
            file, name = strata[item]
            if not (needs_new_name and name in names) and not (needs_new_file and file in files):
                leaders.append(item)
                files.add(file)
                names.add(name)
    return list(dict.fromkeys([*leaders, *proportional]))
