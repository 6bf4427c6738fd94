"""What plays against the model in one episode: a user's `Env`, or the tools. Both run on the background loop."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
import typing
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ding_rlhf.data.layouts.prompts import PromptRow
from ding_rlhf.data.messages import Messages, check_prompt, describe_value
from ding_rlhf.data.tool_turns import answering
from ding_rlhf.envs.protocol import Env, Step
from ding_rlhf.errors import InputError, describe, user_error_class
from ding_rlhf.tools.calls import Fault, ToolCall, ToolResult
from ding_rlhf.tools.parsers import Parser, read_calls
from ding_rlhf.tools.threads import UserCodeError, UserCodeRunner
from ding_rlhf.tools.toolbox import Toolbox
from ding_rlhf.user_code import raised_at

_NO_TOOL_USE = dict.fromkeys(["tool_calls", "tool_faults", *(f"tool_faults/{f}" for f in typing.get_args(Fault))], 0)


class Episode(Protocol):
    async def reset(self, seed: int) -> str | Messages | None: ...

    async def step(self, action: str, is_last: bool) -> Step | None:
        """None if the env did not answer in time."""

    async def close(self) -> None: ...


class UserEpisode:
    """An env's plain methods all run on one thread, which some simulators and databases need."""

    def __init__(self, make: Callable[[], Env], row: PromptRow, timeout: float) -> None:
        self._make, self._row, self._timeout = make, row, timeout
        self._env: Any = None
        self._caller = UserCodeRunner()

    async def _call(self, what: str, function: Callable[[], Any]) -> Any:
        try:
            return await self._caller.call(function, self._timeout)
        except UserCodeError as error:
            kind = user_error_class(str(error))
            raise kind(f"The env's {what} failed on {self._row.origin}: {error}{error.place}.") from error
        except (TimeoutError, asyncio.CancelledError):  # its thread may be stuck, so `close` gets another
            self._caller.close()
            self._caller = UserCodeRunner()
            raise

    async def reset(self, seed: int) -> str | Messages | None:
        try:
            self._env = env = await self._call("constructor", self._make)
            if not callable(getattr(env, "step", None)):
                raise InputError(f"An env needs a method step(action), but {type(env).__name__} has none.")
            if not hasattr(env, "reset"):
                return None
            seeded = {"seed": seed} if "seed" in inspect.signature(env.reset).parameters else {}
            prompt = await self._call("reset", functools.partial(env.reset, copy.deepcopy(self._row.columns), **seeded))
        except TimeoutError:
            cause = f"took over {self._timeout:g} s (env.timeout) to begin"
            raise InputError(f"The env {cause} on {self._row.origin}.") from None
        return (
            None if prompt is None else check_prompt(prompt, f"The prompt from the env's reset on {self._row.origin}")
        )

    async def step(self, action: str, is_last: bool) -> Step | None:
        try:
            step = await self._call("step", lambda: self._env.step(action))
        except TimeoutError:
            return None
        if not isinstance(step, Step):
            raise InputError(f"The env's step must return a ding_rlhf.envs.Step, but returned {describe_value(step)}.")
        return step

    async def close(self) -> None:
        env, self._env = self._env, None
        try:
            if hasattr(env, "close"):
                await self._call("close", env.close)
        except TimeoutError:
            pass  # the episode is whole, and a stuck thread ends with the process
        finally:
            self._caller.close()


@dataclass(frozen=True)
class ToolEpisode:
    """Runs a turn's calls side by side. A turn without a call ends the episode."""

    toolbox: Toolbox
    parser: Parser
    inline: bool
    call_reward: Callable[[ToolCall, ToolResult], float] | None

    async def reset(self, seed: int) -> None:
        return None

    async def step(self, action: str, is_last: bool) -> Step:
        calls = read_calls(self.parser, action)
        if is_last or not calls:  # nobody would read the last turn's results
            return Step(reward=self._reward([], []), done=not calls, counts=_NO_TOOL_USE)
        results = await asyncio.gather(*map(self.toolbox.run, calls))
        faults = Counter(f"tool_faults/{result.fault}" for result in results if result.fault)
        counts = _NO_TOOL_USE | faults | {"tool_calls": len(calls), "tool_faults": faults.total()}
        turns = [
            answering(call.name, result.text.encode(errors="replace").decode(), n)
            for n, (call, result) in enumerate(zip(calls, results, strict=True))
        ]
        return Step(turns, self._reward(calls, results), counts=counts, inline=self.inline)

    def _reward(self, calls: list[ToolCall], results: list[ToolResult]) -> float | None:
        try:
            return None if self.call_reward is None else sum(map(float, map(self.call_reward, calls, results)))
        except Exception as error:
            raise InputError(f"env.call_reward failed: {describe(error)}{raised_at(error)}.") from error

    async def close(self) -> None:
        return None
