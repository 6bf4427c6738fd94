"""Serialization of state with `torch.save`, limited to plain data so that loading it cannot run anyone's code."""

from __future__ import annotations

import collections
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.data.messages import Rendered, WithTools
from ding_rlhf.errors import InputError, describe

_NUMPY_DTYPES = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
# The functions that unpickle an array and a scalar, whose module differs between NumPy 1 and 2.
_NUMPY: list[Any] = [np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0], *_NUMPY_DTYPES]
# Stored runs name these classes by their module, so they must stay where they are.
_ALLOWED: list[Any] = [*_NUMPY, EpisodeBatch, Rendered, WithTools, collections.Counter, bytes]


def loads(data: bytes, source: str) -> Any:
    """Return the state in `data`. `source` names where it came from, for the error."""
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"{source} holds more than plain data, so it is not loaded ({describe(error)}).") from error


def dumps(state: Mapping[str, Any]) -> bytes:
    """Return `state` as bytes. It refuses now, naming the value, what `loads` would refuse at the resume."""
    if data := _try_round_trip(state):
        return data
    path, value = [], state
    while isinstance(value, Mapping) and (bad := [key for key in value if not _try_round_trip(value[key])]):
        path.append(str(bad[0]))
        value = value[bad[0]]
    raise InputError(
        f"A checkpoint cannot hold the {type(value).__name__} at {'.'.join(path)}. State may be numbers, text, "
        "tensors, NumPy arrays and batches, in plain lists, tuples, sets and dicts."
    )


def _try_round_trip(value: Any) -> bytes | None:
    """Return the value's bytes, or None if it cannot be saved or loaded again."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        loads(buffer.getvalue(), "")
    except Exception:  # pickle raises many types
        return None
    return buffer.getvalue()
