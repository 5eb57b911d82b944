"""Keeps a shadow trial over a restart: in the store, or else in `state_dir`."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from pydantic import ValidationError
from redis import RedisError

from kvgate.settings import Settings
from kvgate.telemetry.history import History
from kvgate.telemetry.history.trial import Trial
from kvgate.tenancy.store import KEY_VERSION, connect

log = logging.getLogger(__name__)

SAVE_SECONDS = 5.0
FILE_NAME = "trial.json"
_PATIENCE_SECONDS = 1.0
_NOWHERE = "A restart would lose this trial. Set state_dir to keep it, or switch by a reload."


class TrialKeeper:
    def __init__(self, settings: Settings, history: History) -> None:
        self._history, self._store = history, settings.store
        self._key = f"{self._store.key_prefix}:{KEY_VERSION}:trial" if self._store else ""
        self._path = settings.state_dir / FILE_NAME if settings.state_dir else None
        self._has_place = bool(self._store or self._path)
        self.problem = None if self._has_place else _NOWHERE
        self._is_read = False  # until then nothing is written, lest it replace a kept trial
        self._saved = b""

    @contextlib.asynccontextmanager
    async def keeping(self) -> AsyncIterator[None]:
        """Reads the trial on entry, and saves it now and then, and on exit."""
        is_over = asyncio.Event()

        async def keep() -> None:
            is_last = False
            while not is_last:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(SAVE_SECONDS):
                        await is_over.wait()
                is_last = is_over.is_set()
                await self._bring_in_step()

        await self._bring_in_step()
        task = asyncio.create_task(keep())
        try:
            yield
        finally:
            is_over.set()
            await task

    async def _bring_in_step(self) -> None:
        if not self._has_place:
            return
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                if not self._is_read:
                    self._take(await self._read())
                trial = self._history.trial
                if trial and (data := trial.model_dump_json().encode()) != self._saved:
                    await self._write(data)
                    self._saved = data
            self.problem = None
        except (OSError, RedisError) as error:
            self.problem = f"This trial is not being saved: {str(error) or 'no answer in time'}"

    def _take(self, data: bytes | str | None) -> None:
        self._is_read = True
        if data:
            try:
                self._history.trial = Trial.model_validate_json(data)
            except ValidationError as error:
                place, cause = self._key or self._path, error.errors()[0]
                reason = " ".join([*map(str, cause["loc"]), cause["msg"]])
                log.warning("The trial in %s is ignored, as it cannot be read: %s", place, reason)
            else:
                self._saved = self._history.trial.model_dump_json().encode()

    async def _read(self) -> bytes | str | None:
        if self._store:
            async with connect(self._store) as redis:
                data: bytes | str | None = await redis.get(self._key)
                return data
        assert self._path is not None
        with contextlib.suppress(FileNotFoundError):
            return await asyncio.to_thread(self._path.read_bytes)
        return None

    async def _write(self, data: bytes) -> None:
        if self._store:
            async with connect(self._store) as redis:
                await redis.set(self._key, data)
        else:
            await asyncio.to_thread(self._write_file, data)

    def _write_file(self, data: bytes) -> None:
        assert self._path is not None
        draft = self._path.with_suffix(".new")
        draft.write_bytes(data)
        draft.replace(self._path)
