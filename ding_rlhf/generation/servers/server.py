"""One URL: whether it may be asked now, and how it earns that, at the start and after any fault."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass

from ding_rlhf.errors import InputError
from ding_rlhf.generation.servers.backend import Ask, Dialect, Reply
from ding_rlhf.generation.servers.vocabulary import Vocabulary
from ding_rlhf.generation.servers.weights import (
    LABEL_PREFIX,
    Signature,
    Weights,
    distance,
    must_differ,
    resembles_other,
)
from ding_rlhf.net.client import RequestError
from ding_rlhf.redaction import hide_secrets

log = logging.getLogger(__name__)
_FRESH = 2.0  # seconds for which a look at the weights serves to send a request; its answer needs a later look
_LONGEST_REST = 5.0  # seconds between tries to take a server back
_SPELLED_TOKENS = 12


@dataclass(frozen=True, eq=False)
class Wanted:
    """What the servers must serve. Without `weights`, any model with this tokenizer will do."""

    vocabulary: Vocabulary
    weights: Weights | None = None
    may_load: bool = False  # of several ranks, only one does


class Server:
    """Lives on the pool's event loop. `changed` is set whenever it has been tried."""

    def __init__(self, dialect: Dialect, tolerance: float, changed: asyncio.Event) -> None:
        self.dialect, self._tolerance, self._changed = dialect, tolerance, changed
        self.url = str(dialect.client.url)
        self.in_flight = 0
        self.fault: RequestError | InputError | None = None
        self.failures = 0  # tries in a row to take it back
        self.was_ready, self.out_since = False, 0.0
        self._wanted: Wanted | None = None
        self._admitted: Wanted | None = None
        self._admission: asyncio.Task[None] | None = None
        self._troubled, self._looking = asyncio.Event(), asyncio.Lock()
        self._loads, self._looked_at = 0, 0.0
        self._original: Signature | None = None  # from before our first load
        self._loaded: tuple[Weights, Signature] | None = None
        self._last_change: tuple[Weights, Signature] | None = None

    @property
    def is_ready(self) -> bool:
        return self.fault is None and self._admitted is self._wanted

    def want(self, wanted: Wanted) -> None:
        self._wanted, self.failures, self.out_since = wanted, 0, time.monotonic()

    def set_aside(self, fault: RequestError | InputError) -> None:
        if self.fault is None:
            self.fault, self.out_since = fault, time.monotonic()
            self._troubled.set()

    async def keep(self) -> None:
        """Runs for as long as a batch does. It also looks at an idle server, which other ranks may be waiting for."""
        while True:
            if self.is_ready:
                self._troubled.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._troubled.wait(), _FRESH)
                try:
                    await self._confirm(time.monotonic() - _FRESH if self.is_ready else 0.0)
                except (RequestError, InputError) as fault:
                    self.set_aside(fault)
                continue
            if self._admission is None or self._admission.done():
                await asyncio.sleep(self.failures and min(self.dialect.client.backoff(self.failures), _LONGEST_REST))
                self._admission = asyncio.create_task(self._try_to_admit())
            await asyncio.shield(self._admission)  # a slow load may outlast many batches

    async def generate(self, ask: Ask) -> Reply:
        """One try. The reply is from the wanted weights: it says so, or the server still held them afterwards."""
        assert self._wanted is not None
        weights, loads = self._wanted.weights, self._loads
        await self._confirm(time.monotonic() - _FRESH)
        reply = await self.dialect.generate(ask)
        if weights is not None and reply.label is None:
            await self._confirm(time.monotonic())
        elif weights is not None and reply.label != weights.label:
            raise RequestError("the answer is from other weights than it was given", retryable=True)
        if loads != self._loads:
            raise RequestError("its weights had to be loaded again during the answer", retryable=True)
        return reply

    async def _confirm(self, since: float) -> None:
        """One look serves all who waited for it."""
        assert self._wanted is not None
        if self._wanted.weights is not None and self._looked_at < since:
            async with self._looking:
                if self._looked_at < since and not await self._holds(self._wanted.weights):
                    raise RequestError("it has lost the weights that it was given", retryable=True)

    async def _holds(self, weights: Weights) -> bool:
        began = time.monotonic()
        if (label := await self.dialect.label()) is not None:
            holds = label == weights.label
        else:
            right = self._loaded[1] if self._loaded else weights.signature
            found, others = await self._signature(), [*weights.earlier, *filter(None, [self._original])]
            holds = distance(found, right) <= self._tolerance and not resembles_other(found, right, others)
        self._looked_at = began if holds else 0.0
        return holds

    async def _signature(self) -> Signature:
        """One probe at a time, since a server's rounding depends on what shares a batch."""
        return tuple([(await self.dialect.top_token(probe)).log_probs[0] for probe in self.dialect.vocabulary.probes])

    async def _try_to_admit(self) -> None:
        wanted = self._wanted
        assert wanted is not None
        try:
            await self._admit(wanted)
        except (RequestError, InputError) as fault:
            if self._admitted is not None or self.fault is None:
                which = "" if isinstance(fault, InputError) else f"The server at {self.url} failed: "
                log.warning("%s%s It is set aside until it is sound.", which, sentence(fault))
            self.fault, self._admitted, self.failures = fault, None, self.failures + 1
        else:
            if self.fault is not None and self._admitted is None:
                log.info("The server at %s is in use again.", self.url)
            self.fault, self._admitted, self.failures, self.was_ready = None, wanted, 0, True
        finally:
            self._changed.set()

    async def _admit(self, wanted: Wanted) -> None:
        dialect, weights = self.dialect, wanted.weights
        await dialect.connect(wanted.vocabulary, weights, wanted.may_load)
        brings_tokenizer = weights is not None and dialect.loads_gguf
        if dialect.reads_ids and not brings_tokenizer and (self.fault or not self.was_ready):
            await self._check_tokenizer(wanted.vocabulary)
        if weights is None:
            if dialect.reads_ids and not self.was_ready:
                await self._warn_of_pushed_weights()
            return
        if not wanted.may_load:
            if not await self._holds(weights):
                raise RequestError("it has not been given the weights yet", retryable=True)
            return
        if self._loaded and self._loaded[0] is weights:
            with contextlib.suppress(RequestError):
                if await self._holds(weights):
                    return
            log.warning("The server at %s has lost its weights, as after a restart. They are loaded again.", self.url)
        await self._load(weights)

    async def _check_tokenizer(self, vocabulary: Vocabulary) -> None:
        reply = await self.dialect.spell(vocabulary.probes[0], _SPELLED_TOKENS)
        if reply.text and not vocabulary.spells(reply.ids, reply.text):
            ours = vocabulary.chat.decode([token for token in reply.ids if token < vocabulary.size])
            raise InputError(
                f"The server at {self.url} has another tokenizer than the model: it writes "
                f"{hide_secrets(reply.text)!r:.80} for the tokens of {ours!r:.80}."
            )

    async def _warn_of_pushed_weights(self) -> None:
        """A server keeps a run's last weights, under the name of the model that it was started with."""
        with contextlib.suppress(RequestError, InputError):  # a proxy need not pass the route that tells
            if str(label := await self.dialect.label()).startswith(LABEL_PREFIX):
                log.warning(
                    "The server at %s holds weights that an earlier run gave it (%.60s), not those that it was started "
                    "with. Restart it, or set sampler.weights.", self.url, label,
                )  # fmt: skip

    async def _load(self, weights: Weights) -> None:
        self._loads, self._looked_at, self._loaded = self._loads + 1, 0.0, None
        if self._original is None and not self.dialect.loads_gguf:
            self._original = await self._signature()
        await self.dialect.load(weights)
        began, found = time.monotonic(), await self._signature()
        is_unchanged = self._last_change is not None and found == self._last_change[1]
        is_stuck = self._last_change is not None and is_unchanged and must_differ(self._last_change[0], weights)
        if is_stuck or resembles_other(found, weights.signature, weights.earlier):
            raise RequestError(f"it was given {weights.path}, but still serves older weights")
        if (gap := distance(found, weights.signature)) > self._tolerance:
            raise RequestError(
                f"it was given {weights.path}, but its log-probs are {gap:.2g} from the learner's, so it serves "
                f"another model. If it only rounds coarsely, raise sampler.tolerance from {self._tolerance:g}"
            )
        self._loaded, self._looked_at = (weights, found), began
        if not is_unchanged:
            self._last_change = self._loaded


def sentence(fault: Exception) -> str:
    return str(fault).removesuffix(".") + "."
