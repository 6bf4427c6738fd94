"""Rows out of files and datasets, whatever the rows mean."""

from __future__ import annotations

import dataclasses
import errno
import glob
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ding_rlhf.data.readers.csv_rows import is_csv_header, read_csv, starts_with_tsv_header
from ding_rlhf.data.readers.digests import digest_of_bytes
from ding_rlhf.data.readers.json_rows import first_line_value, read_json
from ding_rlhf.data.readers.lines import first_line, read_plain_text
from ding_rlhf.data.readers.snapshot import Bytes, chunks, copied, snapshot
from ding_rlhf.data.readers.table import HELD_OUT, MAX_NESTING, Spans, Table
from ding_rlhf.data.readers.text import Reading, Stream, decoded, opened
from ding_rlhf.errors import InputError, ResourceError, describe
from ding_rlhf.user_code import describe_with_line, load_object

log = logging.getLogger(__name__)

_JSON = (".jsonl", ".json", ".ndjson")
_CSV = (".csv", ".tsv", ".tab")
_SUFFIXES = (*_JSON, *_CSV, ".parquet", ".txt")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\b", re.IGNORECASE)
_ENCODING_ADVICE = (
    "Set data.encoding to the file's encoding, such as cp1252, cp1251, gbk or utf-16le, or save it as UTF-8."
)
_JSON_ARRAY = re.compile(rb'\s*\[\s*(\{\s*"|\n\s*["\[])')
_COMPRESSED = (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY")  # zstd, xz, bzip2
_HUB_ID = re.compile(r"(?P<id>[\w-][\w.-]*/[\w-]+(\.\d[\w-]*)*)(:(?P<subset>[\w.-]+))?(#(?P<split>\w+))?")


def is_hub_id(source: str, base: Path = Path()) -> bool:
    """Whether `source` can only mean a dataset on the hub: it has the form of an id and no local folder fits it."""
    return bool(_HUB_ID.fullmatch(source)) and not (base / source).parent.exists()


def read_tables(
    source: Any, known: Collection[str] = (), held_out: bool = False, reading: Reading | None = None
) -> list[Table]:
    """One table for each file. `known` are column names that mark a header; `held_out` picks among splits."""
    tables = []
    for name in names_in(source):
        if is_generator(name):
            tables.append(_in_memory(name, _generated(name), held_out))
        elif is_dataset(name):
            tables.append(_in_memory(name, load_dataset(name), held_out))
        else:
            tables += [read_file(file, known, held_out, reading or Reading()) for file in files_named(name, held_out)]
    if not tables:
        tables = [_in_memory("the given data", source, held_out)]
    for table in tables:
        if len(table.rows) == 0:
            raise InputError(f"{table.name} is empty: it holds no rows.")
    return tables


def names_in(source: Any) -> list[str]:
    """The files, folders and ids that a source names. Rows in memory name none."""
    names = source if isinstance(source, list | tuple) else [source]
    return [os.fspath(name) for name in names] if all(isinstance(name, str | os.PathLike) for name in names) else []


def is_generator(name: str) -> bool:
    return bool(re.search(r"\.py:\w+$", name))


def is_dataset(name: str) -> bool:
    """Whether `name` is a hub id, or a folder saved by `datasets`."""
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow")))
    return not os.path.exists(path) and is_hub_id(name)


def files_named(name: str, held_out: bool) -> list[Path]:
    """The data files that a file's name, a glob or a folder stands for."""
    path = Path(os.path.expanduser(name))
    if not name:
        raise InputError("The name of the data file is empty.")
    if os.path.isdir(path):
        return _files_in(path, held_out)
    if os.path.exists(path):
        return [path]
    files = [Path(file) for file in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(file)]
    if not files:
        raise InputError(f"No file matches {name}." if "*" in name else f"The data file {name} does not exist.")
    return files


def _generated(reference: str) -> Any:
    """The rows that "file.py:name" is, returns or yields."""
    found = load_object(reference)
    try:
        rows = found() if callable(found) else found
        return list(rows) if isinstance(rows, Iterator) else rows
    except Exception as error:
        raise InputError(f"{reference} fails: {describe_with_line(error)}.") from error


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


class MissingSplit(InputError):
    """A folder or dataset that has only the other side's rows. `instead` names those rows outright, if a name can."""

    def __init__(self, message: str, instead: list[str]) -> None:
        super().__init__(message)
        self.instead = instead


def _files_in(folder: Path, held_out: bool) -> list[Path]:
    found = [file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file()]
    visible = [file for file in found if not any(part.startswith(".") for part in file.parts)]
    files = [file for file in visible if _suffix(file) in _SUFFIXES and not _NOT_DATA.match(file.name)]
    if not files:
        raise InputError(f"The folder {folder} holds no data files ({', '.join(_SUFFIXES)}).")
    # Training on a whole folder must not take in its test files, nor evaluation its training files.
    splits = {file: _split_named(str(file)) for file in files}
    if not held_out:
        chosen = [file for file in files if splits[file] in ("train", None)]
    elif any(splits.values()):
        best = next((name for name in HELD_OUT if name in splits.values()), "validation")
        chosen = [file for file in files if splits[file] == best]
    else:
        chosen = files
    if not chosen:
        wanted = "validation or test" if held_out else "training"
        example = next(file for file in files if splits[file])
        raise MissingSplit(
            f"The folder {folder} has no {wanted} files: {example} is named for the '{splits[example]}' split. "
            f"If such files are meant, name them, as in {folder / example}.",
            [str(folder / file) for file in files],
        )
    if left := sorted(map(str, set(visible) - set(chosen))):
        log.info("%s: %d of its files are not read, such as %s.", folder, len(left), ", ".join(left[:3]))
    return [folder / file for file in chosen]


def _split_named(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    return next((word for word in reversed(words) if word in ("train", *HELD_OUT)), None)


def is_parquet(path: Path, file: Stream) -> bool:
    return _suffix(path) == ".parquet" or file.peek(5).startswith(b"PAR1\x15")


def read_file(path: Path, known: Collection[str], held_out: bool, reading: Reading) -> Table:
    """The rows of one file, from a private copy of it."""
    with opened(path) as file:
        if is_parquet(path, file):
            from ding_rlhf.data.readers.arrow_rows import read_parquet

            return read_parquet(path, file)
        if file.peek(4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path} is a workbook or a zip archive. Save it as CSV, or unpack it.")
        if file.peek(7).startswith(_COMPRESSED):
            raise InputError(f"{path} is compressed, and not with gzip. Unpack it.")
        texts = decoded(path, file, reading.encoding_of(path), _ENCODING_ADVICE)
        data = snapshot(str(path), (text.encode() for text in texts))
    quoting = reading.quoting_of(path)
    table = _read_text_rows(path, data, known, held_out, quoting)
    if not isinstance(table.rows, Spans):  # one list out of a larger document
        return dataclasses.replace(table, is_text_file=True)

    def digest() -> str:
        end = len(data) - (data[-1:] == b"\n")  # editors add a last line feed
        is_unquoted = table.only_text and quoting is False and data.find(b'"') >= 0
        return f"{table.container} {is_unquoted} {digest_of_bytes(chunks(data, end))}"

    return dataclasses.replace(table, is_text_file=True, digest=digest)


def _read_text_rows(path: Path, data: Bytes, known: Collection[str], held_out: bool, quoting: bool | None) -> Table:
    name, suffix = str(path), _suffix(path)
    if suffix in _JSON or isinstance(first_line_value(data), dict):
        return read_json(name, data, held_out)
    if suffix in _CSV or starts_with_tsv_header(data, known):
        return read_csv(name, data, known, quoting)
    if suffix == ".txt":
        if is_csv_header(first_line(data), known) or _JSON_ARRAY.match(data):
            raise InputError(f"{name} holds CSV or JSON, but a .txt file has a row of text on each line. Rename it.")
        return read_plain_text(name, data)
    if data[:4096].lstrip()[:1] in (b"[", b"{"):
        return read_json(name, data, held_out)
    raise InputError(f"{name}: the kind of file is not known. Its name should end in one of {', '.join(_SUFFIXES)}.")


def load_dataset(name: str) -> Any:
    """What `datasets` loads for a hub id or a saved folder: one dataset, or one for each split."""
    import datasets

    folder = os.path.expanduser(name)
    hub = None if os.path.isdir(folder) else _HUB_ID.fullmatch(name)
    try:
        if hub:
            return datasets.load_dataset(hub["id"], hub["subset"], split=hub["split"])
        return datasets.load_from_disk(folder)
    except Exception as error:  # the hub client raises many unrelated types
        is_hub_down = isinstance(error, ConnectionError | TimeoutError) and not datasets.config.HF_HUB_OFFLINE
        if is_hub_down or getattr(error, "errno", None) == errno.ENOSPC:
            cause = f"{name} is not a file here, and cannot be fetched from the hub ({describe(error)})."
            raise ResourceError(cause) from error
        kind = "a file here, nor a dataset on the hub" if hub else "a folder saved by `datasets`"
        raise InputError(f"{name} is not {kind} ({describe(error)}).") from error


def _in_memory(name: str, rows: Any, held_out: bool) -> Table:
    if isinstance(rows, Mapping):
        rows = one_split(name, rows, held_out)
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # a DataFrame is indexed by column
        if repeated := list(rows.columns[rows.columns.duplicated()]):
            raise InputError(f"{name}: two columns are named {repeated[0]!r}.")
        rows = rows.to_dict("records")
    elif hasattr(rows, "to_pylist"):  # and so is an Arrow table
        rows = rows.to_pylist()
    if not (hasattr(rows, "__getitem__") and hasattr(rows, "__len__")) or isinstance(rows, str | bytes):
        raise InputError(f"Data must be a file, a dataset or a list of rows, but got a {type(rows).__name__}.")
    if hasattr(rows, "with_format") and hasattr(rows, "cache_files"):
        from ding_rlhf.data.readers.arrow_rows import read_dataset

        return read_dataset(name, rows)
    if isinstance(rows, list | tuple):
        rows = [copied(row, MAX_NESTING, {}) for row in rows]
    return Table(name, "rows in memory" if isinstance(rows, Sequence) else "dataset", rows)


def one_split(name: str, splits: Mapping[Any, Any], held_out: bool) -> Any:
    wanted = HELD_OUT if held_out else ("train",)
    split = next((split for split in wanted if split in splits), None)
    if split is not None:
        log.info("%s: the '%s' split is read.", name, split)
        return splits[split]
    missing = "validation or test" if held_out else "'train'"
    cause = f"{name} has no {missing} split, only: {', '.join(map(str, splits))}."
    if not (splits and is_dataset(name)):
        raise MissingSplit(f"{cause} Pass one split.", [])
    other = "train" if "train" in splits else next(iter(splits))
    outright = f"{name}#{other}" if is_hub_id(name) else os.path.join(name, other)
    raise MissingSplit(f"{cause} If one of these is meant, name it, as in {outright}.", [outright])
