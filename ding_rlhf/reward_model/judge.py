from __future__ import annotations

import functools
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ding_rlhf.errors import InputError, blaming
from ding_rlhf.net.client import HttpClient, RequestError
from ding_rlhf.redaction import hide_secrets
from ding_rlhf.reward_model.arguments import answers_in
from ding_rlhf.reward_model.base import (
    FailureKind,
    Figures,
    ModelName,
    Reward,
    Scores,
    ScoringError,
    on_one_rank,
    without_failures,
)
from ding_rlhf.reward_model.rubric import Rubric, VerdictError
from ding_rlhf.reward_model.served import scoring_error

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch
    from ding_rlhf.reward_model.local_judge import LocalJudge

log = logging.getLogger(__name__)
VERDICT_TOKENS = 512
REASONING_TOKENS = 16_384  # reasoning counts toward the limit. Some of OpenAI's models take no higher one
_ROUTE = "/chat/completions"
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_WHOLE = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")  # the finish reasons of a verdict that is complete
_UNSUPPORTED = re.compile(r"Unsupported (?:parameter|value): \W*(max_tokens|temperature)\b")  # as OpenAI words it


class Verdict(NamedTuple):
    text: str
    is_cut: bool
    was_reminded: bool = False
    has_reasoned: bool = False
    failure: ScoringError | None = None  # the server refused, or broke the verdict off


class JudgeReward(Reward):
    """A language model that scores each answer by a rubric, greedily. A failed verdict is None.

    With `url`, `model` is the name that this OpenAI-compatible server knows, `args` are further fields of the request,
    and `options` are those of `HttpClient`. Without, `model` is a hub id or folder, which loads on first use, and
    `options` are those of `LocalSampler`. `system_prompt` is the one that the answers were given under.

    A verdict has `max_new_tokens`: by default `VERDICT_TOKENS`, or more once a served model turns out to reason.
    """

    always_applies = True

    def __init__(
        self,
        model: str | os.PathLike[str],
        rubric: str,
        *,
        url: str | None = None,
        scale: tuple[float, float] = (0, 10),
        max_new_tokens: int | None = None,
        args: Mapping[str, Any] | None = None,
        name: str = "judge",
        system_prompt: str | None = None,
        **options: Any,
    ) -> None:
        self.name, self._model, self._rubric = name, os.fspath(model), Rubric(rubric, scale)
        self._max_new_tokens, self._args, self._system_prompt = max_new_tokens, dict(args or {}), system_prompt
        self._client, self._options = HttpClient(url, **options) if url else None, options
        if not url and self._args.keys() - {"chat_template_kwargs"}:
            raise InputError("A judge without a `url` takes only `chat_template_kwargs` in its `args`.")
        if taken := self._args.keys() & {"messages", "stream"}:
            raise InputError(f"A judge's `args` cannot set `{taken.pop()}`.")
        if max_new_tokens and any(self._args.get(name) for name in _LIMIT_FIELDS):
            raise InputError("A judge's `max_new_tokens` and a limit in its `args` cannot both apply. Drop one.")
        self.made_of = (self._model if url else ModelName(self._model), rubric, tuple(scale), max_new_tokens)
        self._usual_fields: dict[str, Any] = {"temperature": 0}  # `_adapt` changes them; the user's `args` go on top
        if not self._args.get("max_completion_tokens"):
            self._usual_fields["max_tokens"] = max_new_tokens or VERDICT_TOKENS

    def check_columns(self, columns: Collection[str], source: str) -> None:
        self._rubric.check_columns(columns, source)

    def score(self, batch: EpisodeBatch, is_eval: bool = False) -> Scores:
        questions = [self._rubric.question(answer) for answer in answers_in(batch, is_eval, self._system_prompt)]
        distinct = list(dict.fromkeys(questions))  # equal answers to a prompt cost one verdict, and score the same
        with blaming(who := f"The judge '{self.name}'"):
            results = on_one_rank(lambda: self._ask_server(distinct), who) if self._client else self._ask_here(distinct)
        by_question = dict(zip(distinct, results, strict=True))
        return without_failures([by_question[question] for question in questions], batch.origins, who)

    @functools.cached_property
    def _local(self) -> LocalJudge:
        from ding_rlhf.reward_model.local_judge import LocalJudge

        return LocalJudge(self._model, self._max_new_tokens or VERDICT_TOKENS, **self._options, **self._args)

    def _ask_here(self, questions: Sequence[str]) -> list[Figures | ScoringError]:
        return list(map(self._figures, self._local.verdicts(questions)))

    def _ask_server(self, questions: Sequence[str]) -> list[Figures | ScoringError]:
        verdicts = dict(zip(questions, self._post(questions), strict=True))
        while self._adapt(list(verdicts.values())):
            again = [key for key, verdict in verdicts.items() if isinstance(verdict, RequestError) or verdict.is_cut]
            verdicts.update(zip(again, self._post(again), strict=True))
        return [
            scoring_error(verdict) if isinstance(verdict, RequestError) else self._figures(verdict)
            for verdict in verdicts.values()
        ]

    def _post(self, questions: Sequence[str]) -> list[Verdict | RequestError]:
        assert self._client is not None
        fields = {"model": self._model, **self._usual_fields, **self._args}
        fields = {name: value for name, value in fields.items() if value is not None}
        bodies = [{**fields, "messages": [{"role": "user", "content": question}]} for question in questions]
        route = "" if self._client.url.path.rstrip("/").endswith(_ROUTE) else _ROUTE
        return self._client.post_all(bodies, _verdict_in, route)

    def _adapt(self, verdicts: Sequence[Verdict | RequestError]) -> bool:
        """Change a field that does not suit a reasoning model, if the verdicts show one. Return whether any changed.

        The replies decide, since a model's name does not tell: a proxy or a deployment may call it anything.
        """
        changeable = self._usual_fields.keys() - self._args.keys()
        errors = [str(verdict) for verdict in verdicts if isinstance(verdict, RequestError)]
        refused = {name for error in errors for name in _UNSUPPORTED.findall(error)} & changeable
        is_cut_reasoning = any(isinstance(found, Verdict) and found.is_cut and found.has_reasoned for found in verdicts)
        if "max_tokens" in refused:
            del self._usual_fields["max_tokens"]
            limit = self._usual_fields["max_completion_tokens"] = self._max_new_tokens or REASONING_TOKENS
            log.info("The judge '%s' refuses max_tokens, so it gets max_completion_tokens=%d.", self.name, limit)
        elif "temperature" in refused:
            del self._usual_fields["temperature"]
            log.info("The judge '%s' refuses temperature 0, so its verdicts are sampled.", self.name)
        elif is_cut_reasoning and "max_tokens" in changeable and self._max_new_tokens is None:
            del self._usual_fields["max_tokens"]  # any number might pass the server's context, and be refused
            log.info("The judge '%s' reasons for over %d tokens, so that limit is lifted.", self.name, VERDICT_TOKENS)
        else:
            return False
        return True

    def _figures(self, verdict: Verdict | ScoringError) -> Figures | ScoringError:
        if isinstance(verdict, ScoringError):
            return verdict
        shown = hide_secrets(verdict.text)
        notes = {"verdict": shown}
        if verdict.failure is not None:
            return VerdictError(hide_secrets(str(verdict.failure)), verdict.failure.kind, notes)
        if verdict.is_cut:  # its last score need not be its final one
            return VerdictError("the verdict was cut off. Raise the judge's max_new_tokens", "too_long", notes)
        reminded = {} if self._client else {"reminded": float(verdict.was_reminded)}
        try:
            return Figures({"score": self._rubric.score(verdict.text), **reminded}, notes)
        except VerdictError as error:
            return VerdictError(f"{error} (it ends {shown[-120:]!r})", notes=notes)


def _verdict_in(request: Any, reply: Any) -> Verdict:
    choice = reply["choices"][0]
    message, reason = choice["message"], (choice.get("finish_reason") or "stop").lower()
    text = message.get("content") or ""  # null after a refusal, or if reasoning took every token
    if not isinstance(text, str):
        raise TypeError
    failure = None
    if message.get("refusal"):
        failure = ScoringError(f"the judge refused: {message['refusal']!r}")
    elif reason not in (*_WHOLE, "length"):
        kind: FailureKind = "outage" if reason in ("abort", "error") else "refused"
        failure = ScoringError(f"the server ended the verdict with {reason!r}", kind)
    has_reasoned = not text or "<think>" in text or bool(message.get("reasoning") or message.get("reasoning_content"))
    return Verdict(text, reason == "length", has_reasoned=has_reasoned, failure=failure)
