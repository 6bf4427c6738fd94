"""The backend for llama.cpp's `llama-server`: its native `/completion` API, and its router mode for new weights."""

import asyncio
import json
import math
import time
from typing import Any

from ding_rlhf.errors import InputError
from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.servers.backend import Backend, GenerateRequest, GenerateResponse, openai_fields
from ding_rlhf.generation.servers.verification import ExpectedModel, WeightVersion
from ding_rlhf.net.client import NoServerError, RequestError

_POLL_INTERVAL = 0.02  # seconds between checks of a model that is loading
_EMPTY_GRAMMAR = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


class LlamaCpp(Backend):
    """llama.cpp's server. Training needs `--models-dir`, under which each version of the weights is a named model.

    The server gives no log-prob, and in a stream no id, for a token that ends inside a UTF-8 character. In a GGUF that
    we push, the tokens' texts are `Vocabulary.tags`, so no token does. The server then cannot see a stop string, so we
    stream the answer and hang up at one.
    """

    name = "llama.cpp"
    generate_route = "/completion"
    loads_gguf = True
    _needs_empty_grammar = False

    async def connect(self, expected: ExpectedModel) -> None:
        if expected.weights is None:
            return await super().connect(expected)
        self.expected, self.model = expected, expected.weights.label
        if await self.call("/props", None, lambda reply: reply.get("role")) != "router":
            raise InputError(
                f"llama-server at {self.client.url} cannot be given weights. Start it without -m, and with "
                f"--models-dir {expected.weights.path.parent}"
            )

    def why_no_log_probs(self, params: SamplingParams) -> str | None:
        if params.temperature in (0, 1) or params.is_pure:
            return None
        return "at a temperature other than 1 they are from after top_p, top_k, repetition_penalty and min_new_tokens"

    def may_omit_tokens(self) -> bool:
        return self.expected.weights is None

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        """Try a request, and again with an empty grammar if this build's chat parser has failed on invalid UTF-8."""
        try:
            return await super().generate(request)
        except RequestError as error:
            if "Failed to parse input" not in str(error):
                raise
        self._needs_empty_grammar = True
        return await super().generate(request)

    def request_body(self, request: GenerateRequest) -> dict[str, Any]:
        """Return the JSON to post. `min_new_tokens` takes a request of its own, which bans the stop tokens."""
        params, stream = request.params, request.stream or self.expected.weights is not None
        samplers = {"penalties": params.repetition_penalty != 1, "temperature": True}
        samplers |= {"top_k": params.top_k > 0, "top_p": params.top_p < 1}
        return {
            "model": self.model,
            "prompt": list(request.prompt),
            "n_predict": params.min_new_tokens or params.max_new_tokens,
            "logit_bias": [[token, False] for token in params.stop_ids if params.min_new_tokens],
            "samplers": [name for name, is_used in samplers.items() if is_used],
            **openai_fields(params),
            "dynatemp_range": 0.0,
            "mirostat": 0,
            "top_k": params.top_k,
            "repeat_penalty": params.repetition_penalty,
            "repeat_last_n": len(request.prompt) + params.max_new_tokens,
            "ignore_eos": False,
            "stop": [] if stream or params.min_new_tokens else list(params.stop_strings),
            "seed": request.seed,
            "n_probs": int(request.log_probs),
            "post_sampling_probs": params.temperature not in (0, 1),
            "return_tokens": True,
            "stream": stream,
            **({"chat_parser": _EMPTY_GRAMMAR} if self._needs_empty_grammar else {}),
        }

    def parse_event(self, event: Any, response: GenerateResponse) -> None:
        response.ids += event["tokens"]
        response.text += event["content"]
        response.tokens, response.prompt_tokens = int(event["tokens_predicted"]), event["tokens_evaluated"]
        if self.expected.weights is not None:  # only a stream's last event names the model
            response.label = event["model"] if event["stop"] else self.model
        if len(response.log_probs) < len(response.ids):  # some builds repeat them all in a stream's last event
            for entry in event.get("completion_probabilities") or ():
                response.log_probs.append(entry["logprob"] if "logprob" in entry else math.log(entry["prob"]))
        if event["stop"]:
            response.finish({"eos": "stop", "word": "stop", "limit": "length"}[event["stop_type"]])

    async def load_weights(self, weights: WeightVersion) -> None:
        # Rereading the folder also unloads the versions whose files have been deleted.
        if await self._status(weights, "/models?reload=1") == "unloaded":
            await self.call("/models/load", {"model": weights.label})
        deadline = time.monotonic() + self.client.timeout
        while (status := await self._status(weights, "/models")) == "loading":
            if time.monotonic() > deadline:
                raise NoServerError(f"{weights.path} was not loaded within {self.client.timeout:g} s", retryable=True)
            await asyncio.sleep(_POLL_INTERVAL)
        if status == "unloaded":
            raise RequestError(f"llama-server could not load {weights.path}; its log says why")

    async def _status(self, weights: WeightVersion, route: str) -> str:
        models = await self.call(route, None, lambda reply: {each["id"]: each["status"] for each in reply["data"]})
        if weights.label not in models:
            raise InputError(
                f"llama-server at {self.client.url} does not see {weights.path}. Its --models-dir must be that folder "
                "(sampler.weights), and its build must know /models?reload=1."
            )
        return str(models[weights.label]["value"])
