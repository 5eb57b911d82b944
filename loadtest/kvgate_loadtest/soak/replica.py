"""A simulated vLLM that misbehaves when told to: `python -m ...replica PORT SPEED NUM_BLOCKS`.

`POST /fault/NAME?seconds=N` starts a fault.
"""

import asyncio
import random
import sys
import time
from collections import defaultdict

import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler

from kvgate_loadtest.processes import HOST
from kvgate_loadtest.sim.engine import Engine, EngineConfig
from kvgate_loadtest.sim.live import LiveEngine
from kvgate_loadtest.sim.metrics import Metrics
from kvgate_loadtest.sim.routes import Routes
from kvgate_loadtest.sim.server import DEFAULT_MODEL

WINDOW = 4096
_ERROR_SHARE = 0.3
_NOT_NUMBERS = b'vllm:kv_cache_usage_perc{engine="0"} NaN\nvllm:num_requests_running{engine="0"} -1'


class FaultyEngine(Engine):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self.faulty_until: defaultdict[str, float] = defaultdict(float)

    def seconds_left(self, fault: str) -> float:
        return max(self.faulty_until[fault] - time.monotonic(), 0.0)

    def schedule(self) -> float:
        """A hang is one very long step, during which the API server still answers."""
        return super().schedule() + self.seconds_left("hang")


def application(engine: FaultyEngine, live: LiveEngine, metrics: Metrics) -> web.Application:
    draw = random.Random(0)

    async def start_fault(request: web.Request) -> web.Response:
        ends_at = time.monotonic() + float(request.query["seconds"])
        engine.faulty_until[request.match_info["name"]] = ends_at
        return web.Response()

    @web.middleware
    async def misbehave(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/metrics" and (seconds := engine.seconds_left("broken_scrapes")):
            page = metrics.page()
            broken = draw.choice([b"", b"\xff<html>", _NOT_NUMBERS, page[: draw.randrange(1500)]])
            await asyncio.sleep(draw.choice([0, 0, 0, seconds]))
            return web.Response(status=draw.choice([200, 200, 500]), body=broken)
        if request.method == "POST" and request.path.startswith(("/v1", "/tokenize")):
            share = _ERROR_SHARE if engine.seconds_left("errors") else 0
            if draw.random() < share:
                return web.Response(status=draw.choice([500, 503]))
        return await handler(request)

    app = Routes(live, metrics, model=DEFAULT_MODEL, window=WINDOW, api_key=None).application()
    app.router.add_post("/fault/{name}", start_fault)
    app.middlewares.append(misbehave)
    return app


async def serve(port: int, speed: float, num_blocks: int) -> None:
    engine = FaultyEngine(EngineConfig(num_blocks=num_blocks, max_model_len=WINDOW, speed=speed))
    metrics = Metrics(engine, DEFAULT_MODEL)
    live = LiveEngine(engine, metrics)
    app = application(engine, live, metrics)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, HOST, port, backlog=4096).start()
    await live.run()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])))
