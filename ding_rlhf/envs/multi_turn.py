"""`MultiTurnEnv`: plays the model against a user's `Env`, whose code runs in the background under a timeout."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ding_rlhf import defaults
from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.data.layouts.sets import PromptRow
from ding_rlhf.data.messages import Messages, check_prompt, describe_value
from ding_rlhf.envs.episodes import EpisodeEnv
from ding_rlhf.envs.protocol import Env, Step
from ding_rlhf.errors import InputError
from ding_rlhf.processes.threads import UserCodeRunner


class MultiTurnEnv(EpisodeEnv):
    """Plays one episode of a user's `Env` for each row of `data`.

    Args:
        data: The rows, as for `ChatEnv`. The env's `reset` gets the whole row.
        env: The `Env`'s class, or any function without arguments that makes one.
        timeout: Seconds for each call of the env. A step that takes longer ends its episode, which then gets the worst
            score of its batch.
        **options: The arguments of `EpisodeEnv` and `ChatEnv`, such as `max_turns`.
    """

    rows_are_tasks = True

    def __init__(
        self, data: Any, env: Callable[[], Env], *, timeout: float = defaults.ENV_TIMEOUT, **options: Any
    ) -> None:
        if not callable(env):
            raise InputError("Each episode needs an env of its own, so pass the env's class and not an instance.")
        super().__init__(data, **options)
        self._make_env, self._timeout = env, timeout

    def _make_episode(self, row: PromptRow, chat: ChatFormat) -> _UserEpisode:
        return _UserEpisode(self._make_env, row, UserCodeRunner(self._timeout))


@dataclass(eq=False)
class _UserEpisode:
    """Adapts an `Env` to `Episode`. Its plain methods all run on one thread, as some simulators and databases need."""

    make_env: Callable[[], Env]
    row: PromptRow
    runner: UserCodeRunner
    _env: Any = None

    async def reset(self, seed: int) -> str | Messages | None:
        origin = self.row.origin
        try:
            self._env = env = await self._call("constructor", self.make_env)
            if not callable(getattr(env, "step", None)):
                raise InputError(f"An env needs a method step(action), but {type(env).__name__} has none.")
            if not hasattr(env, "reset"):
                return None
            row = copy.deepcopy(self.row.columns)
            options = {"seed": seed} if "seed" in inspect.signature(env.reset).parameters else {}
            prompt = await self._call("reset", lambda: env.reset(row, **options))
        except TimeoutError:
            limit = f"{self.runner.timeout:g} s (env.timeout)"
            raise InputError(f"The env took over {limit} to begin on {origin}.") from None
        return None if prompt is None else check_prompt(prompt, f"The prompt from the env's reset on {origin}")

    async def step(self, action: str, is_last: bool) -> Step:
        step = await self._call("step", lambda: self._env.step(action))
        if not isinstance(step, Step):
            raise InputError(f"The env's step must return a ding_rlhf.envs.Step, but returned {describe_value(step)}.")
        return step

    async def close(self) -> None:
        env, self._env = self._env, None
        with contextlib.closing(self.runner):
            if hasattr(env, "close"):
                await self._call("close", env.close)

    async def _call(self, name: str, function: Callable[[], Any]) -> Any:
        """Run the user's code, and name the method and the row in any error from it."""
        return await self.runner.call_or_stop_run(function, f"The env's {name} failed on {self.row.origin}")
