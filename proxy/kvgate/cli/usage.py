from datetime import date, datetime
from typing import Annotated

import typer
from typer import Option

from kvgate.cli import process
from kvgate.cli.options import ConfigFile

_FIELDS = ("tenant", "member", "key", "model", "day")


def _day_option(meaning: str, default: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = Option(
        formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help=meaning, show_default=default
    )
    return option


def usage(
    config: ConfigFile = None,
    by: Annotated[
        str, Option(metavar="FIELDS", help=f"Any of {', '.join(_FIELDS)}, with commas between.")
    ] = "tenant",
    since: Annotated[datetime | None, _day_option("The first day, in UTC.", "all kept")] = None,
    until: Annotated[datetime | None, _day_option("The last day, included.", "all kept")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list of rows.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV for a spreadsheet.")] = False,
) -> None:
    """Show who used how many tokens, from the settings' state_dir or store."""
    from kvgate.settings import SettingsError, load_settings
    from kvgate.tenancy.usage import UsageError, keeper_for, report

    fields = list(dict.fromkeys(by.lower().replace(",", " ").split()))
    if not fields or not set(fields) <= set(_FIELDS):
        process.fail(f"--by takes any of {', '.join(_FIELDS)}, not {by!r}.", process.EXIT_BAD_INPUT)
    if as_json and as_csv:
        process.fail("Give --json or --csv, not both.", process.EXIT_BAD_INPUT)
    if since and until and since > until:
        process.fail("--since is after --until.", process.EXIT_BAD_INPUT)
    try:
        keeper = keeper_for(load_settings(config))
    except SettingsError as error:
        process.fail(error, process.EXIT_BAD_INPUT)
    if keeper is None:
        place = config or "a --config file"
        process.fail(
            f"No usage is kept: set state_dir or store in {place}.", process.EXIT_BAD_INPUT
        )
    first, last = since.date() if since else date.min, until.date() if until else date.max

    async def read() -> report.Sums:
        try:
            return await report.summed(keeper.rows(first, last), fields)
        finally:
            await keeper.close()

    try:
        sums = process.run(read())
    except UsageError as error:
        process.fail(error)
    write = report.as_json if as_json else report.as_csv if as_csv else report.as_table
    typer.echo(write(sums, fields), nl=False)
