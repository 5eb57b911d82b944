from functools import partial
from typing import Annotated

from typer import Option

from kvgate.cli import process
from kvgate.cli.options import ConfigFile, Upstreams, read_settings


def serve(
    upstreams: Upstreams = None,
    config: ConfigFile = None,
    host: Annotated[
        str | None, Option(help="The address for clients.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, Option(help="Its port.", show_default="8080")] = None,
    admin_host: Annotated[
        str | None, Option(help="The address for metrics and probes.", show_default="127.0.0.1")
    ] = None,
    admin_port: Annotated[int | None, Option(help="Its port.", show_default="8081")] = None,
    workers: Annotated[
        int | None, Option(help="Processes that take requests.", show_default="1")
    ] = None,
) -> None:
    """Run the proxy in front of vLLM. SIGTERM drains it, and SIGHUP reloads its settings."""
    from kvgate.settings import SettingsError

    process.set_up_logging()
    load = partial(
        read_settings,
        config,
        upstreams,
        workers=workers,
        listen={"host": host, "port": port},
        admin={"host": admin_host, "port": admin_port},
    )
    try:
        settings = load()
    except SettingsError as error:
        process.fail(error, process.EXIT_BAD_INPUT)

    from kvgate import server

    try:
        process.run(server.serve(settings, config_path=config, load=load))
    except server.StartupError as error:
        process.fail(error)
