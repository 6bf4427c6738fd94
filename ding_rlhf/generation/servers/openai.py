"""The backend for any server with OpenAI's `/v1/completions`."""

from typing import Any

import httpx

from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.servers.backend import Backend, GenerateRequest, GenerateResponse, openai_fields
from ding_rlhf.generation.servers.verification import ExpectedModel
from ding_rlhf.net.client import NoRouteError


class OpenAI(Backend):
    """Any server with OpenAI's completions API. It handles only text, so it can evaluate but cannot train."""

    name = "An OpenAI-compatible server"
    generate_route, models_route = "/completions", "/models"
    unsupported_params = ("top_k", "repetition_penalty", "min_new_tokens", "stop_ids")
    uses_token_ids = False

    def base_url(self, url: httpx.URL) -> httpx.URL:
        return url.copy_with(path=url.path.rstrip("/") or "/v1")

    async def connect(self, expected: ExpectedModel) -> None:
        try:
            await super().connect(expected)
        except NoRouteError:  # not every server lists its models
            if self.model is None:
                raise

    def choose_model(self, served: list[str]) -> str:
        """Trust a configured name: some servers list only what they have fetched, and load any model on request."""
        return self._configured_model or super().choose_model(served)

    def why_no_log_probs(self, params: SamplingParams) -> str | None:
        return "it gives only text"

    def request_body(self, request: GenerateRequest) -> dict[str, Any]:
        """Return the JSON to post. It has no `stop`, since the server would cut the string out and not say so."""
        chat, prompt = self.expected.vocabulary.chat, list(request.prompt)
        if prompt[: len(chat.bos_ids)] == chat.bos_ids:  # the server adds them again
            prompt = prompt[len(chat.bos_ids) :]
        return {
            "model": self.model,
            "prompt": chat.decode(prompt, specials=True),
            "max_tokens": request.params.max_new_tokens,
            **openai_fields(request.params),
            "seed": request.seed,
            "stream": request.stream,
            **({"stream_options": {"include_usage": True}} if request.stream else {}),
        }

    def parse_event(self, event: Any, response: GenerateResponse) -> None:
        if usage := event.get("usage"):
            response.tokens = int(usage["completion_tokens"])
        if event["choices"]:
            (choice,) = event["choices"]
            response.text += choice.get("text") or ""
            response.finish(choice.get("finish_reason") or None)
