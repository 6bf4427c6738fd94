"""A list of middleware: `Pipeline` edits it by name, and `check_order` checks that each step gets what it reads."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ding_rlhf.errors import InputError, suggestion
from ding_rlhf.framework.step import Middleware, Serial, by_name, owner_of


class Pipeline:
    """A list of middleware, such as `agent.middleware`. A name may also be that of a step inside a `Serial`."""

    def __init__(self, steps: Iterable[Middleware] = ()) -> None:
        self._steps = list(steps)

    @property
    def names(self) -> list[str]:
        """The names of the top-level steps, in order."""
        return list(by_name(self._steps))

    def __iter__(self) -> Iterator[Middleware]:
        return iter(self._steps)

    def __getitem__(self, name: str) -> Middleware:
        steps, index = self._find(name)
        return steps[index]

    def __repr__(self) -> str:
        return f"Pipeline({', '.join(self.names)})"

    def append(self, middleware: Middleware) -> None:
        """Add a step at the end."""
        self._steps.append(middleware)

    def insert_before(self, name: str, middleware: Middleware) -> None:
        """Add a step in front of the one called `name`."""
        steps, index = self._find(name)
        steps.insert(index, middleware)

    def insert_after(self, name: str, middleware: Middleware) -> None:
        """Add a step behind the one called `name`."""
        steps, index = self._find(name)
        steps.insert(index + 1, middleware)

    def replace(self, name: str, middleware: Middleware) -> None:
        """Put a step in the place of the one called `name`."""
        steps, index = self._find(name)
        steps[index] = middleware

    def remove(self, name: str) -> None:
        """Take out the step called `name`."""
        steps, index = self._find(name)
        del steps[index]

    def _find(self, name: str) -> tuple[list[Middleware], int]:
        """Return the list that holds the named step, and its index there. Top-level steps are searched first."""
        lists = [self._steps, *(step.members for step in self._steps if isinstance(step, Serial))]
        for steps in lists:
            names = list(by_name(steps))
            if name in names:
                return steps, names.index(name)
        known = [other for steps in lists for other in by_name(steps)]
        raise InputError(f"There is no middleware named '{name}'. {suggestion(name, known)}")


class _Access(NamedTuple):
    """The context's fields that a step reads and writes. One that has not `declared` them may touch any."""

    name: str
    reads: list[str]
    writes: list[str]
    declared: bool


def check_order(steps: dict[str, Middleware], kept: Collection[str]) -> None:
    """Raise an `InputError` if a step reads a field before it is written, or writes one after its last use.

    `kept` fields are there from the start of every iteration, so no order is wrong for them.
    """
    accesses = []
    for name, middleware in steps.items():
        reader, writer = owner_of(middleware, "reads"), owner_of(middleware, "writes")
        reads = [field for field in getattr(reader, "reads", ()) if field.partition(".")[0] not in kept]
        writes = [field for field in getattr(writer, "writes", ()) if field.partition(".")[0] not in kept]
        accesses.append(_Access(name, reads, writes, declared=reader is not None or writer is not None))
    for index, step in enumerate(accesses):
        for field in step.reads:
            _check_read(step, field, accesses[:index], accesses[index + 1 :])
    for index, step in enumerate(accesses):
        for field in step.writes:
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
