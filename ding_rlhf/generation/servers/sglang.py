from __future__ import annotations

from typing import Any

from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.servers.backend import Ask, Dialect, Reply
from ding_rlhf.generation.servers.weights import Weights
from ding_rlhf.net.client import RequestError


class SGLang(Dialect):
    name = "SGLang"
    route = "/generate"
    cannot_honour = ("repetition_penalty",)  # its own leaves the prompt's tokens out
    context_margin = 2  # its scheduler ends an answer that early

    def _chosen(self, served: list[str]) -> str:
        """`/generate` names no model, and loading weights may change the name that is listed."""
        return served[0] if served and self.takes_weights else super()._chosen(served)

    def why_no_log_probs(self, params: SamplingParams) -> str | None:
        return "they are from after min_new_tokens" if params.min_new_tokens else None

    def body(self, ask: Ask) -> dict[str, Any]:
        params = ask.params
        return {
            "input_ids": list(ask.prompt),
            "sampling_params": {
                "max_new_tokens": params.max_new_tokens,
                "min_new_tokens": params.min_new_tokens,
                "temperature": params.temperature,
                "top_p": params.top_p,
                "top_k": params.top_k or -1,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
                "frequency_penalty": 0.0,
                "presence_penalty": 0.0,
                "stop": list(params.stop_strings),
                "stop_token_ids": list(params.stop_ids),
                "no_stop_trim": True,
                "sampling_seed": ask.seed,
            },
            "return_logprob": ask.log_probs,
            "stream": ask.stream,
        }

    def read(self, event: Any, reply: Reply) -> None:
        info = event["meta_info"]
        reply.finish(info["finish_reason"] and info["finish_reason"]["type"])
        count = reply.tokens = int(info["completion_tokens"])
        # An event holds all ids so far or only the new ones, as the server was started.
        ids = event["output_ids"][-count:] if count else []
        reply.ids[count - len(ids) :] = ids
        if scored := info.get("output_token_logprobs"):
            if [token for _, token, *_ in scored] != reply.ids:
                raise RequestError("the reply's log-probs are of other tokens than its ids", retryable=True)
            reply.log_probs = [log_prob for log_prob, *_ in scored]
        reply.text, reply.prompt_tokens = event.get("text") or "", info["prompt_tokens"]
        reply.label = info.get("weight_version")

    async def load(self, weights: Weights) -> None:
        body = {"model_path": str(weights.path), "weight_version": weights.label, "abort_all_requests": True}
        if not await self.call("/update_weights_from_disk", body, lambda reply: reply["success"]):
            raise RequestError(f"SGLang could not load {weights.path}")
