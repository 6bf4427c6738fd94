"""What differs between kinds of server: the words of a request, the form of a reply, and how weights are loaded."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import httpx

from ding_rlhf.errors import InputError, suggestion
from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.servers.vocabulary import Vocabulary
from ding_rlhf.generation.servers.weights import Weights
from ding_rlhf.net.client import HttpClient, RequestError

log = logging.getLogger(__name__)
_LEAST_LOG_PROB, _MOST_LOG_PROB = -1000, 1e-3  # vLLM writes -9999 for a token that had no chance
_OVERRUN = 4  # tokens past the limit, in which a server may finish a character


@dataclass(frozen=True)
class Ask:
    """One request for one answer. `n` is never sent: some servers ignore it, and each answer has a seed of its own."""

    prompt: Sequence[int]
    params: SamplingParams  # with all the stop ids, the model's own too
    seed: int = 0
    log_probs: bool = True
    stream: bool = False
    has_ended: Callable[[list[int]], bool] = lambda ids: False  # by our rules, at the last of these


@dataclass
class Reply:
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    text: str = ""
    tokens: int | None = None  # the server's count, which is more than `ids` where it keeps some back
    prompt_tokens: int | None = None
    is_stopped: bool | None = None  # False if it ended at a limit, None if it has not ended
    label: str | None = None  # of the weights
    first_token: float | None = None  # by `time.perf_counter`

    @property
    def has_ids(self) -> bool:
        return bool(self.ids) and self.tokens in (None, len(self.ids))

    def finish(self, reason: str | None) -> None:
        if reason not in (None, "stop", "length"):
            raise RequestError(f"the server ended the answer with {reason!r:.40}", retryable=True)
        if reason is not None:
            self.is_stopped = reason == "stop"


class Dialect(ABC):
    """Speaks to one URL."""

    name: ClassVar[str]
    route: ClassVar[str]
    models_route: ClassVar[str] = "/v1/models"
    cannot_honour: ClassVar[tuple[str, ...]] = ()  # fields of SamplingParams
    reads_ids: ClassVar[bool] = True
    loads_gguf: ClassVar[bool] = False
    context_margin: ClassVar[int] = 0

    def __init__(self, client: HttpClient, model: str | None) -> None:
        self.client, self._named = client, model
        self.model = model

    @staticmethod
    def base_of(url: httpx.URL) -> httpx.URL:
        return url.copy_with(path=url.path.rstrip("/").removesuffix("/v1"))

    @abstractmethod
    def body(self, ask: Ask) -> dict[str, Any]:
        """With every field, since a server fills a gap from the model's generation config or its own taste."""

    @abstractmethod
    def read(self, event: Any, reply: Reply) -> None:
        """Add a whole response, or one event of a stream, to `reply`."""

    def why_no_log_probs(self, params: SamplingParams) -> str | None:
        """None if this server's log-probs then mean what those of a `Completion` do."""
        return None

    async def connect(self, vocabulary: Vocabulary, weights: Weights | None, may_load: bool) -> None:
        """Find out what later requests must know. It runs again after every fault."""
        self.vocabulary, self.takes_weights = vocabulary, weights is not None
        served = await self.call(self.models_route, None, lambda reply: [str(each["id"]) for each in reply["data"]])
        known, self.model = self.model, self._chosen(served)
        if weights is None and known != self.model and Path(vocabulary.name).name.lower() not in self.model.lower():
            log.warning(
                "The server at %s calls its model %r, which may be another than '%s'. If it is the right one, give "
                "that name as sampler.model.", self.client.url, self.model, vocabulary.name,
            )  # fmt: skip

    def _chosen(self, served: list[str]) -> str:
        where = f"The server at {self.client.url}"
        if not served:
            raise InputError(f"{where} serves no model, and is given none by this command. Start it with one.")
        if self._named is None and len(served) > 1:
            raise InputError(f"{where} serves several models: {', '.join(served):.300}. Name one in sampler.model.")
        if self._named is not None and self._named not in served:
            raise InputError(f"{where} serves another model than '{self._named}'. {suggestion(self._named, served)}")
        return self._named or served[0]

    async def load(self, weights: Weights) -> None:
        raise NotImplementedError

    async def label(self) -> str | None:
        """The label of the weights that the server holds now. None if it keeps no labels."""
        return (await self.top_token([0])).label

    async def call(self, path: str, body: Any = None, read: Callable[[Any], Any] = lambda reply: reply) -> Any:
        return await self.client.retried(self.client.send, path, body, read)

    async def top_token(self, prompt: Sequence[int]) -> Reply:
        return await self.client.retried(self.generate, Ask(prompt, SamplingParams(1, temperature=0)))

    async def spell(self, prompt: Sequence[int], count: int) -> Reply:
        """Some tokens, with the server's own text for them."""
        params = SamplingParams(count, stop_ids=self.vocabulary.stop_ids, min_new_tokens=count)
        return await self.client.retried(self.generate, Ask(prompt, params, log_probs=False))

    async def generate(self, ask: Ask) -> Reply:
        """One try."""
        reply = Reply()

        def read(event: Any) -> bool:
            known = len(reply.ids)
            self.read(event, reply)
            if reply.first_token is None and (reply.ids or reply.text or reply.is_stopped is not None):
                reply.first_token = time.perf_counter()
            if not all(type(token) is int and token >= 0 for token in reply.ids[known:]):
                raise TypeError
            # One token late, so that a server which stops by itself keeps its connection.
            if reply.is_stopped is None and reply.has_ids and len(reply.ids) > known > 0:
                reply.is_stopped = ask.has_ended(reply.ids[:known]) or None
                return bool(reply.is_stopped)
            return False

        body = self.body(ask)
        await (self.client.stream if body["stream"] else self.client.send)(self.route, body, read)
        if fault := self._fault(ask, reply):
            raise RequestError(fault, retryable=True)
        return reply

    def _fault(self, ask: Ask, reply: Reply) -> str | None:
        if reply.is_stopped is None:
            return "the answer was cut short"
        if not self.reads_ids:
            return _wrong_count(reply, ask.params.max_new_tokens)
        if reply.prompt_tokens not in (None, len(ask.prompt)):
            return f"the server read {reply.prompt_tokens!r:.20} tokens of a prompt of {len(ask.prompt)}"
        if not reply.has_ids and not self.may_keep_back:
            return "the reply lacks token ids"
        if max(reply.ids, default=0) >= self.vocabulary.embedded:
            return f"the reply holds the token id {max(reply.ids)}, so the server has another model"
        if not ask.log_probs or (len(reply.log_probs) < len(reply.ids) and self.may_keep_back):
            reply.log_probs = []
        elif len(reply.log_probs) != len(reply.ids):
            return f"the reply has {len(reply.log_probs)} log-probs for {len(reply.ids)} tokens"
        if wrong := [value for value in reply.log_probs if not _is_log_prob(value)]:
            return f"the reply gives {wrong[0]!r:.20} as a log-prob"
        return None

    @property
    def may_keep_back(self) -> bool:
        """Whether a sound reply may lack some tokens' ids or log-probs."""
        return False


def _wrong_count(reply: Reply, most: int) -> str | None:
    """Without ids, the server's count is all that a length and a throughput rest on."""
    if reply.tokens is not None and not 0 <= reply.tokens <= most + _OVERRUN:
        return f"the server counts {reply.tokens} tokens in an answer of at most {most}"
    if not (reply.is_stopped or reply.tokens or reply.text):
        return "the answer reached its limit without any token"
    return None


def _is_log_prob(value: Any) -> bool:
    return type(value) in (int, float) and _LEAST_LOG_PROB < value <= _MOST_LOG_PROB
