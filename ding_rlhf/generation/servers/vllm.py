"""The backend for vLLM: its completions API with token ids, and its development routes for loading weights."""

from typing import Any

from ding_rlhf.errors import InputError
from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.servers.backend import Backend, GenerateRequest, GenerateResponse, sampling_fields
from ding_rlhf.generation.servers.verification import ExpectedModel, WeightVersion
from ding_rlhf.net.client import NoRouteError, RequestError


class VLLM(Backend):
    """vLLM's server. To take weights, it must run with VLLM_SERVER_DEV_MODE=1."""

    name = "vLLM"
    generate_route = "/v1/completions"
    _has_processed_log_probs = False  # whether it runs with --logprobs-mode processed_logprobs
    _keeps_labels = True  # older versions lack the routes for a weight version

    async def connect(self, expected: ExpectedModel) -> None:
        await super().connect(expected)
        self._keeps_labels = True
        if expected.may_load:
            try:
                await self.call("/resume", {})  # a run that was killed during a push leaves the server paused
            except NoRouteError:
                advice = "Start it with VLLM_SERVER_DEV_MODE=1."
                raise InputError(f"vLLM at {self.client.url} cannot be given weights. {advice}") from None
        # No route reports the mode. But after top-k of 1, the only token left has a log-prob of 0.
        response = await self.probe(expected.vocabulary.probes[0], SamplingParams(1, top_k=1))
        self._has_processed_log_probs = response.log_probs == [0]

    def why_no_log_probs(self, params: SamplingParams) -> str | None:
        if not self._has_processed_log_probs and params.temperature not in (0, 1):
            return "they are from before temperature. Start vLLM with --logprobs-mode processed_logprobs"
        is_truncated = params.temperature and (params.top_p < 1 or params.top_k)
        if self._has_processed_log_probs and (is_truncated or params.repetition_penalty != 1 or params.min_new_tokens):
            return "with processed_logprobs they are from after top_p, top_k, repetition_penalty and min_new_tokens"
        return None

    def request_body(self, request: GenerateRequest) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt": list(request.prompt),
            "max_tokens": request.params.max_new_tokens,
            "min_tokens": request.params.min_new_tokens,
            **sampling_fields(request.params),
            "seed": request.seed,
            "logprobs": 0 if request.log_probs else None,
            "return_token_ids": True,
            "stream": request.stream,
        }

    def parse_event(self, event: Any, response: GenerateResponse) -> None:
        if not event["choices"]:  # a stream's closing usage event
            return
        (choice,) = event["choices"]
        response.ids += choice.get("token_ids") or []
        response.log_probs += (choice.get("logprobs") or {}).get("token_logprobs") or []
        response.text += choice["text"]
        if choice.get("prompt_token_ids") is not None:
            response.prompt_tokens = len(choice["prompt_token_ids"])
        response.finish(choice.get("finish_reason"))

    async def load_weights(self, weights: WeightVersion) -> None:
        await self.call("/pause", {})
        await self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights.path)}})
        if await self.call("/reset_prefix_cache", {}, lambda reply: (reply or {}).get("success")) is False:
            raise RequestError("vLLM could not drop the old weights' prefix cache", retryable=True)
        try:
            await self.call("/update_weight_version", {"new_version": weights.label})
        except NoRouteError:
            self._keeps_labels = False
        await self.call("/resume", {})

    async def weight_label(self) -> str | None:
        try:
            if self._keeps_labels:
                return str(await self.call("/weight_info", None, lambda reply: reply["weight_version"]))
        except NoRouteError:
            self._keeps_labels = False
        return None
