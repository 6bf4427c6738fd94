"""What a middleware is, what it can declare about itself, and how a list of them is run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from time import perf_counter
from typing import Any, TypeVar

from ding_rlhf.errors import InputError
from ding_rlhf.framework.context import Context
from ding_rlhf.user_code import name_of

Middleware = Callable[[Any], Any]
"""One step of the loop: a callable that takes the context.

If it is a generator, it runs up to its one `yield` in list order, and the rest runs in reverse order. It may have:

- `reads` and `writes`: the names of the context's fields that it needs and sets, by which its place is checked;
- `state_dict()` and `load_state_dict(state)`, by which it is checkpointed;
- `attach(task)`, which `Task.use` calls, so that it can listen for events.

`declare` gives a function all of these.
"""

_F = TypeVar("_F", bound=Callable[..., Any])


def declare(
    *,
    reads: Iterable[str] = (),
    writes: Iterable[str] = (),
    name: str | None = None,
    state: dict[str, Any] | None = None,
    on: Mapping[str, Callable[..., Any]] | None = None,
) -> Callable[[_F], _F]:
    """Return a decorator that describes a middleware function to the task.

    Args:
        reads: The context's fields that it needs, so that a wrong order is refused before the run. A field of the
            batch is written like "train_data.advantages".
        writes: The fields that it sets.
        name: Its name in timings, checkpoints and edits of the list. The default is the function's.
        state: A dict that checkpoints save and restore in place.
        on: Listeners for the task's events, by event.
    """

    def attach(task: Any) -> None:
        for event, listener in (on or {}).items():
            task.on(event, listener)

    def mark(middleware: Any) -> Any:
        middleware.reads = (reads,) if isinstance(reads, str) else tuple(reads)
        middleware.writes = (writes,) if isinstance(writes, str) else tuple(writes)
        if name:
            middleware.__name__ = name
        if state is not None:
            middleware.state_dict, middleware.load_state_dict = state.copy, state.update
        if on:
            middleware.attach = attach
        return middleware

    return mark


def owner_of(middleware: Any, attribute: str) -> Any:
    """Return what has `attribute`: the middleware, or the object behind a decorator, partial or method. Else None."""
    while middleware is not None and not hasattr(middleware, attribute):
        if isinstance(middleware, functools.partial):
            middleware = middleware.func
        elif inspect.ismethod(middleware):
            middleware = middleware.__self__
        else:
            middleware = getattr(middleware, "__wrapped__", None)
    return middleware


def by_name(steps: Iterable[Middleware]) -> dict[str, Middleware]:
    """Return the steps by name, in order. The second of two with the same name is `name_2`."""
    named: dict[str, Middleware] = {}
    for step in steps:
        name = base = name_of(step)
        count = 1
        while name in named:
            count += 1
            name = f"{base}_{count}"
        named[name] = step
    return named


class Serial:
    """Several middleware, its `members`, that act as one."""

    __name__ = "serial"

    def __init__(self, steps: Iterable[Middleware]) -> None:
        self.members = list(steps)

    def __call__(self, ctx: Context) -> Iterator[None]:
        with _run_until_yield(by_name(self.members), ctx):
            yield


def flatten(steps: Iterable[Middleware]) -> Iterator[Middleware]:
    """Yield the steps, with each `Serial` replaced by its members."""
    for step in steps:
        group = owner_of(step, "members")
        if isinstance(group, Serial):
            yield from flatten(group.members)
        else:
            yield step


@contextmanager
def timed(name: str, timings: dict[str, float]) -> Iterator[None]:
    """Add the block's seconds to `timings[name]`, minus what nested steps record, so that no time counts twice."""
    began, counted_before = perf_counter(), sum(timings.values())
    yield
    inner = sum(timings.values()) - counted_before
    timings[name] = timings.get(name, 0.0) + max(perf_counter() - began - inner, 0.0)


@contextmanager
def _run_until_yield(steps: dict[str, Middleware], ctx: Context) -> Iterator[None]:
    """Run each step up to its `yield` on entry, and the rest of them, in reverse order, on exit."""
    with ExitStack() as waiting:
        for name, step in steps.items():
            with timed(name, ctx.timings):
                result = step(ctx)
                if isinstance(result, Generator) and _advance(result):
                    waiting.enter_context(_finish_on_exit(name, result, ctx))
            if inspect.iscoroutine(result):
                result.close()
                raise InputError(f"Middleware '{name}' is async. Middleware is a plain function or a generator.")
        yield


@contextmanager
def _finish_on_exit(name: str, generator: Generator[Any, None, Any], ctx: Context) -> Iterator[None]:
    """Run the rest of a step after the block, or throw the block's error into it."""
    try:
        yield
        with timed(name, ctx.timings):
            if _advance(generator):
                raise InputError(f"Middleware '{name}' yields twice. It may yield once.")
    except BaseException as error:
        with suppress(StopIteration):  # the step may replace the error, but not swallow it: the iteration has failed
            generator.throw(error)
            generator.close()
        raise


def run_steps(steps: dict[str, Middleware], ctx: Context) -> None:
    """Run named middleware to their ends: forward through the list, and then back through those that yielded."""
    with _run_until_yield(steps, ctx):
        pass


def run_once(middleware: Middleware, ctx: Context) -> None:
    """Run one middleware to its end outside the loop, such as a `task.serial(...)` on a scratch context."""
    run_steps(by_name([middleware]), ctx)


def _advance(generator: Generator[Any, None, Any]) -> bool:
    """Resume a generator, and return whether it yielded."""
    return next(generator, StopIteration) is not StopIteration
