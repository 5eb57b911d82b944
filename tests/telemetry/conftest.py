from contextlib import AsyncExitStack

import pytest

from kvgate.admission import core
from kvgate.server import reports
from kvgate.telemetry import lines, page
from kvgate.upstream import replica
from tests.support.gate import Gate, settings_for
from tests.support.mock_vllm import MockVllm
from tests.telemetry.browser import CHROMIUM, Tab, chromium


@pytest.fixture(scope="session")
def devtools():
    if CHROMIUM is None:
        pytest.skip("chromium is not on PATH (Debian's package: chromium)")
    with chromium() as address:
        yield address


@pytest.fixture
async def tab(devtools, monkeypatch):
    read = page._read
    monkeypatch.setattr(
        page, "_read", lambda name: read(name).replace("POLL_MS = 1000", "POLL_MS = 100")
    )
    async with Tab.open(devtools) as tab:
        yield tab
        assert tab.faults == []


@pytest.fixture
async def stack(monkeypatch):
    for module, name, seconds in (
        (core, "CALM_SCRAPE_SECONDS", 0.02),
        (replica, "TICK_SECONDS", 0.01),
        (replica, "RETRY_SECONDS", 0.02),
        (reports, "SAMPLE_SECONDS", 0.02),
        (lines, "FLUSH_SECONDS", 0.005),
    ):
        monkeypatch.setattr(module, name, seconds)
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
def start_gate(stack):
    async def start(*vllms, **settings):
        gate = await Gate.start(stack, settings_for(*vllms, **settings))
        await gate.all_up()
        return gate

    return start
