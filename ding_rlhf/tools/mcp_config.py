"""Reads `mcpServers` configs: the JSON of MCP hosts, and RL-Factory's `.pydata`, which is parsed and never run."""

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
from ding_rlhf.data.readers.files import read_text
from ding_rlhf.data.readers.json_rows import parse_document, reject_duplicate_keys
from ding_rlhf.errors import InputError, blaming, suggestion
from ding_rlhf.redaction import with_secrets_hidden

log = logging.getLogger(__name__)

WRAPPER_KEYS = ("mcpServers", "servers")
_KEYS = ("command", "args", "env", "cwd", "url", "headers", "type", "transport", "disabled")
_TRANSPORTS = {"stdio": "stdio", "sse": "sse", "http": "http", "streamablehttp": "http"}
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")  # ${NAME}, ${env:NAME} or ${NAME:-default}


@dataclass(frozen=True)
class Server:
    """One server's settings, with variables filled in. Those that may hold a secret stay out of its repr."""

    name: str
    transport: str  # "stdio", "http" or "sse"
    is_prefixed: bool  # whether the model sees its tools as <server>-<tool>, as RL-Factory's lists have it
    command: list[str] = field(default_factory=list, repr=False)  # for stdio, as are `cwd` and `env`
    cwd: str | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    url: str = field(default="", repr=False)  # for http and sse, as are `headers`
    headers: dict[str, str] = field(default_factory=dict, repr=False)


def read_servers(source: Any, variables: Mapping[str, str] | None = None) -> list[Server]:
    """Return the enabled servers of a config, or a file of one. `variables`, then the environment, fill `${NAME}`."""
    path = Path(source).expanduser().absolute() if isinstance(source, str | os.PathLike) else None
    content, base = (_read_file(path), path.parent) if path else (source, Path.cwd())
    values = {"PYTHON": sys.executable, **os.environ, **(variables or {})}
    is_rl_factory = isinstance(content, list | tuple)
    servers: dict[str, Server] = {}
    with blaming(str(path) if path else "mcpServers"):
        for name, entry in _entries(content):
            if name in servers:
                raise InputError(f"two servers are named '{name}'.")
            if entry.get("disabled") is not True:
                with blaming(f"the server '{name}'"):
                    servers[name] = _read_server(name, entry, base, values, is_rl_factory)
        if not servers:
            raise InputError("it names no server that is turned on.")
    for server in servers.values():  # so that the filter knows them, also those from a file or a variable
        settings = {"args": server.command, "env": server.env, "url": server.url, "headers": server.headers}
        with_secrets_hidden(settings, ("env", "mcp", server.name))
    return list(servers.values())


def _read_file(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"The file of MCP servers {path} does not exist.")
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    if path.suffix.lower() != ".pydata":
        return parse_document(text, str(path), object_pairs_hook=reject_duplicate_keys)
    with blaming(str(path)):
        try:
            return json.loads(text, object_pairs_hook=reject_duplicate_keys)
        except InputError:
            raise
        except (ValueError, RecursionError):
            return _parse_literal(text)


def _parse_literal(text: str) -> Any:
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
    """Yield each server's name and settings, from one config or a list of them."""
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


def _read_server(
    name: str, entry: Mapping[str, Any], base: Path, values: Mapping[str, str], is_rl_factory: bool
) -> Server:
    """Check one server's settings. `base` is the config's folder, and `values` fill its variables."""
    for key in map(str, entry):
        if key not in _KEYS:  # each host adds keys of its own
            log.warning(
                "The MCP server '%s' has the key '%s', which is not used. %s", name, key, suggestion(key, _KEYS)
            )
    if ("command" in entry) == ("url" in entry):
        raise InputError("it needs either a 'command' or a 'url'.")
    declared = entry.get("type") or entry.get("transport")
    transport = _TRANSPORTS.get(re.sub("[-_]", "", str(declared).lower()))
    if declared and (transport is None or (transport == "stdio") != ("command" in entry)):
        raise InputError(f"its type is '{declared}'. A 'command' takes stdio, and a 'url' streamable-http or sse.")

    def text(value: Any, key: str) -> str:
        if not isinstance(value, str | int | float | os.PathLike):
            kind = "null" if value is None else f"a {type(value).__name__}"  # its content may be a secret
            raise InputError(f"'{key}' must be text, but is {kind}.")
        return _fill_variables(json.dumps(value) if isinstance(value, bool) else str(value), values)

    def texts(key: str) -> dict[str, str]:
        given = entry.get(key) or {}
        if not isinstance(given, Mapping):
            raise InputError(f"'{key}' must be an object of names and values.")
        return {str(inner): text(value, f"{key}.{inner}") for inner, value in given.items()}

    if "url" in entry:
        url = text(entry["url"], "url")
        if not re.match(r"https?://[^/\s]", url):
            raise InputError("its 'url' must begin with http:// or https://.")
        ending = url.partition("?")[0].rstrip("/").rpartition("/")[2]
        is_sse = ending == "sse" or (is_rl_factory and ending != "mcp")  # SSE is RL-Factory's default
        default = "sse" if is_sse else "http"
        return Server(name, transport or default, is_rl_factory, url=url, headers=_check_headers(texts("headers")))
    arguments = entry.get("args") or []
    if not isinstance(arguments, list | tuple):
        raise InputError("'args' must be a list.")
    command = [text(entry["command"], "command"), *(text(argument, "args") for argument in arguments)]
    cwd = base / os.path.expanduser(text(entry["cwd"], "cwd")) if entry.get("cwd") else _default_cwd(command, base)
    return Server(name, "stdio", is_rl_factory, command, str(cwd), texts("env"))


def _check_headers(headers: dict[str, str]) -> dict[str, str]:
    """Return the headers, stripped. They are checked here, since the HTTP library's error would quote the secret."""
    headers = {name: value.strip() for name, value in headers.items()}
    for name, value in headers.items():
        if bad := re.search(r"[^\t -~]", value):
            raise InputError(f"the header '{name}' has the character U+{ord(bad[0]):04X}, which HTTP cannot send.")
    return headers


def _fill_variables(value: str, values: Mapping[str, str]) -> str:
    def fill(found: re.Match[str]) -> str:
        if found[1] not in values and found[2] is None:
            raise InputError(f"it needs the environment variable {found[1]}, which is not set.")
        return values.get(found[1]) or found[2] or ""

    return _VARIABLE.sub(fill, value)


def _default_cwd(command: list[Any], base: Path) -> Path:
    """Return the config's folder, unless the command names a file that is found only from the working directory."""
    is_elsewhere = any(os.path.isfile(word) and not os.path.exists(base / word) for word in map(str, command))
    return Path.cwd() if is_elsewhere else base


def _map_servers(content: Any, change: Callable[[str, dict[str, Any]], dict[str, Any]]) -> Any:
    """Return a copy of a config, which may be partial or wrong, with `change` applied to each server in it."""
    if isinstance(content, list):
        return [_map_servers(part, change) for part in content]
    if not isinstance(content, dict):
        return content
    changed = {}
    for key, value in content.items():
        is_server = key not in WRAPPER_KEYS and isinstance(value, dict)
        changed[key] = change(str(key), value) if is_server else _map_servers(value, change)
    return changed


def with_absolute_cwd(content: Any, base: Path) -> Any:
    """Return a copy of a config from a file in the folder `base`, in which each command has an absolute `cwd`."""

    def anchor(name: str, entry: dict[str, Any]) -> dict[str, Any]:
        if isinstance(cwd := entry.get("cwd"), str):
            return entry if cwd.startswith(("$", "~")) else {**entry, "cwd": str(base / cwd)}
        arguments = entry["args"] if isinstance(entry.get("args"), list) else []
        if "command" not in entry:
            return entry
        return {**entry, "cwd": str(_default_cwd([entry["command"], *arguments], base))}

    return _map_servers(content, anchor)


def without_unused_keys(content: Any) -> Any:
    """Return a copy of a config to store in a run folder, less the keys of other hosts, which may hold a secret."""
    return _map_servers(content, lambda name, entry: {key: value for key, value in entry.items() if key in _KEYS})


def required_variables(content: Any) -> dict[str, str]:
    """Return each `${NAME}` with no default that an enabled server uses, with a description of where it stands."""
    variables: dict[str, str] = {}

    def note(name: str, entry: dict[str, Any]) -> dict[str, Any]:
        if entry.get("disabled") is not True:
            for key in _KEYS:
                for found in _VARIABLE.finditer(str(entry.get(key))):
                    if found[2] is None and found[1] != "PYTHON":
                        variables.setdefault(found[1], f"'{key}' of the server '{name}'")
        return entry

    _map_servers(content, note)
    return variables


def unused_variables(mcp: Any, names: Iterable[str]) -> list[str]:
    """Return those of `names` that `mcp`, an `mcpServers` config or a file of one, never refers to."""
    content = _read_file(Path(mcp).expanduser()) if isinstance(mcp, str | os.PathLike) else mcp
    used = {found[1] for found in _VARIABLE.finditer(str(content))}
    return [name for name in names if name not in used]
