from __future__ import annotations

import inspect
import logging
import math
import pickle
import time
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from ding_rlhf.errors import InputError, user_error_class
from ding_rlhf.redaction import hide_secrets
from ding_rlhf.reward_model.arguments import Answer, Arguments, answers_in
from ding_rlhf.reward_model.base import (
    LARGEST_SCORE,
    Figures,
    Reward,
    Scores,
    ScoringError,
    on_one_rank,
    without_failures,
)
from ding_rlhf.reward_model.calls import CallError, HangError, Limit, Reply, TimedOut, call_all
from ding_rlhf.reward_model.deadline import exit_despite_threads
from ding_rlhf.reward_model.pool import WorkerPool
from ding_rlhf.user_code import load_object, name_of

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch

log = logging.getLogger(__name__)
HANG_SECONDS = 300.0  # with no `timeout`, a call that takes longer stops the run
HANG_SECONDS_PER_ANSWER = 10.0  # a function that takes the whole batch gets this for each answer, if that is more
_SLOW_SECONDS = 10
_Outcome = Figures | ScoringError | None


class FunctionReward(Reward):
    """A function, or "file.py:name", that asks for what it needs by parameter name.

    It returns a number, a dict of numbers with "score", or None for "does not apply". It runs in this process, or with
    `workers` in that many others. If it is async, up to `concurrency` calls run at a time.

    A call that passes `timeout` seconds is ended. Its answer scores `timeout_score`, or else the worst of the batch.
    With no `timeout`, a call that passes `HANG_SECONDS` stops the run.
    """

    def __init__(
        self,
        function: Callable[..., Any] | str,
        name: str | None = None,
        args: Mapping[str, Any] | None = None,
        *,
        concurrency: int = 64,
        workers: int | None = None,
        timeout: float | None = None,
        timeout_score: float | None = None,
        system_prompt: str | None = None,
    ) -> None:
        self.function = load_object(function) if isinstance(function, str) else function
        if not callable(self.function) or inspect.isclass(self.function):
            raise InputError(f"A reward must be a reward model, a function or a callable object, but is {function!r}.")
        if timeout_score is not None and not timeout:
            raise InputError("`timeout_score` goes with `timeout`.")
        self.name = name or name_of(self.function)
        self.made_of = (dict(args or {}), timeout_score)
        self.concurrency, self._timeout, self._timeout_score = concurrency, timeout, timeout_score
        self._arguments, self._system_prompt = Arguments(self.function, self.name, args or {}), system_prompt
        self._who = f"The reward function '{self.name}'"
        self._told: set[str] = set()
        try:
            self._pool = WorkerPool(function, workers) if workers else None
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(f"{self._who} cannot be sent to a worker: {error}.") from error

    def check_columns(self, columns: Collection[str], source: str) -> None:
        self._arguments.check_columns(columns, source)

    def score(self, batch: EpisodeBatch, is_eval: bool = False) -> Scores:
        from ding_rlhf.distributed import ranks  # late: a config is checked before torch is imported

        answers = answers_in(batch, is_eval, self._system_prompt)
        what = f"the reward function '{self.name}'"
        if self._arguments.batched:  # it may compare answers, so it sees them all, whatever the number of ranks
            outcomes = on_one_rank(lambda: self._score_all(answers), what) if answers else []
        else:
            outcomes = ranks.divide(answers, [1] * len(answers), self._score_each, what)
        return without_failures(outcomes, batch.origins, self._who)

    def _score_each(self, answers: list[Answer]) -> list[_Outcome]:
        calls, origins = [self._arguments.of_one(answer) for answer in answers], [answer.origin for answer in answers]
        replies = self._call(calls, origins, HANG_SECONDS)
        return [self._figures(result, origin) for (result, _), origin in zip(replies, origins, strict=True)]

    def _score_all(self, answers: list[Answer]) -> list[_Outcome]:
        place = f"the batch of {answers[0].origin}"
        hang_seconds = max(HANG_SECONDS, HANG_SECONDS_PER_ANSWER * len(answers))
        ((results, notes),) = self._call([self._arguments.of_all(answers)], [place], hang_seconds)
        results = results.tolist() if hasattr(results, "tolist") else results
        results = [results] * len(answers) if isinstance(results, TimedOut) else results
        if not isinstance(results, list | tuple) or len(results) != len(answers):
            raise InputError(
                f"The reward function '{self.name}' takes lists, so it must return a list of {len(answers)} scores, "
                f"but returned {results!r:.80}."
            )
        columns = {name: note if isinstance(note, list) else [note] * len(answers) for name, note in notes.items()}
        return [
            self._figures(
                result, answer.origin, {name: values[n] for name, values in columns.items() if n < len(values)}
            )
            for n, (result, answer) in enumerate(zip(results, answers, strict=True))
        ]

    def _call(self, calls: list[dict[str, Any]], places: list[str], hang_seconds: float) -> list[Reply]:
        limit = Limit(self._timeout or hang_seconds, stops_run=not self._timeout)
        began = time.monotonic()
        try:
            if self._pool is not None:
                return self._pool.map(calls, limit)
            replies = call_all(self.function, calls, places, self._who, limit, self.concurrency)
        except HangError as error:
            if self._pool is None:
                exit_despite_threads()
            raise InputError(
                f"{self._who} hangs: it has run for {limit.seconds:g} s on {places[error.index]}{error}. "
                "If it needs longer, or if such an answer should get the worst score, set its `timeout`."
            ) from None
        except CallError as error:
            kind = user_error_class(str(error))
            raise kind(f"{self._who} failed on {places[error.index]}: {error}.") from error.__cause__
        is_serial = len(calls) > 1 and not inspect.iscoroutinefunction(self.function)
        if is_serial and time.monotonic() - began > _SLOW_SECONDS:
            self._tell_once("is slow. Set `workers` on it to run its calls in parallel")
        return replies

    def _tell_once(self, remark: str) -> None:
        if remark not in self._told:
            self._told.add(remark)
            log.info("The reward function '%s' %s.", self.name, remark)

    def _figures(self, result: Any, origin: str, notes: Mapping[str, Any] | None = None) -> _Outcome:
        if isinstance(result, TimedOut):
            if self._timeout_score is None:
                return ScoringError(f"it timed out after {self._timeout:g} s{result.stuck_at}", "timeout")
            self._tell_once("has timed out, so `timeout_score` is given. Its 'timed_out' metric has the share")
            return Figures({"score": self._timeout_score, "timed_out": 1.0})
        given = result if isinstance(result, Mapping) else {"score": result}
        values = {str(key): value for key, value in {**(notes or {}), **given}.items() if value is not None}
        if "score" in given and given["score"] is None:
            values.pop("score", None)
            return self._split(values) if values else None
        score = _number(given.get("score"))
        if score is None or not abs(score) < LARGEST_SCORE:
            shown = "NaN" if score is not None and math.isnan(score) else f"{result!r:.80}"
            raise InputError(
                f"The reward function '{self.name}' returned {shown} for {origin}. It must return a finite number, "
                "a dict of numbers with 'score', or None."
            )
        return self._split(values if self._timeout_score is None else values | {"timed_out": 0.0})

    def _split(self, values: Mapping[str, Any]) -> Figures:
        """Numbers go to the metrics, and the rest to the notes."""
        numbers = {key: _number(value) for key, value in values.items()}
        texts = {key: hide_secrets(str(values[key])) for key, number in numbers.items() if number is None}
        for key in texts:
            self._tell_once(f"gives '{key}', which is no number and is not logged in the metrics")
        return Figures({key: number for key, number in numbers.items() if number is not None}, texts)


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
