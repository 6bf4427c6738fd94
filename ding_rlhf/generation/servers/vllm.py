from __future__ import annotations

from typing import Any

from ding_rlhf.errors import InputError
from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.servers.backend import Ask, Dialect, Reply
from ding_rlhf.generation.servers.vocabulary import Vocabulary
from ding_rlhf.generation.servers.weights import Weights
from ding_rlhf.net.client import NoRouteError, RequestError


class VLLM(Dialect):
    name = "vLLM"
    route = "/v1/completions"
    _is_processed = False  # whether it runs with --logprobs-mode processed_logprobs
    _keeps_labels = True

    async def connect(self, vocabulary: Vocabulary, weights: Weights | None, may_load: bool) -> None:
        await super().connect(vocabulary, weights, may_load)
        self._keeps_labels = True
        if may_load:
            try:
                await self.call("/resume", {})  # a run that was killed in a push leaves it paused
            except NoRouteError:
                raise InputError(
                    f"vLLM at {self.client.url} cannot be given weights. Start it with VLLM_SERVER_DEV_MODE=1."
                ) from None
        # No route tells the mode. But after top-k, the only token left is certain.
        ask = Ask(vocabulary.probes[0], SamplingParams(1, top_k=1))
        self._is_processed = (await self.client.retried(self.generate, ask)).log_probs == [0]

    def why_no_log_probs(self, params: SamplingParams) -> str | None:
        if not self._is_processed and params.temperature not in (0, 1):
            return "they are from before temperature. Start vLLM with --logprobs-mode processed_logprobs"
        is_cut = params.temperature and (params.top_p < 1 or params.top_k)
        if self._is_processed and (is_cut or params.repetition_penalty != 1 or params.min_new_tokens):
            return "with processed_logprobs they are from after top_p, top_k, repetition_penalty and min_new_tokens"
        return None

    def body(self, ask: Ask) -> dict[str, Any]:
        params = ask.params
        return {
            "model": self.model,
            "prompt": list(ask.prompt),
            "max_tokens": params.max_new_tokens,
            "min_tokens": params.min_new_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k,
            "min_p": 0.0,
            "repetition_penalty": params.repetition_penalty,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "stop": list(params.stop_strings),
            "stop_token_ids": list(params.stop_ids),
            "seed": ask.seed,
            "logprobs": 0 if ask.log_probs else None,
            "return_token_ids": True,
            "stream": ask.stream,
        }

    def read(self, event: Any, reply: Reply) -> None:
        if not event["choices"]:  # a stream's closing count
            return
        (choice,) = event["choices"]
        reply.ids += choice.get("token_ids") or []
        reply.log_probs += (choice.get("logprobs") or {}).get("token_logprobs") or []
        reply.text += choice["text"]
        if choice.get("prompt_token_ids") is not None:
            reply.prompt_tokens = len(choice["prompt_token_ids"])
        reply.finish(choice.get("finish_reason"))

    async def load(self, weights: Weights) -> None:
        await self.call("/pause", {})
        await self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights.path)}})
        if await self.call("/reset_prefix_cache", {}, lambda reply: (reply or {}).get("success")) is False:
            raise RequestError("vLLM could not drop the old weights' prefix cache", retryable=True)
        try:
            await self.call("/update_weight_version", {"new_version": weights.label})
        except NoRouteError:
            self._keeps_labels = False
        await self.call("/resume", {})

    async def label(self) -> str | None:
        try:
            if self._keeps_labels:
                return str(await self.call("/weight_info", None, lambda reply: reply["weight_version"]))
        except NoRouteError:
            self._keeps_labels = False
        return None
