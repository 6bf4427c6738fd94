"""Which parts of its variables a function reads, and which it changes, from its syntax tree."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field

Access = tuple[str | int, ...]  # a variable and then its attributes or keys: ("args", "weight") for args.weight

_CHANGING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "remove"}
    | {"setdefault", "update"}
)


@dataclass
class Uses:
    read: set[Access] = field(default_factory=set)
    changed: set[Access] = field(default_factory=set)

    def only_read(self, variable: str) -> list[Access]:
        """The parts of `variable` that are read and never changed. With no source, that is the whole of it."""
        if all(access[0] != variable for access in self.read | self.changed):
            return [(variable,)]
        found = [access for access in self.read if access[0] == variable]
        kept = [access for access in found if not any(access[: len(part)] == part for part in self.changed)]
        return sorted(kept, key=repr)


def uses_in(functions: Iterable[ast.AST]) -> Uses:
    uses = Uses()
    for function in functions:
        parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
        for node in ast.walk(function):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                access, is_changed = _follow(node, parents)
                (uses.changed if is_changed else uses.read).add(access)
    return uses


def _follow(name: ast.Name, parents: dict[ast.AST, ast.AST]) -> tuple[Access, bool]:
    """Return the attributes and keys that follow a name, up to the first computed one, and whether this changes it."""
    steps: list[str | int | None] = [name.id]
    node: ast.AST = name
    is_changed = False
    while isinstance(parent := parents.get(node), ast.Attribute | ast.Subscript) and parent.value is node:
        steps.append(parent.attr if isinstance(parent, ast.Attribute) else _literal(parent.slice))
        node, is_changed = parent, not isinstance(parent.ctx, ast.Load)
    if isinstance(parent, ast.Call) and parent.func is node and isinstance(node, ast.Attribute):
        steps.pop()
        is_changed = node.attr in _CHANGING_METHODS
        if node.attr == "get" and parent.args:
            steps.append(_literal(parent.args[0]))
    known = steps[: steps.index(None)] if None in steps else steps
    return tuple(step for step in known if step is not None), is_changed


def _literal(node: ast.AST) -> str | int | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str | int) else None
