"""Parquet files and `datasets` objects. This module loads pyarrow, so it is imported late."""

from __future__ import annotations

import bisect
import gzip
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from ding_rlhf.data.readers.arrow_digest import digest_of_batches
from ding_rlhf.data.readers.media import refusal
from ding_rlhf.data.readers.snapshot import Bytes, mapped, private_file, release, snapshot
from ding_rlhf.data.readers.table import Table
from ding_rlhf.data.readers.text import Stream, parts_of
from ding_rlhf.errors import InputError, ResourceError, describe

_BATCH_ROWS = 2**13
_GATHERED_BYTES = 2**25


class _Snapshot:
    """The rows of Arrow batches, in a private mapped file."""

    def __init__(self, name: str, schema: pyarrow.Schema, batches: Iterable[pyarrow.RecordBatch]) -> None:
        with private_file(name) as file:
            with pyarrow.ipc.new_stream(file, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            self._data: Bytes = mapped(file)
        self.batches = list(pyarrow.ipc.open_stream(pyarrow.BufferReader(self._data)))
        self._starts = [0, *itertools.accumulate(map(len, self.batches))]
        release(self._data)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        which = bisect.bisect_right(self._starts, index) - 1
        try:
            return self.batches[which].slice(index - self._starts[which], 1).to_pylist()[0]
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise InputError(f"a cell cannot be read ({describe(error)}).") from error

    def digest(self) -> str:
        return digest_of_batches(self._scanned())

    def _scanned(self) -> Iterator[pyarrow.RecordBatch]:
        for batch in self.batches:
            yield batch
            release(self._data)


def read_parquet(path: Path, file: Stream) -> Table:
    """Parquet gives one row only by unpacking its whole group, so the file is unpacked once, to a mapped one."""
    name = str(path)
    can_seek = file.seekable() and not isinstance(file, gzip.GzipFile)
    packed = file if can_seek else pyarrow.BufferReader(snapshot(name, parts_of(path, file)))
    try:
        source = pyarrow.parquet.ParquetFile(packed, pre_buffer=False, buffer_size=2**20)
    except (pyarrow.ArrowException, OSError) as error:
        raise _unreadable(name, error) from error
    names = source.schema_arrow.names
    if repeated := [column for place, column in enumerate(names) if column in names[:place]]:
        raise InputError(f"{name}: two columns are named {repeated[0]!r}.")
    rows = _Snapshot(name, source.schema_arrow, _unpacked(name, source))
    return Table(name, "Parquet", rows, digest=rows.digest)


def _unpacked(name: str, source: pyarrow.parquet.ParquetFile) -> Iterator[pyarrow.RecordBatch]:
    try:
        yield from source.iter_batches(batch_size=_BATCH_ROWS, use_threads=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise _unreadable(name, error) from error


def _unreadable(name: str, error: Exception) -> InputError:
    return InputError(f"{name} is not a readable Parquet file ({describe(error)}).")


def read_dataset(name: str, dataset: Any) -> Table:
    """A `datasets.Dataset`. One that is mapped from files that the user may save over is copied."""
    import datasets

    _refuse_media(name, dataset)
    cache = Path(datasets.config.HF_DATASETS_CACHE).resolve()  # its files are replaced whole, never written over
    files = [Path(file["filename"]).resolve() for file in dataset.cache_files]
    plain = dataset.with_format(None)  # lists and numbers, not tensors
    if not all(file.is_relative_to(cache) for file in files):
        before = _versions(files)
        copy = _Snapshot(name, dataset.data.schema, _batches_of(plain))
        if _versions(files) != before:
            raise ResourceError(f"{name} changed while it was being read. Start again once it is written.")
        table = pyarrow.Table.from_batches(copy.batches, dataset.data.schema)
        # Without a fingerprint, `datasets` would pickle the whole table to make one.
        plain = datasets.Dataset(table, info=dataset.info, fingerprint="snapshot")
    if dataset.format["type"] == "custom":
        transformed = plain.with_format(**_custom_format(dataset))
        return Table(name, "dataset", transformed)
    return Table(name, "dataset", plain, digest=lambda: digest_of_batches(_batches_of(plain)))


def _custom_format(dataset: Any) -> dict[str, Any]:
    """The arguments of `with_format` that give another dataset this one's transform."""
    given = dict(dataset.format)
    return {**given.pop("format_kwargs"), **given}


def _batches_of(dataset: Any) -> Iterator[pyarrow.RecordBatch]:
    if (order := getattr(dataset, "_indices", None)) is not None and len(dataset):
        tables = _gathered(dataset.data.table, order.column(0).to_numpy().astype(np.int64))
    else:
        tables = dataset.with_format("arrow").iter(_BATCH_ROWS)
    for table in tables:
        yield from table.combine_chunks().to_batches(_BATCH_ROWS)


def _gathered(table: pyarrow.Table, indices: np.ndarray) -> Iterator[pyarrow.Table]:
    """The rows of a shuffled or filtered dataset. `datasets` would slice them out one by one, which is slow."""
    batches = [batch for batch in table.to_batches() if len(batch)]
    starts = np.cumsum([0, *map(len, batches)])
    block_rows = max(_GATHERED_BYTES * len(table) // max(table.nbytes, 1), 1)
    for first in range(0, len(indices), block_rows):
        block = indices[first : first + block_rows]
        order = np.argsort(block)
        of_each_batch = np.split(block[order], np.searchsorted(block[order], starts[1:-1]))
        places = zip(batches, starts, of_each_batch, strict=False)
        taken = [batch.take(rows - start) for batch, start, rows in places if len(rows)]
        yield pyarrow.Table.from_batches(taken).take(np.argsort(order))


def _versions(files: list[Path]) -> list[tuple[int, int]]:
    return [(found.st_size, found.st_mtime_ns) for found in map(os.stat, filter(Path.exists, files))]


def _refuse_media(name: str, dataset: Any) -> None:
    """Refuses a column of images or sounds by its type, since reading a row would decode them first."""
    for column, feature in dataset.features.items():
        while hasattr(feature, "feature") or isinstance(feature, list):
            feature = feature[0] if isinstance(feature, list) else feature.feature
        if type(feature).__name__ not in ("Image", "Audio", "Video"):
            continue
        for batch in _batches_of(dataset.select_columns(column)):
            if any(batch.column(0).to_pylist()):
                raise InputError(f"{name}: {refusal(f'the column {column!r}', type(feature).__name__.lower())}")
