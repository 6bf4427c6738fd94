"""The settings that make a run stored before `data.encoding` existed read its data as it did when it began.

Those runs guessed each file's encoding and a TSV's quoting, and took another split where the wanted one was missing.
"""

from __future__ import annotations

import codecs
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ding_rlhf.data import containers
from ding_rlhf.data.layouts.row_set import header_names
from ding_rlhf.data.readers.text import Reading, opened, parts_of
from ding_rlhf.errors import InputError


def released_reading(data: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to add to such a run's `data` section, found from its files. Most runs need none."""
    changes: dict[str, Any] = {}
    encodings: dict[str, str] = {}
    quotings: dict[str, bool] = {}
    for key in ("train", "eval", "ptx"):
        held_out = key == "eval"
        known = header_names("text" if key == "ptx" else data.get("prompt_key"))
        given = containers.names_in(data.get(key))
        names = [outright for name in given for outright in _named_outright(name, held_out)]
        if names != given:
            changes[key] = names
        for path in (path.absolute() for name in names for path in _text_files(name, held_out)):
            encoding = _guessed_encoding(path)
            if encoding is not None:
                encodings[str(path)] = encoding
            quoting = _guessed_quoting(path, known, encoding)
            if quoting is not None:
                quotings[str(path)] = quoting
    return changes | {key: value for key, value in (("encoding", encodings), ("quoting", quotings)) if value}


def _named_outright(name: str, held_out: bool) -> list[str]:
    """`name`, or the split or files that were read for it where it lacks the wanted split."""
    try:
        if containers.is_dataset(name):
            if held_out and isinstance(loaded := containers.load_dataset(name), Mapping):
                containers.one_split(name, loaded, held_out)
        elif os.path.isdir(os.path.expanduser(name)):
            containers.files_named(name, held_out)
    except containers.MissingSplit as missing:
        return missing.instead
    except InputError:
        pass  # the run reports it when it reads the data
    return [name]


def _text_files(name: str, held_out: bool) -> list[Path]:
    if containers.is_generator(name) or containers.is_dataset(name):
        return []
    texts = []
    try:
        for path in filter(Path.is_file, containers.files_named(name, held_out)):  # a pipe can be read only once
            with opened(path) as file:
                if not containers.is_parquet(path, file):
                    texts.append(path)
    except InputError:
        pass
    return texts


def _guessed_encoding(path: Path) -> str | None:
    """None for UTF-8 and for a file with a byte-order mark, and so for damaged UTF-8, which was refused."""
    with opened(path) as file:
        start = file.peek(2)[:2]
        if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return None
        if b"\0" in start:
            return "utf-16be" if start[0] == 0 else "utf-16le"
        is_ascii = True
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        for part in parts_of(path, file):
            if not decoder.decode(part).isascii():  # it has some real UTF-8
                return None
            is_ascii = is_ascii and part.isascii()
    return None if is_ascii else "windows-1252"


def _guessed_quoting(path: Path, known: Collection[str], encoding: str | None) -> bool | None:
    """None where the default reads the file. Otherwise quoting came first, and a TSV was then tried without it."""
    for quoting in (None, True, False):
        try:
            table = containers.read_file(path, known, False, Reading(encoding, quoting))
        except InputError:
            continue
        return quoting if table.container == "TSV" else None
    return None
