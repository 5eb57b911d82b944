"""A real Redis or Valkey server for one test, on a socket of its own."""

import shutil
import signal
import subprocess
import tempfile
import time

import pytest
import redis


class RedisServer:
    def __init__(self):
        self._program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not self._program:
            pytest.skip("neither redis-server nor valkey-server is installed")
        self._folder = tempfile.TemporaryDirectory()  # pytest's paths are too long for a socket
        self._socket = f"{self._folder.name}/redis.sock"
        self.url = f"unix://{self._socket}"
        self.client = redis.Redis.from_url(self.url, decode_responses=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        self._folder.cleanup()

    def start(self):
        """Starts it empty."""
        flags = ["--port", "0", "--unixsocket", self._socket, "--save", ""]
        self._process = subprocess.Popen(
            [self._program, *flags], cwd=self._folder.name, stdout=subprocess.DEVNULL
        )
        while self._process.poll() is None:
            try:
                self.client.ping()
                return
            except redis.ConnectionError:
                time.sleep(0.01)
        pytest.fail(f"{self._program} did not start")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)
