"""A real llama-server on loopback."""

import contextlib
import os
import shutil
import signal
import subprocess
import time

import httpx
import pytest

from launching import free_port

needs_llama_server = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="llama-server is not on PATH (conda-forge's llama.cpp has it)"
)


class LlamaServer:
    """A llama-server process with the given options, which a test may kill and start again on the same port."""

    def __init__(self, log, *options):
        self._port, self._log, self._options = free_port(), log, list(map(str, options))
        self.url = f"http://127.0.0.1:{self._port}"
        self.start()

    def start(self):
        """Start the server, and wait until it is healthy."""
        command = ["llama-server", "--host", "127.0.0.1", "--port", self._port, "--threads", "1", "--offline"]
        cache = {"LLAMA_CACHE": str(self._log.parent / "cache"), "HF_HUB_CACHE": str(self._log.parent / "cache")}
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [*command, *self._options], stdout=log, stderr=log, env=os.environ | cache, start_new_session=True
            )
        while self._process.poll() is None:
            with contextlib.suppress(httpx.HTTPError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return
            time.sleep(0.05)
        raise AssertionError(self._log.read_text()[-3000:])

    def kill(self):
        """Kill the server, and the process that it has started for each model."""
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


@contextlib.contextmanager
def llama_server(folder, *options):
    server = LlamaServer(folder / "llama-server.log", *options)
    try:
        yield server
    finally:
        server.kill()
