"""The `kvgate` command. Each command imports what it needs when it runs, so help comes quickly."""

from typing import Annotated

import typer

from kvgate.cli.batch import batch
from kvgate.cli.check import check
from kvgate.cli.demo import demo
from kvgate.cli.keygen import keygen
from kvgate.cli.load import load
from kvgate.cli.plan import plan
from kvgate.cli.serve import serve
from kvgate.cli.usage import usage

# A traceback with local variables could show keys.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for command in (serve, check, plan, demo, load, batch, keygen, usage):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"kvgate {version('kvgate')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """An OpenAI-compatible admission-control proxy for vLLM."""


def main() -> None:
    app(prog_name="kvgate")
