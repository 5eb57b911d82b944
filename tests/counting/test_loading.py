"""A tokenizer that is slow to come holds nothing up, and is taken up when it has come."""

import asyncio
import json
import logging
import os
import signal
import socket
import sys
import threading
from array import array
from contextlib import AsyncExitStack

import pytest
import yaml

from kvgate.api import Api
from kvgate.counting import startup
from tests.api.helpers import HELLO, demand_of
from tests.counting.tiny import TEMPLATES
from tests.server.test_shutdown import Process
from tests.support.mock_vllm import MockVllm

TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture
def hub(monkeypatch):
    """Fetching waits until this is set."""
    answered = threading.Event()
    monkeypatch.setattr(startup, "HUB_SECONDS", 0.01)
    monkeypatch.setattr(startup, "fetch_tokenizer", lambda _: answered.wait())
    yield answered
    answered.set()


async def test_counts_are_the_same_before_and_after_the_switch(start, remote, hub, caplog):
    caplog.set_level(logging.INFO, "kvgate")
    counter, expected = await start(), [array("I", remote.ids({"messages": HELLO})).tobytes()]
    assert "the hub has not sent it yet" in counter.source
    before = await counter.count(demand_of())
    assert (before.prompts, before.exact, len(remote.bodies)) == (expected, True, 1)

    hub.set()
    await counter.wait(100)
    remote.bodies.clear()
    after = await counter.count(demand_of())
    assert (after.prompts, after.exact, remote.bodies) == (expected, True, [])
    assert "m counting: local tokenizer" in caplog.text
    # The reply to a request that was counted before the switch says nothing against the tokenizer.
    assert not counter.verify(demand_of(), before, before.num_tokens + 1)
    assert counter.local


async def test_what_replies_have_shown_outlasts_the_switch(start, hub):
    counter = await start()
    demands = [demand_of(tools=TOOLS), demand_of(Api.COMPLETIONS, prompt=[1, 2])]
    for demand in demands:
        counted = await counter.count(demand)
        counter.verify(demand, counted, counted.num_tokens + 1)
    hub.set()
    await counter.wait(100)
    assert counter.source.endswith("/tokenize for token ids; inexact for chat with tools")


async def test_a_late_tokenizer_is_compared_before_it_is_trusted(start, remote, hub):
    counter = await start(chat_template=TEMPLATES / "parts.jinja")
    hub.set()
    await counter.wait(100)
    assert "differs from vLLM's" in counter.source
    assert (await counter.count(demand_of())).num_tokens == len(remote.ids({"messages": HELLO}))


async def test_a_late_failure_is_logged(start, hub, caplog):
    caplog.set_level(logging.INFO, "kvgate")
    counter = await start(tokenizer="/no/such/folder")
    hub.set()
    await counter.wait(100)
    assert "did not load: there is no such folder" in caplog.text
    assert (await counter.count(demand_of())).exact


async def test_a_closed_counter_stops_loading(start, remote, hub):
    counter = await start()
    counter.close()
    hub.set()
    await counter.wait(100)
    assert (counter.is_loading, counter.local, remote.bodies) == (False, False, [])


async def test_files_that_take_long_to_read_are_not_waited_for_either(start, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(startup, "LOAD_SECONDS", 0.01)
    monkeypatch.setattr(startup, "load_tokenizer", lambda *_: released.wait())
    counter = await start()
    assert counter.source.endswith("is still loading")
    assert (await counter.count(demand_of())).exact
    counter.close()
    released.set()


@pytest.fixture
async def behind_a_firewall(monkeypatch, tmp_path):
    """Settings, for a hub that takes connections and that the libraries never give up on."""
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for name in [name for name in os.environ if name.endswith("_OFFLINE")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1000")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        vllm = await MockVllm().start()
        stack.push_async_callback(vllm.kill)
        path = tmp_path / "kvgate.yaml"
        settings = {"upstreams": [vllm.url], "models": {"m": {"tokenizer": "org/first"}}}
        path.write_text(yaml.safe_dump(settings))
        yield stack, vllm, path


async def test_a_process_serves_reloads_and_stops_while_the_hub_is_silent(behind_a_firewall):
    stack, vllm, path = behind_a_firewall
    process = await Process().start(stack, path)
    reply = await process.client.chat()
    assert (reply.status, vllm.count("/tokenize")) == (200, 1)

    path.write_text(path.read_text().replace("org/first", "org/second"))
    process.child.send_signal(signal.SIGHUP)
    await process.says("Reloaded")
    assert (await process.client.chat()).status == 200
    assert "the hub has not sent it yet" in await process.says("org/second")

    process.child.send_signal(signal.SIGTERM)
    assert await process.child.wait() == 0


async def test_check_reports_a_silent_hub(behind_a_firewall):
    *_, path = behind_a_firewall
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", "from kvgate.cli import main; main()"),
        *("check", "--config", str(path), "--seconds", "0.01", "--json"),
        stdout=asyncio.subprocess.PIPE,
    )
    finding = json.loads((await child.communicate())[0])["findings"][-1]
    assert (child.returncode, finding["code"]) == (0, "remote_counting")
    assert "the hub has not sent it yet" in finding["evidence"]
