"""The fast path against the stock model, on this machine's device. Each check gives its figures and a verdict."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ding_rlhf.bench import random_models
from ding_rlhf.distributed.hardware import cast_parameters, default_device, has_cuda_graphs, has_flash_attention
from ding_rlhf.generation import LocalSampler
from ding_rlhf.generation.local.loops import decode_eagerly, decode_with_graphs
from ding_rlhf.generation.protocol import Request, SamplingParams
from ding_rlhf.model import LanguageVAC, Pair
from ding_rlhf.policy import LanguagePolicy
from ding_rlhf.policy.supervised import LikelihoodTerm
from ding_rlhf.policy.update import update


class Checks:
    def __init__(self, shape: str) -> None:
        self._shape, self._device, self._words = shape, default_device(), random_models.tokenizer(shape)
        self._stock, rng = random_models.model(shape, self._device), random.Random(0)

        def ids(count: int) -> list[int]:
            return [rng.randrange(3, len(self._words)) for _ in range(count)]

        self._prompts = [ids(length) for length in (300, 41, 1, 120)]
        self._pairs = [Pair(prompt, ids(length)) for prompt in self._prompts for length in (70, 1, 23)]

    def all(self) -> dict[str, Callable[[], dict[str, Any]]]:
        return {
            "fast path in use": self.parts_in_use,
            "gradient in fp32": lambda: self.gradient("fp32", 1e-3),
            "gradient in bf16": lambda: self.gradient("bf16", 0.1),
            "sampling with eager steps": lambda: self.sampling(decode_eagerly, torch.float32, 2e-3),
            "sampling with CUDA graphs": lambda: self.sampling(decode_with_graphs, torch.float32, 2e-3),
            "sampling with CUDA graphs in bf16": lambda: self.sampling(decode_with_graphs, torch.bfloat16, 0.25),
            "gradient when memory runs out": lambda: self.gradient("fp32", 1e-3, most_tokens=450),
        }

    def _policy(self, precision: Any) -> LanguagePolicy:
        actor = random_models.model(self._shape, self._device)
        return LanguagePolicy(LanguageVAC(actor, None, tokenizer=self._words, precision=precision), reference=False)

    def _stock_log_probs(self, prompt: Any, answer: Any) -> Tensor:
        logits = self._stock(torch.tensor([[*prompt, *answer]], device=self._device)).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(answer)), answer]

    def parts_in_use(self) -> dict[str, Any]:
        """A part that stepped aside leaves the results right, so only this check shows it."""
        sampler = LocalSampler(self._stock, self._words)
        used = {"packed": sampler.model.packed, **sampler.model.kernels._asdict()}
        used["graphs"] = sampler._loop is decode_with_graphs
        offered = True, True, has_flash_attention(self._device), has_cuda_graphs(self._device)
        return used | {"passed": tuple(used.values()) == offered}

    def gradient(self, precision: str, allowed: float, most_tokens: int | None = None) -> dict[str, Any]:
        policy, pairs, refusals = self._policy(precision), self._pairs, []

        def run_out(gradient: Tensor) -> None:
            if most_tokens and gradient.shape[1] > most_tokens:
                refusals.append(gradient.shape[1])
                if gradient.is_cuda:
                    gradient.new_empty(2**40)
                raise torch.OutOfMemoryError

        embedding = policy.model.actor.hf.get_input_embeddings()
        embedding.register_forward_hook(lambda _, inputs, output: output.register_hook(run_out) and None)
        every_token = torch.ones(sum(len(pair.answer) for pair in pairs), dtype=torch.bool)
        update(policy, LikelihoodTerm(pairs, every_token, weight=-1.0), step=False)
        self._stock.zero_grad()
        for pair in pairs:
            self._stock_log_probs(*pair).sum().backward()
        errors = [
            ((policy.engine.gradient(f"actor.hf.{name}") - weight.grad).norm() / weight.grad.norm()).item()
            for name, weight in self._stock.named_parameters()
            if weight.ndim > 1
        ]
        norm, worst = policy.step(), torch.tensor(errors).max().item()
        passed = worst < allowed and 0 < norm < torch.inf and bool(refusals) == bool(most_tokens)
        return {"worst_relative_error": worst, "token_budget": policy.micro_batcher.token_budget, "passed": passed}

    @torch.no_grad()
    def sampling(self, loop: Any, dtype: torch.dtype, allowed: float) -> dict[str, Any]:
        """Two turns, with answers that end at different times."""
        sampler, gaps, said = LocalSampler(random_models.model(self._shape, self._device), self._words), [], {}
        sampler._loop = loop
        cast_parameters(sampler.model, dtype)
        params = SamplingParams(max_new_tokens=24, stop_ids=range(3, len(self._words), 16))
        with sampler.multi_turn(params) as dialogues:
            for key, prompt in enumerate(self._prompts * 2):
                said |= dict.fromkeys(dialogues.begin(Request(prompt, 2, key)), prompt)
            answered = set()
            while dialogues.busy:
                for number, turn in dialogues.advance():
                    stock = self._stock_log_probs(said[number], turn.ids).cpu()
                    gaps.append((stock - torch.tensor(turn.log_probs)).abs().max())
                    if number in answered:
                        dialogues.end(number)
                    else:
                        answered.add(number)
                        said[number] = [*said[number], *turn.ids, *self._prompts[1]]
                        dialogues.reply(number, self._prompts[1])
        worst = torch.stack(gaps).max().item()
        return {"worst_log_prob_gap": worst, "passed": worst < allowed}
