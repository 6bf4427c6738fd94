"""HTTP servers on loopback, for tests."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = SimpleNamespace(path=self.path, headers=self.headers, body=body, time=time.monotonic())
        self.server.requests.append(request)
        reply = self.server.answer(request)
        if reply is None:
            return
        status, content, headers = (*reply, {})[:3] if isinstance(reply, tuple) else (200, reply, {})
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def running(server, serve):
    """Call `serve` in a thread while the block runs, and then shut the server down."""
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def serving(answer):
    """Return a context with a server, which has its `url` and the `requests` that it has received.

    `answer(request)` returns the JSON, or (status, JSON or bytes[, headers]), or None to hang up.
    """
    server = _Server(("127.0.0.1", 0), _Handler)
    server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
    return running(server, lambda: server.serve_forever(0.01))


def completion(text, finish_reason="stop"):
    """Return the JSON of an OpenAI-style chat completion."""
    return {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]}
