"""The order in which rows are drawn."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ding_rlhf.data.layouts.row_set import CHECKED_WHOLE, RowSet


@functools.lru_cache(maxsize=4)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    """The order of rows in one pass. RandomState's stream is frozen, so it is the same under every NumPy."""
    return np.random.RandomState([seed % 2**32, seed // 2**32 % 2**32, epoch]).permutation(count)


def row_at(number: int, count: int, seed: int, shuffle: bool) -> int:
    """Return the index of the row that training takes after `number` others, over all epochs."""
    epoch, place = divmod(number, count)
    return int(epoch_order(count, seed, epoch)[place]) if shuffle else place


SEED = 0  # not the run's, so that runs with different seeds are evaluated on the same rows
_PROBED_ROWS = 4000  # of a set that is too large to read whole


class Source(NamedTuple):
    file: int
    data_source: str


def survey(rows: RowSet[Any], whole: bool = False) -> Iterator[tuple[int, Any, Source]]:
    """Yield the index, row and source of every usable row; of a large set, of a few thousand from all its files."""
    bounds = rows.file_bounds()
    indices = np.arange(len(rows))
    if not whole and len(rows) > CHECKED_WHOLE:
        random, parts = np.random.RandomState(SEED), []
        for start, end in itertools.pairwise(bounds):
            if end > start:
                parts.append(random.randint(start, end, size=1 + _PROBED_ROWS * (end - start) // len(rows)))
        indices = np.unique(np.concatenate(parts))
    for place, row in rows.select(indices).indexed(range(len(indices))):
        index = int(indices[place])
        yield index, row, Source(bisect.bisect_right(bounds, index) - 1, str(row.columns.get("data_source")))


def stratified(sources: Sequence[Source]) -> list[int]:
    """Order items so that any number from the front is a stratified sample. `sources` has one for each item.

    One item of each `data_source` comes first, and one of each file; after that, each source has its proportion.
    Within a source the items keep their order, which should be random.
    """
    sizes, taken, progress = Counter(sources), Counter[Source](), []
    for source in sources:
        progress.append((taken[source] + 0.5) / sizes[source])
        taken[source] += 1
    proportional = sorted(range(len(sources)), key=progress.__getitem__)
    leaders: list[int] = []
    files: set[int] = set()
    names: set[str] = set()
    # A new data_source in a new file does for both, so those are taken first.
    for needs_new_name, needs_new_file in ((True, True), (True, False), (False, True)):
        for item in proportional:
            file, name = sources[item]
            if not (needs_new_name and name in names) and not (needs_new_file and file in files):
                leaders.append(item)
                files.add(file)
                names.add(name)
    return list(dict.fromkeys([*leaders, *proportional]))


def sample_order(rows: RowSet[Any]) -> np.ndarray:
    """Return every index of `rows`, in an order whose first n are a stratified random sample, for any n."""
    found = [(index, source) for index, _, source in survey(rows)]
    found = [found[place] for place in epoch_order(len(found), SEED, 0)]
    front = np.array([found[place][0] for place in stratified([source for _, source in found])], dtype=np.int64)
    everything = epoch_order(len(rows), SEED, 0)
    return np.concatenate([front, everything[~np.isin(everything, front)]])
