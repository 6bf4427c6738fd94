"""Fingerprints of files, folders, models and Python objects, by which a resume tells whether they have changed.

Each is a short string. docs/reference/run-folder.md says what counts. Runs store them, so a change to how one is
computed makes a resume report a change that did not happen.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import dis
import enum
import functools
import gc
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
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from ding_rlhf.atomic_files import LOCK_FILE
from ding_rlhf.data.layouts.row_set import RowSet
from ding_rlhf.reward_model.base import ModelName
from ding_rlhf.user_code import imported_files, is_users_file, module_file

_Def = ast.FunctionDef | ast.AsyncFunctionDef
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
_WEIGHT_BLOCKS, _BLOCK_BYTES = 1024, 2**14  # larger weights are sampled, since training moves nearly all of them
_MODEL_NOTES = ("README.md", "selection.json")  # files about a model, which do not change its outputs
_Namespace = argparse.Namespace | SimpleNamespace
_Access = tuple[Any, ...]  # a variable and then its attributes or keys: ("args", "weight") for args.weight

_SECRET_NAME = re.compile(r"(api_?key|_token|secret|password)$", re.IGNORECASE)  # a new key is not a new reward
_LAUNCH_SETTINGS = {"resume", "allow_changes", "max_iter", "max_epochs"}  # in a script's own settings object
_MUTATING_METHOD = re.compile(r"add|append(left)?|clear|discard|extend|insert|pop(item|left)?|remove|setdefault|update")
_DEFINING_ATTRIBUTES = {
    re.Pattern: ("pattern", "flags"),
    MethodType: ("__func__", "__self__"),
    property: ("fget",),
    CodeType: ("co_code", "co_names", "co_consts"),
}
_MONTH = 30 * 24 * 3600
_LARGEST_ARRAY = 4096  # a larger one is likely a model's output, whose last bits depend on the machine

# Users keep state in lists and dicts, so each counts as it was when this process first saw it. An entry holds the
# object beside its digest, so that its id is not reused.
_first_seen: dict[tuple[int, Any], tuple[Any, str]] = {}


def digest(value: Any) -> str:
    """Return a short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


# Files


def of_path(path: Path) -> str:
    """Fingerprint a folder, a Python file with its imports, or any other file."""
    if path.is_dir():
        return _of_files(path, _files_under(path))
    if not path.is_file():  # a pipe or a socket has no content
        return path.name
    return of_python_file(path) if path.suffix == ".py" else _file_digest(path)


def of_model(folder: Path) -> str:
    """Fingerprint a local model's weights, config and tokenizer."""
    files = [file for file in sorted(folder.glob("[!.]*")) if file.is_file() and file.name not in _MODEL_NOTES]
    return _of_files(folder, files)


def of_python_file(path: Path) -> str:
    """Fingerprint a Python file and the user's files that it imports. Moving them together changes nothing."""
    return digest([_code_in(file) for file in [path, *imported_files(path).values()]])


def of_reference(reference: str) -> str:
    """Fingerprint "file.py:name" or "package.module:name". The whole file counts, since any line may affect `name`."""
    module, _, name = reference.rpartition(":")
    file = Path(module).expanduser() if module.endswith(".py") else module_file(module)
    return digest([of_python_file(file) if file and file.suffix == ".py" else module, name])


def _code_in(file: Path) -> str:
    try:
        return _bare_code(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # a file that is imported only in a branch that never runs
        return _file_digest(file)


def _bare_code(tree: ast.AST) -> str:
    """Return a syntax tree's code without comments, docstrings or formatting. It removes them from `tree`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | _Def) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree)


def _of_files(folder: Path, files: Iterable[Path]) -> str:
    return digest([(file.relative_to(folder).as_posix(), _file_digest(file)) for file in files])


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


# Objects


def of_object(value: Any) -> str:
    """Fingerprint a function or object given from Python, such as a reward defined in the training script.

    That covers its code and the values that this code reads, and not the rest of the script, where `max_iter` or
    `resume` is edited between starts. Whatever the code itself changes is state, and is left out.
    """
    return digest(_Encoder().encode(value))


@dataclass
class _Encoder:
    """Walks from an object through all that it depends on, and turns that into JSON data."""

    script_folder: Path | None = None  # of the first of the user's functions that the walk meets
    visited: dict[int, Any] = field(default_factory=dict)  # by id. Holding each object keeps its id from being reused

    def encode(self, value: Any) -> Any:
        """Encode any value."""
        if isinstance(value, ModelName):  # a local model counts by its files, since every run's is called model/
            folder = Path(value.name).expanduser()
            return of_model(folder) if folder.is_dir() else os.fspath(value.name)
        if isinstance(value, Path) or (isinstance(value, str) and os.path.isabs(value)):
            return self._encode_path(value)
        if isinstance(value, float) and abs(value - time.time()) < _MONTH:  # the script's start, or a deadline
            return "a time"
        if value is None or isinstance(value, str | bytes | numbers.Number | range | enum.Enum):
            return repr(value)
        if isinstance(value, RowSet):
            return value.digest()
        if isinstance(value, tuple | frozenset):
            return self._encode_container(value)
        if _is_mutable_data(value) or isinstance(value, _Namespace):
            return self._as_first_seen(value, None, lambda encoder: encoder._encode_container(value))
        if id(value) in self.visited:
            return "again"
        self.visited[id(value)] = value
        return self._encode_object(value)

    def _encode_path(self, value: str | Path) -> str:
        """Encode a path so that it stays the same when the project moves, or a temporary file gets another name."""
        path = Path(value)
        if path.parent == Path(tempfile.gettempdir()) and re.fullmatch(r"tmp\w{8}(\.\w+)?", path.name):
            return "a temporary file"
        if self.script_folder and path.is_relative_to(self.script_folder):
            return path.relative_to(self.script_folder).as_posix()
        return path.name if isinstance(value, Path) else value

    def _as_first_seen(self, container: Any, key: Any, encode: Callable[[_Encoder], Any]) -> str:
        """Return the digest of a container, or of its item under `key`, from the first time that it was asked for."""
        if (id(container), key) not in _first_seen:
            _first_seen[id(container), key] = container, ""  # it may contain itself
            _first_seen[id(container), key] = container, digest(encode(_Encoder(self.script_folder)))
        return _first_seen[id(container), key][1]

    def _encode_container(self, value: Any) -> Any:
        if isinstance(value, _Namespace):
            return self._encode_variables(vars(value), skipped=_LAUNCH_SETTINGS)
        if _is_small_array(value):
            return self.encode(value.tolist())
        items = [self.encode(item) for item in list(value.items() if isinstance(value, dict) else value)]
        return sorted(items, key=json.dumps) if isinstance(value, set | frozenset) else items

    def _encode_variables(self, values: Mapping[str, Any], skipped: Collection[str] = ()) -> Any:
        names = [name for name in sorted(values) if name not in skipped and not _SECRET_NAME.search(name)]
        return [(name, self.encode(values[name])) for name in names]

    def _encode_access(self, value: Any, steps: _Access, assigned: set[str]) -> Any:
        """Encode only what `steps` lead to: code that reads `args.weight` does not depend on the rest of `args`.

        `assigned` names the attributes that nearby code sets, which are state.
        """
        if not steps:
            return self.encode(value)
        step, rest = steps[0], steps[1:]
        if _SECRET_NAME.search(str(step)):
            return None
        if isinstance(value, dict) and step in value:
            return self._as_first_seen(value, step, lambda encoder: encoder._encode_access(value[step], rest, assigned))
        if _is_data_attribute(value, step):
            return None if step in assigned else self._encode_access(vars(value)[step], rest, assigned)
        return self.encode(value)

    def _encode_object(self, value: Any) -> Any:
        """Encode a function, class, instance or module. A library's counts only by its name."""
        if isinstance(value, functools.partial):
            return [self.encode((value.func, value.args)), self._encode_variables(value.keywords)]
        if type(value) in _DEFINING_ATTRIBUTES:
            return [self.encode(getattr(value, name)) for name in _DEFINING_ATTRIBUTES[type(value)]]
        if isinstance(value, ModuleType):
            file = getattr(value, "__file__", None) or ""
            return of_python_file(Path(file)) if file.endswith(".py") and is_users_file(Path(file)) else value.__name__
        definition = _definition_of(value)
        # An agent is the run itself, and what it holds depends on what it has loaded so far.
        if any(base.__module__ == "ding_rlhf.bonus.agent" for base in getattr(definition, "__mro__", ())):
            return definition.__qualname__
        if _is_users(definition):
            return self._encode_function(value) if isinstance(value, FunctionType) else self._encode_class(value)
        if not isinstance(value, type):
            if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # a library's decorator
                return self.encode(getattr(value, "__wrapped__", wrapped))
            if _is_ours(definition):  # each part gets a walk of its own, so that how we store them does not matter
                return sorted({digest(_Encoder(visited={**self.visited}).encode(part)) for part in _parts_of(value)})
        return getattr(value, "__qualname__", definition.__qualname__) if callable(value) else definition.__qualname__

    def _encode_function(self, function: FunctionType) -> Any:
        """Encode a user's function: its source, its defaults, and the globals, closure and imports that it uses."""
        script = function.__globals__
        if self.script_folder is None and script.get("__file__"):
            self.script_folder = Path(script["__file__"]).absolute().parent
        neighbours = [function, *_functions_in(script)]
        state = _operands(neighbours, "STORE_GLOBAL") | _operands([function], "STORE_DEREF") | {"__file__", "__name__"}
        used = {name: script[name] for name in _operands([function], "LOAD_GLOBAL") & script.keys()}
        used |= _closure_of(function)
        names = [name for name in sorted(used.keys() - state) if not _SECRET_NAME.search(name)]
        trees = _syntax_trees(function)
        uses = {use for tree in trees for use in _find_uses(tree)}
        accesses = [access for name in names for access in _only_read(name, uses)]
        assigned = _operands(neighbours, "STORE_ATTR")
        imported = filter(None, map(module_file, sorted(_operands([function], "IMPORT_NAME"))))
        return [
            list(map(_bare_code, trees)) or self.encode(function.__code__),  # there is no source at a prompt
            self.encode(function.__defaults__),
            self._encode_variables(function.__kwdefaults__ or {}),
            [(access, self._encode_access(used[access[0]], access[1:], assigned)) for access in accesses],
            # In `history.add(text)`, `history` may be the user's own object, whose code and settings count.
            [self.encode(used[name]) for name in names if ((name,), True) in uses and not _is_mutable_data(used[name])],
            [of_python_file(file) for file in imported if file.suffix == ".py" and is_users_file(file)],
        ]

    def _encode_class(self, value: Any) -> Any:
        """Encode a user's class, or an instance: the methods, and the attributes that they read and never change."""
        kind = _definition_of(value)
        members = {name: item for base in kind.__mro__[::-1] if _is_users(base) for name, item in vars(base).items()}
        attributes = {} if value is kind else getattr(value, "__dict__", {})
        methods = [method for base in kind.__mro__ for method in _methods_of(base)]
        uses = {use for one in filter(_is_users, methods) for tree in _syntax_trees(one) for use in _find_uses(tree)}
        state = _operands(methods, "STORE_ATTR")
        state |= {
            name for name, item in attributes.items() if (("self", name), True) in uses and _is_mutable_data(item)
        }
        special = {name for name, item in members.items() if name.startswith("__") and not inspect.isfunction(item)}
        unread = attributes.keys() - (_operands(members.values(), "LOAD_ATTR", "LOAD_METHOD") - _LAUNCH_SETTINGS)
        return [self._encode_variables(members, state | special), self._encode_variables(attributes, state | unread)]


def _parts_of(built_in: Any) -> Iterator[Any]:
    """Yield the user's code inside one of this package's rewards or envs, and its `depends_on` settings."""
    pending, seen = [built_in], {}
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, RowSet | ModuleType):
            continue
        seen[id(item)] = item
        if _is_users(_definition_of(item)):
            yield item
        elif isinstance(item, FunctionType):
            pending += _closure_of(item).values()
        elif isinstance(item, list | tuple | dict | functools.partial | MethodType) or _is_ours(type(item)):
            pending += gc.get_referents(item)  # its items or attributes
            if settings := getattr(item, "depends_on", None):
                yield settings


# What kind of thing an object is


def _definition_of(value: Any) -> Any:
    """Return a function or class itself, and the class of anything else."""
    return value if isinstance(value, FunctionType | type) else type(value)


def _is_users(definition: Any) -> bool:
    """Return whether a function or class is the user's, and not a library's."""
    if isinstance(definition, FunctionType):
        module, file = str(definition.__globals__.get("__name__")), definition.__globals__.get("__file__")
    else:
        module = str(definition.__module__)
        file = getattr(sys.modules.get(module), "__file__", None)
    return is_users_file(Path(file)) if file else module.partition(".")[0] not in sys.stdlib_module_names


def _is_ours(definition: Any) -> bool:
    return str(definition.__module__).startswith("ding_rlhf.")


def _is_small_array(value: Any) -> bool:
    """Return whether it is a NumPy array or a tensor of a few numbers, without importing either library."""
    kinds = [(base.__module__, base.__name__) for base in type(value).__mro__]
    if ("torch", "Tensor") in kinds:
        return bool(value.numel() <= _LARGEST_ARRAY and not value.is_meta and not value.is_sparse)
    return ("numpy", "ndarray") in kinds and value.size <= _LARGEST_ARRAY


def _is_mutable_data(value: Any) -> bool:
    return isinstance(value, list | set | dict) or _is_small_array(value)


def _is_data_attribute(value: Any, name: Any) -> bool:
    """Return whether a user's class or object, or parsed arguments, hold `name` as data and not as a method."""
    kind = value if isinstance(value, type) else type(value)
    if not _is_users(kind) and not isinstance(value, _Namespace):
        return False
    return name in getattr(value, "__dict__", {}) and not hasattr(getattr(kind, name, None), "__get__")


# What a function uses


def _methods_of(kind: type) -> list[FunctionType]:
    """Return a class's own methods but its constructors, whose assignments are settings and not state."""
    return [item for name, item in vars(kind).items() if isinstance(item, FunctionType) and "init__" not in name]


def _functions_in(variables: Mapping[str, Any]) -> Iterator[FunctionType]:
    """Yield the user's functions among a module's variables, and the methods of their classes."""
    for value in list(variables.values()):
        if isinstance(value, type | FunctionType) and _is_users(value):
            yield from _methods_of(value) if isinstance(value, type) else [value]


def _closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _operands(functions: Iterable[Any], *operations: str) -> set[str]:
    """Return the names that these bytecode operations act on, in any of the functions or those nested in them."""
    codes = [function.__code__ for function in functions if isinstance(function, FunctionType)]
    return {name for code in codes for name in _operands_of_code(code, operations)}


@functools.lru_cache(4096)  # each function of a script is searched again for every other
def _operands_of_code(code: CodeType, operations: tuple[str, ...]) -> frozenset[str]:
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in operations)
    return own.union(*(_operands_of_code(inner, operations) for inner in filter(inspect.iscode, code.co_consts)))


def _syntax_trees(function: FunctionType) -> list[ast.AST]:
    """Return the function's syntax tree: none if it has no source, and several for lambdas that share a line."""
    code, trees = function.__code__, list[ast.AST]()
    kinds: Any = ast.Lambda if code.co_name == "<lambda>" else _Def
    linecache.checkcache(code.co_filename)
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
            starts: list[Any] = [*getattr(node, "decorator_list", []), node]
            if isinstance(node, kinds) and starts[0].lineno == code.co_firstlineno:
                trees.append(node)
    return trees


def _find_uses(node: ast.AST, steps: _Access = (), is_changed: bool = False) -> Iterator[tuple[_Access, bool]]:
    """Yield each variable under `node`, with the attributes and literal keys after it, and whether it is changed.

    `steps` and `is_changed` say what the enclosing expression does with the value of `node`.
    """
    is_changed = is_changed or isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
    others: Iterable[ast.AST] = ()
    match node:
        case ast.Name(name, ast.Load()):
            yield (name, *steps), is_changed
        case ast.Attribute(owner, step) | ast.Subscript(owner, ast.Constant(str(step) | int(step))):
            yield from _find_uses(owner, (step, *steps), is_changed)
        case ast.Subscript(owner, key):  # a computed key may be any
            yield from _find_uses(owner, (), is_changed)
            others = [key]
        case ast.Call(ast.Attribute(owner, "get"), [ast.Constant(str(step) | int(step)), *others]):
            yield from _find_uses(owner, (step,))
        case ast.Call(ast.Attribute(owner, method), arguments, keywords):
            yield from _find_uses(owner, (), bool(_MUTATING_METHOD.fullmatch(method)))
            others = [*arguments, *keywords]
        case _:
            others = ast.iter_child_nodes(node)
    for other in others:
        yield from _find_uses(other)


def _only_read(variable: str, uses: set[tuple[_Access, bool]]) -> list[_Access]:
    """Return the parts of `variable` that are read and never changed. With no source, that is the whole of it."""
    own = {access for access, _ in uses if access[0] == variable} or {(variable,)}
    changed = [access for access, is_changed in uses if is_changed]
    return sorted((access for access in own if not any(access[: len(part)] == part for part in changed)), key=repr)
