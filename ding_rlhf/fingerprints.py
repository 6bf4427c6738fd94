"""Digests of files, code and objects, by which a resume tells whether they have changed."""

from __future__ import annotations

import ast
import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import json
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ding_rlhf.data.row_set import RowSet
from ding_rlhf.user_code import imported_files, is_users_file, module_file

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
_WEIGHT_BLOCKS, _BLOCK_BYTES = 1024, 2**14  # a larger file of weights is sampled: training moves nearly all of them
_ABOUT_A_MODEL = ("README.md", "selection.json")
_SECRET_VARIABLE = re.compile(r"(api_?key|_token|secret|password)$", re.IGNORECASE)  # a new key is no new reward


@dataclass(frozen=True)
class Fingerprint:
    meaning: str  # changes with anything that can change a result
    text: str = ""  # of code: changes with comments and formatting too


def digest(value: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def combined(parts: Iterable[Fingerprint]) -> Fingerprint:
    parts = list(parts)
    return Fingerprint(digest([part.meaning for part in parts]), digest([part.text for part in parts]))


def of_file(path: Path) -> Fingerprint:
    with path.open("rb") as file:
        size = path.stat().st_size
        if path.suffix not in _WEIGHT_SUFFIXES or size <= _WEIGHT_BLOCKS * _BLOCK_BYTES:
            return Fingerprint(hashlib.file_digest(file, "sha256").hexdigest()[:24])
        sample = hashlib.sha256(str(size).encode())
        for block in range(_WEIGHT_BLOCKS):
            file.seek(block * (size // _WEIGHT_BLOCKS))
            sample.update(file.read(_BLOCK_BYTES))
        return Fingerprint(sample.hexdigest()[:24])


def of_folder(folder: Path) -> Fingerprint:
    """Of all its files, but for hidden ones, bytecode, and the folders of runs."""

    def files(place: Path) -> Iterator[Path]:
        for path in sorted(place.iterdir()):
            if path.name.startswith(".") or path.name == "__pycache__":
                continue
            if path.is_file():
                yield path
            elif path.is_dir() and not path.is_symlink() and not (path / ".lock").exists():
                yield from files(path)

    return Fingerprint(digest([(file.relative_to(folder).as_posix(), of_file(file).meaning) for file in files(folder)]))


def of_model(folder: Path) -> Fingerprint:
    """Of a model's weights, config and tokenizer."""
    files = [file for file in sorted(folder.glob("[!.]*")) if file.is_file() and file.name not in _ABOUT_A_MODEL]
    return Fingerprint(digest([(file.name, of_file(file).meaning) for file in files]))


def of_code_file(path: Path) -> Fingerprint:
    """Of a Python file and the user's files that it imports, wherever they are moved together."""
    sources = [file.read_bytes() for file in [path, *imported_files(path).values()]]
    return combined(Fingerprint(_meaning_of(source), hashlib.sha256(source).hexdigest()) for source in sources)


def of_reference(reference: str) -> Fingerprint:
    """Of "file.py:name" or "package.module:name". The whole file counts, since any line may bear on the object."""
    where, _, name = reference.rpartition(":")
    file = Path(where).expanduser() if where.endswith(".py") else module_file(where)
    code = of_code_file(file) if file and file.suffix == ".py" else Fingerprint(where)
    return combined([code, Fingerprint(name)])


def of_object(value: Any) -> Fingerprint:
    """Of an object given from Python: its code, and the functions and values that this code uses.

    The rest of its file does not count: that is often the script, where `max_iter` or `resume` is edited.
    """
    return Fingerprint(digest(_Traits().of(value)))


def _meaning_of(source: bytes) -> str:
    try:
        return _without_docstrings(ast.parse(source))
    except (SyntaxError, ValueError):  # a file that is imported only in a branch that never runs
        return source.decode(errors="replace")


def _without_docstrings(tree: ast.AST) -> str:
    for node in ast.walk(tree):
        is_documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if is_documented and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return ast.unparse(tree)


def _source_of(code: CodeType) -> Any:
    """A function's own source. Where there is none, as at an interactive prompt, its bytecode serves."""
    linecache.checkcache(code.co_filename)
    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        kinds = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef | ast.AsyncFunctionDef
        found = [
            node for node in ast.walk(tree) if isinstance(node, kinds) and _first_line(node) == code.co_firstlineno
        ]
        if found:
            return [_without_docstrings(node) for node in found]
    return [(step.opname, step.arg, _constant(step.argval)) for step in _instructions(code)]


def _first_line(node: Any) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _constant(value: Any) -> Any:
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return None if isinstance(value, CodeType) else repr(value)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _names(functions: Iterable[Any], *operations: str) -> set[str]:
    """The names that these operations take, in any of the functions."""
    codes = [function.__code__ for function in functions if isinstance(function, FunctionType)]
    return {step.argval for code in codes for step in _instructions(code) if step.opname in operations}


def _closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _is_users(definition: Any) -> bool:
    """Whether a function, class or module is the user's, and not a library's."""
    if isinstance(definition, FunctionType):
        name, file = str(definition.__globals__.get("__name__")), definition.__globals__.get("__file__")
    else:
        name = definition.__name__ if isinstance(definition, ModuleType) else str(definition.__module__)
        file = getattr(sys.modules.get(name), "__file__", None)
    return is_users_file(Path(file)) if file else name.partition(".")[0] not in sys.stdlib_module_names


def _is_ours(definition: Any) -> bool:
    return str(definition.__module__).startswith("ding_rlhf.")


# Users keep state in lists and dicts, so each counts as it was when this process first saw it. By id, with the object.
_first_seen: dict[int, tuple[Any, str]] = {}


class _Traits:
    """Turns an object into plain data. Variables that its own code assigns are state, and are left out."""

    def __init__(self) -> None:
        self._visited: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | int | float | enum.Enum):
            return repr(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, Path):
            return value.name
        if isinstance(value, RowSet):
            return value.digest()
        if isinstance(value, tuple | frozenset):
            return self._container(value)
        if isinstance(value, list | set | dict):
            if id(value) not in _first_seen:
                _first_seen[id(value)] = value, ""  # it may contain itself
                _first_seen[id(value)] = value, digest(_Traits()._container(value))
            return _first_seen[id(value)][1]
        if id(value) in self._visited:
            return "again"
        self._visited[id(value)] = value
        return self._code(value)

    def _container(self, value: Any) -> Any:
        if isinstance(value, dict):
            return [(self.of(key), self.of(item)) for key, item in list(value.items())]
        items = [self.of(item) for item in list(value)]
        return sorted(items, key=json.dumps) if isinstance(value, set | frozenset) else items

    def _variables(self, values: Mapping[str, Any], names: Iterable[str]) -> Any:
        chosen = [name for name in sorted(names) if name in values and not _SECRET_VARIABLE.search(name)]
        return [(name, self.of(values[name])) for name in chosen]

    def _code(self, value: Any) -> Any:
        if isinstance(value, functools.partial):
            return [self.of(value.func), self.of(value.args), self._variables(value.keywords, value.keywords)]
        if inspect.ismethod(value):
            return [self.of(value.__func__), self.of(value.__self__)]
        if isinstance(value, property):
            return self.of(value.fget)
        if isinstance(value, ModuleType):
            file = getattr(value, "__file__", None) or ""
            return of_code_file(Path(file)).meaning if file.endswith(".py") and _is_users(value) else value.__name__
        definition = value if isinstance(value, FunctionType | type) else type(value)
        if _is_users(definition):
            return self._function(value) if isinstance(value, FunctionType) else self._class_or_instance(value)
        if not isinstance(value, type) and (wrapped := inspect.getattr_static(value, "__wrapped__", None)):
            return self.of(getattr(value, "__wrapped__", wrapped))  # a library's decorator around the user's function
        if _is_ours(definition) and not isinstance(value, type):
            return self._inside_ours(value)
        return getattr(value, "__qualname__", definition.__qualname__) if callable(value) else definition.__qualname__

    def _function(self, function: FunctionType) -> Any:
        variables, closure = function.__globals__, _closure_of(function)
        state = _names([function, *list(variables.values())], "STORE_GLOBAL") | _names([function], "STORE_DEREF")
        imported = filter(None, map(module_file, sorted(_names([function], "IMPORT_NAME"))))
        keywords = function.__kwdefaults__ or {}
        return [
            _source_of(function.__code__),
            self.of(function.__defaults__),
            self._variables(keywords, keywords),
            self._variables(closure, closure.keys() - state),
            self._variables(variables, _names([function], "LOAD_GLOBAL") - state - {"__file__", "__name__"}),
            [of_code_file(file).meaning for file in imported if file.suffix == ".py" and is_users_file(file)],
        ]

    def _class_or_instance(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        members = {name: item for base in kind.__mro__[::-1] if _is_users(base) for name, item in vars(base).items()}
        inherited = [item for base in kind.__mro__ for name, item in vars(base).items() if "init__" not in name]
        state = _names(inherited, "STORE_ATTR")
        own = {name for name, item in members.items() if isinstance(item, FunctionType) or not name.startswith("__")}
        used = _names(members.values(), "LOAD_ATTR", "LOAD_METHOD")
        attributes = {} if value is kind else getattr(value, "__dict__", {})
        return [self._variables(members, own - state), self._variables(attributes, used - state)]

    def _inside_ours(self, value: Any) -> Any:
        """A reward or an env of this package: the user's code that it holds, and the settings that it declares."""
        found, waiting, seen = set(), [value], {}
        while waiting:
            item = waiting.pop()
            if id(item) in seen or isinstance(item, RowSet | ModuleType):
                continue
            seen[id(item)] = item
            definition = item if isinstance(item, FunctionType | type) else type(item)
            if isinstance(item, list | tuple | dict):
                waiting += list(item.values() if isinstance(item, dict) else item)
            elif isinstance(item, functools.partial):
                waiting += [item.func, item.args, item.keywords]
            elif inspect.ismethod(item):
                waiting.append(item.__self__)
            elif _is_users(definition):
                found.add(digest(_Traits._visiting(value).of(item)))
            elif isinstance(item, FunctionType):
                waiting += _closure_of(item).values()
            elif _is_ours(definition) and item is not definition:
                waiting += list(getattr(item, "__dict__", {}).values())
                if settings := getattr(item, "made_of", None):
                    found.add(digest(_Traits._visiting(value).of(settings)))
        return sorted(found)

    @classmethod
    def _visiting(cls, value: Any) -> _Traits:
        """A new walk that stops at `value`, so that its result does not depend on what else was met first."""
        traits = cls()
        traits._visited[id(value)] = value
        return traits
