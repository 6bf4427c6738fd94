"""State as bytes that load without running anyone's code."""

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

_NUMBER_TYPES = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
_NUMPY: list[Any] = [np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0], *_NUMBER_TYPES]
_ALLOWED: list[Any] = [*_NUMPY, EpisodeBatch, Rendered, WithTools, collections.Counter, bytes]


def _saved(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def loads(data: bytes, what: str) -> Any:
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"{what} holds more than plain data, so it is not loaded ({describe(error)}).") from error


def _round_trips(value: Any) -> bool:
    try:
        loads(_saved(value), "")
    except Exception:  # pickle raises many types
        return False
    return True


def dumps(state: Mapping[str, Any]) -> bytes:
    """Refuses now what `loads` would refuse at the resume."""
    if _round_trips(state):
        return _saved(state)
    path, value = [], state
    while isinstance(value, Mapping) and (bad := [key for key in value if not _round_trips(value[key])]):
        path.append(str(bad[0]))
        value = value[bad[0]]
    raise InputError(
        f"A checkpoint cannot hold the {type(value).__name__} at {'.'.join(path)}. State may be numbers, text, "
        "tensors, NumPy arrays and batches, in plain lists, tuples, sets and dicts."
    )
