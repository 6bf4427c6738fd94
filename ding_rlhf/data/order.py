from __future__ import annotations

import functools

import numpy as np


@functools.lru_cache(maxsize=4)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    """The order of rows in one pass. RandomState's stream is frozen, so it is the same under every NumPy."""
    return np.random.RandomState([seed % 2**32, seed // 2**32 % 2**32, epoch]).permutation(count)


def row_at(number: int, count: int, seed: int, shuffle: bool) -> int:
    """Return the index of the row that training takes after `number` others, over all epochs."""
    epoch, place = divmod(number, count)
    return int(shuffled(count, seed, epoch)[place]) if shuffle else place
