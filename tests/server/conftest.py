import logging
from contextlib import AsyncExitStack

import pytest

from kvgate.admission import core
from kvgate.fleet import replicas
from kvgate.gateway import watchdog
from kvgate.server import reload
from kvgate.telemetry import lines
from kvgate.upstream import replica
from tests.support.gate import Gate, settings_for
from tests.support.mock_vllm import MockVllm


@pytest.fixture(autouse=True)
def _quick_clocks(monkeypatch):
    for module, name, seconds in (
        (core, "BUSY_SCRAPE_SECONDS", 0.02),
        (core, "CALM_SCRAPE_SECONDS", 0.02),
        (replicas, "DNS_SECONDS", 0.05),
        (reload, "POLL_SECONDS", 0.02),
        (replica, "RETRY_SECONDS", 0.02),
        (replica, "TICK_SECONDS", 0.01),
        (lines, "FLUSH_SECONDS", 0.005),
        (watchdog, "SWEEP_SECONDS", 0.01),
    ):
        monkeypatch.setattr(module, name, seconds)


@pytest.fixture(autouse=True)
def _no_tracebacks(caplog):
    """Whatever a test does to the proxy, nothing in it may fail unforeseen."""
    caplog.set_level(logging.INFO, "kvgate")
    yield
    assert [record for record in caplog.get_records("call") if record.exc_info] == []


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start_vllm(stack):
    async def start(**options):
        vllm = await MockVllm(**options).start()
        stack.push_async_callback(vllm.kill)
        return vllm

    return start


@pytest.fixture
async def vllm(start_vllm):
    return await start_vllm()


@pytest.fixture
def start_gate(stack):
    async def start(*vllms, wait=True, **settings):
        gate = await Gate.start(stack, settings_for(*vllms, **settings))
        if wait:
            await gate.all_up()
        return gate

    return start


@pytest.fixture
async def gate(start_gate, vllm):
    return await start_gate(vllm)
