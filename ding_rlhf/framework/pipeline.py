"""`Pipeline`: a list of middleware that is edited by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ding_rlhf.errors import InputError, suggestion
from ding_rlhf.framework.step import Middleware, Serial, by_name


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
