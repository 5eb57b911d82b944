"""A job from its two files to its last row. Nothing in the output changes until all is checked."""

from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic

from kvgate.batch.errors import Unusable
from kvgate.batch.order import by_shared_prefix
from kvgate.batch.progress import Progress
from kvgate.batch.results import Results
from kvgate.batch.rows import Error, dump_row
from kvgate.batch.sender import Sender
from kvgate.batch.server import Server
from kvgate.batch.source import Rejected, Source, shown


class Job:
    """Entering it reads both files and orders the work. `run` does the rest."""

    def __init__(self, path: Path, out: Path, server: Server, progress: Progress) -> None:
        self._path, self._out, self._server, self._progress = path, out, server, progress
        self._rejected: list[Rejected] = []

    def __enter__(self) -> "Job":
        with ExitStack() as files:
            self._source = source = files.enter_context(closing(Source(self._path)))
            self._results = files.enter_context(closing(Results(self._out)))
            if self._out.samefile(self._path):
                raise Unusable(f"--out is the input itself, {self._path}; give another file")
            self._order = by_shared_prefix(self._unanswered(), lambda at: source.read(at).prompt())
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

    def _unanswered(self) -> list[int]:
        """Sets the input's lines against the rows of earlier runs."""
        progress, unanswered = self._progress, []
        unmatched = self._results.successes()
        for line in self._source.scan():
            progress.num_lines += 1
            if isinstance(line, Rejected):
                self._rejected.append(line)
            elif unmatched.pop(line.digest, None):
                progress.succeeded(None)
            else:
                unanswered.append(line.index)
        if not progress.num_lines:  # or a failed export would pass for a finished job
            raise Unusable(f"{self._path} is empty; it needs one request on each line")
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
