"""Reads the settings again on request, and when their file changes."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from kvgate.server.proxy import Proxy
from kvgate.settings import Settings, SettingsError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class Reloader:
    def __init__(self, proxy: Proxy, load: Callable[[], Settings], path: Path | None) -> None:
        self._proxy = proxy
        self._load = load
        self._path = path
        self._asked = asyncio.Event()
        self._tried = self._read()

    def ask(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        seen = self._tried
        while True:
            try:
                await asyncio.wait_for(self._asked.wait(), POLL_SECONDS)
            except TimeoutError:
                # By content, since Kubernetes swaps a link. And only once the file has stopped
                # changing, since the first half of one can be valid.
                before, seen = seen, await asyncio.to_thread(self._read)
                if seen != before or seen == self._tried:
                    continue
            self._asked.clear()
            await self._reload()

    async def _reload(self) -> None:
        self._tried = await asyncio.to_thread(self._read)
        try:
            self._proxy.reconfigure(await asyncio.to_thread(self._load))
        except SettingsError as error:
            log.error("Keeping the old settings. %s", error)
            self._proxy.metrics.reloads.labels("refused").inc()
        else:
            log.info("Reloaded the settings.")
            self._proxy.metrics.reloads.labels("applied").inc()

    def _read(self) -> bytes | None:
        try:
            # Not a pipe, as in `--config <(...)`: reading one again could block for ever.
            return self._path.read_bytes() if self._path and self._path.is_file() else None
        except OSError:
            return None
