import json
from datetime import UTC, datetime
from typing import Annotated, NoReturn

import typer

from kvgate.cli import process
from kvgate.cli.options import ConfigFile, Upstreams, read_settings

_MAX_SECONDS = 600


def check(
    upstreams: Upstreams = None,
    config: ConfigFile = None,
    seconds: Annotated[float, typer.Option(help="How long to watch the metrics.")] = 5,
    offline: Annotated[
        bool,
        typer.Option(
            "--offline",
            help="Check only the settings, and contact nothing. Absent secrets are no fault.",
        ),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check the settings, the store and each vLLM server, and name what limits it now."""
    from kvgate.settings import SettingsError

    def refuse(cause: object) -> NoReturn:
        if as_json:
            typer.echo(json.dumps({"can_serve": False, "error": str(cause)}, indent=2))
        process.fail(cause, process.EXIT_BAD_INPUT)

    if not 0 < seconds <= _MAX_SECONDS:
        refuse(f"--seconds must be over 0 and at most {_MAX_SECONDS}")
    absent: set[str] = set()
    try:
        settings = read_settings(config, upstreams, absent if offline else None)
    except SettingsError as error:
        refuse(error)

    from kvgate.sizing.check_report import offline_report, render, report, with_findings
    from kvgate.sizing.settings_findings import expiring_keys, not_checked
    from kvgate.sizing.text import printable

    if offline:
        result = with_findings(offline_report(), not_checked(absent))
    else:
        from kvgate.sizing.survey import survey
        from kvgate.tenancy.usage.checkup import with_usage_checked

        result = report(process.run(survey(settings, seconds)), settings.models)
        result = process.run(with_usage_checked(result, settings))
    result = with_findings(result, expiring_keys(settings, datetime.now(UTC)))
    typer.echo(json.dumps(result, indent=2) if as_json else printable(render(result)))
    if result["can_serve"] is False:
        raise typer.Exit(process.EXIT_FAILED)
