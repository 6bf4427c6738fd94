"""JSON over HTTP: a bounded number of requests at a time, a deadline on each try, and retries."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import email.utils
import functools
import json
import math
import random
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import httpx
import tenacity

from ding_rlhf.errors import InputError, ResourceError, describe
from ding_rlhf.net.endpoints import checked_url, is_loopback, read_key
from ding_rlhf.net.event_loop import run_in_background
from ding_rlhf.redaction import hide_secrets

_Reply = TypeVar("_Reply")
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0  # seconds between tries, where the server names no time
_LONGEST_RATE_LIMIT = 600.0  # seconds that are waited for a server that asks for it, or that accepts nothing
_LEAST_SILENT = 8  # requests in a row with no reply to any try, before the server counts as down
_KEEP_ALIVE = 2.0  # seconds; servers close an idle connection after 5, and a request that meets that is lost
_WRONG_FORM = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class RequestError(Exception):
    """Why one request has no result. The message never holds the key."""

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        is_silence: bool = False,
        is_timeout: bool = False,
        status: int | None = None,
    ) -> None:
        super().__init__(message)
        self.retryable, self.is_silence = retryable or is_silence, is_silence
        self.is_timeout, self.status = is_timeout, status


class RateLimitError(RequestError):
    """A 429 that waiting will mend."""


class QuotaError(RequestError):
    """A 429 that only the account's owner can mend."""


class NoServerError(RequestError):
    """Nothing took the connection, or nothing came back in time."""


class NoRouteError(InputError):
    """The server is there, but has nothing at this path."""


class HttpClient:
    """The key, if any, is read from the environment variable `api_key_env`, and sent as a bearer token.

    No reply within `timeout` seconds, a broken reply, 408, 429 and 5xx are tried `retries` more times. A `Retry-After`
    holds back all of this client's requests. In `post_all` a rate limit uses up no retries: it is waited out.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key_env: str | None = None,
        concurrency: int = 16,
        retries: int = 4,
        timeout: float = 120.0,
    ) -> None:
        if concurrency < 1 or retries < 0 or not timeout > 0:
            raise InputError("concurrency must be 1 or more, retries 0 or more, and timeout above 0.")
        self.url = checked_url(url)
        self._key = read_key(api_key_env) if api_key_env else None
        self._concurrency, self._retries, self.timeout = concurrency, retries, timeout
        self._jitter = random.Random()  # the global generator's state is part of a run
        self._not_before = self._last_accepted = 0.0
        self._was_reached = False
        self._idle: list[httpx.AsyncClient] = []

    def post_all(
        self, bodies: Sequence[Any], read: Callable[[Any, Any], _Reply], path: str = ""
    ) -> list[_Reply | RequestError]:
        """For each body, `read(body, reply)` or what went wrong. `read` raises if the reply has the wrong form.

        A refused key or a wrong URL is an InputError. A server that is not there, a spent quota and a rate limit
        that does not end are ResourceErrors.
        """
        url = self._at(path)
        self._last_accepted = time.monotonic()
        results = run_in_background(self._post_all(url, bodies, read))
        if results and not self._was_reached:
            raise ResourceError(f"The server at {url} cannot be reached: {results[0]}.")
        return results

    def why_unreachable(self) -> str | None:
        """None if the server takes a connection. It sends one GET, and whatever comes of that will do."""

        async def ask() -> str | None:
            try:
                async with self._session() as session, self._exchange(session, self.url, None):
                    return None
            except (RequestError, InputError) as error:
                return None if self._was_reached else str(error)

        return run_in_background(ask())

    async def send(self, path: str, body: Any = None, read: Callable[[Any], Any] = lambda reply: reply) -> Any:
        """One try, which is a GET if there is no `body`. It returns `read(reply)`; an empty reply is None."""
        async with self._lent() as session, self._exchange(session, self._at(path), body) as response:
            return self._read(await response.aread() or b"null", read)

    async def stream(self, path: str, body: Any, read: Callable[[Any], bool | None]) -> None:
        """One try. `read` gets each server-sent event, and hangs up by returning True."""
        async with self._lent() as session, self._exchange(session, self._at(path), body) as response:
            if "json" in response.headers.get("content-type", ""):  # the server does not stream
                self._read(await response.aread(), read)
                return
            rest = b""
            async for chunk in response.aiter_bytes():  # `aiter_lines` would also split at U+2028 inside a text
                *lines, rest = (rest + chunk).split(b"\n")
                for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if data not in (b"", b"[DONE]") and self._read(data, read):
                        return

    async def retried(self, attempt: Callable[..., Awaitable[_Reply]], *arguments: Any) -> _Reply:
        """With this client's retries, unless the server is not there at all."""
        return await self._retrying(but=NoServerError)(attempt, *arguments)

    async def disconnect(self) -> None:
        """Close the connections that `send` and `stream` have kept open."""
        while self._idle:
            await self._idle.pop().aclose()

    @contextlib.asynccontextmanager
    async def _lent(self) -> AsyncIterator[httpx.AsyncClient]:
        """A session for each request in flight: httpx looks over all of a session's connections for every request."""
        session = self._idle.pop() if self._idle else self._session()
        try:
            yield session
        finally:
            self._idle.append(session)

    def _at(self, path: str) -> httpx.URL:
        path, _, query = path.partition("?")
        url = self.url.copy_with(path=self.url.path.rstrip("/") + path) if path else self.url
        return url.copy_merge_params(query) if query else url

    async def _post_all(self, url: httpx.URL, bodies: Sequence[Any], read: Callable[..., Any]) -> list[Any]:
        results: list[Any] = [RequestError("it was not sent, since the server had stopped replying")] * len(bodies)
        waiting, silent = iter(enumerate(bodies)), 0

        async def work(session: httpx.AsyncClient) -> None:
            nonlocal silent
            for place, body in waiting:
                try:
                    results[place], silent = await self._retrying()(self._post, session, url, body, read), 0
                except QuotaError as error:
                    raise ResourceError(f"The account's quota at {url} is spent: {error}.") from None
                except RequestError as error:
                    results[place], silent = error, silent + 1 if error.is_silence else 0
                if silent >= _LEAST_SILENT:
                    return

        try:
            async with self._session() as session, asyncio.TaskGroup() as workers:
                for _ in range(min(self._concurrency, len(bodies))):
                    workers.create_task(work(session))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return results

    def _session(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            # The deadline is ours: httpx's own bounds each read, so a trickling reply would never meet it.
            timeout=httpx.Timeout(None, connect=self.timeout / 2),
            limits=httpx.Limits(
                max_connections=None, max_keepalive_connections=self._concurrency, keepalive_expiry=_KEEP_ALIVE
            ),
            verify=_certificates(),
            trust_env=not is_loopback(self.url.host),  # a proxy's loopback is not ours
        )

    def _retrying(self, but: type[RequestError] | tuple[()] = ()) -> tenacity.AsyncRetrying:
        return tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, RequestError) and error.retryable and not isinstance(error, but)
            ),
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=lambda state: self.backoff(state.attempt_number),
            reraise=True,
        )

    def backoff(self, failures: int) -> float:
        """Seconds to wait after so many failures in a row."""
        return min(_FIRST_WAIT * 2 ** min(failures - 1, 32), _LONGEST_WAIT) * self._jitter.uniform(0.5, 1)

    async def _post(self, session: httpx.AsyncClient, url: httpx.URL, body: Any, read: Callable[..., Any]) -> Any:
        """One try, repeated for as long as a rate limit refuses it."""
        refusals = 0
        while True:
            try:
                async with self._exchange(session, url, body) as response:
                    self._last_accepted = time.monotonic()
                    return self._read(await response.aread(), functools.partial(read, body))
            except RateLimitError as error:
                if not self._retries:
                    raise
                if time.monotonic() - self._last_accepted > _LONGEST_RATE_LIMIT:
                    cause = f"has accepted no request for {_LONGEST_RATE_LIMIT:g} s"
                    raise ResourceError(f"The server at {url} {cause}: {error}.") from None
            refusals += 1
            await asyncio.sleep(self.backoff(refusals))

    @contextlib.asynccontextmanager
    async def _exchange(self, session: httpx.AsyncClient, url: httpx.URL, body: Any) -> AsyncIterator[httpx.Response]:
        """A successful response, whose content must be read before the deadline too."""
        while (pause := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body, default=str))
        try:
            async with asyncio.timeout(self.timeout), session.stream(method, url, content=content) as response:
                self._was_reached = True
                if not response.is_success:
                    await response.aread()
                    raise self._refusal(response, url)
                yield response
        except TimeoutError:
            self._was_reached = True
            raise NoServerError(f"no reply within {self.timeout:g} s", is_silence=True, is_timeout=True) from None
        except httpx.HTTPError as error:
            is_absent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
            self._was_reached |= not is_absent
            kind = NoServerError if is_absent else RequestError
            raise kind(hide_secrets(describe(error)), is_silence=True) from None

    def _read(self, content: bytes, read: Callable[[Any], _Reply]) -> _Reply:
        try:
            return read(json.loads(content))
        except _WRONG_FORM:
            raise RequestError(f"the reply has the wrong form: {self._quoted(content)}", retryable=True) from None

    def _quoted(self, content: bytes) -> str:
        return f"{hide_secrets(content.decode(errors='replace'))!r:.300}"

    def _refusal(self, response: httpx.Response, url: httpx.URL) -> Exception:
        status, said = response.status_code, self._quoted(response.content)
        if status in (401, 403):  # these replies often quote a part of the key
            fault = "refuses the key" if self._key else "needs a key. Name its environment variable in api_key_env"
            return InputError(f"The server at {url} answers {status}: it {fault}.")
        if status in (404, 405) or response.is_redirect:
            return NoRouteError(f"The server at {url} answers {status}: {said}. Check the URL.")
        message = f"the server answered {status}: {said}"
        if status == 429 and b"insufficient_quota" in response.content:
            return QuotaError(message, status=status)
        retryable = status in (408, 429) or status >= 500
        if retryable and (wait := retry_after(response.headers)) is not None:
            if wait > _LONGEST_RATE_LIMIT:
                return RequestError(f"the server answered {status}, and asks for a wait of {wait:.0f} s")
            self._not_before = max(self._not_before, time.monotonic() + wait)
        # OpenAI also answers 429 to one request that is above the limit for a whole minute. That never passes.
        is_rate_limit = status == 429 and b"Request too large" not in response.content
        kind = RateLimitError if is_rate_limit else RequestError
        return kind(message, retryable=retryable, is_timeout=status in (408, 504), status=status)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a server asks for, as a number or as a date. None if it names none that can be read."""
    with contextlib.suppress(ValueError):
        if 0 <= (milliseconds := float(headers.get("retry-after-ms", ""))) < math.inf:
            return milliseconds / 1000
    value = headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            date = email.utils.parsedate_to_datetime(value)
            seconds = date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
