from __future__ import annotations

import asyncio
import inspect
import logging
import math
import pickle
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from ding_rlhf.errors import InputError, describe
from ding_rlhf.event_loop import run_in_background
from ding_rlhf.framework.step import name_of
from ding_rlhf.reward_model.arguments import Answer, Arguments, answers_in, call_with_notes
from ding_rlhf.reward_model.base import LARGEST_SCORE, Figures, Reward, Scores, on_one_rank
from ding_rlhf.reward_model.pool import TIMED_OUT, CallError, WorkerPool
from ding_rlhf.user_code import load_object, raised_at

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch

log = logging.getLogger(__name__)
DEFAULT_WORKERS = 8
_SLOW_SECONDS = 10


class FunctionReward(Reward):
    """A function, or "file.py:name", that asks for what it needs by parameter name.

    It returns a number, a dict of numbers with "score", or None for "does not apply". If it is async, up to
    `concurrency` calls run at a time. With `workers`, or a `timeout` on a plain function, the calls run in that many
    other processes. One that passes `timeout` seconds is ended, and scores `timeout_score`.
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
        self.name = name or name_of(self.function)
        self.concurrency, self._timeout, self._timeout_score = concurrency, timeout, timeout_score
        self._arguments, self._system_prompt = Arguments(self.function, self.name, args or {}), system_prompt
        self._told: set[str] = set()
        self._pool: WorkerPool | None = None
        if workers or (timeout and not inspect.iscoroutinefunction(self.function)):
            try:
                self._pool = WorkerPool(function, workers or DEFAULT_WORKERS, timeout)
            except (pickle.PicklingError, TypeError) as error:
                raise InputError(f"The reward function '{self.name}' cannot be sent to a worker: {error}.") from error

    def check_columns(self, columns: Collection[str], source: str) -> None:
        self._arguments.check_columns(columns, source)

    def score(self, batch: EpisodeBatch, is_eval: bool = False) -> Scores:
        from ding_rlhf.distributed import ranks  # late: a config is checked before torch is imported

        answers = answers_in(batch, is_eval, self._system_prompt)
        what = f"the reward function '{self.name}'"
        if self._arguments.batched:  # it may compare answers, so it sees them all, whatever the number of ranks
            return on_one_rank(lambda: self._score_all(answers), what) if answers else []
        return ranks.divide(answers, [1] * len(answers), self._score_each, what)

    def _score_each(self, answers: list[Answer]) -> Scores:
        replies = self._call([self._arguments.of_one(answer) for answer in answers], [a.origin for a in answers])
        return [self._figures(result, answer.origin) for (result, _), answer in zip(replies, answers, strict=True)]

    def _score_all(self, answers: list[Answer]) -> Scores:
        ((results, notes),) = self._call([self._arguments.of_all(answers)], [f"the batch of {answers[0].origin}"])
        results = results.tolist() if hasattr(results, "tolist") else results
        results = [results] * len(answers) if results is TIMED_OUT else results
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

    def _call(self, calls: list[dict[str, Any]], places: list[str]) -> list[tuple[Any, dict[str, Any]]]:
        """Each call's result, or TIMED_OUT, and its notes."""
        if self._pool is None:
            replies = self._call_here(calls, places)
        else:
            replies = [(reply, {}) if reply is TIMED_OUT else reply for reply in self._pool.map(calls)]
            if isinstance(replies[-1], CallError):
                raise InputError(
                    f"The reward function '{self.name}' failed on {places[len(replies) - 1]}: {replies[-1]}."
                )
        if late := [place for (result, _), place in zip(replies, places, strict=True) if result is TIMED_OUT]:
            log.warning("The reward function '%s' timed out %d times, first on %s.", self.name, len(late), late[0])
        return replies

    def _call_here(self, calls: list[dict[str, Any]], places: list[str]) -> list[tuple[Any, dict[str, Any]]]:
        replies, began = [], time.monotonic()
        for arguments, where in zip(calls, places, strict=True):
            try:
                replies.append(call_with_notes(self.function, arguments))
            except (Exception, SystemExit) as error:
                raise self._failure(error, where) from error
        if len(calls) > 1 and time.monotonic() - began > _SLOW_SECONDS:
            self._tell_once("is slow. Set `workers` on it to run its calls in parallel")
        results = [result for result, _ in replies]
        if any(map(inspect.isawaitable, results)):
            results = run_in_background(self._await_all(results, places))
        return [(result, notes) for result, (_, notes) in zip(results, replies, strict=True)]

    async def _await_all(self, results: list[Any], places: list[str]) -> list[Any]:
        gate = asyncio.Semaphore(self.concurrency)

        async def settle(result: Awaitable[Any] | Any, where: str) -> Any:
            deadline = None
            try:
                async with gate, asyncio.timeout(self._timeout) as deadline:
                    return await result if inspect.isawaitable(result) else result
            except (Exception, SystemExit) as error:
                if deadline is not None and deadline.expired():
                    return TIMED_OUT
                raise self._failure(error, where) from error

        tasks = [asyncio.ensure_future(settle(*call)) for call in zip(results, places, strict=True)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for result in filter(inspect.iscoroutine, results):
                result.close()

    def _failure(self, error: BaseException, where: str) -> InputError:
        return InputError(f"The reward function '{self.name}' failed on {where}: {describe(error)}{raised_at(error)}.")

    def _tell_once(self, remark: str) -> None:
        if remark not in self._told:
            self._told.add(remark)
            log.info("The reward function '%s' %s.", self.name, remark)

    def _figures(self, result: Any, origin: str, notes: Mapping[str, Any] | None = None) -> dict[str, float] | None:
        given = (
            result if isinstance(result, Mapping) else {"score": self._timeout_score if result is TIMED_OUT else result}
        )
        if "score" in given and given["score"] is None:
            if len(given) > 1:
                self._tell_once("gives other keys beside a score of None. It does not apply there, so none is logged")
            return None
        score = _number(given.get("score"))
        if score is None or not abs(score) < LARGEST_SCORE:
            shown = "NaN" if score is not None and math.isnan(score) else f"{result!r:.80}"
            raise InputError(
                f"The reward function '{self.name}' returned {shown} for {origin}. It must return a finite number, "
                "a dict of numbers with 'score', or None."
            )
        values = {str(key): value for key, value in {**(notes or {}), **given}.items() if value is not None}
        numbers = {key: _number(value) for key, value in values.items()}
        texts = {key: str(values[key]) for key, number in numbers.items() if number is None}
        for key in texts:
            self._tell_once(f"gives '{key}', which is no number and is not logged in the metrics")
        if self._timeout and self._timeout_score is not None:
            numbers["timed_out"] = float(result is TIMED_OUT)
        return Figures({key: number for key, number in numbers.items() if number is not None}, texts)


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
