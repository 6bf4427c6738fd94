"""One life of the connection to an MCP server, through the official SDK."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import logging
import os
import sys
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio
import httpx2
import mcp
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from ding_rlhf.errors import describe
from ding_rlhf.redaction import hide_secrets
from ding_rlhf.tools.mcp_config import Server

log = logging.getLogger(__name__)
_GUARD = str(Path(__file__).with_name("guard.py"))
_LARGEST_MESSAGE = 64 * 2**20  # the SDK's own limit, of 1 MB, would drop the connection at a large result


class Connection:
    """`client` is set once the server has answered. It stays None if the server fails first, and `failure` says why."""

    def __init__(self, server: Server, start_timeout: float) -> None:
        self._server = server
        self.client: mcp.Client | None = None
        self.tools: list[Any] = []
        self.settled, self.over = asyncio.Event(), asyncio.Event()  # setting `over` closes the connection
        self.is_unreachable = False  # nothing answered, as opposed to an answer that was a refusal
        self._cause = "it closed the connection"
        self._stderr: collections.deque[str] = collections.deque(maxlen=8)
        self._stderr_reader: threading.Thread | None = None
        self.life = asyncio.create_task(self._live(start_timeout))

    @property
    def failure(self) -> str:
        said = "".join(f"\n  {line}" for line in list(self._stderr))
        return hide_secrets(f"{self._cause}.{' Its last output:' if said else ''}{said}")

    async def _live(self, start_timeout: float) -> None:
        """The SDK's contexts must be entered and left by one task."""
        try:
            with anyio.move_on_after(start_timeout) as self._starting:
                async with mcp.Client(self._watched(), validate_tool_results=False, cache=None) as client:
                    page = await client.list_tools()
                    self.tools += page.tools
                    while page.next_cursor:
                        page = await client.list_tools(cursor=page.next_cursor)
                        self.tools += page.tools
                    self._starting.deadline, self.client = float("inf"), client
                    self.settled.set()
                    await self.over.wait()
            if self._starting.cancelled_caught:
                self._cause = f"it did not answer within {start_timeout:g} s (env.start_timeout)"
                self.is_unreachable = True
        except Exception as error:  # each transport fails in its own way
            self._cause = describe(_first_leaf(error)).rstrip(".: ")
            self.is_unreachable = isinstance(_first_leaf(error), httpx2.TransportError)
        finally:
            self.over.set()
            for _ in range(50):
                if self._stderr_reader and self._stderr_reader.is_alive():
                    await asyncio.sleep(0.01)
            self.settled.set()

    async def close(self) -> None:
        self.over.set()
        await asyncio.sleep(0)  # lets a life that was only just made begin
        if self.client is None:
            self._starting.cancel()
        await asyncio.shield(self.life)

    @contextlib.asynccontextmanager
    async def _watched(self) -> AsyncIterator[tuple[Any, Any]]:
        """The SDK reports a dead server only to calls, which then cannot know whether they were run."""
        sending, receiving = anyio.create_memory_object_stream[Any](0)

        async def forward(messages: Any) -> None:
            with sending, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in messages:
                    await sending.send(message)
            self.over.set()

        async with self._transport() as (read, write), anyio.create_task_group() as group:
            group.start_soon(forward, read)
            yield receiving, write
            group.cancel_scope.cancel()

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[tuple[Any, Any]]:
        server, limit = self._server, _LARGEST_MESSAGE
        async with contextlib.AsyncExitStack() as stack:
            if server.transport == "sse":
                year = 365 * 86400.0  # the stream is silent while the learner works
                yield await stack.enter_async_context(
                    sse_client(server.url, server.headers, 30, year, max_sse_event_size=limit)
                )
            elif server.transport == "http":
                http = await stack.enter_async_context(
                    httpx2.AsyncClient(headers=server.headers, timeout=None, limits=httpx2.Limits(max_connections=None))
                )
                yield await stack.enter_async_context(
                    streamable_http_client(
                        server.url, http_client=http, max_sse_event_size=limit, keep_open_on_network_error=True
                    )
                )
            else:
                arguments = ["-I", "-S", _GUARD, str(os.getpid()), *server.command]
                child = mcp.StdioServerParameters(
                    command=sys.executable, args=arguments, env=server.env, cwd=server.cwd
                )
                reading, writing = os.pipe()
                self._stderr_reader = threading.Thread(target=self._keep_stderr, args=(reading,), daemon=True)
                self._stderr_reader.start()
                with open(writing, "w") as stderr:  # the child has its own copy
                    streams = await stack.enter_async_context(mcp.stdio_client(child, stderr))
                yield streams

    def _keep_stderr(self, descriptor: int) -> None:
        with open(descriptor, errors="replace") as stderr:
            while line := stderr.readline(2000):
                self._stderr.append(line.rstrip())
                if log.isEnabledFor(logging.DEBUG):
                    log.debug("%s: %s", self._server.name, hide_secrets(line.rstrip()))


def _first_leaf(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return _first_leaf(error.__cause__) if isinstance(error, mcp.MCPError) and error.__cause__ else error
