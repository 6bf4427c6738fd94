"""The HTTP server of `ding-rlhf serve-reward`, which scores the requests of a `ServedReward` with a reward model."""

from __future__ import annotations

import hmac
import json
import logging
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

from ding_rlhf.data.messages import Messages, WithTools, check_prompt, check_text
from ding_rlhf.data.readers.json_text import parse_document
from ding_rlhf.errors import InputError, describe

if TYPE_CHECKING:
    from ding_rlhf.reward_model.language import LanguageRewardModel

log = logging.getLogger(__name__)
MAX_REQUEST_BYTES = 2**26


class RewardServer(ThreadingHTTPServer):
    """Takes its port when it is made, so that a busy port is reported before the model loads.

    Port 0 picks a free one, which `url` then gives. With a `key`, clients must send it as a bearer token.
    """

    request_queue_size = 256

    def __init__(self, host: str, port: int, key: str | None = None) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.key, self._model_lock = key, threading.Lock()
        try:
            super().__init__((host, port), _Handler)
        except (OSError, UnicodeError, TypeError) as error:
            raise InputError(f"Cannot listen on {host}, port {port} ({describe(error)}).") from error
        self.url = f"http://[{host}]:{self.server_port}" if ":" in host else f"http://{host}:{self.server_port}"

    def serve(self, model: LanguageRewardModel) -> None:
        """Answer requests until `shutdown` is called."""
        self.model = model
        self.serve_forever()

    def scores(self, body: bytes) -> list[dict[str, float]]:
        """Score one request's body. Requests take turns on the model."""
        prompts, responses = _read_request(body)
        with self._model_lock:
            return self.model.score_texts(prompts, responses)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("A connection from %s broke.", client_address[0], exc_info=True)


def _read_request(body: bytes) -> tuple[list[str | Messages], list[str]]:
    """Return a request's prompts and responses, checked."""
    request = parse_document(body, "The request")
    fields = request if isinstance(request, dict) else {}
    prompts, responses = fields.get("prompts"), fields.get("responses")
    if not (isinstance(prompts, list) and isinstance(responses, list) and 0 < len(prompts) == len(responses)):
        raise InputError("The request needs 'prompts' and 'responses': two lists of one length, not empty.")
    tools = fields.get("tools") or [None] * len(prompts)
    if not isinstance(tools, list) or len(tools) != len(prompts):
        raise InputError("'tools' must have a list, or null, for each prompt.")
    for i, offered in enumerate(tools):
        prompt = check_prompt(prompts[i], f"Prompt {i + 1}")
        prompts[i] = WithTools(prompt, offered) if offered and isinstance(prompt, list) else prompt
    return prompts, [check_text(response, f"Response {number}") for number, response in enumerate(responses, 1)]


class _Handler(BaseHTTPRequestHandler):
    server: RewardServer
    timeout = 60  # seconds that a client may stay silent

    def do_GET(self) -> None:
        self._reply(200, {"status": "ok"})

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not (length.isascii() and length.isdecimal()):
            return self._reply(411, {"error": "The request needs a Content-Length."})
        if int(length) > MAX_REQUEST_BYTES:
            return self._reply(413, {"error": f"A request may have {MAX_REQUEST_BYTES} bytes at most."})
        body, authorization = self.rfile.read(int(length)), self.headers.get("Authorization", "")
        if self.server.key and not hmac.compare_digest(authorization.encode(), f"Bearer {self.server.key}".encode()):
            return self._reply(401, {"error": "The key is missing or wrong."})
        try:
            status, content = 200, dict[str, Any](scores=self.server.scores(body))
        except InputError as error:
            status, content = 400, {"error": str(error)}
        except Exception as error:  # such as running out of memory: the next request may fit
            log.warning("A request failed (%s).", describe(error))
            status, content = 500, {"error": describe(error)}
        return self._reply(status, content)

    def _reply(self, status: int, content: dict[str, Any]) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Print no line for each request."""
