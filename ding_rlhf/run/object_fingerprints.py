"""The fingerprint of a function or object given from Python, such as a reward defined in the training script.

It covers the object's code and the values that this code reads, and not the rest of the script, where `max_iter` or
`resume` is edited between starts. Whatever the code itself changes is state, and is left out.
docs/reference/run-folder.md gives the rules in full. Runs store these digests, so their encoding must not change.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import dis
import enum
import functools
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
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ding_rlhf.data.layouts.row_set import RowSet
from ding_rlhf.reward_model.base import ModelName
from ding_rlhf.run.fingerprints import Fingerprint, digest, normalize_source, of_model, of_python_file
from ding_rlhf.user_code import is_users_file, module_file

Access = tuple[Any, ...]  # a variable and then its attributes or keys: ("args", "weight") for args.weight

_SECRET_NAME = re.compile(r"(api_?key|_token|secret|password)$", re.IGNORECASE)  # a new key is not a new reward
_LAUNCH_SETTINGS = {"resume", "allow_changes", "max_iter", "max_epochs"}  # in a script's own settings object
_MUTATING_METHOD = re.compile(r"add|append(left)?|clear|discard|extend|insert|pop(item|left)?|remove|setdefault|update")
_MONTH = 30 * 24 * 3600
_LARGEST_ARRAY = 4096  # a larger one is likely a model's output, whose last bits depend on the machine

# Users keep state in lists and dicts, so each counts as it was when this process first saw it. An entry holds the
# object beside its digest, so that its id is not reused.
_first_seen: dict[tuple[int, Any], tuple[Any, str]] = {}


def of_object(value: Any) -> Fingerprint:
    """Fingerprint an object by its code, and by the functions and values that this code uses."""
    return Fingerprint(digest(_Encoder().encode(value)))


class _Encoder:
    """Walks from an object through all that it depends on, and turns that into JSON data."""

    def __init__(self, script_folder: Path | None = None, stop_at: Any = None) -> None:
        self._script_folder = script_folder  # of the first of the user's functions that the walk meets
        self._visited = {id(stop_at): stop_at}

    def encode(self, value: Any) -> Any:
        if isinstance(value, ModelName):  # a local model counts by its files, since every run's is called model/
            folder = Path(value.name).expanduser()
            return self.encode(of_model(folder).meaning if folder.is_dir() else os.fspath(value.name))
        if isinstance(value, Path) or (isinstance(value, str) and os.path.isabs(value)):
            return self._encode_path(value)
        if isinstance(value, float) and abs(value - time.time()) < _MONTH:  # the script's start, or a deadline
            return "a time"
        if value is None or isinstance(value, str | bytes | numbers.Number | range | enum.Enum):
            return repr(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, RowSet):
            return value.digest()
        if isinstance(value, tuple | frozenset):
            return self._encode_container(value)
        if _is_mutable_data(value) or isinstance(value, argparse.Namespace | SimpleNamespace):
            return self._as_first_seen(value, None, lambda encoder: encoder._encode_container(value))
        if id(value) in self._visited:
            return "again"
        self._visited[id(value)] = value
        return self._encode_code(value)

    def _encode_path(self, value: str | Path) -> str:
        """Encode a path so that it stays the same when the project moves, or a temporary file gets another name."""
        path = Path(value)
        if path.parent == Path(tempfile.gettempdir()) and re.fullmatch(r"tmp\w{8}(\.\w+)?", path.name):
            return "a temporary file"
        if self._script_folder and path.is_relative_to(self._script_folder):
            return path.relative_to(self._script_folder).as_posix()
        return path.name if isinstance(value, Path) else value

    def _as_first_seen(self, container: Any, key: Any, encode: Callable[[_Encoder], Any]) -> str:
        """Return the digest of a container, or of its item under `key`, from the first time that it was asked for."""
        if (id(container), key) not in _first_seen:
            _first_seen[id(container), key] = container, ""  # it may contain itself
            _first_seen[id(container), key] = container, digest(encode(_Encoder(self._script_folder)))
        return _first_seen[id(container), key][1]

    def _encode_container(self, value: Any) -> Any:
        if isinstance(value, dict):
            return [(self.encode(key), self.encode(item)) for key, item in list(value.items())]
        if isinstance(value, argparse.Namespace | SimpleNamespace):
            return self._encode_variables(vars(value), vars(value).keys() - _LAUNCH_SETTINGS)
        if _is_small_array(value):
            return self.encode(value.tolist())
        items = [self.encode(item) for item in list(value)]
        return sorted(items, key=json.dumps) if isinstance(value, set | frozenset) else items

    def _encode_variables(self, values: Mapping[str, Any], names: Iterable[str]) -> Any:
        chosen = [name for name in sorted(names) if name in values and not _SECRET_NAME.search(name)]
        return [(name, self.encode(values[name])) for name in chosen]

    def _encode_access(self, value: Any, steps: Access, assigned: set[str]) -> Any:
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

    def _encode_code(self, value: Any) -> Any:
        """Encode a function, class, instance or module. A library's counts only by its name."""
        if isinstance(value, functools.partial):
            keywords = value.keywords
            return [self.encode(value.func), self.encode(value.args), self._encode_variables(keywords, keywords)]
        if inspect.ismethod(value):
            return [self.encode(value.__func__), self.encode(value.__self__)]
        if isinstance(value, property):
            return self.encode(value.fget)
        if isinstance(value, ModuleType):
            file = getattr(value, "__file__", None) or ""
            return of_python_file(Path(file)).meaning if file.endswith(".py") and _is_users(value) else value.__name__
        definition = _definition_of(value)
        # An agent is the run itself, and what it holds depends on what it has loaded so far.
        if any(base.__module__ == "ding_rlhf.bonus.agent" for base in getattr(definition, "__mro__", ())):
            return definition.__qualname__
        if _is_users(definition):
            return self._encode_function(value) if isinstance(value, FunctionType) else self._encode_class(value)
        if not isinstance(value, type):
            if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # a library's decorator
                return self.encode(getattr(value, "__wrapped__", wrapped))
            if _is_ours(definition):
                return _encode_built_in(value)
        return getattr(value, "__qualname__", definition.__qualname__) if callable(value) else definition.__qualname__

    def _encode_function(self, function: FunctionType) -> Any:
        """Encode a user's function: its source, its defaults, and the globals, closure and imports that it uses."""
        script = function.__globals__
        if self._script_folder is None and script.get("__file__"):
            self._script_folder = Path(script["__file__"]).absolute().parent
        neighbours = [function, *_functions_in(script)]
        state = _operands(neighbours, "STORE_GLOBAL") | _operands([function], "STORE_DEREF") | {"__file__", "__name__"}
        used = {name: script[name] for name in _operands([function], "LOAD_GLOBAL") & script.keys()}
        used |= _closure_of(function)
        names = [name for name in sorted(used.keys() - state) if not _SECRET_NAME.search(name)]
        trees = _syntax_trees(function)
        read, changed = _find_accesses(trees)
        accesses = [access for name in names for access in _only_read(name, read, changed)]
        assigned = _operands(neighbours, "STORE_ATTR")
        imported = filter(None, map(module_file, sorted(_operands([function], "IMPORT_NAME"))))
        keywords = function.__kwdefaults__ or {}
        return [
            list(map(normalize_source, trees)) or _bytecode(function),
            self.encode(function.__defaults__),
            self._encode_variables(keywords, keywords),
            [(access, self._encode_access(used[access[0]], access[1:], assigned)) for access in accesses],
            # In `history.add(text)`, `history` may be the user's own object, whose code and settings count.
            [self.encode(used[name]) for name in names if (name,) in changed and not _is_mutable_data(used[name])],
            [of_python_file(file).meaning for file in imported if file.suffix == ".py" and is_users_file(file)],
        ]

    def _encode_class(self, value: Any) -> Any:
        """Encode a user's class, or an instance: the methods, and the attributes that they read and never change."""
        kind = _definition_of(value)
        members = {name: item for base in kind.__mro__[::-1] if _is_users(base) for name, item in vars(base).items()}
        attributes = {} if value is kind else getattr(value, "__dict__", {})
        methods = [method for base in kind.__mro__ for method in _methods_of(base)]
        _, changed = _find_accesses(tree for method in filter(_is_users, methods) for tree in _syntax_trees(method))
        state = _operands(methods, "STORE_ATTR")
        state |= {name for name, item in attributes.items() if ("self", name) in changed and _is_mutable_data(item)}
        own = {name for name, item in members.items() if isinstance(item, FunctionType) or not name.startswith("__")}
        read = _operands(members.values(), "LOAD_ATTR", "LOAD_METHOD") - _LAUNCH_SETTINGS
        return [self._encode_variables(members, own - state), self._encode_variables(attributes, read - state)]


def _encode_built_in(value: Any) -> list[str]:
    """Encode one of this package's rewards or envs by the user's code inside it, and its `made_of` settings.

    Each of those gets a walk of its own, so that the result does not depend on how we store them.
    """
    parts, pending, seen = [], [value], {}
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, RowSet | ModuleType):
            continue
        seen[id(item)] = item
        if isinstance(item, list | tuple | dict):
            pending += item.values() if isinstance(item, dict) else item
        elif isinstance(item, functools.partial):
            pending += [item.func, item.args, item.keywords]
        elif inspect.ismethod(item):
            pending.append(item.__self__)
        elif _is_users(_definition_of(item)):
            parts.append(item)
        elif isinstance(item, FunctionType):
            pending += _closure_of(item).values()
        elif _is_ours(type(item)):
            pending += getattr(item, "__dict__", {}).values()
            if settings := getattr(item, "made_of", None):
                parts.append(settings)
    return sorted({digest(_Encoder(stop_at=value).encode(part)) for part in parts})


# What kind of thing an object is


def _definition_of(value: Any) -> Any:
    """Return a function or class itself, and the class of anything else."""
    return value if isinstance(value, FunctionType | type) else type(value)


def _is_users(definition: Any) -> bool:
    """Return whether a function, class or module is the user's, and not a library's."""
    if isinstance(definition, FunctionType):
        module, file = str(definition.__globals__.get("__name__")), definition.__globals__.get("__file__")
    else:
        module = definition.__name__ if isinstance(definition, ModuleType) else str(definition.__module__)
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
    if not _is_users(kind) and not isinstance(value, argparse.Namespace | SimpleNamespace):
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


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode of `code`, and of the functions nested in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _operands(functions: Iterable[Any], *operations: str) -> set[str]:
    """Return the names that these bytecode operations act on, in any of the functions."""
    codes = [function.__code__ for function in functions if isinstance(function, FunctionType)]
    return {step.argval for code in codes for step in _instructions(code) if step.opname in operations}


def _bytecode(function: FunctionType) -> list[Any]:
    """Encode a function that has no source file, as at an interactive prompt."""

    def encode(operand: Any) -> Any:
        if isinstance(operand, frozenset):
            return sorted(map(repr, operand))
        return None if isinstance(operand, CodeType) else repr(operand)

    return [(step.opname, step.arg, encode(step.argval)) for step in _instructions(function.__code__)]


def _syntax_trees(function: FunctionType) -> list[ast.AST]:
    """Return the function's syntax tree: none if it has no source, and several for lambdas that share a line."""
    code, trees = function.__code__, list[ast.AST]()
    kinds: Any = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef | ast.AsyncFunctionDef
    linecache.checkcache(code.co_filename)
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
            starts: list[Any] = [*getattr(node, "decorator_list", []), node]
            if isinstance(node, kinds) and starts[0].lineno == code.co_firstlineno:
                trees.append(node)
    return trees


def _find_accesses(trees: Iterable[ast.AST]) -> tuple[set[Access], set[Access]]:
    """Return the variables, attributes and keys that these functions read, and those that they change."""
    read, changed = set[Access](), set[Access]()
    for tree in trees:
        parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        for node in parents:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                access, is_changed = _follow_access(node, parents)
                (changed if is_changed else read).add(access)
    return read, changed


def _follow_access(name: ast.Name, parents: Mapping[ast.AST, ast.AST]) -> tuple[Access, bool]:
    """Return a name with the attributes and literal keys that follow it, and whether this use changes the value."""
    steps: list[Any] = [name.id]
    node: ast.AST = name
    is_changed = False
    while isinstance(parent := parents.get(node), ast.Attribute | ast.Subscript) and parent.value is node:
        steps.append(parent.attr if isinstance(parent, ast.Attribute) else _literal_key(parent.slice))
        node, is_changed = parent, not isinstance(parent.ctx, ast.Load)
    if isinstance(parent, ast.Call) and parent.func is node and isinstance(node, ast.Attribute):
        method = steps.pop()
        is_changed = bool(_MUTATING_METHOD.fullmatch(method))
        if method == "get" and parent.args:
            steps.append(_literal_key(parent.args[0]))
    return tuple(steps[: steps.index(None)] if None in steps else steps), is_changed  # up to a computed key


def _literal_key(node: ast.AST) -> str | int | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str | int) else None


def _only_read(variable: str, read: set[Access], changed: set[Access]) -> list[Access]:
    """Return the parts of `variable` that are read and never changed. With no source, that is the whole of it."""
    if all(access[0] != variable for access in read | changed):
        return [(variable,)]
    own = [access for access in read if access[0] == variable]
    return sorted((access for access in own if not any(access[: len(part)] == part for part in changed)), key=repr)
