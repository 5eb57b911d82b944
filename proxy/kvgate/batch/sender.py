"""Sends the lines in their order, and sees each through to its one row.

A refusal costs nothing, so a refused line is sent as often as it takes. Any other failure may have
been billed. It uses up one of the line's few tries, and the next waits until the server is up.
"""

import asyncio
import contextlib
import heapq
import random
import resource
from collections import Counter
from time import monotonic

from kvgate.api import API_OF_PATH
from kvgate.batch.errors import Stopped
from kvgate.batch.progress import Progress, duration
from kvgate.batch.replies import Reply, Verdict
from kvgate.batch.results import Results
from kvgate.batch.rows import dump_row
from kvgate.batch.server import Server
from kvgate.batch.source import Source
from kvgate.batch.window import MAX_REQUESTS, Window

MAX_FAULTS = 4  # of one line
REFUSAL_SECONDS = 1.0  # a balancer that says 503 later than this may have passed the request on
RETRY_SECONDS = 1.0  # where a reply has no hint. It doubles with each of a line's faults
MAX_DOWN_SECONDS = 1800.0  # long enough for a large model to load again
TICK_SECONDS = 1.0

_SPARE_FILES = 32


class Sender:
    def __init__(
        self, order: list[int], source: Source, results: Results, server: Server, progress: Progress
    ) -> None:
        self._order, self._source, self._results = order, source, results
        self._server, self._progress = server, progress
        # A heap of places in the order, so that a line which is tried again rejoins its prefix.
        self._unsent = list(range(len(order)))
        num_bytes = sum(source.sizes[index] for index in order)
        self._window = Window(num_bytes / len(order), _max_connections())
        self._faults: Counter[int] = Counter()
        self._found_paths: dict[str, str] = {}  # by model, for lines that suit two routes
        self._rerouted: set[int] = set()
        self._down_since: float | None = None
        self._hindrance: str | None = None  # the latest refusal, until something is answered
        self._reason_to_stop: str | None = None
        self._stopping, self._room_changed = asyncio.Event(), asyncio.Event()
        progress.begin(len(order), num_bytes, monotonic())

    async def run(self) -> None:
        """Raises `Stopped` if lines are left."""
        try:
            async with asyncio.TaskGroup() as tasks:
                ticking = tasks.create_task(self._tick())
                await self._fill_window(tasks)
                ticking.cancel()
        except* Stopped as errors:  # a file has failed, so answers under way could not be kept
            self._reason_to_stop = str(errors.exceptions[0])
        if self._reason_to_stop:
            raise Stopped(self._reason_to_stop)

    async def _fill_window(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            while self._unsent and not self._stopping.is_set():
                num_bytes = self._source.sizes[self._order[self._unsent[0]]]
                if not self._window.has_room(num_bytes):
                    break
                self._window.enter(num_bytes)
                tasks.create_task(self._take_turn(heapq.heappop(self._unsent), num_bytes))
            if not self._window.num_requests:
                return
            await self._room_changed.wait()
            self._room_changed.clear()

    async def _take_turn(self, place: int, num_bytes: int) -> None:
        """A refused line keeps its room while it waits, or the next would only be refused too."""
        if (seconds := await self._try(self._order[place], num_bytes)) is not None:
            await self._pause(seconds)
            heapq.heappush(self._unsent, place)
        self._window.leave(num_bytes)
        self._room_changed.set()

    async def _try(self, index: int, num_bytes: int) -> float | None:
        """The time until the line's next try, or None once it has its row."""
        line = self._source.read(index)
        custom_id, digest, body = line.custom_id, line.digest(), line.body()
        model, path, other_path = str(line.values.get("model")), line.path, line.other_path
        if other_path and self._found_paths.get(model) == other_path:
            path, other_path = other_path, path
        del line  # or the body would be held twice
        sent_at = monotonic()
        reply = await self._server.post(path, body)
        verdict, now = reply.verdict, monotonic()
        if other_path and reply.lacks_route and index not in self._rerouted:
            self._rerouted.add(index)
            self._found_paths[model] = other_path
            return 0
        if verdict is Verdict.DOWN and reply.is_lost and now - sent_at > REFUSAL_SECONDS:
            verdict = Verdict.FAULT
        if verdict is Verdict.FAULT and not await self._until_up(reply):
            return 0
        self._note_health(verdict, reply, now)

        error = None
        match verdict:
            case Verdict.BARRED | Verdict.BUSY | Verdict.DOWN:
                return self._put_off(index, verdict, reply, now)
            case Verdict.FAULT if self._faults[index] + 1 < MAX_FAULTS:
                self._faults[index] += 1
                if reply.is_lost:  # perhaps for waiting too long, which a shorter queue mends
                    self._window.refused(now)
                return _jittered(RETRY_SECONDS * 2 ** (self._faults[index] - 1))
            case Verdict.FAULT | Verdict.REJECTED:
                error = reply.error(self._source.numbers[index])
        self._results.append(dump_row(digest, custom_id, reply.response(), error))
        self._faults.pop(index, None)
        self._progress.worked_off(num_bytes)
        if error:
            self._progress.failed(error)
        else:
            self._progress.succeeded(reply.usage(API_OF_PATH[path]))
            # Without that header, as in shadow mode, nothing would ever stop the window's growth.
            if (waited := reply.waited_seconds) is not None:
                self._window.answered(num_bytes, waited, now - sent_at, now)
        return None

    async def _until_up(self, reply: Reply) -> bool:
        """False if the job stops first."""
        while not await self._server.is_up():
            self._note_health(Verdict.DOWN, reply, monotonic())
            await self._pause(_jittered(RETRY_SECONDS))
            if self._stopping.is_set():
                return False
        return True

    async def _pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._stopping.wait()

    def _put_off(self, index: int, verdict: Verdict, reply: Reply, now: float) -> float:
        hint = reply.retry_seconds
        if verdict is Verdict.BARRED or (hint or 0) > MAX_DOWN_SECONDS:
            when = f" Try again in {duration(hint)}." if hint else ""
            # One line that is larger than a whole budget would stop every run, so it is named.
            line = f"line {self._source.numbers[index]} ({reply.code})"
            self._stop(f"stopped at {line}: {self._server.why_barred(reply)}{when}")
        seconds = hint or _jittered(RETRY_SECONDS)
        self._window.refused(now + seconds)
        return seconds

    def _note_health(self, verdict: Verdict, reply: Reply, now: float) -> None:
        is_held = verdict in (Verdict.BUSY, Verdict.DOWN)
        self._hindrance = f"held by {reply.code}" if is_held else None
        url = self._server.url
        if verdict is not Verdict.DOWN:
            if self._down_since is not None:
                self._down_since = None
                self._window.reopen()
        elif self._down_since is None:
            self._down_since = now
        elif now - self._down_since >= MAX_DOWN_SECONDS:
            self._stop(f"{url} has been down for {duration(MAX_DOWN_SECONDS)}. {reply.message}")

    def _stop(self, reason: str) -> None:
        """No more is sent. Answers under way are paid for, so they are awaited."""
        self._reason_to_stop = self._reason_to_stop or reason
        self._stopping.set()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            hindrance = "stopping" if self._stopping.is_set() else self._hindrance
            self._progress.tick(self._window.num_requests, hindrance, monotonic())
            await asyncio.to_thread(self._results.sync)


def _jittered(seconds: float) -> float:
    return seconds * random.uniform(1, 2)


def _max_connections() -> int:
    num_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if num_files == resource.RLIM_INFINITY:
        return MAX_REQUESTS
    return max(1, min(MAX_REQUESTS, num_files - _SPARE_FILES))
