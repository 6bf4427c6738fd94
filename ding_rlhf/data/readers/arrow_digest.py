"""The digest of Arrow data. This module loads pyarrow, so it is imported late."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow
import xxhash
from pyarrow import types

from ding_rlhf.data.readers.digests import digest_of_bytes

# One hasher for each part of each column, by its path, so that where batches begin and end does not count.
Hashers = defaultdict[tuple[str, ...], xxhash.xxh3_64]


def digest_of_batches(batches: Iterable[pyarrow.RecordBatch]) -> str:
    """The digest of the values alone: compression, row groups, shards and the writer's version do not count."""
    hashers: Hashers = defaultdict(xxhash.xxh3_64)
    for batch in batches:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            _add(hashers, (name,), column)
    return digest_of_bytes(ascii(path).encode() + hashers[path].digest() for path in sorted(hashers))


def _add(hashers: Hashers, path: tuple[str, ...], values: pyarrow.Array) -> None:
    if isinstance(values, pyarrow.ExtensionArray):
        values = values.storage
    if types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if types.is_string_view(values.type):
        values = values.cast(pyarrow.large_string())
    if values.null_count:
        hashers[*path, "nulls"].update(bytes(values.is_null().to_pylist()))
        values = values.drop_null()
    else:
        hashers[*path, "nulls"].update(bytes(len(values)))
    if not len(values):
        return
    kind = values.type
    if types.is_struct(kind):
        for field, child in zip(kind, values.flatten(), strict=True):
            _add(hashers, (*path, "field", field.name), child)
    elif types.is_list(kind) or types.is_large_list(kind):
        hashers[*path, "lengths"].update(np.diff(_offsets(values, types.is_large_list(kind))).tobytes())
        _add(hashers, (*path, "items"), values.flatten())
    elif types.is_string(kind) or types.is_large_string(kind):
        offsets = _offsets(values, types.is_large_string(kind))
        hashers[*path, "lengths"].update(np.diff(offsets).tobytes())
        hashers[*path, "text"].update(memoryview(values.buffers()[2] or b"")[offsets[0] : offsets[-1]])
    elif types.is_integer(kind) or types.is_floating(kind) or types.is_temporal(kind):
        first, end = values.offset * kind.byte_width, (values.offset + len(values)) * kind.byte_width
        hashers[*path, str(kind)].update(memoryview(values.buffers()[1])[first:end])
    else:
        hashers[*path, "values"].update("".join(f"{value!a}\n" for value in values.to_pylist()).encode())


def _offsets(values: pyarrow.Array, is_large: bool) -> np.ndarray:
    """Where each list or text begins, and where the last one ends."""
    offsets = np.frombuffer(values.buffers()[1], np.int64 if is_large else np.int32, values.offset + len(values) + 1)
    return offsets[values.offset :].astype("<i8")
