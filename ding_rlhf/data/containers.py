"""Rows out of files and datasets, whatever the rows mean."""

from __future__ import annotations

import glob
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ding_rlhf.data.csv_rows import read_csv, starts_with_tsv_header
from ding_rlhf.data.json_rows import first_line_value, read_json
from ding_rlhf.data.lines import read_plain_text
from ding_rlhf.data.table import Table
from ding_rlhf.data.text import as_utf8, read_bytes
from ding_rlhf.errors import InputError, describe
from ding_rlhf.user_code import load_object, raised_at

log = logging.getLogger(__name__)

_JSON = (".jsonl", ".json", ".ndjson")
_CSV = (".csv", ".tsv", ".tab")
_SUFFIXES = (*_JSON, *_CSV, ".parquet", ".txt")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\b", re.IGNORECASE)
_HELD_OUT = ("validation", "valid", "val", "eval", "dev", "test")
_HUB_ID = re.compile(r"(?P<id>[\w-][\w.-]*/[\w-]+(\.\d[\w-]*)*)(:(?P<subset>[\w.-]+))?(#(?P<split>\w+))?")


def is_hub_id(source: str, base: Path = Path()) -> bool:
    """Whether `source` can only mean a dataset on the hub: it has the form of an id and no local folder fits it."""
    return bool(_HUB_ID.fullmatch(source)) and not (base / source).parent.exists()


def read_tables(source: Any, known: Collection[str] = (), held_out: bool = False) -> list[Table]:
    """One table for each file. `known` are column names that mark a header; `held_out` picks among splits."""
    if isinstance(source, str | os.PathLike):
        source = [source]
    if isinstance(source, list | tuple) and source and all(isinstance(s, str | os.PathLike) for s in source):
        tables = [table for name in source for table in _read_named(os.fspath(name), known, held_out)]
    else:
        tables = [_in_memory("the given data", source, held_out)]
    for table in tables:
        if len(table.rows) == 0:
            raise InputError(f"{table.name} is empty: it holds no rows.")
    return tables


def _read_named(name: str, known: Collection[str], held_out: bool) -> list[Table]:
    path = Path(os.path.expanduser(name))
    if not name:
        raise InputError("The name of the data file is empty.")
    if re.search(r"\.py:\w+$", name):
        return [_in_memory(name, _generated(name), held_out)]
    if os.path.isdir(path):
        if (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow"))):
            return [_read_dataset(name, path, held_out)]
        files = _files_in(path, held_out)
    elif os.path.exists(path):
        files = [path]
    elif is_hub_id(name):
        return [_read_dataset(name, None, held_out)]
    else:
        files = [Path(file) for file in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(file)]
    if not files:
        raise InputError(f"No file matches {name}." if "*" in name else f"The data file {name} does not exist.")
    return [_read_file(file, known) for file in files]


def _generated(reference: str) -> Any:
    """The rows that "file.py:name" is, returns or yields."""
    found = load_object(reference)
    try:
        rows = found() if callable(found) else found
        return list(rows) if isinstance(rows, Iterator) else rows
    except Exception as error:
        raise InputError(f"{reference} fails: {describe(error)}{raised_at(error)}.") from error


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files_in(folder: Path, held_out: bool) -> list[Path]:
    found = [file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file()]
    visible = [file for file in found if not any(part.startswith(".") for part in file.parts)]
    files = [file for file in visible if _suffix(file) in _SUFFIXES and not _NOT_DATA.match(file.name)]
    if not files:
        raise InputError(f"The folder {folder} holds no data files ({', '.join(_SUFFIXES)}).")
    # Training on a whole folder must not take in its test files.
    splits = {file: _split_named(str(file)) for file in files}
    if len(names := set(splits.values())) > 1:
        best = next((name for name in _HELD_OUT if name in names), "train") if held_out else "train"
        files = [file for file in files if splits[file] == best] or files
    if left := [str(file) for file in visible if file not in files]:
        log.info("%s: %d of its files are not read, such as %s.", folder, len(left), ", ".join(left[:3]))
    return [folder / file for file in files]


def _split_named(name: str) -> str:
    words = re.findall("[a-z]+", name.lower())
    return next((word for word in reversed(words) if word in ("train", *_HELD_OUT)), "train")


def _read_file(path: Path, known: Collection[str]) -> Table:
    name, suffix, data = str(path), _suffix(path), read_bytes(path)
    if suffix == ".parquet" or data[:5] == b"PAR1\x15":
        from ding_rlhf.data.parquet_rows import read_parquet

        return read_parquet(name, data)
    if data[:4] in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name} is a workbook or a zip archive. Save it as CSV, or unpack it.")
    data = as_utf8(path, data)
    if suffix in _JSON or isinstance(first_line_value(data), dict):
        return read_json(name, data)
    if suffix in _CSV or starts_with_tsv_header(data, known):
        return read_csv(name, data, known)
    if suffix == ".txt":
        return read_plain_text(name, data)
    if data[:4096].lstrip()[:1] in (b"[", b"{"):
        return read_json(name, data)
    raise InputError(f"{name}: the kind of file is not known. Its name should end in one of {', '.join(_SUFFIXES)}.")


def _read_dataset(name: str, folder: Path | None, held_out: bool) -> Table:
    import datasets

    hub = None if folder else _HUB_ID.fullmatch(name)
    try:
        if hub:
            loaded = datasets.load_dataset(hub["id"], hub["subset"], split=hub["split"])
        else:
            loaded = datasets.load_from_disk(str(folder))
    except Exception as error:  # the hub client raises many unrelated types
        kind = "a file here, nor a dataset on the hub" if hub else "a folder saved by `datasets`"
        raise InputError(f"{name} is not {kind} ({describe(error)}).") from error
    return _in_memory(name, loaded, held_out)


def _in_memory(name: str, rows: Any, held_out: bool) -> Table:
    if isinstance(rows, Mapping):
        rows = _one_split(name, rows, held_out)
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # a DataFrame is indexed by column
        rows = rows.to_dict("records")
    elif hasattr(rows, "to_pylist"):  # and so is an Arrow table
        rows = rows.to_pylist()
    if not (hasattr(rows, "__getitem__") and hasattr(rows, "__len__")) or isinstance(rows, str | bytes):
        raise InputError(f"Data must be a file, a dataset or a list of rows, but got a {type(rows).__name__}.")
    if hasattr(rows, "with_format") and rows.format["type"] != "custom":
        rows = rows.with_format(None)  # lists and numbers, not tensors
    return Table(name, "rows in memory" if isinstance(rows, Sequence) else "dataset", rows)


def _one_split(name: str, splits: Mapping[Any, Any], held_out: bool) -> Any:
    wanted = [*_HELD_OUT, "train"] if held_out else ["train"]
    split = next((split for split in wanted if split in splits), None)
    if split is None:
        raise InputError(f"{name} has no '{wanted[0]}' split, only: {', '.join(map(str, splits))}. Pass one split.")
    log.info("%s: the '%s' split is read.", name, split)
    return splits[split]
