from __future__ import annotations

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ding_rlhf.errors import InputError, blaming
from ding_rlhf.http_client import HttpClient
from ding_rlhf.reward_model.arguments import answers_in
from ding_rlhf.reward_model.base import Figures, Reward, Scores, on_one_rank, without_failures
from ding_rlhf.reward_model.rubric import Rubric, VerdictError

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch
    from ding_rlhf.reward_model.local_judge import LocalJudge

VERDICT_TOKENS = 512
_ROUTE = "/chat/completions"


class Verdict(NamedTuple):
    text: str
    is_cut: bool
    was_reminded: bool = False


class JudgeReward(Reward):
    """A language model that scores each answer by a rubric, greedily. A failed verdict is None.

    With `url`, `model` is the name that this OpenAI-compatible server knows, `args` are further fields of the request,
    and `options` are those of `HttpClient`. Without, `model` is a hub id or folder, which loads on first use, and
    `options` are those of `LocalSampler`. `system_prompt` is the one that the answers were given under.
    """

    always_applies = True

    def __init__(
        self,
        model: str | os.PathLike[str],
        rubric: str,
        *,
        url: str | None = None,
        scale: tuple[float, float] = (0, 10),
        max_new_tokens: int = VERDICT_TOKENS,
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

        return LocalJudge(self._model, self._max_new_tokens, **self._options, **self._args)

    def _ask_here(self, questions: Sequence[str]) -> list[Figures | Exception]:
        return list(map(self._figures, self._local.verdicts(questions)))

    def _ask_server(self, questions: Sequence[str]) -> list[Figures | Exception]:
        assert self._client is not None
        fields = {"model": self._model, "temperature": 0, "max_tokens": self._max_new_tokens, **self._args}
        fields = {name: value for name, value in fields.items() if value is not None}
        bodies = [{**fields, "messages": [{"role": "user", "content": question}]} for question in questions]
        route = "" if self._client.url.path.rstrip("/").endswith(_ROUTE) else _ROUTE
        return list(map(self._figures, self._client.post_all(bodies, _verdict_in, route)))

    def _figures(self, verdict: Verdict | Exception) -> Figures | Exception:
        if isinstance(verdict, Exception):
            return verdict
        shown = self._client.redacted(verdict.text) if self._client else verdict.text
        if verdict.is_cut:  # its last score need not be its final one
            return VerdictError("the verdict was cut off. Raise the judge's max_new_tokens", shown)
        reminded = {} if self._client else {"reminded": float(verdict.was_reminded)}
        try:
            return Figures({"score": self._rubric.score(verdict.text), **reminded}, {"verdict": shown})
        except VerdictError as error:
            return VerdictError(f"{error} (it ends {shown[-120:]!r})", shown)


def _verdict_in(request: Any, reply: Any) -> Verdict:
    choice = reply["choices"][0]
    text = choice["message"].get("content") or ""  # null after a refusal, or if thinking took every token
    if not isinstance(text, str):
        raise TypeError
    return Verdict(text, choice.get("finish_reason") == "length")
