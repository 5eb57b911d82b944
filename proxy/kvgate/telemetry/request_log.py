"""One JSON line for each request, on stdout."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable

import orjson

from kvgate.telemetry.record import Record

FLUSH_SECONDS = 0.1
_MAX_BACKLOG = 50_000  # lines; about 25 MB


def write_stdout(data: bytes) -> None:
    # Past sys.stdout's buffer: a thread stuck holding its lock would abort the interpreter's exit.
    view = memoryview(data)
    while view:
        view = view[os.write(sys.stdout.fileno(), view) :]


class RequestLog:
    """A thread does the writing, so a reader that stalls costs log lines and never requests."""

    def __init__(self, write: Callable[[bytes], None] = write_stdout) -> None:
        self._write = write
        self._lines: deque[bytes] = deque()
        self._num_shed = 0
        self._num_unwritten = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="request-log", daemon=True)
        self._thread.start()

    @property
    def num_dropped(self) -> int:
        return self._num_shed + self._num_unwritten

    def add(self, record: Record) -> None:
        if len(self._lines) >= _MAX_BACKLOG:
            self._num_shed += 1
            return
        line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z)
        self._lines.append(line)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(timeout=2)

    def _run(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        try:
            if lines:
                self._write(b"".join(lines))
        except (OSError, ValueError):  # a closed pipe, a full disk, a closed stdout
            self._num_unwritten += len(lines)
