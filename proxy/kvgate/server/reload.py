"""Reads the settings again on request, and when their file or a key's file changes."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from kvgate.server.proxy import Proxy
from kvgate.settings import Settings, SettingsError
from kvgate.settings.changes import changes

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class Reloader:
    def __init__(self, proxy: Proxy, load: Callable[[], Settings], path: Path | None) -> None:
        self._proxy = proxy
        self._load = load
        self._path = path
        self._asked = asyncio.Event()
        self._secret_files = proxy.settings.secret_files
        self._tried = self._read()

    def ask(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        seen = self._tried
        while True:
            try:
                async with asyncio.timeout(POLL_SECONDS):
                    await self._asked.wait()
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
        old = self._proxy.settings
        try:
            self._proxy.reconfigure(await asyncio.to_thread(self._load))
        except SettingsError as error:
            log.error("Keeping the old settings. %s", error)
            self._proxy.metrics.reload_refused()
        except Exception:
            log.exception("Keeping the old settings, since reading the new ones failed.")
            self._proxy.metrics.reload_refused()
        else:
            changed = await asyncio.to_thread(changes, old, self._proxy.settings)
            log.info("Reloaded the settings. %s.", "; ".join(changed) or "Nothing has changed")
            self._proxy.metrics.reloaded(changed)
            self._secret_files = self._proxy.settings.secret_files
            # A file that has changed since it was loaded still differs from what was tried.
            now = await asyncio.to_thread(self._read)
            self._tried = {path: self._tried.get(path, content) for path, content in now.items()}

    def _read(self) -> dict[Path, bytes | None]:
        paths = [*filter(None, [self._path]), *self._secret_files]
        return {path: _content(path) for path in paths}


def _content(path: Path) -> bytes | None:
    try:
        # Not a pipe, as in `--config <(...)`: reading one again could block for ever.
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None
