"""Runs the proxy as a process: its signals, and what it says at the start and the end."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from yarl import URL

from kvgate.server.proxy import Proxy
from kvgate.server.reload import Reloader
from kvgate.settings import Settings

log = logging.getLogger(__name__)

_READY_POLL_SECONDS = 0.05


async def serve(
    settings: Settings,
    *,
    config_path: Path | None = None,
    load: Callable[[], Settings] | None = None,
    on_ready: Callable[[], None] | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT, then drain. A second signal cuts the drain short.

    `load` reads the settings again for a reload. `on_ready` is called when it first can serve.
    """
    stopping, hurry = asyncio.Event(), asyncio.Event()
    gives_notice = True

    def interrupt() -> None:
        nonlocal gives_notice
        gives_notice = False  # Ctrl-C comes from a person, who has no balancer to wait for
        stop()

    def stop() -> None:
        (hurry if stopping.is_set() else stopping).set()

    proxy = Proxy(settings)
    reloader = Reloader(proxy, load or (lambda: settings), config_path)
    with _signals({signal.SIGTERM: stop, signal.SIGINT: interrupt, signal.SIGHUP: reloader.ask}):
        async with proxy:
            main = URL.build(scheme="http", host=settings.listen.host, port=proxy.port)
            admin = URL.build(scheme="http", host=settings.admin.host, port=proxy.admin_port)
            log.info("Listening on %s, with metrics and status on %s.", main, admin)
            proxy.spawn(reloader.run())
            proxy.spawn(_announce(proxy, main, on_ready))
            await stopping.wait()
            log.info("Draining: requests that wait or run will finish. Signal again to end them.")
            await proxy.drain(hurry, gives_notice=gives_notice)


async def _announce(proxy: Proxy, url: URL, on_ready: Callable[[], None] | None) -> None:
    while proxy.problem:  # noqa: ASYNC110
        await asyncio.sleep(_READY_POLL_SECONDS)
    # The tokenizer's libraries are loaded by now. A full collection would walk all their objects
    # again and again, and stall every stream while it did.
    gc.collect()
    gc.freeze()
    log.info("Ready: the base URL for OpenAI clients is %s", url / "v1")
    if on_ready is not None:
        on_ready()


@contextmanager
def _signals(handlers: dict[signal.Signals, Callable[[], None]]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    for number, handler in handlers.items():
        loop.add_signal_handler(number, handler)
    try:
        yield
    finally:
        for number in handlers:
            loop.remove_signal_handler(number)
