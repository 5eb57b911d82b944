"""Writes lines from a thread, so that a reader who stalls costs lines and never requests."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

FLUSH_SECONDS = 0.1
_MAX_BACKLOG = 50_000  # lines; about 25 MB
_STDERR = 2


def write_all(descriptor: int, data: bytes) -> None:
    # Past Python's buffer: a thread stuck holding its lock would abort the interpreter's exit.
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


class LineWriter:
    def __init__(self, write: Callable[[bytes], None], max_backlog: int = _MAX_BACKLOG) -> None:
        self._write, self._max_backlog = write, max_backlog
        self._lines: deque[bytes] = deque()
        self._num_shed = 0
        self._num_unwritten = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    @property
    def num_dropped(self) -> int:
        return self._num_shed + self._num_unwritten

    def add_line(self, line: bytes) -> None:
        if len(self._lines) >= self._max_backlog:
            self._num_shed += 1
        else:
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
        except (OSError, ValueError):  # a closed pipe, a full disk, a closed file
            self._num_unwritten += len(lines)


class StderrHandler(logging.Handler):
    """For messages to people. `logging` closes it when the process exits."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = LineWriter(partial(write_all, _STDERR), max_backlog=1000)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.add_line(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        self._lines.close()
        super().close()


def log_to_stderr(level: int = logging.INFO, prefix: str = "") -> None:
    """Messages for people go to stderr, which leaves stdout to the request log."""
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s {prefix}%(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        handlers=[StderrHandler()],
    )
    logging.captureWarnings(True)
    logging.getLogger("kvgate").setLevel(level)
