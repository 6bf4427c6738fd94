"""Checks of a server's URL and API key, made so that no message or stored config reveals the key."""

from __future__ import annotations

import ipaddress
import os
import re

import httpx

from ding_rlhf.errors import InputError
from ding_rlhf.redaction import is_secret_parameter, remember_secret, with_secrets_hidden


def read_key(variable: str) -> str:
    """Return the API key in an environment variable, and register it to be hidden in logs and files."""
    key = os.environ.get(variable, "").strip()
    if not key and re.fullmatch(r"[A-Z][A-Z0-9_]*", variable):
        raise InputError(f"The environment variable {variable} (api_key_env) is not set.")
    if not key:  # the name is not shown, since it may be the key itself
        raise InputError("api_key_env must be the name of an environment variable that is set, not the key itself.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The environment variable {variable} (api_key_env) holds characters that no key has.")
    remember_secret(key)
    return key


def is_loopback(host: str) -> bool:
    """Return whether a host name or address means this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_url(text: str) -> httpx.URL:
    """Parse an HTTP(S) URL, and refuse one with credentials in it. The errors omit the URL, which may hold a key."""
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, ValueError):
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) >= 2**16:
        raise InputError("url must have the form http://host:port/path, or https://...")
    if url.userinfo or any(map(is_secret_parameter, url.params)):
        raise InputError("url holds a key or password, which proxies and servers log. Use api_key_env.")
    with_secrets_hidden(text)  # registers a key in the path as a secret
    return url
