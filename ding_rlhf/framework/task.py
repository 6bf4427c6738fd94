from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

from ding_rlhf.atomic_files import lock_folder
from ding_rlhf.errors import InputError
from ding_rlhf.framework.context import Context
from ding_rlhf.framework.order import check_order
from ding_rlhf.framework.step import Middleware, Serial, by_name, flatten, owner_of, suspended, timed

log = logging.getLogger(__name__)
Listener = Callable[..., Any]
_BETWEEN_ITERATIONS = ("report", "checkpoint", "next")


class _Entry(NamedTuple):
    listener: Listener
    once: bool
    owner: Middleware | None  # the step that added it, whose time it counts as


class Task:
    """Passes a context through a list of middleware, again and again.

    `run` emits these events, each with the context:

    - "restore", then "start", before the first iteration;
    - "next" before each iteration, still with the context of the one before;
    - "report", then "checkpoint", when an iteration is whole; "report" also before iteration 1;
    - "finish" after the last iteration, and "exit" however the run ends.

    `CkptSaver` emits two more: "made_of" with a dict for the run's parts, and "new_scale" after a change of reward.

    A middleware with an `attach(task)` method is given the task by `use`, so that it can listen.
    """

    def __init__(self) -> None:
        self.ctx = Context()
        self._clear()

    def _clear(self) -> None:
        self.resuming = False  # whether this run takes over the files of an earlier one
        self.resume_advice = "To go on, run the same list again, with resume=True in its CkptSaver."
        self._held = ExitStack()
        self._locked: set[Path] = set()
        self._entered = False
        self._steps: list[Middleware] = []
        self._wrappers: list[Callable[[Middleware], Middleware]] = []
        self._listeners: dict[str, list[_Entry]] = defaultdict(list)
        self._attaching: Middleware | None = None
        self._listening: dict[str, float] = {}  # seconds by middleware, in events since the last iteration's steps

    def start(self, ctx: Context | None = None) -> Self:
        if self._entered:
            raise InputError("This task has already started. For a second loop at the same time, make a new Task().")
        self.ctx = Context() if ctx is None else ctx
        return self

    @property
    def is_idle(self) -> bool:
        return not (self._entered or self._steps or self._wrappers or any(self._listeners.values()))

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()
        self._clear()

    def hold(self, manager: AbstractContextManager[Any]) -> None:
        """Enter `manager` now, and leave it after the "exit" event, with any error that ended the run."""
        self._held.enter_context(manager)

    def lock(self, folder: Path) -> None:
        """Keep other processes and tasks out of `folder` until the run ends."""
        if (real := folder.resolve()) not in self._locked:
            self.hold(lock_folder(folder))
            self._locked.add(real)
            self._held.callback(self._locked.remove, real)

    def use(self, middleware: Middleware) -> Self:
        if not callable(middleware):
            raise InputError(f"Middleware must be callable with the context, but got {middleware!r}.")
        self._steps.append(middleware)
        for step in flatten([middleware]):
            if (listener := owner_of(step, "attach")) is not None:
                self._attaching = step
                try:
                    listener.attach(self)
                finally:
                    self._attaching = None
        return self

    def use_wrapper(self, wrapper: Callable[[Middleware], Middleware]) -> Self:
        """Decorate every middleware in the list, whether it was added before or after this call."""
        self._wrappers.append(wrapper)
        return self

    def serial(self, *middleware: Middleware) -> Middleware:
        return Serial(middleware)

    @property
    def finish(self) -> bool:
        """Set it to stop once the running iteration is whole."""
        return self.ctx.is_last

    @finish.setter
    def finish(self, value: bool) -> None:
        self.ctx.is_last = value

    def run(self, max_step: int | None = None) -> None:
        """Run `max_step` iterations, or until `finish`. Iterations restored from a checkpoint count as run."""
        check_order(by_name(flatten(self._steps)), self.ctx.kept())
        steps = by_name(self._steps)
        for wrapper in self._wrappers:
            steps = {name: wrapper(step) for name, step in steps.items()}
        last = None if max_step is None else self.ctx.total_step + max_step
        with self._held:
            try:
                self._begin(last)
                while steps and not self.finish:
                    self.emit("next", self.ctx)
                    self._iterate(steps, last)
                self.emit("finish", self.ctx)
            finally:
                self.emit("exit", self.ctx)

    def _begin(self, last: int | None) -> None:
        ctx = self.ctx
        ctx.metrics, ctx.timings = {}, {}
        self.emit("restore", ctx)
        ctx.iteration, ctx.last_iteration = ctx.total_step, last
        ctx.is_last = last is not None and ctx.total_step >= last
        self.emit("start", ctx)
        if ctx.iteration == 0:
            self.emit("report", ctx)
        self._listening = {}  # that was start-up, and no iteration's time

    def _iterate(self, steps: dict[str, Middleware], last: int | None) -> None:
        # The context that the user gave serves the first iteration, so that fields set on it are seen.
        if self.ctx.total_step > 0:
            self.ctx = self.ctx.renew()
        ctx = self.ctx
        ctx.iteration, ctx.last_iteration, ctx.metrics = ctx.total_step + 1, last, {}
        ctx.is_last = ctx.iteration == last
        # An iteration's saving and logging come after its metrics are written, so they count toward the next one.
        ctx.timings, self._listening = dict.fromkeys(steps, 0.0) | self._listening, {}
        with suspended(steps, ctx):
            pass
        ctx.total_step += 1
        self.emit("report", ctx)
        self.emit("checkpoint", ctx)

    def on(self, event: str, listener: Listener) -> None:
        self._listeners[event].append(_Entry(listener, False, self._attaching))

    def once(self, event: str, listener: Listener) -> None:
        self._listeners[event].append(_Entry(listener, True, self._attaching))

    def off(self, event: str, listener: Listener | None = None) -> None:
        """Remove one listener of the event, or all of them."""
        self._listeners[event] = [e for e in self._listeners[event] if listener not in (None, e.listener)]

    def emit(self, event: str, *args: Any, **kwargs: Any) -> None:
        """Call the listeners in the order they were added. Their errors reach the caller."""
        names = {id(step): name for name, step in by_name(flatten(self._steps)).items()}
        for entry in list(self._listeners[event]):
            if entry not in self._listeners[event]:  # an earlier listener removed it
                continue
            if entry.once:
                self._listeners[event].remove(entry)
            # An event that a step emits itself is part of that step's time already.
            timings = self._listening if event in _BETWEEN_ITERATIONS else {}
            with timed(names.get(id(entry.owner), "listeners"), timings):
                entry.listener(*args, **kwargs)

    def _stateful(self) -> dict[str, Any]:
        owners = {name: owner_of(step, "state_dict") for name, step in by_name(flatten(self._steps)).items()}
        for name, owner in owners.items():
            if owner is not None and not hasattr(owner, "load_state_dict"):
                raise InputError(f"Middleware '{name}' has state_dict but no load_state_dict, so it cannot resume.")
        return {name: owner for name, owner in owners.items() if owner is not None}

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """The kept fields of the context, and the state of each middleware that has any."""
        return {"ctx": self.ctx.kept(), "middleware": {n: m.state_dict() for n, m in self._stateful().items()}}

    def load_state_dict(self, state: dict[str, dict[str, Any]]) -> None:
        vars(self.ctx).update(state["ctx"])
        self.ctx.keep(*state["ctx"])
        stateful, saved = self._stateful(), state["middleware"]
        for name in sorted(saved.keys() - stateful.keys()):
            log.warning("The checkpoint holds state for middleware '%s', which is no longer in the list.", name)
        for name, middleware in stateful.items():
            if name in saved:
                middleware.load_state_dict(saved[name])
            else:
                log.warning("The checkpoint holds no state for middleware '%s', which starts afresh.", name)


task = Task()
