"""`MultiTurnEnv`: plays the model against a user's `Env`, whose code runs in the background under a timeout."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

from ding_rlhf import defaults
from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.data.layouts.sets import PromptRow
from ding_rlhf.data.messages import Messages, check_prompt, describe_value
from ding_rlhf.envs.episodes import EpisodeEnv
from ding_rlhf.envs.protocol import Env, Step
from ding_rlhf.errors import InputError, user_error_class
from ding_rlhf.processes.threads import UserCodeError, UserCodeRunner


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
        return _UserEpisode(self._make_env, row, self._timeout)


class _UserEpisode:
    """Adapts an `Env` to `Episode`. Its plain methods all run on one thread, as some simulators and databases need."""

    def __init__(self, make_env: Callable[[], Env], row: PromptRow, timeout: float) -> None:
        self._make_env, self._row, self._timeout = make_env, row, timeout
        self._env: Any = None
        self._runner = UserCodeRunner()

    async def reset(self, seed: int) -> str | Messages | None:
        origin = self._row.origin
        try:
            self._env = env = await self._call("constructor", self._make_env)
            if not callable(getattr(env, "step", None)):
                raise InputError(f"An env needs a method step(action), but {type(env).__name__} has none.")
            if not hasattr(env, "reset"):
                return None
            row = copy.deepcopy(self._row.columns)
            options = {"seed": seed} if "seed" in inspect.signature(env.reset).parameters else {}
            prompt = await self._call("reset", lambda: env.reset(row, **options))
        except TimeoutError:
            raise InputError(f"The env took over {self._timeout:g} s (env.timeout) to begin on {origin}.") from None
        return None if prompt is None else check_prompt(prompt, f"The prompt from the env's reset on {origin}")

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
            with contextlib.suppress(TimeoutError):  # the episode is complete, and a stuck thread ends with the process
                if hasattr(env, "close"):
                    await self._call("close", env.close)
        finally:
            self._runner.close()

    async def _call(self, name: str, function: Callable[[], Any]) -> Any:
        """Run the user's code, and name the method and the row in any error from it."""
        try:
            return await self._runner.call(function, self._timeout)
        except UserCodeError as error:
            error_class = user_error_class(str(error))
            raise error_class(f"The env's {name} failed on {self._row.origin}: {error}{error.place}.") from error
        except (TimeoutError, asyncio.CancelledError):  # its thread may be stuck, so `close` gets another
            self._runner.close()
            self._runner = UserCodeRunner()
            raise
