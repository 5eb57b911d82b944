import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from kvgate.cli import process

if TYPE_CHECKING:
    from kvgate.batch.job import Job

_EXIT_STOPPED = 3
_EXIT_SIGNAL_BASE = 128  # as shells report a signal
_RESUME = "Run the same command again to resume."


def batch(
    path: Annotated[Path, Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")],
    out: Annotated[
        Path, Option(metavar="OUT.jsonl", help="Gets a row for each line. If it exists, resume.")
    ],
    url: Annotated[str, Option("--url", metavar="URL", help="kvgate, with or without /v1.")],
    key: Annotated[
        str | None, Option("--key", metavar="KEY", help="The API key, env:NAME or file:PATH.")
    ] = None,
) -> None:
    """Run a file of requests through kvgate, ordered by shared prefix. Run it again to resume."""
    from kvgate.batch.errors import Stopped, Unusable
    from kvgate.batch.job import Job
    from kvgate.batch.progress import Progress, printable
    from kvgate.batch.server import Server

    progress = Progress(sys.stderr)
    try:
        job = Job(path, out, Server(url, key), progress)
        process.run(job.check_server())
        with job:
            number = process.run(_until_signal(job))
    except KeyboardInterrupt:
        number = signal.SIGINT
    except Unusable as error:
        process.fail(printable(str(error)), process.EXIT_BAD_INPUT)
    except Stopped as error:
        process.fail(f"{printable(str(error))}\n{_RESUME}", _EXIT_STOPPED)
    if number:
        process.fail(f"interrupted. {_RESUME}", _EXIT_SIGNAL_BASE + number)
    if progress.failures:
        raise typer.Exit(process.EXIT_FAILED)


async def _until_signal(job: "Job") -> int | None:
    """The signal that ended the job, if one did. Requests in flight are dropped."""
    import asyncio

    running, received = asyncio.create_task(job.run()), []

    def interrupt(number: int) -> None:
        received.append(number)
        running.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    try:
        await running
    except asyncio.CancelledError:
        return received[0]
    return None
