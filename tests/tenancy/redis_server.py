"""A real Redis or Valkey server for one test, on a socket of its own."""

import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import redis


class RedisServer:
    def __init__(self, *flags):
        self._flags = flags
        self._program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not self._program:
            pytest.skip("neither redis-server nor valkey-server is installed")
        self._folder = tempfile.TemporaryDirectory()  # pytest's paths are too long for a socket
        self._socket = f"{self._folder.name}/redis.sock"
        Path(self._folder.name, "redis.conf").touch()  # a Sentinel needs one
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
        flags = ["redis.conf", "--port", "0", "--unixsocket", self._socket, "--save", ""]
        self._process = subprocess.Popen(
            [self._program, *flags, *self._flags], cwd=self._folder.name, stdout=subprocess.DEVNULL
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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def cluster_node():
    """Cluster mode needs ports, though the tests still reach it by its socket."""
    ports = ("--port", str(free_port()), "--cluster-port", str(free_port()))
    return RedisServer("--cluster-enabled", "yes", "--bind", "127.0.0.1", *ports)
