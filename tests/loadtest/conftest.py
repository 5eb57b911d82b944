import asyncio
import threading

import pytest
from typer.testing import CliRunner

from kvgate.cli import app
from kvgate_loadtest.sim.engine import EngineConfig
from kvgate_loadtest.sim.server import SimulatedVllm


@pytest.fixture
def start_vllm():
    """Starts fast simulated servers on another thread, since a command runs its own event loop."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    servers = []

    def start(api_key=None, model="simulated", **sizes):
        config = EngineConfig(**{"speed": 100} | sizes)
        servers.append(SimulatedVllm(config, api_key=api_key, model=model))
        asyncio.run_coroutine_threadsafe(servers[-1].start(), loop).result()
        return servers[-1]

    yield start
    for server in servers:
        asyncio.run_coroutine_threadsafe(server.stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Runs `kvgate load` in an empty folder. Words of the first argument are split at spaces."""
    monkeypatch.chdir(tmp_path)

    def run(words, *more):
        return CliRunner().invoke(app, ["load", *words.split(), *more], catch_exceptions=False)

    return run
