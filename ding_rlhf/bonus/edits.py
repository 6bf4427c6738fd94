"""A config's `middleware` entries, applied to the built-in list."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ding_rlhf.config.schema import MiddlewareEdit
from ding_rlhf.config.user_middleware import load_middleware, words_in_code
from ding_rlhf.errors import InputError, describe
from ding_rlhf.framework import Middleware, Pipeline, declare
from ding_rlhf.user_code import name_of, raised_at


class Edit:
    """`use` is a middleware, if its first parameter is left for the context, or else something that makes one.

    Its other parameters are filled by name, from `args` and from the run's parts.
    """

    def __init__(self, entry: MiddlewareEdit, part_names: Collection[str]) -> None:
        self._entry = entry
        self.target = entry.replace or entry.before or entry.after or entry.remove
        if entry.remove:
            return
        self._use: Callable[..., Any] = load_middleware(entry)
        if not callable(self._use):
            raise InputError(f"The middleware {entry.use!r} is not a function or a class.")
        signature, known = inspect.signature(self._use), [*part_names, *entry.args]
        named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        takes_context = named and named[0].name not in known and named[0].default is named[0].empty
        self._is_step = bool(takes_context) and not inspect.isclass(self._use)
        self._wanted = [p.name for p in named if p.name in part_names and p.name not in entry.args]
        try:
            signature.bind(*[None] * self._is_step, **dict.fromkeys(self._wanted), **entry.args)
        except TypeError as error:
            raise InputError(
                f"The middleware '{name_of(self._use)}' cannot be called: {error}. Besides the context and its `args`, "
                f"it can ask for: {', '.join(part_names)}."
            ) from error

    @property
    def name(self) -> str:
        """The step's name in the list, unless the code that makes it gives it another."""
        return "" if self._entry.remove else name_of(self._use)

    @property
    def makes_its_step(self) -> bool:
        """Whether `use` is a class or function that makes the step, and not the step itself."""
        return not (self._entry.remove or self._is_step)

    def possible_names(self) -> set[str]:
        """Where `use` makes the step: the words that it could name the step by."""
        if not self.makes_its_step:
            return set()
        return words_in_code(self._use) | {value for value in self._entry.args.values() if isinstance(value, str)}

    def apply(self, pipeline: Pipeline, parts: Mapping[str, Any]) -> None:
        self.put(pipeline, lambda: self.step(parts))

    def put(self, pipeline: Pipeline, make_step: Callable[[], Middleware]) -> None:
        """Make this edit to `pipeline`, with the step that `make_step` gives."""
        entry = self._entry
        if entry.remove:
            pipeline.remove(entry.remove)
        elif entry.replace:
            pipeline.replace(entry.replace, make_step())
        elif entry.before:
            pipeline.insert_before(entry.before, make_step())
        elif entry.after:
            pipeline.insert_after(entry.after, make_step())
        else:
            pipeline.append(make_step())

    def step(self, parts: Mapping[str, Any]) -> Middleware:
        """The middleware that this edit adds, given the run's parts by name."""
        arguments = {**{name: parts[name] for name in self._wanted}, **self._entry.args}
        if self._is_step:
            return functools.partial(self._use, **arguments) if arguments else self._use
        name = name_of(self._use)
        try:
            made = self._use(**arguments)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Making the middleware '{name}' failed: {describe(error)}{raised_at(error)}.") from error
        if not callable(made):
            raise InputError(
                f"'{name}' must take the context first, or return a middleware, but returned {made!r:.60}."
            )
        if inspect.isfunction(made) and "<locals>" in made.__qualname__ and made.__name__ == made.__code__.co_name:
            made.__name__ = name  # a closure's own name, often `step`, says little in a log
        return made


def prepare_edits(entries: Sequence[MiddlewareEdit], names: Collection[str], part_names: Collection[str]) -> list[Edit]:
    """Load the user's code, and check each edit's place against the steps that will be there. It needs no models."""
    edits = [Edit(entry, part_names) for entry in entries]
    pipeline = Pipeline(map(placeholder, names))
    unbuilt: set[str] = set()  # the words in the code of steps whose names are not known until they are made
    for edit in edits:
        try:
            edit.put(pipeline, functools.partial(placeholder, edit.name))
        except InputError:
            if not any(len(word) > 2 and word in str(edit.target) for word in unbuilt):
                raise
            pipeline.append(placeholder(edit.name))
        unbuilt |= edit.possible_names()
    return edits


def placeholder(name: str) -> Middleware:
    """A step that does nothing, and holds a place in the list for edits to name."""
    return declare(name=name)(lambda ctx: None)
