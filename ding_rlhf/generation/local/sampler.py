from __future__ import annotations

import copy
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.data.messages import check_prompt
from ding_rlhf.distributed.hardware import Precision, compute_dtype, default_device, tuning
from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.errors import InputError
from ding_rlhf.generation.local.backoff import RowLimit
from ding_rlhf.generation.local.engine import Decoder, decode_eagerly, decode_with_graphs
from ding_rlhf.generation.local.metered import MeteredDialogues, count_sampling
from ding_rlhf.generation.local.multi_turn import CachedDialogues, PlainDialogues
from ding_rlhf.generation.local.probe import choose_loop
from ding_rlhf.generation.local.watch import report_tokens
from ding_rlhf.generation.protocol import (
    Completion,
    MultiTurnSession,
    Request,
    Samples,
    SamplingParams,
    Watch,
    check_fits,
    check_ids,
)
from ding_rlhf.generation.sequence import SequenceState, StopConditions, sequences_for
from ding_rlhf.model.causal import CausalLM
from ding_rlhf.model.micro_batches import plan_micro_batches
from ding_rlhf.model.network import ComputePath
from ding_rlhf.model.pairs import Pair
from ding_rlhf.model.work import count, phase


class LocalSampler:
    """Samples in this process. `model` is a hub id, a folder, or a loaded model, which keeps its dtype and device."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        precision: Precision = "auto",
        device: str | torch.device | None = None,
        path: ComputePath = "auto",
        max_rows: int | None = None,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
    ) -> None:
        if not isinstance(model, CausalLM):
            where = torch.device(device or getattr(model, "device", None) or default_device())
            model = CausalLM.load(
                model, tokenizer, compute_dtype(precision, where), where, trust_remote_code, path=path, role="model"
            )
        self.model: CausalLM = model
        self.chat = ChatFormat(model.tokenizer, chat_template, chat_template_kwargs, system_prompt)
        self.context: int = model.context
        self._limit = RowLimit(max_rows or tuning(model.device).decode_rows)
        self._loop = choose_loop(model)

    def generate(
        self, prompts: Any, n: int = 1, seed: int = 0, *, watch: Watch | None = None, **params: Any
    ) -> Samples:
        """`n` answers to each prompt: text, token ids or messages. `params` are those of `SamplingParams`."""
        prompts = _listed(prompts)
        requests = [Request(self._encode(p, i), n, stable_key(seed, i)) for i, p in enumerate(prompts)]
        samples = Samples([], [], [], [], [])
        for prompt, request, group in zip(
            prompts, requests, self.complete(requests, SamplingParams(**params), watch), strict=True
        ):
            continued = request.prompt_ids if _is_ids(prompt) or self.chat.is_plain(prompt) else ()
            for completion in group:
                samples.prompt_ids.append(list(request.prompt_ids))
                samples.texts.append(completion.text(self.chat, continued))
                samples.ids.append(completion.ids)
                samples.log_probs.append(completion.log_probs)
                samples.finish_reasons.append(completion.finish_reason)
        return samples

    @torch.no_grad()
    def score(self, prompts: Any, answers: Any, temperature: float = 1.0) -> Samples:
        """The log-probs of one given answer, text or token ids, to each prompt."""
        prompts, answers = _listed(prompts), _listed(answers)
        if len(prompts) != len(answers):
            raise InputError(f"Each prompt needs one answer, but there are {len(prompts)} and {len(answers)}.")
        if not temperature > 0:
            raise InputError(f"temperature must be above 0 to score answers, but is {temperature}.")
        pairs = [self._pair(prompt, answer, i) for i, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))]
        log_probs: list[list[float]] = [[] for _ in pairs]
        for rows in plan_micro_batches(pairs, tuning(self.model.device).token_budget, self.model.packed):
            joined = self.model([pairs[row] for row in rows], temperature)[0].log_probs
            for row, part in zip(rows, joined.split([len(pairs[row].answer) for row in rows]), strict=True):
                log_probs[row] = part.tolist()
        return Samples(
            [list(pair.prompt) for pair in pairs],
            [
                a if isinstance(a, str) else self.chat.decode(p.answer, specials=True)
                for a, p in zip(answers, pairs, strict=True)
            ],
            [list(pair.answer) for pair in pairs],
            log_probs,
            ["stop" if pair.answer[-1] in self.model.stop_ids else "length" for pair in pairs],
        )

    @torch.no_grad()
    def complete(
        self, requests: Sequence[Request], params: SamplingParams, watch: Watch | None = None
    ) -> list[list[Completion]]:
        """`watch` is called with each token, as soon as the host has it."""
        rules = self._stop_rules(params)
        for number, request in enumerate(requests, 1):
            self._check_fits(request.prompt_ids, params.max_new_tokens, number)
        groups = [sequences_for(request, rules) for request in requests]
        if watch:
            report_tokens(groups, watch)
        with phase("sampling") as sampling:
            self._finish(groups, params)
        count(sampling, self.model.cost.of_prompts(request.prompt_ids for request in requests), self.model.hf)
        for draft in (draft for group in groups for draft in group):
            count_sampling(self.model, len(draft.prompt), len(draft.prompt) + len(draft.ids) - 1, len(draft.ids))
        return [[draft.completion() for draft in group] for group in groups]

    @contextmanager
    def multi_turn(self, params: SamplingParams) -> Iterator[MultiTurnSession]:
        rules, inner = self._stop_rules(params), None
        if self._loop in (decode_eagerly, decode_with_graphs):
            inner = CachedDialogues(
                lambda rows: Decoder(self.model, params, rows, self._loop is decode_with_graphs), self._limit, rules
            )
        yield MeteredDialogues(
            inner or PlainDialogues(lambda groups: self._finish(groups, params), rules),
            self.model,
            lambda prefix, number: self._check_fits(prefix, params.max_new_tokens, number),
        )

    def _finish(self, groups: Sequence[Sequence[SequenceState]], params: SamplingParams) -> None:
        def go_on(rows: int) -> None:
            unfinished = ([draft for draft in group if not draft.finish_reason] for group in groups)
            if left := list(filter(None, unfinished)):
                self._loop(self.model, left, params, rows)

        self._limit.surviving(go_on, sum(map(len, groups)))

    def _stop_rules(self, params: SamplingParams) -> StopConditions:
        check_ids(params.stop_ids, self.model.vocab_size, "stop_ids")
        ids = {token for token in (*self.model.stop_ids, *params.stop_ids) if 0 <= token < self.model.vocab_size}
        if params.min_new_tokens and len(ids) == self.model.vocab_size:
            raise InputError("min_new_tokens leaves no token to draw, because every token is a stop id.")
        return StopConditions(params.max_new_tokens, ids, params.stop_strings, self.chat, params.min_new_tokens)

    def on(self, model: CausalLM, graphs: bool = True) -> LocalSampler:
        """The same sampler on a twin of its model, without a second start-up check.

        Turn `graphs` off if another thread will use the device meanwhile, which would spoil their capture.
        """
        other = copy.copy(self)
        other.model = model
        if not graphs and self._loop is decode_with_graphs:
            other._loop = decode_eagerly
        return other

    def _encode(self, prompt: Any, index: int) -> list[int]:
        if _is_ids(prompt):
            return [int(token) for token in prompt]
        return self.chat.encode(check_prompt(prompt, f"Prompt {index + 1}"))

    def _pair(self, prompt: Any, answer: Any, index: int) -> Pair:
        ids = self._encode(prompt, index)
        if isinstance(answer, str):
            answer = self.chat.encode_answer(answer, after=prompt if self.chat.is_plain(prompt) else "")
        if not _is_ids(answer):
            raise InputError(f"Answer {index + 1} must be text or token ids, and not empty.")
        check_ids(answer, self.model.vocab_size, f"Answer {index + 1}")
        self._check_fits(ids, len(answer), index + 1)
        return Pair(ids, [int(token) for token in answer])

    def _check_fits(self, prompt: Sequence[int], answer: int, number: int) -> None:
        check_fits(prompt, answer, number, self.context, self.model.embedded)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(i, numbers.Integral) for i in value)


def _listed(values: Any) -> list[Any]:
    """A list of prompts or answers, given that or a single one."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or _is_ids(values):
        return [values]
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    return [values] if values and isinstance(values[0], Mapping) else values
