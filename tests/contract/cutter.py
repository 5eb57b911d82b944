"""A relay in front of vLLM that breaks the connection in the middle of a stream."""

import json
import re
import socket
import socketserver
import threading
from collections import deque
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class Cutter(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.target = urlsplit(url).hostname, urlsplit(url).port
        self.cuts = deque()  # after how many events to cut each of the next answers
        self.num_cuts = 0
        self.bodies = []  # of clients' requests, continuations included


class _Relay(socketserver.StreamRequestHandler):
    """One request at a time, each with a length, as kvgate sends them."""

    def handle(self):
        self._events_left = None
        with socket.create_connection(self.server.target) as vllm, suppress(OSError):
            threading.Thread(target=self._answer, args=[vllm], daemon=True).start()
            while head := self._head():
                lengths = [each for each in head if each.lower().startswith(b"content-length:")]
                body = self.rfile.read(int(lengths[0][15:])) if lengths else b""
                self._events_left = None
                if b'"request_id"' in body and b"-rehearsal" not in body:
                    self.server.bodies.append(json.loads(body))
                    self._events_left = self.server.cuts.popleft() if self.server.cuts else None
                vllm.sendall(b"".join(head) + b"\r\n" + body)
            vllm.shutdown(socket.SHUT_RDWR)

    def _head(self):
        lines = []
        while (line := self.rfile.readline()).strip():
            lines.append(line)
        return lines

    def _answer(self, vllm):
        with suppress(OSError):
            while data := vllm.recv(1 << 16):
                for piece in re.split(rb"(?=data: [{\[])", data):
                    if self._events_left is not None and piece.startswith(b"data: "):
                        if not self._events_left:
                            self.server.num_cuts += 1
                            raise ConnectionAbortedError
                        self._events_left -= 1
                    self.connection.sendall(piece)
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def cutting(url):
    with Cutter(url) as cutter:
        threading.Thread(target=cutter.serve_forever, daemon=True).start()
        yield cutter
        cutter.shutdown()
