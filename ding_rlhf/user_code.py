"""Objects that a config names, as "file.py:name" or "package.module:name"."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ding_rlhf.errors import InputError, RunError, describe, suggestion

_folders: list[str] = []  # that `load_file` has added to sys.path
_helpers: dict[str, tuple[Path, bytes]] = {}  # each module that a loaded file imports from beside it, as it was then


def load_object(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise InputError(f"'{reference}' must have the form 'file.py:name' or 'package.module:name'.")
    found: Any = load_file(Path(where)) if where.endswith(".py") else _import(where)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise InputError(f"{where} has no '{name}'. {suggestion(part, public) if public else ''}")
        found = getattr(found, part)
    return found


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise InputError(f"Cannot import '{name}' ({describe(error)}).") from error


def load_file(path: Path) -> ModuleType:
    """Run a Python file, once for each content that it has. It may import the files beside it."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise InputError(f"The file {path} does not exist.")
    source = path.read_bytes()
    helpers = {name: (file, file.read_bytes()) for name, file in imported_files(path).items()}
    content = b"".join([bytes(path), source, *(text for _, text in helpers.values())])
    name = f"{path.stem}_{hashlib.sha256(content).hexdigest()[:12]}"
    if name not in sys.modules:
        _make_importable(str(path.parent), helpers)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
        except Exception as error:
            del sys.modules[name]
            if isinstance(error, RunError):  # it explains itself, and may end in a command to copy
                raise
            raise InputError(f"{path} fails when it is run: {describe(error)}{raised_at(error)}.") from error
    return sys.modules[name]


def _make_importable(folder: str, helpers: dict[str, tuple[Path, bytes]]) -> None:
    """Have the next file import these helpers as they are now, and not an older text or another folder's namesake."""
    if folder in _folders or folder not in sys.path:
        if folder in sys.path:
            sys.path.remove(folder)
        # After the installed packages, which a user's file must not shadow, but before the other users' folders.
        sys.path.insert(
            min((sys.path.index(old) for old in _folders if old in sys.path), default=len(sys.path)), folder
        )
        _folders.append(folder)
    if any(_helpers.get(name, now) != now for name, now in helpers.items()):
        for name in helpers.keys() & _helpers.keys():
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and Path(file).resolve() == _helpers[name][0].resolve():
                del sys.modules[name]
        importlib.invalidate_caches()
    _helpers.update(helpers)


def is_users_file(path: Path) -> bool:
    """Whether it is neither this package's, nor Python's, nor an installed library's."""
    libraries = Path(__file__).parent, Path(sysconfig.get_path("stdlib"))
    return {"site-packages", "dist-packages"}.isdisjoint(path.parts) and not any(map(path.is_relative_to, libraries))


def module_file(name: str) -> Path | None:
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(name)) and spec.has_location and spec.origin:
            return Path(spec.origin)
    return None


def imported_files(path: Path) -> dict[str, Path]:
    """The files beside a Python file, or in its package, that it imports, directly or not. By their modules' names."""
    found: dict[str, Path] = {}
    waiting = [path]
    while waiting:
        for name, file in _imports_of(waiting.pop(), path.parent):
            if file != path and file not in found.values():
                found[name if name not in found else str(file)] = file
                waiting.append(file)
    return found


def _imports_of(file: Path, first_folder: Path) -> Iterator[tuple[str, Path]]:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # running the file will say so
        return
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    package = file.parent.relative_to(root).parts
    for node in nodes:
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            module = [*start, *(node.module.split(".") if node.module else [])]
            names = [[*module, alias.name] for alias in node.names]
        else:
            continue
        for parts in (name[:length] for name in names for length in range(1, len(name) + 1)):
            # An installed package counts with its own files, and not with the libraries that lie beside it.
            may_be_in_root = not root.name.endswith("-packages") or parts[:1] == list(package[:1])
            for folder in [root, first_folder] if may_be_in_root else {first_folder} - {root}:
                place = folder.joinpath(*parts)
                for candidate in (place / "__init__.py", place.with_name(f"{place.name}.py")):
                    if parts[0] != "ding_rlhf" and candidate.is_file():
                        yield ".".join(parts), candidate


def raised_at(error: BaseException) -> str:
    """The user's own line that an error came through, since we print no traceback."""
    package = str(Path(__file__).parent)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(package)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" (at {Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def name_of(function: Any) -> str:
    if isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")
