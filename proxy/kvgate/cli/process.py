"""What the commands share: setting the process up, and ending it with a clear message."""

import contextlib
import resource
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

import typer

T = TypeVar("T")

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2  # as for an unknown flag

_MAX_OPEN_FILES = 1 << 20
_MACOS_MAX_OPEN_FILES = 10_240  # it calls its limit infinite, and refuses more than this


def fail(message: object, code: int = EXIT_FAILED) -> NoReturn:
    for line in str(message).splitlines():
        typer.echo(f"kvgate: {line}", err=True)
    raise typer.Exit(code)


def set_up_logging() -> None:
    from kvgate.telemetry.lines import log_to_stderr

    log_to_stderr()


def raise_open_file_limit() -> None:
    """A waiting request holds a socket and a running one two, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_MAX_OPEN_FILES, _MACOS_MAX_OPEN_FILES):
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft == resource.RLIM_INFINITY or soft >= limit:
            return
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return


def run(main: Coroutine[Any, Any, T]) -> T:
    """Runs a command that holds many connections."""
    import uvloop

    raise_open_file_limit()
    return uvloop.run(main)
