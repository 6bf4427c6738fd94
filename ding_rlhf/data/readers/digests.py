"""Digests of data, by which a resume tells whether the rows have changed.

They are the same in every process and on every machine. Stored runs hold them, so their values must never change.
"""

import json
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

import xxhash

_BLOCK_ROWS = 256  # encoded in one call, since the JSON encoder takes longer to start than to write a row
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def digest_of_bytes(parts: Iterable[bytes]) -> str:
    """Return the digest of the parts joined together."""
    hasher = xxhash.xxh3_64()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def digest_of_rows(rows: Any) -> str:
    """Return the digest of Python rows, which have a length and take an index. The order of keys does not count."""
    blocks = (range(start, min(start + _BLOCK_ROWS, len(rows))) for start in range(0, len(rows), _BLOCK_ROWS))
    return digest_of_bytes(_serialise_block([rows[index] for index in block]).encode() for block in blocks)


def _serialise_block(rows: list[Any]) -> str:
    try:
        return _ENCODER.encode(rows)
    except (TypeError, ValueError, RecursionError):
        return "\n".join(map(_serialise, rows))


def _serialise(value: Any) -> str:
    try:
        return _ENCODER.encode(value)
    except (TypeError, ValueError, RecursionError):  # keys that JSON lacks, or an object that contains itself
        return _ADDRESS.sub("", ascii(value))


def _as_json(value: Any) -> Any:
    """Return a stand-in for a value that JSON has no type for."""
    if hasattr(value, "tolist"):  # the repr of an array or tensor leaves out its middle
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):  # its order differs between processes
        return sorted(map(_serialise, value))
    if isinstance(value, bytes):
        return value.hex()
    has_own_repr = type(value).__repr__ is not object.__repr__
    if has_own_repr and not hasattr(value, "__dataclass_fields__"):
        return _ADDRESS.sub("", repr(value))
    return [type(value).__qualname__, getattr(value, "__dict__", None) or (repr(value) if has_own_repr else None)]


_ENCODER = json.JSONEncoder(sort_keys=True, default=_as_json)
