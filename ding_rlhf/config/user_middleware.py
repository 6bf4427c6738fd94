"""What a piece of a user's code mentions, found without running it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ding_rlhf.config.schema import MiddlewareEdit, RLConfig
from ding_rlhf.user_code import load_object


def words_in_code(function_or_class: Any) -> set[str]:
    """The names and string constants in it, in what it declares, and in the functions and classes that it refers to.

    It follows references within the user's own code, and to this package's middleware, but not into libraries.
    """
    words: set[str] = set()
    waiting, seen = [function_or_class], set()
    while waiting:
        found = waiting.pop()
        if found is None or id(found) in seen:
            continue
        seen.add(id(found))
        for declared in (getattr(found, "reads", ()), getattr(found, "writes", ())):
            words.update(declared if isinstance(declared, list | tuple) else ())
        if isinstance(name := getattr(found, "__name__", None), str):
            words.add(name)
        if isinstance(found, functools.partial):
            waiting.append(found.func)
        elif inspect.ismethod(found):
            waiting += [found.__func__, found.__self__]
        elif inspect.isfunction(found):
            own = set(_words_of(found.__code__))
            words |= own
            waiting += _referred_to(found, own)
        elif inspect.isclass(found):
            members = [member for base in found.__mro__[:-1] for member in vars(base).values()]
            words.update(member for member in members if isinstance(member, str))
            waiting += [member for member in members if inspect.isfunction(member) or isinstance(member, staticmethod)]
        elif isinstance(found, staticmethod):
            waiting.append(found.__func__)
        else:
            waiting.append(type(found))
    return words


def _words_of(code: CodeType) -> Iterator[str]:
    yield code.co_name
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_of(constant)
        else:
            items = constant if isinstance(constant, tuple) else [constant]
            yield from (item for item in items if isinstance(item, str))


def _referred_to(function: Any, words: set[str]) -> list[Any]:
    """The functions and classes that it names, directly or as attributes of a module, and those in its closure."""
    named = [function.__globals__[word] for word in words if word in function.__globals__]
    modules = [value for value in named if inspect.ismodule(value)]
    named += [vars(module)[word] for module in modules for word in words if word in vars(module)]
    named += inspect.getclosurevars(function).nonlocals.values()
    return [value for value in named if (inspect.isfunction(value) or inspect.isclass(value)) and _is_followed(value)]


def _is_followed(value: Any) -> bool:
    module = str(value.__module__)
    if module.startswith("ding_rlhf."):
        return module.startswith(("ding_rlhf.middleware.", "ding_rlhf.monitoring."))
    file = getattr(inspect.getmodule(value), "__file__", None) or ""
    return module.partition(".")[0] not in sys.stdlib_module_names and "site-packages" not in file


_CRITIC_WORDS = {
    "estimate_values",
    "compute_critic",
    "compute_actor_critic",
    "critic",
    "train_data.values",
    "train_data.returns",
}


def load_middleware(entry: MiddlewareEdit) -> Any:
    return load_object(entry.use) if isinstance(entry.use, str) else entry.use


def asks_for(entry: MiddlewareEdit, part_name: str) -> bool:
    """Whether the edit's middleware is given this part of the run."""
    use = load_middleware(entry)
    return callable(use) and part_name in inspect.signature(use).parameters and part_name not in entry.args


def uses_critic(cfg: RLConfig) -> bool:
    """Whether any step asks for values: GAE, or a user's middleware whose code does, or that declares that it does."""
    has_gae = cfg.learn.estimator == "gae" and all("gae_estimator" not in (e.replace, e.remove) for e in cfg.middleware)
    return has_gae or any(_CRITIC_WORDS & words_in_code(load_middleware(entry)) for entry in cfg.middleware)
