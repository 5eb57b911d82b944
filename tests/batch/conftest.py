import pytest
from aiohttp import web

from kvgate.batch import sender
from tests.batch.helpers import Files, Stub


@pytest.fixture(autouse=True)
def _quick_clocks(monkeypatch):
    monkeypatch.setattr(sender, "RETRY_SECONDS", 0.002)
    monkeypatch.setattr(sender, "TICK_SECONDS", 0.02)


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
async def stub():
    stub = Stub()
    server = web.Server(stub.handle, handler_cancellation=True)
    runner = web.ServerRunner(server, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    stub.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield stub
    await runner.cleanup()
