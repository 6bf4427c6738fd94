"""What a reward function may ask for by parameter name."""

from __future__ import annotations

import copy
import inspect
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ding_rlhf.data.messages import Messages, as_messages
from ding_rlhf.errors import InputError, suggestion

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch


@dataclass(frozen=True)
class Answer:
    prompt: str | Messages
    response: str
    response_ids: list[int]
    finish_reason: str
    row: Mapping[str, Any]
    origin: str
    is_eval: bool
    policy_version: int
    system_prompt: str | None
    turns: Messages | None = None  # from an env of several turns

    @property
    def messages(self) -> Messages:
        return [*self.asked, *self.reply]

    @property
    def asked(self) -> Messages:
        asked = as_messages(self.prompt)
        is_given = self.system_prompt is not None and asked[0]["role"] != "system"
        return [*[{"role": "system", "content": self.system_prompt}] * is_given, *asked]

    @property
    def reply(self) -> Messages:
        return self.turns or [{"role": "assistant", "content": self.response}]


def answers_in(batch: EpisodeBatch, is_eval: bool, system_prompt: str | None) -> list[Answer]:
    fields = batch.prompts, batch.responses, batch.answer_ids(), batch.finish_reasons, batch.rows, batch.origins
    rest = [is_eval] * len(batch), batch.policy_versions.tolist(), [system_prompt] * len(batch)
    turns: Sequence[Messages | None] = batch.turns or [None for _ in batch.responses]
    return list(map(Answer, *fields, *rest, turns))


_OF_ANSWER: dict[str, Callable[[Answer], Any]] = {
    "prompt": lambda a: a.prompt,
    "response": lambda a: a.response,
    "messages": lambda a: a.messages,
    "response_ids": lambda a: a.response_ids,
    "finish_reason": lambda a: a.finish_reason,
    "solution_str": lambda a: a.response,  # verl
}
_OF_BATCH: dict[str, Callable[[Answer], Any]] = {  # TRL; asking for any of these makes a function batched
    "prompts": lambda a: a.prompt,
    "completions": lambda a: a.response if isinstance(a.prompt, str) else a.reply,
    "completion_ids": lambda a: a.response_ids,
}
_FLAGS = ("is_eval", "if_val")
_TRL_HOOKS = ("trainer_state", "log_metric", "log_extra")
_VERL_OPTIONAL: dict[str, Any] = {"data_source": None, "extra_info": {}}
MISSING: Any = object()


def row_value(row: Mapping[str, Any], name: str) -> Any:
    nested = row.get("reward_model")
    if name not in row and name == "ground_truth" and isinstance(nested, Mapping):
        return nested.get(name, MISSING)
    return row.get(name, MISSING)


def has_column(columns: Collection[str], name: str) -> bool:
    return name in columns or (name == "ground_truth" and "reward_model" in columns)


def call_with_notes(function: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The result, and what a TRL function logs: by name, one value for the batch or a list with one for each answer."""
    notes: dict[str, Any] = {}

    def log_metric(name: str, value: Any) -> None:
        notes[name] = value

    def log_extra(column: str, values: Sequence[Any]) -> None:
        notes[column] = list(values)

    hooks = {"log_metric": log_metric, "log_extra": log_extra}
    placeholders = [name for name in hooks if isinstance(arguments.get(name), types.SimpleNamespace)]
    return function(**arguments | {name: hooks[name] for name in placeholders}), notes


class Arguments:
    """Fills one function's parameters. `fixed` are the user's own constant arguments."""

    def __init__(self, function: Callable[..., Any], name: str, fixed: Mapping[str, Any]) -> None:
        try:
            signature = inspect.signature(function)
            signature.bind_partial(**fixed)
        except (TypeError, ValueError) as error:
            raise InputError(f"The reward function '{name}' cannot be called by parameter name: {error}.") from error
        parameters = signature.parameters.values()
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise InputError(f"The reward function '{name}' has positional-only parameters, but is called by name.")
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in fixed]
        self._function, self._fixed = name, dict(fixed)
        self._named = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_rest = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.batched = any(name in _OF_BATCH for name in self._named)
        self._built_in = {**_OF_ANSWER, **_OF_BATCH} if self.batched else _OF_ANSWER
        self._optional = _VERL_OPTIONAL if "solution_str" in self._named else {}

    def check_columns(self, columns: Collection[str], source: str) -> None:
        known = [*self._built_in, *_FLAGS, *_TRL_HOOKS * self.batched, *self._optional, *map(str, columns)]
        for name in self._required:
            if name not in known and not has_column(columns, name):
                raise InputError(
                    f"The reward function '{self._function}' asks for '{name}', which is not a column of {source}. "
                    f"{suggestion(name, known)}"
                )

    def of_one(self, answer: Answer) -> dict[str, Any]:
        values = {name: self._value(answer, name) for name in self._names([answer])}
        return {**self._fixed, **{name: value for name, value in values.items() if value is not MISSING}}

    def of_all(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """A list for each name, with None for a row that lacks a column which others have."""
        arguments = dict(self._fixed)
        for name in self._names(answers):
            if name in _TRL_HOOKS:  # `call_with_notes` puts the two loggers in
                arguments[name] = types.SimpleNamespace(global_step=answers[0].policy_version)
                continue
            values = [self._value(answer, name) for answer in answers]
            if name in _FLAGS:
                arguments[name] = values[0]
            elif name in self._required or any(value is not MISSING for value in values):
                arguments[name] = [None if value is MISSING else value for value in values]
        return arguments

    def _names(self, answers: Sequence[Answer]) -> list[str]:
        if not self._takes_rest:
            return self._named
        columns = [name for answer in answers for name in answer.row if isinstance(name, str)]
        usual = [*_OF_BATCH, *_TRL_HOOKS] if self.batched else ["prompt", "response", "messages"]
        return [name for name in dict.fromkeys([*self._named, *usual, "is_eval", *columns]) if name not in self._fixed]

    def _value(self, answer: Answer, name: str) -> Any:
        if name in _FLAGS:
            return answer.is_eval
        # To a batched function, `messages` or `response` is the data's column if it has one, as in TRL.
        from_data = name not in self._built_in or (self.batched and name not in _OF_BATCH and name in answer.row)
        value = row_value(answer.row, name) if from_data else self._built_in[name](answer)
        if value is MISSING and name in self._required and not self.batched:
            if name not in self._optional:
                raise InputError(f"{answer.origin}: there is no '{name}' for the reward function '{self._function}'.")
            value = self._optional[name]
        return value if value is MISSING else copy.deepcopy(value)  # a function may change what it is given
