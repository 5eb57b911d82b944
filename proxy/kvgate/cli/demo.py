from typing import Annotated

import typer
from typer import Option

from kvgate.cli import process


def demo(
    port: Annotated[int, Option(min=0, max=65535, help="The port for clients.")] = 8080,
    admin_port: Annotated[
        int, Option(min=0, max=65535, help="The port for the status page and metrics.")
    ] = 8081,
    traffic: Annotated[
        bool, Option("--traffic", help="Send load too, so that the status page moves.")
    ] = False,
) -> None:
    """Run the proxy in front of a simulated vLLM. It needs no GPU, and downloads nothing."""
    from kvgate.server import StartupError

    if port == admin_port != 0:
        process.fail("--port and --admin-port must differ", process.EXIT_BAD_INPUT)
    process.set_up_logging()
    try:
        process.run(_until_signalled(port, admin_port, traffic))
    except StartupError as error:
        process.fail(error)


async def _until_signalled(port: int, admin_port: int, traffic: bool) -> None:
    import asyncio
    import signal

    running = asyncio.create_task(_serve(port, admin_port, traffic))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    await asyncio.wait([running])
    if not running.cancelled():
        running.result()


async def _serve(port: int, admin_port: int, traffic: bool) -> None:
    import asyncio

    from kvgate.server import Proxy
    from kvgate_loadtest import demo as parts
    from kvgate_loadtest.sim.server import HOST, SimulatedVllm

    async with SimulatedVllm() as vllm:
        settings = parts.settings(vllm.url, port, admin_port, traffic=traffic)
        # The traffic's request log would scroll the greeting away.
        proxy = Proxy(settings, write_log=lambda _: None) if traffic else Proxy(settings)
        async with proxy:
            await proxy.fleet.has_served.wait()
            url, admin_url = f"http://{HOST}:{proxy.port}", f"http://{HOST}:{proxy.admin_port}"
            typer.echo(parts.greeting(url, admin_url, vllm.model, traffic=traffic))
            try:
                await (parts.send_traffic(url, vllm.model) if traffic else asyncio.Future())
            finally:
                await proxy.drain(asyncio.Event(), gives_notice=False)
