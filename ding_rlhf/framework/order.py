"""The check that each middleware stands after those that write what it reads."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ding_rlhf.errors import InputError
from ding_rlhf.framework.step import Middleware, owner_of


class _Access(NamedTuple):
    """The context's fields that a step reads and writes. One that has not `declared` them may touch any."""

    name: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    declared: bool


def check_order(steps: dict[str, Middleware], kept: Collection[str]) -> None:
    """Raise an `InputError` if a step reads a field before it is written, or writes one after its last use.

    `kept` fields are there from the start of every iteration, so no order is wrong for them.
    """
    accesses = []
    for name, middleware in steps.items():
        reader, writer = owner_of(middleware, "reads"), owner_of(middleware, "writes")
        reads, writes = tuple(getattr(reader, "reads", ())), tuple(getattr(writer, "writes", ()))
        accesses.append(_Access(name, reads, writes, declared=reader is not None or writer is not None))
    for index, step in enumerate(accesses):
        for field in step.reads:
            if field.partition(".")[0] not in kept:
                _check_read(step, field, accesses[:index], accesses[index + 1 :])
    for index, step in enumerate(accesses):
        for field in step.writes:
            if field.partition(".")[0] not in kept:
                _check_write(step, field, accesses[:index], accesses[index + 1 :])


def _check_read(step: _Access, field: str, before: list[_Access], after: list[_Access]) -> None:
    if any(field in other.writes for other in before):
        return
    for other in after:
        if field in other.writes and field not in other.reads:
            raise InputError(
                f"Wrong middleware order: '{step.name}' reads ctx.{field}, which '{other.name}' writes later. "
                f"Put '{other.name}' first."
            )
    if all(other.declared for other in before):
        raise InputError(f"Middleware '{step.name}' reads ctx.{field}, but no middleware before it writes that.")


def _check_write(step: _Access, field: str, before: list[_Access], after: list[_Access]) -> None:
    if any(field in other.reads for other in after):
        return
    for other in before:
        if field in other.reads and field not in other.writes:
            raise InputError(
                f"Wrong middleware order: '{step.name}' changes ctx.{field} after '{other.name}' has used it, "
                f"so the change would have no effect. Put '{step.name}' first."
            )
