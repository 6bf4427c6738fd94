"""Digests of files, code and objects, by which a resume tells whether they have changed."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import json
import linecache
import numbers
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ding_rlhf.data.layouts.row_set import RowSet
from ding_rlhf.reward_model.base import ModelName
from ding_rlhf.run.variable_uses import Access, uses_in
from ding_rlhf.user_code import imported_files, is_users_file, module_file

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
_WEIGHT_BLOCKS, _BLOCK_BYTES = 1024, 2**14  # a larger file of weights is sampled: training moves nearly all of them
_ABOUT_A_MODEL = ("README.md", "selection.json")
_SECRET_VARIABLE = re.compile(r"(api_?key|_token|secret|password)$", re.IGNORECASE)  # a new key is no new reward
_ABOUT_THE_START = {"resume", "allow_changes", "max_iter", "max_epochs"}  # among a script's own settings
_MONTH = 30 * 24 * 3600
_LARGEST_ARRAY = 4096  # a larger one is likely a model's output, whose last bits depend on the machine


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


def of_model_named(name: str | os.PathLike[str]) -> str:
    """A local model is known by its files, since every run's is called model/. Any other is known by its name."""
    folder = Path(name).expanduser()
    return of_model(folder).meaning if folder.is_dir() else os.fspath(name)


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


def _definitions_of(code: CodeType) -> list[ast.AST]:
    """A function's syntax tree, if it has a source. Lambdas on one line cannot be told apart, so each is given."""
    linecache.checkcache(code.co_filename)
    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        kinds = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef | ast.AsyncFunctionDef
        return [node for node in ast.walk(tree) if isinstance(node, kinds) and _first_line(node) == code.co_firstlineno]
    return []


def _source_of(code: CodeType, definitions: list[ast.AST]) -> Any:
    """A function's own source. Where there is none, as at an interactive prompt, its bytecode serves."""
    if definitions:
        return [_without_docstrings(node) for node in definitions]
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


def _functions_in(variables: Mapping[str, Any]) -> Iterator[Any]:
    """A module's functions, and the methods of its classes but for their constructors."""
    for value in list(variables.values()):
        if isinstance(value, type) and _is_users(value):
            yield from (item for name, item in vars(value).items() if "init__" not in name)
        elif isinstance(value, FunctionType) and _is_users(value):
            yield value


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


def _is_agent(definition: Any) -> bool:
    return any(base.__module__ == "ding_rlhf.bonus.agent" for base in getattr(definition, "__mro__", ()))


def _is_small_array(value: Any) -> bool:
    """Whether it is a few numbers in NumPy or PyTorch."""
    kinds = [(base.__module__, base.__name__) for base in type(value).__mro__]
    if ("torch", "Tensor") in kinds:
        return bool(value.numel() <= _LARGEST_ARRAY and not value.is_meta and not value.is_sparse)
    return ("numpy", "ndarray") in kinds and value.size <= _LARGEST_ARRAY


def _is_plain_data(value: Any) -> bool:
    return isinstance(value, list | set | dict) or _is_small_array(value)


def _place(value: str | Path, script_folder: Path | None) -> str:
    """A path in a form that stays when the project moves. A temporary file's name is random, so it does not count."""
    path = Path(value)
    if path.parent == Path(tempfile.gettempdir()) and re.fullmatch(r"tmp\w{8}(\.\w+)?", path.name):
        return "a temporary file"
    if script_folder and path.is_relative_to(script_folder):
        return path.relative_to(script_folder).as_posix()
    return path.name if isinstance(value, Path) else value


def _fields_of(value: Any) -> Mapping[str, Any]:
    """The attributes of one of the user's classes or objects, or of parsed arguments, less methods and properties."""
    kind = value if isinstance(value, type) else type(value)
    if not _is_users(kind) and not isinstance(value, argparse.Namespace | SimpleNamespace):
        return {}
    own = getattr(value, "__dict__", {})
    return {name: item for name, item in own.items() if not hasattr(getattr(kind, name, None), "__get__")}


# Users keep state in lists and dicts, so each counts as it was when this process first saw it. By id, with the object.
_first_seen: dict[tuple[int, Any], tuple[Any, str]] = {}


class _Traits:
    """Turns an object into plain data. Variables that its own code changes are state, and are left out."""

    def __init__(self, script_folder: Path | None = None) -> None:
        self._visited: dict[int, Any] = {}
        self._script_folder = script_folder  # of the first of the user's functions that the walk meets

    def of(self, value: Any) -> Any:
        if isinstance(value, Path) or (isinstance(value, str) and os.path.isabs(value)):
            return _place(value, self._script_folder)
        if isinstance(value, float) and abs(value - time.time()) < _MONTH:  # the script's start, or a deadline
            return "a time"
        if value is None or isinstance(value, str | bytes | numbers.Number | range | enum.Enum):
            return repr(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, RowSet):
            return value.digest()
        if isinstance(value, ModelName):
            return self.of(of_model_named(value.name))
        if isinstance(value, tuple | frozenset):
            return self._container(value)
        if isinstance(value, list | set | dict):
            return self._as_first_seen(value, None, lambda traits: traits._container(value))
        if _is_small_array(value):
            return self._as_first_seen(value, None, lambda traits: traits.of(value.tolist()))
        if isinstance(value, argparse.Namespace | SimpleNamespace):
            fields = vars(value)
            return self._as_first_seen(
                value, None, lambda traits: traits._variables(fields, fields.keys() - _ABOUT_THE_START)
            )
        if id(value) in self._visited:
            return "again"
        self._visited[id(value)] = value
        return self._code(value)

    def _as_first_seen(self, holder: Any, key: Any, describe: Callable[[_Traits], Any]) -> str:
        """The digest of a container, or of its item under `key`."""
        if (id(holder), key) not in _first_seen:
            _first_seen[id(holder), key] = holder, ""  # it may contain itself
            _first_seen[id(holder), key] = holder, digest(describe(_Traits(self._script_folder)))
        return _first_seen[id(holder), key][1]

    def _container(self, value: Any) -> Any:
        if isinstance(value, dict):
            return [(self.of(key), self.of(item)) for key, item in list(value.items())]
        items = [self.of(item) for item in list(value)]
        return sorted(items, key=json.dumps) if isinstance(value, set | frozenset) else items

    def _variables(self, values: Mapping[str, Any], names: Iterable[str]) -> Any:
        chosen = [name for name in sorted(names) if name in values and not _SECRET_VARIABLE.search(name)]
        return [(name, self.of(values[name])) for name in chosen]

    def _part(self, value: Any, steps: Access, assigned: set[str]) -> Any:
        """What these keys and attributes lead to. Code that reads `args.weight` does not depend on the rest of `args`.

        `assigned` has the attributes that the code around it sets, which are state.
        """
        if not steps:
            return self.of(value)
        step, rest = steps[0], steps[1:]
        if _SECRET_VARIABLE.search(str(step)):
            return None
        if isinstance(value, dict) and step in value:
            return self._as_first_seen(value, step, lambda traits: traits._part(value[step], rest, assigned))
        if isinstance(step, str) and step in (fields := _fields_of(value)):
            return None if step in assigned else self._part(fields[step], rest, assigned)
        return self.of(value)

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
        if _is_agent(definition):  # that is the run itself, and what it holds depends on what it has done so far
            return definition.__qualname__
        if _is_users(definition):
            return self._function(value) if isinstance(value, FunctionType) else self._class_or_instance(value)
        if not isinstance(value, type) and (wrapped := inspect.getattr_static(value, "__wrapped__", None)):
            return self.of(getattr(value, "__wrapped__", wrapped))  # a library's decorator around the user's function
        if _is_ours(definition) and not isinstance(value, type):
            return self._inside_ours(value)
        return getattr(value, "__qualname__", definition.__qualname__) if callable(value) else definition.__qualname__

    def _function(self, function: FunctionType) -> Any:
        variables, closure = function.__globals__, _closure_of(function)
        if self._script_folder is None and (script := variables.get("__file__")):
            self._script_folder = Path(script).absolute().parent
        neighbours = [function, *_functions_in(variables)]
        state = _names(neighbours, "STORE_GLOBAL") | _names([function], "STORE_DEREF")
        used = {name: variables[name] for name in _names([function], "LOAD_GLOBAL") & variables.keys()} | closure
        names = sorted(
            name for name in used.keys() - state - {"__file__", "__name__"} if not _SECRET_VARIABLE.search(name)
        )
        definitions, assigned = _definitions_of(function.__code__), _names(neighbours, "STORE_ATTR")
        uses = uses_in(definitions)
        accesses = [access for name in names for access in uses.only_read(name)]
        imported = filter(None, map(module_file, sorted(_names([function], "IMPORT_NAME"))))
        keywords = function.__kwdefaults__ or {}
        return [
            _source_of(function.__code__, definitions),
            self.of(function.__defaults__),
            self._variables(keywords, keywords),
            [(access, self._part(used[str(access[0])], access[1:], assigned)) for access in accesses],
            # In `history.add(text)`, `history` may be the user's own object, whose code and settings count.
            [self.of(used[name]) for name in names if (name,) in uses.changed and not _is_plain_data(used[name])],
            [of_code_file(file).meaning for file in imported if file.suffix == ".py" and is_users_file(file)],
        ]

    def _class_or_instance(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        members = {name: item for base in kind.__mro__[::-1] if _is_users(base) for name, item in vars(base).items()}
        inherited = [item for base in kind.__mro__ for name, item in vars(base).items() if "init__" not in name]
        methods = [item for item in inherited if isinstance(item, FunctionType) and _is_users(item)]
        changed = uses_in(node for method in methods for node in _definitions_of(method.__code__)).changed
        attributes = {} if value is kind else getattr(value, "__dict__", {})
        state = _names(inherited, "STORE_ATTR")
        state |= {name for name, item in attributes.items() if ("self", name) in changed and _is_plain_data(item)}
        own = {name for name, item in members.items() if isinstance(item, FunctionType) or not name.startswith("__")}
        used = _names(members.values(), "LOAD_ATTR", "LOAD_METHOD")
        return [self._variables(members, own - state), self._variables(attributes, used - state - _ABOUT_THE_START)]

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
