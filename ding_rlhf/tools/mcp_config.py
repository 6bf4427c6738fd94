"""`mcpServers` configs: the JSON that MCP hosts take, and RL-Factory's `.pydata`, which is parsed and never run."""

from __future__ import annotations

import ast
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ding_rlhf.data.messages import describe_value
from ding_rlhf.data.readers.json_text import parse_document, reject_duplicate_keys
from ding_rlhf.data.readers.text import read_text
from ding_rlhf.errors import InputError, blaming, suggestion
from ding_rlhf.redaction import with_secrets_hidden

log = logging.getLogger(__name__)

WRAPPER_KEYS = ("mcpServers", "servers")
_KEYS = ("command", "args", "env", "cwd", "url", "headers", "type", "transport", "disabled")
_TRANSPORTS = {"stdio": "stdio", "sse": "sse", "http": "http", "streamablehttp": "http"}
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


@dataclass(frozen=True)
class Server:
    name: str
    transport: str  # "stdio", "http" or "sse"
    is_prefixed: bool  # whether the model sees its tools as <server>-<tool>
    command: list[str] = field(default_factory=list, repr=False)
    cwd: str | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    url: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)


def read_servers(source: Any, variables: Mapping[str, str] | None = None) -> list[Server]:
    """`source` is a file or its content. `${NAME}` in a value is one of `variables`, or else of the environment."""
    is_file = isinstance(source, str | os.PathLike)
    path = Path(source).expanduser().absolute() if is_file else None
    content = _read(path) if path else source
    values = {"PYTHON": sys.executable, **os.environ, **(variables or {})}
    servers: dict[str, Server] = {}
    with blaming(str(path) if path else "mcpServers"):
        for name, entry in _entries(content):
            if name in servers:
                raise InputError(f"two servers are named '{name}'.")
            if entry.get("disabled") is not True:
                with blaming(f"the server '{name}'"):
                    is_listed = isinstance(content, list | tuple)
                    servers[name] = _server(name, entry, path.parent if path else Path.cwd(), values, is_listed)
        if not servers:
            raise InputError("it names no server that is turned on.")
    for server in servers.values():  # so that the filter knows them, also those from a file or a variable
        settings = {"args": server.command, "env": server.env, "url": server.url, "headers": server.headers}
        with_secrets_hidden(settings, ("env", "mcp", server.name))
    return list(servers.values())


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"The file of MCP servers {path} does not exist.")
    if not (text := read_text(path)).strip():
        raise InputError(f"{path} is empty.")
    if path.suffix.lower() != ".pydata":
        return parse_document(text, str(path), object_pairs_hook=reject_duplicate_keys)
    with blaming(str(path)):
        try:
            return json.loads(text, object_pairs_hook=reject_duplicate_keys)
        except InputError:
            raise
        except (ValueError, RecursionError):
            return _literal(text)


def _literal(text: str) -> Any:
    try:
        tree = ast.parse(text.lstrip(" \t"), mode="eval")
        content = ast.literal_eval(tree)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        line = f" at line {error.lineno}" if isinstance(error, SyntaxError) else ""
        raise InputError(f"it is not a Python literal{line}. It is never run, so it may hold no code.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            reject_duplicate_keys([(key.value, None) for key in node.keys if isinstance(key, ast.Constant)])
    return content


def _entries(content: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for part in content if isinstance(content, list | tuple) else [content]:
        if not isinstance(part, Mapping):
            raise InputError(f"expected {{'mcpServers': {{name: {{...}}}}}}, but found {describe_value(part)}.")
        named = next((part[key] for key in WRAPPER_KEYS if key in part), part)
        if not isinstance(named, Mapping):
            raise InputError("'mcpServers' must give each server under its name.")
        for name, entry in named.items():
            if not isinstance(entry, Mapping):
                raise InputError(f"'{name}' must be a server: an object with a 'command' or a 'url'.")
            yield str(name), entry


def _server(name: str, entry: Mapping[str, Any], base: Path, values: Mapping[str, str], is_listed: bool) -> Server:
    for key in [key for key in entry if key not in _KEYS]:  # each host adds keys of its own
        log.warning(
            "The MCP server '%s' has the key '%s', which is not used. %s", name, key, suggestion(str(key), _KEYS)
        )
    if ("command" in entry) == ("url" in entry):
        raise InputError("it needs either a 'command' or a 'url'.")
    stated = entry.get("type") or entry.get("transport")
    transport = _TRANSPORTS.get(re.sub("[-_]", "", str(stated).lower()))
    if stated and (transport is None or (transport == "stdio") != ("command" in entry)):
        raise InputError(f"its type is '{stated}'. A 'command' takes stdio, and a 'url' streamable-http or sse.")

    def text(value: Any, key: str) -> str:
        if not isinstance(value, str | int | float | os.PathLike):
            kind = "null" if value is None else f"a {type(value).__name__}"  # its content may be a secret
            raise InputError(f"'{key}' must be text, but is {kind}.")
        return _expanded(json.dumps(value) if isinstance(value, bool) else str(value), values)

    def texts(key: str) -> dict[str, str]:
        if not isinstance(given := entry.get(key) or {}, Mapping):
            raise InputError(f"'{key}' must be an object of names and values.")
        return {str(inner): text(value, f"{key}.{inner}") for inner, value in given.items()}

    if "url" in entry:
        url = text(entry["url"], "url")
        if not re.match(r"https?://[^/\s]", url):
            raise InputError("its 'url' must begin with http:// or https://.")
        ending = url.partition("?")[0].rstrip("/").rpartition("/")[2]
        usual = "sse" if ending == "sse" or (is_listed and ending != "mcp") else "http"  # RL-Factory's default is SSE
        return Server(name, transport or usual, is_listed, url=url, headers=_sendable(texts("headers")))
    if not isinstance(arguments := entry.get("args") or [], list | tuple):
        raise InputError("'args' must be a list.")
    command = [text(entry["command"], "command"), *(text(argument, "args") for argument in arguments)]
    cwd = base / os.path.expanduser(text(entry["cwd"], "cwd")) if entry.get("cwd") else _home(command, base)
    return Server(name, "stdio", is_listed, command, str(cwd), texts("env"))


def _sendable(headers: dict[str, str]) -> dict[str, str]:
    """Checked here, since the HTTP library's own complaint would quote the secret."""
    headers = {name: value.strip() for name, value in headers.items()}
    for name, value in headers.items():
        if odd := re.search(r"[^\t -~]", value):
            raise InputError(f"the header '{name}' has the character U+{ord(odd[0]):04X}, which HTTP cannot send.")
    return headers


def _expanded(value: str, values: Mapping[str, str]) -> str:
    def fill(found: re.Match[str]) -> str:
        if found[1] not in values and found[2] is None:
            raise InputError(f"it needs the environment variable {found[1]}, which is not set.")
        return values.get(found[1]) or found[2] or ""

    return _VARIABLE.sub(fill, value)


def _home(command: list[Any], base: Path) -> Path:
    """The config's folder, unless the command names a file that is found only from the working directory."""
    words = [str(word) for word in command]
    is_elsewhere = any(os.path.isfile(word) and not os.path.exists(base / word) for word in words)
    return Path.cwd() if is_elsewhere else base


def _changed(content: Any, change: Callable[[str, dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy of a config that may be partial or wrong, with `change` applied to each server in it."""
    if isinstance(content, list):
        return [_changed(part, change) for part in content]
    if not isinstance(content, dict):
        return content
    return {
        key: _changed(value, change) if key in WRAPPER_KEYS or not isinstance(value, dict) else change(str(key), value)
        for key, value in content.items()
    }


def with_absolute_cwd(content: Any, base: Path) -> Any:
    """Servers written inside a config file, each with the absolute folder that it runs in."""

    def anchor(name: str, entry: dict[str, Any]) -> dict[str, Any]:
        if isinstance(cwd := entry.get("cwd"), str):
            return entry if cwd.startswith(("$", "~")) else {**entry, "cwd": str(base / cwd)}
        arguments = entry["args"] if isinstance(entry.get("args"), list) else []
        return {**entry, "cwd": str(_home([entry["command"], *arguments], base))} if "command" in entry else entry

    return _changed(content, anchor)


def without_unused_keys(content: Any) -> Any:
    """For a run folder. What other hosts keep in a server's entry may be a secret, and is never needed."""
    return _changed(content, lambda name, entry: {key: value for key, value in entry.items() if key in _KEYS})


def required_variables(content: Any) -> dict[str, str]:
    """The `${NAME}` without a default that the servers which are turned on refer to, each with where it stands."""
    variables: dict[str, str] = {}

    def note(name: str, entry: dict[str, Any]) -> dict[str, Any]:
        if entry.get("disabled") is not True:
            for key in _KEYS:
                for found in _VARIABLE.finditer(str(entry.get(key))):
                    if found[2] is None and found[1] != "PYTHON":
                        variables.setdefault(found[1], f"'{key}' of the server '{name}'")
        return entry

    _changed(content, note)
    return variables


def unused_variables(mcp: Any, names: Iterable[str]) -> list[str]:
    """Those of `names` that `mcp`, an `mcpServers` config or a file of one, has no `${name}` for."""
    is_file = isinstance(mcp, str | os.PathLike)
    text = Path(mcp).expanduser().read_text(errors="replace") if is_file else str(mcp)
    return [name for name in names if f"${{{name}}}" not in text and f"${{{name}:-" not in text]
