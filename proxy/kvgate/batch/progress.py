"""The job's counts, and telling a person about them: one live line, or now and then in a log."""

import contextlib
import re
import shutil
from collections import Counter, deque
from collections.abc import Callable
from typing import TextIO

from kvgate.admission import Usage
from kvgate.batch.rows import Error

# The time left is judged by bytes, since the order can put all the long prompts at one end. Every
# line counts for this many more, which stand for its answer.
_ANSWER_BYTES = 2000
_RATE_SECONDS = 300
_FIRST_LOG_SECONDS, _MAX_LOG_SECONDS = 2.0, 60.0
_READING_SECONDS = 1.0
_MAX_SHOWN_CODES = 10
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    def __init__(self, stream: TextIO) -> None:
        self.num_lines = self.num_succeeded = 0
        self.failures: Counter[str] = Counter()  # by code
        self._stream, self._is_terminal = stream, stream.isatty()
        self._work_left = 0
        self._history: deque[tuple[float, int]] = deque()  # times, and the work left then
        self._prompt_tokens = self._output_tokens = 0
        self._cached_tokens: int | None = None  # None unless vLLM reports them
        self._began_at = self._log_at = 0.0
        self._reading_shown_at: float | None = None

    @property
    def num_left(self) -> int:
        return self.num_lines - self.num_succeeded - self.failures.total()

    def reading(self, describe: Callable[[], str], now: float) -> None:
        """Called for each line that is read before the first is sent. A short job shows nothing."""
        if self._reading_shown_at is None:
            self._began_at = self._log_at = self._reading_shown_at = now
        elif now - self._reading_shown_at >= _READING_SECONDS:
            self._reading_shown_at = now
            self._show(describe(), now)

    def begin(self, num_lines: int, num_bytes: int, now: float) -> None:
        """So much is about to be sent."""
        self._work_left = num_bytes + num_lines * _ANSWER_BYTES
        self._history.append((now, self._work_left))
        self._began_at, self._log_at = now, now + _FIRST_LOG_SECONDS

    def succeeded(self, usage: Usage | None) -> None:
        self.num_succeeded += 1
        if usage:
            self._prompt_tokens += usage.prompt_tokens
            self._output_tokens += usage.output_tokens
            if usage.cached_tokens is not None:
                self._cached_tokens = (self._cached_tokens or 0) + usage.cached_tokens

    def failed(self, error: Error) -> None:
        """The first of each kind is shown at once, so that a mistake in every line is seen."""
        self.failures[error.code] += 1
        if self.failures[error.code] == 1 and len(self.failures) <= _MAX_SHOWN_CODES:
            self.say(f"Line {error.line} failed ({error.code}): {error.message}")

    def worked_off(self, num_bytes: int) -> None:
        self._work_left -= num_bytes + _ANSWER_BYTES

    def tick(self, num_in_flight: int, hindrance: str | None, now: float) -> None:
        self._history.append((now, self._work_left))
        while self._history[1][0] < now - _RATE_SECONDS:
            self._history.popleft()
        since, work_left_then = self._history[0]
        num_done = self.num_lines - self.num_left
        parts = [f"{num_done:,} of {self.num_lines:,} ({100 * num_done // self.num_lines}%)"]
        if self.failures:
            parts.append(f"{self.failures.total():,} failed")
        parts.append(f"{num_in_flight:,} in flight")
        if work := work_left_then - self._work_left:
            parts.append(f"about {duration(self._work_left * (now - since) / work)} left")
        if hindrance:
            parts.append(hindrance)
        self._show(", ".join(parts), now)

    def say(self, text: str) -> None:
        self._write((_CLEAR_LINE if self._is_terminal else "") + printable(text) + "\n")

    def sum_up(self, now: float) -> None:
        text = f"{self.num_succeeded:,} of {self.num_lines:,} succeeded"
        if self.failures:
            kinds = self.failures.most_common(_MAX_SHOWN_CODES)
            causes = ", ".join(f"{count:,} {code}" for code, count in kinds)
            text += f", {self.failures.total():,} failed ({causes})"
        self.say(text + (f", {self.num_left:,} still to run." if self.num_left else "."))
        if self._prompt_tokens:
            cached = self._cached_tokens
            share = "" if cached is None else f" ({cached / self._prompt_tokens:.0%} cached)"
            self.say(
                f"This run took {duration(now - self._began_at)}, for {self._prompt_tokens:,} "
                f"prompt tokens{share} and {self._output_tokens:,} output tokens."
            )

    def _show(self, text: str, now: float) -> None:
        text = printable(text)
        if self._is_terminal:
            self._write(_CLEAR_LINE + text[: shutil.get_terminal_size().columns - 1])
        elif now >= self._log_at:
            self._log_at = now + min(now - self._began_at, _MAX_LOG_SECONDS)
            self._write(text + "\n")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or a full log must not end the job
            self._stream.write(text)
            self._stream.flush()


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def printable(text: str) -> str:
    """Messages come from servers and files, and must not steer the terminal or forge a log line."""
    return _CONTROL.sub(" ", text)
