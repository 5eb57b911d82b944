"""The flags that lead to settings."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from kvgate.settings import Settings

Upstreams = Annotated[
    list[str] | None,
    typer.Option(
        "--upstream",
        metavar="URL",
        help="A vLLM server. Repeat it for several. Replaces the file's list.",
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", envvar="KVGATE_CONFIG", help="A YAML settings file."),
]


def read_settings(
    config: Path | None,
    upstreams: list[str] | None,
    absent: set[str] | None = None,
    /,
    workers: int | None = None,
    **sections: dict[str, Any],
) -> "Settings":
    """Settings with at least one upstream. In `sections`, None is a flag that was not given."""
    from kvgate.settings import SettingsError, load_settings

    overrides: dict[str, Any] = {"upstreams": upstreams} if upstreams else {}
    overrides |= {} if workers is None else {"workers": workers}
    for name, section in sections.items():
        if given := {key: value for key, value in section.items() if value is not None}:
            overrides[name] = given
    settings = load_settings(config, overrides, absent)
    if not settings.upstreams:
        raise SettingsError(
            "no vLLM server is named: give --upstream http://127.0.0.1:8000, or list upstreams in "
            f"{config or 'a --config file'}. `kvgate demo` needs none."
        )
    return settings
