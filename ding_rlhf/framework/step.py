"""One middleware: its name, what it declares, where its state lives, and how a list of them is called."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any, TypeVar

from ding_rlhf.errors import InputError
from ding_rlhf.framework.context import Context
from ding_rlhf.user_code import name_of

Middleware = Callable[[Any], Any]
_F = TypeVar("_F", bound=Callable[..., Any])


def declare(
    *,
    reads: Iterable[str] = (),
    writes: Iterable[str] = (),
    name: str | None = None,
    state: dict[str, Any] | None = None,
    on: Mapping[str, Callable[..., Any]] | None = None,
) -> Callable[[_F], _F]:
    """Describe a middleware function.

    `reads` and `writes` name the context fields that it needs and sets, so that a wrong order is refused before the
    run; a field of the batch is written like "train_data.advantages". `state` is a dict that checkpoints keep. `on`
    gives listeners for the task's events.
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
    """What has `attribute`: the middleware, or the object behind a decorator, partial or bound method; or None."""
    while middleware is not None and not hasattr(middleware, attribute):
        if isinstance(middleware, functools.partial):
            middleware = middleware.func
        else:
            middleware = (
                middleware.__self__ if inspect.ismethod(middleware) else getattr(middleware, "__wrapped__", None)
            )
    return middleware


def by_name(steps: Iterable[Middleware]) -> dict[str, Middleware]:
    """The second of two namesakes is `name_2`."""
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
    """Several middleware as one."""

    __name__ = "serial"

    def __init__(self, steps: Iterable[Middleware]) -> None:
        self.members = list(steps)

    def __call__(self, ctx: Context) -> Iterator[None]:
        with suspended(by_name(self.members), ctx):
            yield


def flatten(steps: Iterable[Middleware]) -> Iterator[Middleware]:
    for step in steps:
        group = owner_of(step, "members")
        if isinstance(group, Serial):
            yield from flatten(group.members)
        else:
            yield step


@contextmanager
def timed(name: str, timings: dict[str, float]) -> Iterator[None]:
    """Add the time spent inside to `timings[name]`, less what inner steps add meanwhile, so that the parts sum up."""
    began, counted = perf_counter(), sum(timings.values())
    yield
    inner = sum(timings.values()) - counted
    timings[name] = timings.get(name, 0.0) + max(perf_counter() - began - inner, 0.0)


@contextmanager
def suspended(steps: dict[str, Middleware], ctx: Context) -> Iterator[None]:
    """Run each step up to its `yield` on entry, and what is left of them, in reverse, on exit."""
    waiting: list[tuple[str, Generator[Any, None, Any]]] = []
    try:
        for name, step in steps.items():
            with timed(name, ctx.timings):
                result = step(ctx)
                if isinstance(result, Generator) and _advance(result):
                    waiting.append((name, result))
            if inspect.iscoroutine(result):
                result.close()
                raise InputError(f"Middleware '{name}' is async. Middleware is a plain function or a generator.")
        yield
        while waiting:
            name, generator = waiting[-1]
            with timed(name, ctx.timings):
                if _advance(generator):
                    raise InputError(f"Middleware '{name}' yields twice. It may yield once.")
            waiting.pop()
    except BaseException as error:
        _throw([generator for _, generator in waiting], error)
        raise


def run_once(middleware: Middleware, ctx: Context) -> None:
    """Run a middleware to its end outside the loop, for instance a `task.serial(...)` on a scratch context."""
    with suspended(by_name([middleware]), ctx):
        pass


def _advance(generator: Generator[Any, None, Any]) -> bool:
    try:
        next(generator)
    except StopIteration:
        return False
    return True


def _throw(waiting: list[Generator[Any, None, Any]], error: BaseException) -> None:
    # A generator may replace the error but not swallow it: half an iteration must never pass for a whole one.
    latest = error
    for generator in reversed(waiting):
        try:
            generator.throw(latest)
            generator.close()
        except StopIteration:
            pass
        except BaseException as raised:
            latest = raised
    if latest is not error:
        raise latest
