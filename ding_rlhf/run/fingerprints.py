"""Fingerprints of files, folders, models and Python source, by which a resume tells whether they have changed.

Runs store them, so a change to how one is computed makes a resume report a change that did not happen.
"""

from __future__ import annotations

import ast
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ding_rlhf.atomic_files import LOCK_FILE
from ding_rlhf.user_code import imported_files, module_file

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
_WEIGHT_BLOCKS, _BLOCK_BYTES = 1024, 2**14  # larger weights are sampled, since training moves nearly all of them
_MODEL_NOTES = ("README.md", "selection.json")  # files about a model, which do not change its outputs


@dataclass(frozen=True)
class Fingerprint:
    """Two digests, so that an edited comment can be told from an edit that matters."""

    meaning: str  # changes with anything that can change a result
    text: str = ""  # for source code: changes with comments and formatting too


def digest(value: Any) -> str:
    """Return a short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def combine(parts: Iterable[Fingerprint]) -> Fingerprint:
    """Return one fingerprint that changes when any of `parts` does, or their order."""
    parts = list(parts)
    return Fingerprint(digest([part.meaning for part in parts]), digest([part.text for part in parts]))


def of_path(path: Path) -> Fingerprint:
    """Fingerprint a folder, a Python file with its imports, or any other file."""
    if path.is_dir():
        return _of_files(path, _files_under(path))
    if not path.is_file():  # a pipe or a socket has no content
        return Fingerprint(path.name)
    return of_python_file(path) if path.suffix == ".py" else Fingerprint(_file_digest(path))


def of_model(folder: Path) -> Fingerprint:
    """Fingerprint a local model's weights, config and tokenizer."""
    files = [file for file in sorted(folder.glob("[!.]*")) if file.is_file() and file.name not in _MODEL_NOTES]
    return _of_files(folder, files)


def of_python_file(path: Path) -> Fingerprint:
    """Fingerprint a Python file and the user's files that it imports. Moving them together changes nothing."""
    parts = []
    for file in [path, *imported_files(path).values()]:
        source = file.read_bytes()
        try:
            meaning = normalize_source(ast.parse(source))
        except (SyntaxError, ValueError):  # a file that is imported only in a branch that never runs
            meaning = source.decode(errors="replace")
        parts.append(Fingerprint(meaning, hashlib.sha256(source).hexdigest()))
    return combine(parts)


def of_reference(reference: str) -> Fingerprint:
    """Fingerprint "file.py:name" or "package.module:name". The whole file counts, since any line may affect `name`."""
    module, _, name = reference.rpartition(":")
    file = Path(module).expanduser() if module.endswith(".py") else module_file(module)
    code = of_python_file(file) if file and file.suffix == ".py" else Fingerprint(module)
    return combine([code, Fingerprint(name)])


def normalize_source(tree: ast.AST) -> str:
    """Return a syntax tree's code without comments, docstrings or formatting. It removes them from `tree`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):  # noqa: SIM102
            if ast.get_docstring(node) is not None:
                del node.body[0]
    return ast.unparse(tree)


def _of_files(folder: Path, files: Iterable[Path]) -> Fingerprint:
    return Fingerprint(digest([(file.relative_to(folder).as_posix(), _file_digest(file)) for file in files]))


def _files_under(folder: Path) -> Iterator[Path]:
    """Yield all files in a fixed order, except hidden ones, bytecode, and those in run folders."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and not (path / LOCK_FILE).exists():
            yield from _files_under(path)


def _file_digest(path: Path) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        if path.suffix not in _WEIGHT_SUFFIXES or size <= _WEIGHT_BLOCKS * _BLOCK_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()[:24]
        sample = hashlib.sha256(str(size).encode())
        for block in range(_WEIGHT_BLOCKS):
            file.seek(block * (size // _WEIGHT_BLOCKS))
            sample.update(file.read(_BLOCK_BYTES))
        return sample.hexdigest()[:24]
