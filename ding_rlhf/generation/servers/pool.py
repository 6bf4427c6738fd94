"""Several URLs as one server: requests go to those that are sound, a bounded number at a time, with retries."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import itertools
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ding_rlhf import defaults
from ding_rlhf.errors import InputError, ResourceError, RunError, suggestion
from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.servers.backend import Ask, Dialect, Reply
from ding_rlhf.generation.servers.llama_cpp import LlamaCpp
from ding_rlhf.generation.servers.openai import OpenAI
from ding_rlhf.generation.servers.server import Server, Wanted, sentence
from ding_rlhf.generation.servers.sglang import SGLang
from ding_rlhf.generation.servers.vllm import VLLM
from ding_rlhf.net.client import HttpClient, RequestError
from ding_rlhf.net.event_loop import event_loop

log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
DIALECTS: dict[str, type[Dialect]] = {"vllm": VLLM, "sglang": SGLang, "llama_cpp": LlamaCpp, "openai": OpenAI}
_NEED_MASKS = ("top_p", "top_k", "repetition_penalty", "min_new_tokens")
_TICK = 0.25  # seconds after which a waiting request looks at the clock
_GRACE = 10.0  # the least seconds that a batch waits for the other servers, once one is ready


@dataclass
class Route:
    """Where related requests went last. Their prompt is in that server's prefix cache."""

    server: Server | None = None


@dataclass
class Trip:
    """Of one answer, over all its tries."""

    route: Route
    needs_log_probs: bool = False
    started: float | None = None  # by `time.perf_counter`
    url: str = ""


def fatal(what: str, fault: RequestError) -> RunError:
    """The error that stops a run. A server that is down or busy may come back; one that refuses a request will not."""
    kind = ResourceError if fault.retryable else InputError
    return kind(f"{what}: {sentence(fault)}")


class ServerPool:
    """`server` is the kind of all `urls`: vllm, sglang, llama_cpp or openai.

    `api_key_env` names the variable that holds the key, or one for each URL. `concurrency` is per URL, and `timeout`
    per try. With no sound server, a request waits for `patience` seconds. `tolerance` is how far, in nats, a server's
    log-probs may be from the learner's.
    """

    def __init__(
        self,
        server: str,
        urls: str | Sequence[str],
        *,
        api_key_env: str | Sequence[str | None] | None = None,
        model: str | None = None,
        concurrency: int = defaults.SERVER_CONCURRENCY,
        retries: int = defaults.SERVER_RETRIES,
        timeout: float = defaults.SERVER_TIMEOUT,
        patience: float = defaults.SERVER_PATIENCE,
        tolerance: float = defaults.SERVER_TOLERANCE,
    ) -> None:
        if server not in DIALECTS:
            raise InputError(f"Unknown server '{server}'. {suggestion(server, DIALECTS)}")
        urls = [urls] if isinstance(urls, str) else list(urls)
        keys = [api_key_env] * len(urls) if api_key_env is None or isinstance(api_key_env, str) else list(api_key_env)
        if not urls or len(keys) != len(urls):
            raise InputError("Give one or more urls, and as api_key_env one variable for all of them or one for each.")
        self.dialect, self._changed = DIALECTS[server], asyncio.Event()
        self.servers: list[Server] = []
        for url, key in zip(urls, keys, strict=True):
            client = HttpClient(url, api_key_env=key, concurrency=concurrency, retries=retries, timeout=timeout)
            client.url = self.dialect.base_of(client.url)
            if any(client.url == other.dialect.client.url for other in self.servers):
                raise InputError(f"urls names {client.url} twice.")
            self.servers.append(Server(self.dialect(client, model), tolerance, self._changed))
        self._concurrency, self._retries, self._patience = concurrency, retries, patience
        self._queue = asyncio.Semaphore(concurrency * len(urls))
        self.lock = threading.RLock()  # held through a batch, so that no other thread changes the weights under it
        self._keepers: list[asyncio.Task[None]] = []
        self.counts: defaultdict[str, float] = defaultdict(int)

    def metrics(self) -> dict[str, float]:
        """The retries and the seconds are those since the last call."""
        counts, self.counts = self.counts, defaultdict(int)
        counts["servers_out"] = sum(server.fault is not None for server in self.servers)
        return {f"sampler/{name}": counts[name] for name in ("push_seconds", "retries", "servers_out")}

    def check_supported(self, params: SamplingParams, own_stop_ids: Sequence[int] = ()) -> None:
        params = dataclasses.replace(params, stop_ids=tuple(set(params.stop_ids) - set(own_stop_ids)))
        for name in self.dialect.cannot_honour:
            if getattr(params, name) != getattr(SamplingParams, name):
                raise InputError(f"{self.dialect.name} cannot honour {name}. Leave it out, or use another sampler.")
        for name in _NEED_MASKS if params.for_training else ():
            if getattr(params, name) != getattr(SamplingParams, name):
                raise InputError(
                    f"Training with {name} needs the distribution that each token was drawn from, which "
                    f"{self.dialect.name} does not give. Leave {name} out of `collect`, or sample in process."
                )

    @staticmethod
    def start(work: Coroutine[Any, Any, _Result]) -> concurrent.futures.Future[_Result]:
        """On a loop of its own, which no user's tool or reward can block."""
        return asyncio.run_coroutine_threadsafe(work, event_loop("inference servers"))

    @contextlib.contextmanager
    def serving(self, wanted: Wanted) -> Iterator[concurrent.futures.Future[None]]:
        """Inside, `send` reaches only servers that serve this. The future is done when all have been tried."""
        with self.lock:
            if self._keepers:
                raise RuntimeError("These servers are already sampling a batch on this thread.")
            opening = self.start(self._open(wanted))
            try:
                yield opening
            finally:
                opening.cancel()
                self.start(self._close()).result()

    async def _open(self, wanted: Wanted) -> None:
        """It does not wait for a server that was out before: that one joins when it can."""
        is_first = not any(server.was_ready for server in self.servers)
        for server in self.servers:
            server.want(wanted)
            self._keepers.append(asyncio.create_task(server.keep()))
        await self._wait_for_each()
        while True:
            for server in self.servers:
                if is_first and server.failures and isinstance(server.fault, InputError):
                    raise server.fault
            if any(server.is_ready for server in self.servers):
                return
            if fault := self._why_hopeless():
                raise fatal("Sampling cannot begin", fault)
            await self._wait()

    async def _wait_for_each(self) -> None:
        """One that hangs is left behind, or it would hold the sound ones up for a whole timeout."""
        began, deadline = time.monotonic(), math.inf
        while late := [server for server in self.servers if not server.is_ready and not server.fault]:
            now = time.monotonic()
            if any(server.is_ready for server in self.servers):
                deadline = min(deadline, now + max(now - began, _GRACE))
            if now > deadline:
                for server in late:
                    log.warning("The server at %s is slow to get ready. Sampling begins without it.", server.url)
                    server.set_aside(RequestError("it is slow to get ready", retryable=True))
            else:
                await self._wait()

    async def _close(self) -> None:
        keepers, self._keepers = self._keepers, []
        for keeper in keepers:
            keeper.cancel()
        await asyncio.gather(*keepers, return_exceptions=True)
        for server in self.servers:
            await server.dialect.client.disconnect()

    async def _wait(self) -> None:
        for keeper in self._keepers:
            if keeper.done():
                keeper.result()  # a bug there must not pass for a slow server
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TICK):
                await self._changed.wait()

    def _why_hopeless(self) -> RequestError | None:
        """A server that has worked is waited for, as it may be restarting. Any other fault gets only the retries."""
        for server in self.servers:
            if server.fault is None or not server.failures:
                return None
            may_return = server.was_ready and getattr(server.fault, "retryable", False)
            has_time = time.monotonic() - server.out_since < self._patience
            if has_time if may_return else server.failures <= self._retries:
                return None
        faults = "; ".join(f"{server.url}: {str(server.fault).removesuffix('.')}" for server in self.servers)
        retryable = any(getattr(server.fault, "retryable", False) for server in self.servers)
        return RequestError(f"no server can be used ({faults})", retryable=retryable)

    async def send(self, ask: Ask, trip: Trip) -> Reply:
        """A RequestError means that this request has failed for good."""
        failed: Server | None = None
        async with self._queue:
            for tries in itertools.count(1):
                server = await self._choose(trip.route, failed)
                why_not = server.dialect.why_no_log_probs(ask.params)
                if why_not and trip.needs_log_probs:
                    raise InputError(f"The log-probs of the server at {server.url} cannot be trained on: {why_not}.")
                trip.url, trip.started = server.url, trip.started or time.perf_counter()
                server.in_flight += 1
                try:
                    return await server.generate(dataclasses.replace(ask, log_probs=False) if why_not else ask)
                except (RequestError, InputError) as fault:
                    if retryable := getattr(fault, "retryable", True):
                        server.set_aside(fault)
                    if not retryable or tries > self._retries:
                        is_passing = isinstance(fault, RequestError) and fault.retryable
                        raise RequestError(f"{server.url}, on try {tries}: {fault}", retryable=is_passing) from None
                finally:
                    server.in_flight -= 1
                    self._changed.set()
                self.counts["retries"] += 1
                failed = server
                if not any(other.is_ready for other in self.servers):
                    await asyncio.sleep(server.dialect.client.backoff(tries))
        raise AssertionError

    async def _choose(self, route: Route, failed: Server | None) -> Server:
        while True:
            ready = [server for server in self.servers if server.is_ready]
            ready = [server for server in ready if server is not failed] or ready
            if free := [server for server in ready if server.in_flight < self._concurrency]:
                if route.server not in free:
                    route.server = min(free, key=lambda server: server.in_flight)
                assert route.server is not None
                return route.server
            if fault := self._why_hopeless():
                raise fault
            await self._wait()
