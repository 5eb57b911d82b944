"""A job from its two files to its last row. Nothing in the output changes until all is checked."""

from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic

from kvgate.batch.errors import Stopped, Unusable
from kvgate.batch.order import by_shared_prefix
from kvgate.batch.progress import Progress
from kvgate.batch.results import Results
from kvgate.batch.rows import Error, dump_row
from kvgate.batch.sender import Sender
from kvgate.batch.server import Server
from kvgate.batch.source import Rejected, Source, shown


class Job:
    """Call `check_server` first. Entering reads both files and orders the work, for `run`."""

    def __init__(self, path: Path, out: Path, server: Server, progress: Progress) -> None:
        self._path, self._out, self._server, self._progress = path, out, server, progress
        self._rejected: list[Rejected] = []
        self._num_compared = 0

    async def check_server(self) -> None:
        """Reading can take minutes, so a wrong address or key stops the job before that."""
        with ExitStack() as files:
            self._open(files)
            try:
                async with self._server as server:
                    await server.check()
            except Stopped:
                # A job that may be finished goes on, since it would need no server.
                if self._source.has_more_lines_than(len(self._successes())):
                    raise

    def __enter__(self) -> "Job":
        with ExitStack() as files:
            self._open(files)
            self._order = by_shared_prefix(self._unanswered(), self._prompt_of)
            self._files = files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    async def run(self) -> None:
        """Raises `Stopped` unless every line has its row."""
        results, progress = self._results, self._progress
        try:
            async with self._server as server:
                if self._order:
                    await server.check()
                results.keep_only_successes()
                for bad in self._rejected:
                    error = Error(bad.code, bad.message, bad.param, bad.number)
                    results.append(dump_row(bad.number, bad.custom_id, None, error))
                    progress.failed(error)
                if self._order:
                    await Sender(self._order, self._source, results, server, progress).run()
            results.sync()
        finally:
            progress.sum_up(monotonic())

    def _open(self, files: ExitStack) -> None:
        self._source = files.enter_context(closing(Source(self._path)))
        self._source.check_format()
        self._results = files.enter_context(closing(Results(self._out)))
        if self._out.samefile(self._path):
            raise Unusable(f"--out is the input itself, {self._path}; give another file")

    def _successes(self) -> dict[int, int]:
        def on_row(number: int) -> None:
            self._progress.reading(lambda: f"Reading {self._out}: {number:,} rows", monotonic())

        return self._results.successes(on_row)

    def _prompt_of(self, index: int) -> bytes:
        self._num_compared += 1
        self._progress.reading(
            lambda: f"Ordering by shared prefix: {self._num_compared:,} comparisons", monotonic()
        )
        return self._source.read(index).prompt()

    def _how_far(self) -> str:
        num_lines, share = self._progress.num_lines, self._source.share_read
        return f"Reading {self._path}: {num_lines:,} lines ({share:.0%})"

    def _unanswered(self) -> list[int]:
        """Sets the input's lines against the rows of earlier runs."""
        progress, unanswered = self._progress, []
        unmatched = self._successes()
        for line in self._source.scan():
            progress.num_lines += 1
            progress.reading(self._how_far, monotonic())
            if isinstance(line, Rejected):
                self._rejected.append(line)
            elif unmatched.pop(line.digest, None):
                progress.succeeded(None)
            else:
                unanswered.append(line.index)
        if unmatched:
            number = min(unmatched.values())
            raise Unusable(
                f"{self._out} answers lines that {self._path} does not have, or that have changed: "
                f"{len(unmatched):,} in all. The first is its line {number}, with the custom_id "
                f"{shown(self._results.custom_id_at(number))}. Give another --out, or delete "
                "those rows."
            )
        if progress.num_succeeded or self._results.num_failed_before:
            progress.say(
                f"Resuming: {progress.num_succeeded:,} of {progress.num_lines:,} have succeeded, "
                f"and {self._results.num_failed_before:,} that failed will be tried again."
            )
        return unanswered
