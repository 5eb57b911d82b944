"""A simulated vLLM on loopback, for the demo and for tests."""

import asyncio
import contextlib
from typing import Self

from aiohttp import web

from kvgate_loadtest.sim.engine import Engine, EngineConfig
from kvgate_loadtest.sim.live import LiveEngine
from kvgate_loadtest.sim.metrics import Metrics
from kvgate_loadtest.sim.routes import Routes

HOST = "127.0.0.1"
DEFAULT_MODEL = "simulated"
_BACKLOG = 4096  # a workload opens hundreds of connections at once
_CUT_OFF_SECONDS = 0.01


class SimulatedVllm:
    """Use it with `async with`, or call `start` and `stop`. Port 0 takes a free port.

    Starting it again is a restart: the same port, an empty cache and counters at zero.
    """

    def __init__(
        self,
        config: EngineConfig | None = None,
        *,
        port: int = 0,
        model: str = DEFAULT_MODEL,
        api_key: str | None = None,
    ) -> None:
        self.config = config or EngineConfig()
        self.port = port
        self.model = model
        self.engine = Engine(self.config)
        self._api_key = api_key
        self._cleanups = contextlib.AsyncExitStack()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    async def start(self) -> None:
        """Raises OSError if the port is taken."""
        self.engine = Engine(self.config)
        metrics = Metrics(self.engine, self.model)
        live = LiveEngine(self.engine, metrics)
        window = self.config.max_model_len
        routes = Routes(live, metrics, model=self.model, window=window, api_key=self._api_key)
        runner = web.AppRunner(
            routes.application(),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=_CUT_OFF_SECONDS,
        )
        async with contextlib.AsyncExitStack() as cleanups:
            await runner.setup()
            cleanups.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, HOST, self.port, backlog=_BACKLOG).start()
            cleanups.callback(asyncio.create_task(live.run()).cancel)
            self._cleanups = cleanups.pop_all()
        self.port = runner.addresses[0][1]

    async def stop(self) -> None:
        """Cuts running requests off, as a crash would."""
        await self._cleanups.aclose()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()
