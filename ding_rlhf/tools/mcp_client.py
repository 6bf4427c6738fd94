"""An MCP server's tools, kept working: a server that has died or hangs is started again."""

from __future__ import annotations

import asyncio
import functools
import json
import logging
import time
from typing import Any

from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from ding_rlhf.errors import InputError, ResourceError, describe
from ding_rlhf.tools.calls import Fault, Tool, ToolResult, failed, timed_out
from ding_rlhf.tools.connection import Connection
from ding_rlhf.tools.mcp_config import Server

log = logging.getLogger(__name__)
_MOST_HUNG_CALLS = 16  # each may hold one of the server's threads for good, and the SDK's server has 40
_DOWN = failed("server_lost", "the tool's server is down.")


class ServerClient:
    """Every method runs on the background loop."""

    def __init__(self, server: Server, start_timeout: float) -> None:
        self.server, self._start_timeout = server, start_timeout
        self._connection: Connection | None = None
        self._restarts = self._running = self._hung = 0
        self._silent_since: float | None = None  # the first timeout after the latest answer
        self._is_down = False
        self._why = ""  # we ended the connection ourselves

    async def start(self) -> list[Tool]:
        connection = await self._connected()
        if connection.client is None:
            # A command of the user's will fail again. A server elsewhere may come back, unless it has turned us away.
            is_down = self.server.transport != "stdio" and connection.is_unreachable
            kind = ResourceError if is_down else InputError
            raise kind(f"The MCP server '{self.server.name}' does not start: {connection.failure}")
        if not connection.tools:
            raise InputError(f"The MCP server '{self.server.name}' has no tools.")
        return [
            Tool(tool.name, tool.description or "", tool.input_schema, functools.partial(self._call, tool.name))
            for tool in connection.tools
        ]

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.close()

    async def _connected(self) -> Connection:
        old = self._connection
        if old is not None and old.over.is_set():
            await asyncio.shield(old.life)  # the new server may need the old one's port or lock
        if self._connection is old and (old is None or old.over.is_set()):
            self._restarts += old is not None
            if old is not None and str(self._restarts).rstrip("0") == "1":  # at 1, 10, 100...
                name = self.server.name
                log.warning("Restart %d of the MCP server '%s': %s", self._restarts, name, self._why or old.failure)
            self._connection, self._hung, self._silent_since = Connection(self.server, self._start_timeout), 0, None
            self._why = ""
        connection = self._connection or old
        assert connection is not None
        await connection.settled.wait()
        return connection

    async def _call(self, name: str, arguments: dict[str, Any], timeout: float, may_repeat: bool = True) -> ToolResult:
        try:
            # A restart gets its full time once. After one has failed, calls do not wait that long for each further try.
            async with asyncio.timeout(timeout if self._is_down else None):
                connection = await self._connected()
            self._is_down = connection.client is None
        except TimeoutError:
            return _DOWN
        if connection.client is None:
            return _DOWN
        sent = time.monotonic()
        self._running += 1
        try:
            async with asyncio.timeout(timeout):
                result = await connection.client.call_tool(name, arguments)
        except TimeoutError:
            self._note_timeout(connection, sent)
            return timed_out(timeout)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            is_refused = isinstance(error, SessionNotFoundError)  # only then is it certain that the tool has not run
            if is_refused or self.server.transport != "http":  # there, each call has a connection to itself
                connection.over.set()
            if is_refused and may_repeat:
                return await self._call(name, arguments, timeout, may_repeat=False)
            return failed("server_lost", "the tool's server stopped before it answered.")
        except Exception as error:  # a refusal, or an answer that breaks the protocol
            fault: Fault = "server_lost" if connection.over.is_set() else "error"
            return failed(fault, describe(error))
        finally:
            self._running -= 1
        self._silent_since = None
        return ToolResult(_as_text(result), "error" if result.is_error else None)

    def _note_timeout(self, connection: Connection, sent: float) -> None:
        """One slow call proves nothing. A server is stuck if a call sent after that one's deadline is ignored too."""
        self._hung += 1
        is_stuck = self._silent_since is not None and sent > self._silent_since
        self._silent_since = self._silent_since or time.monotonic()
        is_clogged = self.server.transport == "stdio" and self._hung >= _MOST_HUNG_CALLS and self._running == 1
        if is_stuck or is_clogged:
            self._why = "it has stopped answering." if is_stuck else f"{self._hung} of its calls have hung."
            connection.over.set()


def _as_text(result: Any) -> str:
    """All of a result that text can carry. Structured content is added unless the text says it all, as is usual."""
    text = "\n".join(map(_block_as_text, result.content))
    said = "\n".join(block.text for block in result.content if block.type == "text")
    if result.structured_content is None or (said and _is_said(result.structured_content, said)):
        return text
    structured = json.dumps(result.structured_content, ensure_ascii=False)
    for block in result.content:
        if binary := getattr(block, "data", None):  # it may repeat an image, in base64
            structured = structured.replace(json.dumps(binary), '"..."')
    return f"{text}\n{structured}" if text else structured


def _is_said(value: Any, text: str) -> bool:
    """Whether `text` holds each string and number of a JSON value."""
    if isinstance(value, dict | list):
        return all(_is_said(item, text) for item in (value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return value in text or json.dumps(value) in text or json.dumps(value, ensure_ascii=False) in text
    return value is None or json.dumps(value) in text


def _block_as_text(block: Any) -> str:
    if block.type == "text":
        return str(block.text)
    if block.type == "resource_link":
        about = f": {block.description}" if block.description else ""
        return f"[{block.title or block.name}]({block.uri}){about}"
    if block.type == "resource":
        text = getattr(block.resource, "text", None)
        return f"[resource {block.resource.uri}, not shown]" if text is None else str(text)
    return f"[{block.type}, not shown]"
