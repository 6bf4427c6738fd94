from __future__ import annotations

import asyncio
import json
import math
import time
from typing import Any

from ding_rlhf.errors import InputError
from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.servers.backend import Ask, Dialect, Reply
from ding_rlhf.generation.servers.vocabulary import Vocabulary
from ding_rlhf.generation.servers.weights import Weights
from ding_rlhf.net.client import NoServerError, RequestError

_POLL = 0.02  # seconds between looks at a model that is loading
_EMPTY_GRAMMAR = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


class LlamaCpp(Dialect):
    """For training, `llama-server --models-dir`. Each version is a model of its own, and a request names its version.

    The server gives no log-prob, and in a stream no id, for a token that ends inside a character. In a pushed GGUF the
    tokens' texts are `Vocabulary.tags`, so none does; but the server then sees no stop string, and we hang up instead.
    """

    name = "llama.cpp"
    route = "/completion"
    loads_gguf = True
    _trips_on_bytes = False

    async def connect(self, vocabulary: Vocabulary, weights: Weights | None, may_load: bool) -> None:
        if weights is None:
            return await super().connect(vocabulary, weights, may_load)
        self.vocabulary, self.takes_weights, self.model = vocabulary, True, weights.label
        if await self.call("/props", None, lambda reply: reply.get("role")) != "router":
            raise InputError(
                f"llama-server at {self.client.url} cannot be given weights. Start it without -m, and with "
                f"--models-dir {weights.path.parent}"
            )

    def why_no_log_probs(self, params: SamplingParams) -> str | None:
        if params.temperature in (0, 1) or params.is_pure:
            return None
        return "at a temperature other than 1 they are from after top_p, top_k, repetition_penalty and min_new_tokens"

    @property
    def may_keep_back(self) -> bool:
        return not self.takes_weights

    async def generate(self, ask: Ask) -> Reply:
        """Some builds parse every answer as a chat message, and fail on bytes that are not UTF-8."""
        try:
            return await super().generate(ask)
        except RequestError as error:
            if "Failed to parse input" not in str(error):
                raise
        self._trips_on_bytes = True
        return await super().generate(ask)

    def body(self, ask: Ask) -> dict[str, Any]:
        """It knows no least length, so an answer with one takes two requests, of which the first cannot stop."""
        params, stream = ask.params, ask.stream or self.takes_weights
        used = {"penalties": params.repetition_penalty != 1, "temperature": True, "top_k": params.top_k}
        return {
            "model": self.model,
            "prompt": list(ask.prompt),
            "n_predict": params.min_new_tokens or params.max_new_tokens,
            "logit_bias": [[token, False] for token in params.stop_ids if params.min_new_tokens],
            "samplers": [name for name, is_used in (used | {"top_p": params.top_p < 1}).items() if is_used],
            "temperature": params.temperature,
            "dynatemp_range": 0.0,
            "mirostat": 0,
            "top_p": params.top_p,
            "top_k": params.top_k,
            "repeat_penalty": params.repetition_penalty,
            "repeat_last_n": len(ask.prompt) + params.max_new_tokens,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "ignore_eos": False,
            "stop": [] if stream or params.min_new_tokens else list(params.stop_strings),
            "seed": ask.seed,
            "n_probs": int(ask.log_probs),
            "post_sampling_probs": params.temperature not in (0, 1),
            "return_tokens": True,
            "stream": stream,
            **({"chat_parser": _EMPTY_GRAMMAR} if self._trips_on_bytes else {}),
        }

    def read(self, event: Any, reply: Reply) -> None:
        reply.ids += event["tokens"]
        reply.text += event["content"]
        reply.tokens, reply.prompt_tokens = int(event["tokens_predicted"]), event["tokens_evaluated"]
        reply.label = self.model if self.takes_weights else None
        if len(reply.log_probs) < len(reply.ids):  # some builds repeat them all in a stream's last event
            for entry in event.get("completion_probabilities") or ():
                reply.log_probs.append(entry["logprob"] if "logprob" in entry else math.log(entry["prob"]))
        if event["stop"]:
            reply.label = reply.label and event["model"]
            reply.finish({"eos": "stop", "word": "stop", "limit": "length"}[event["stop_type"]])

    async def load(self, weights: Weights) -> None:
        """Reading the folder again also unloads the versions whose files have gone."""
        status = await self._status(weights, "/models?reload=1")
        if status["value"] == "unloaded":
            await self.call("/models/load", {"model": weights.label})
        deadline = time.monotonic() + self.client.timeout
        while (status := await self._status(weights, "/models"))["value"] == "loading":
            if time.monotonic() > deadline:
                raise NoServerError(f"{weights.path} was not loaded within {self.client.timeout:g} s", is_silence=True)
            await asyncio.sleep(_POLL)
        if status["value"] == "unloaded":
            raise RequestError(f"llama-server could not load {weights.path}; its log says why")

    async def _status(self, weights: Weights, route: str) -> dict[str, Any]:
        statuses = await self.call(route, None, lambda reply: {each["id"]: each["status"] for each in reply["data"]})
        if weights.label not in statuses:
            raise InputError(
                f"llama-server at {self.client.url} does not see {weights.path}. Its --models-dir must be that folder "
                "(sampler.weights), and its build must know /models?reload=1."
            )
        return dict(statuses[weights.label])
