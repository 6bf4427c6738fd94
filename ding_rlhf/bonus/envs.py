"""The envs that a config describes. The user's code and files are checked at once, without torch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ding_rlhf.config.schema import EnvSection, RLConfig
from ding_rlhf.data import PromptSet
from ding_rlhf.errors import InputError, blaming
from ding_rlhf.tools import Toolbox
from ding_rlhf.tools.parsers import resolve_parser
from ding_rlhf.user_code import load_object

if TYPE_CHECKING:
    from ding_rlhf.envs import ChatEnv


class EnvFactory:
    """Makes a run's envs, which share one set of servers. `given` is an env that the user built."""

    def __init__(self, cfg: RLConfig, given: ChatEnv | None) -> None:
        if given is not None and cfg.env is not None:
            raise InputError("The config's `env` section cannot apply to an env that is already built. Drop one.")
        self._cfg, self._given = cfg, given
        self._parts = _load_parts(cfg.env) if cfg.env else {}

    def make(self, prompts: PromptSet, max_epochs: int | None = None) -> ChatEnv:
        from ding_rlhf.envs import ChatEnv, MultiTurnEnv, ToolEnv

        if self._given is not None:
            return self._given.with_prompts(prompts, max_epochs)
        cfg = self._cfg
        rules = cfg.data.model_dump(include={"shuffle", "max_prompt_tokens", "overlong"})
        rules |= {"seed": cfg.seed, "max_epochs": max_epochs}
        if cfg.env is None:
            return ChatEnv(prompts, **rules)
        rules |= cfg.env.model_dump(include={"max_turns", "max_observation_tokens", "concurrency"})
        return (ToolEnv if cfg.env.use is None else MultiTurnEnv)(prompts, **self._parts, **rules)


@contextlib.contextmanager
def open_env(env: ChatEnv, concurrency: int | None) -> Iterator[None]:
    if concurrency and hasattr(env, "concurrency"):
        env.concurrency = concurrency
    env.open()
    with contextlib.closing(env):
        yield


def _load_parts(section: EnvSection) -> dict[str, Any]:
    if section.use is not None:
        return {"env": _callable("env.use", section.use, **section.args), "timeout": section.timeout}
    for name, path in section.paths.items():
        if not os.path.exists(path):
            raise InputError(f"env.paths.{name}: {path} does not exist.")
    with blaming("env"):
        limits = section.model_dump(include={"timeout", "start_timeout"})
        toolbox = Toolbox(section.tools, section.mcp, variables=section.paths, **limits)
    with blaming("env.parser"):
        parser = resolve_parser(section.parser) or "auto"
    reward = section.call_reward and _callable("env.call_reward", section.call_reward, None, None)
    shown = section.model_dump(include={"describe_tools", "inline_results"})
    return {"tools": toolbox, "parser": parser, "call_reward": reward, **shown}


def _callable(key: str, given: Any, /, *positional: Any, **fixed: Any) -> Callable[..., Any]:
    """Loaded, with the `fixed` arguments in place, and known to take `positional` as well."""
    with blaming(key):
        found = load_object(given) if isinstance(given, str) else given
        if not callable(found):
            raise InputError(f"it must be a class or a function, but is {given!r:.80}.")
        try:
            with contextlib.suppress(ValueError):  # a class written in C may have no signature
                inspect.signature(found).bind(*positional, **fixed)
        except TypeError as error:
            raise InputError(
                f"it cannot be called with {'a call and its result' if positional else 'env.args'}: {error}."
            ) from error
    return functools.partial(found, **fixed)
