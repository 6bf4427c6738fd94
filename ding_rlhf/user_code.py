"""The user's own code: loading what a config names as "file.py:name", and pointing to its lines in messages."""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import itertools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from ding_rlhf.errors import InputError, RunError, describe, suggestion

_PACKAGE, _STDLIB = Path(__file__).parent, Path(sysconfig.get_path("stdlib"))
_Helpers = dict[str, tuple[Path, bytes]]  # by module name: the path and content of a file that a user's file imports
_loaded_helpers: _Helpers = {}  # as they were when last loaded
_added_folders: list[str] = []  # the entries that `load_file` has added to sys.path


def load_object(reference: str) -> Any:
    """Return the object that "file.py:name" or "package.module:name" names. The name may have dots."""
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise InputError(f"'{reference}' must have the form 'file.py:name' or 'package.module:name'.")
    found: Any = load_file(Path(where)) if where.endswith(".py") else _import(where)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise InputError(f"{where} has no '{name}'. {suggestion(attribute, public) if public else ''}")
        found = getattr(found, attribute)
    return found


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise InputError(f"Cannot import '{name}' ({describe(error)}).") from error


def load_file(path: Path) -> ModuleType:
    """Run a Python file as a module, which may import the files beside it. It runs again only if any has changed."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise InputError(f"The file {path} does not exist.")
    source = path.read_bytes()
    helpers = {name: (file, file.read_bytes()) for name, file in imported_files(path).items()}
    content = b"".join([bytes(path), source, *(text for _, text in helpers.values())])
    name = f"{path.stem}_{hashlib.sha256(content).hexdigest()[:12]}"
    if name not in sys.modules:
        _add_to_path(str(path.parent))
        _forget_stale_helpers(helpers)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
        except Exception as error:
            del sys.modules[name]
            if isinstance(error, RunError):  # it explains itself, and may end in a command to copy
                raise
            raise InputError(f"{path} fails when it is run: {describe_with_line(error)}.") from error
    return sys.modules[name]


def _add_to_path(folder: str) -> None:
    """Put a folder on sys.path: after the installed packages, which it must not shadow, but before earlier folders."""
    if folder in sys.path:
        if folder not in _added_folders:  # the program put it there
            return
        sys.path.remove(folder)
    positions = [sys.path.index(earlier) for earlier in _added_folders if earlier in sys.path]
    sys.path.insert(min(positions, default=len(sys.path)), folder)
    _added_folders.append(folder)


def _forget_stale_helpers(helpers: _Helpers) -> None:
    """If any of these was imported before it was edited, or from another folder, have them all imported anew."""
    if any(_loaded_helpers.get(name, current) != current for name, current in helpers.items()):
        for name in helpers.keys() & _loaded_helpers.keys():
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and Path(file).resolve() == _loaded_helpers[name][0].resolve():
                del sys.modules[name]
        importlib.invalidate_caches()
    _loaded_helpers.update(helpers)


def name_of(function: Any) -> str:
    """Return the name to show for a function, a partial of one, or a callable object."""
    if isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


# Which files are the user's


def is_users_file(path: Path) -> bool:
    """Return whether a file is neither this package's, nor Python's, nor an installed library's."""
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return not (is_installed or path.is_relative_to(_PACKAGE) or path.is_relative_to(_STDLIB))


def module_file(name: str) -> Path | None:
    """Return the file that importing `name` would run, if there is one."""
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        if spec and spec.has_location and spec.origin:
            return Path(spec.origin)
    return None


def imported_files(path: Path) -> dict[str, Path]:
    """Return, by module name, the files beside a Python file or in its package that it imports, directly or not."""
    found: dict[str, Path] = {}
    waiting = [path]
    while waiting:
        for name, file in _local_imports(waiting.pop(), path.parent):
            if file != path and file not in found.values():
                found[name if name not in found else str(file)] = file
                waiting.append(file)
    return found


def _local_imports(file: Path, entry_folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield each module that `file` imports from the root of its own package, or from `entry_folder`, with its file."""
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    package = file.parent.relative_to(root).parts
    for parts in _imported_names(file, package):
        # An installed package counts with its own files, and not with the libraries that lie beside it.
        may_be_in_root = not root.name.endswith("-packages") or parts[:1] == package[:1]
        for folder in [root, entry_folder] if may_be_in_root else {entry_folder} - {root}:
            stem = folder.joinpath(*parts)
            for candidate in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                if parts[0] != "ding_rlhf" and candidate.is_file():
                    yield ".".join(parts), candidate


def _imported_names(file: Path, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield each absolute name that an import in `file` may refer to, split at its dots, after its parents' names."""
    with contextlib.suppress(SyntaxError, ValueError):  # running the file will report it
        for node in ast.walk(ast.parse(file.read_bytes())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            prefix: list[str] = []
            if isinstance(node, ast.ImportFrom):
                prefix += package[: len(package) - node.level + 1] if node.level else []
                prefix += node.module.split(".") if node.module else []
            for alias in node.names:
                parts = (*prefix, *alias.name.split("."))
                yield from (parts[:length] for length in range(1, len(parts) + 1))


# The user's line, as " (at file.py, line 3)" or "". Messages name it in place of a traceback.


def describe_with_line(error: BaseException) -> str:
    """Return an exception from the user's code on one line, with the place that raised it."""
    return describe(error) + raised_at(error)


def raised_at(error: BaseException) -> str:
    """Return the user's line that an exception came through."""
    return _users_line(traceback.walk_tb(error.__traceback__))


def running_at(frame: FrameType | None) -> str:
    """Return the user's line in a thread's stack, looking only inside the latest call that this package made."""
    stack = traceback.walk_stack(frame) if frame else ()
    latest_call = itertools.takewhile(lambda entry: not _is_ours(entry), itertools.dropwhile(_is_ours, stack))
    return _users_line(reversed(list(latest_call)))


def awaiting_at(awaitable: Any) -> str:
    """Return the user's line at which a coroutine is suspended."""
    stack = []
    while frame := getattr(awaitable, "cr_frame", None):
        stack.append((frame, frame.f_lineno))
        awaitable = awaitable.cr_await
    return _users_line(stack)


def _is_ours(entry: tuple[FrameType, int]) -> bool:
    return entry[0].f_code.co_filename.startswith(f"{_PACKAGE}{os.sep}")


def _users_line(stack: Iterable[tuple[FrameType, int]]) -> str:
    """Name the innermost line in a user's file, or else in the file that we called. `stack` is outermost first."""
    lines = [(Path(frame.f_code.co_filename), line) for frame, line in itertools.filterfalse(_is_ours, stack)]
    if not lines:
        return ""
    users = [(file, line) for file, line in lines if file.is_absolute() and is_users_file(file)]
    file, line = (users or [(file, line) for file, line in lines if file == lines[0][0]])[-1]
    return f" (at {file.name}, line {line})"
