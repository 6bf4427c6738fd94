from __future__ import annotations

from typing import Any

import httpx

from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.servers.backend import Ask, Dialect, Reply
from ding_rlhf.generation.servers.vocabulary import Vocabulary
from ding_rlhf.generation.servers.weights import Weights
from ding_rlhf.net.client import NoRouteError


class OpenAI(Dialect):
    """The completions of OpenAI's API and nothing more: text in, text out."""

    name = "An OpenAI-compatible server"
    route, models_route = "/completions", "/models"
    cannot_honour = ("top_k", "repetition_penalty", "min_new_tokens", "stop_ids")
    reads_ids = False

    @staticmethod
    def base_of(url: httpx.URL) -> httpx.URL:
        return url.copy_with(path=url.path.rstrip("/") or "/v1")

    async def connect(self, vocabulary: Vocabulary, weights: Weights | None, may_load: bool) -> None:
        try:
            await super().connect(vocabulary, weights, may_load)
        except NoRouteError:  # not every server lists its models
            if self.model is None:
                raise

    def _chosen(self, served: list[str]) -> str:
        """Some list only what they have fetched before, and load any model that a request names."""
        return self._named or super()._chosen(served)

    def why_no_log_probs(self, params: SamplingParams) -> str | None:
        return "it gives only text"

    def body(self, ask: Ask) -> dict[str, Any]:
        """No `stop` is sent: the server would cut the string out, and not say that it had been there."""
        chat, prompt = self.vocabulary.chat, list(ask.prompt)
        added = len(chat.bos_ids) if prompt[: len(chat.bos_ids)] == chat.bos_ids else 0  # the server adds them again
        return {
            "model": self.model,
            "prompt": chat.decode(prompt[added:], specials=True),
            "max_tokens": ask.params.max_new_tokens,
            "temperature": ask.params.temperature,
            "top_p": ask.params.top_p,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "seed": ask.seed,
            "stream": ask.stream,
            **({"stream_options": {"include_usage": True}} if ask.stream else {}),
        }

    def read(self, event: Any, reply: Reply) -> None:
        if usage := event.get("usage"):
            reply.tokens = int(usage["completion_tokens"])
        if event["choices"]:
            (choice,) = event["choices"]
            reply.text += choice.get("text") or ""
            reply.finish(choice.get("finish_reason") or None)
