"""Starting and stopping, in this process and as a real one."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import sys

import pytest
import yaml

from kvgate.server import Proxy, StartupError
from tests.support import behaviours as do
from tests.support.gate import Client, Reply, chat_body, settings_for, words
from tests.support.waiting import until


class Process:
    async def start(self, stack, path):
        self.child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", "from kvgate.cli import main; main()"),
            *("serve", "--config", str(path), "--port", "0", "--admin-port", "0"),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        stack.push_async_callback(self._end)
        self.client = Client(*re.findall(r"127.0.0.1:(\d+)", await self.says("Listening on")))
        stack.push_async_callback(self.client.close)
        await self.says("Ready")
        return self

    async def says(self, text):
        while line := (await self.child.stderr.readline()).decode():
            assert "Traceback" not in line
            if text in line:
                return line
        raise AssertionError(f"The process ended without saying {text!r}.")

    async def _end(self):
        if self.child.returncode is None:
            self.child.kill()
        await self.child.communicate()


async def test_signals_reload_and_then_drain_a_real_process(stack, vllm, tmp_path):
    key, path = tmp_path / "key", tmp_path / "kvgate.yaml"
    key.write_text("sk-old")
    tenants = {"a": {"api_keys": [f"file:{key}"], "max_concurrent": 1}}
    path.write_text(yaml.safe_dump({"upstreams": [vllm.url], "tenants": tenants}))
    process = await Process().start(stack, path)
    client, child = process.client, process.child

    key.write_text("sk-new")
    child.send_signal(signal.SIGHUP)
    await process.says("Reloaded")
    vllm.behaviour = do.held()
    running = await client.open(json=chat_body(stream=True), key="sk-new")
    waiting = client.begin(key="sk-new")
    while not (await client.admin("/status")).json["tenants"][0]["num_waiting"]:
        assert not waiting.done()

    child.send_signal(signal.SIGTERM)
    for reply in (await waiting, await client.chat(key="sk-new")):
        assert (reply.status, reply.outcome) == (503, "shutting_down")
        assert "Retry-After" in reply.headers
    assert [(await client.admin(path)).status for path in ("/ready", "/health")] == [503, 200]
    vllm.release()
    assert (await Reply.read(running)).body == do.token_event() * 5 + b"data: [DONE]\n\n"
    log, errors = await child.communicate()
    assert (child.returncode, b"Traceback" in errors) == (0, False)
    outcomes = [json.loads(line)["outcome"] for line in log.splitlines()]
    assert outcomes == ["shutting_down", "shutting_down", "ok"]


@pytest.mark.parametrize("hurried", [False, True], ids=["time is up", "second signal"])
async def test_a_drain_that_is_cut_short_ends_streams_with_an_error(start_gate, vllm, hurried):
    gate = await start_gate(vllm, timeouts={"drain_seconds": 60 if hurried else 0.05})
    vllm.behaviour = do.held()
    running, plain = await gate.open(json=chat_body(stream=True)), gate.begin()
    await until(lambda: len(vllm.calls) == 2)
    hurry = asyncio.Event()
    if hurried:
        hurry.set()
    await gate.proxy.drain(hurry)
    assert (await Reply.read(running)).events[1]["error"]["code"] == "shutting_down"
    assert (await plain).outcome == "shutting_down"
    await until(lambda: not vllm.open_calls)


async def test_a_drain_refuses_those_who_wait_for_quota(start_gate, vllm):
    gate = await start_gate(vllm, tenant_defaults={"priority": "batch", "tokens_per_minute": 100})
    await gate.chat(words(90))
    waiting = gate.begin(words(90))
    await until(lambda: vllm.count("/tokenize") == 2)
    await gate.proxy.drain(asyncio.Event())
    assert (await waiting).outcome == "shutting_down"


async def test_background_work_that_misses_a_cancellation_is_still_stopped(vllm):
    async def work():
        with contextlib.suppress(asyncio.CancelledError):
            started.set()
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    started = asyncio.Event()
    async with asyncio.timeout(20), Proxy(settings_for(vllm)) as proxy:
        task = proxy.spawn(work())
        await started.wait()
    assert task.cancelled()


@pytest.mark.parametrize("port", ["listen", "admin"])
async def test_a_port_in_use_is_named(start_gate, vllm, port):
    with pytest.raises(StartupError, match=f"127.0.0.1:{vllm.port}: Address already in use"):
        await start_gate(vllm, **{port: {"port": vllm.port}})


async def test_logs_that_nobody_reads_block_neither_a_reload_nor_the_end(vllm, stack):
    with (
        socket.create_server(("127.0.0.1", 0)) as main,
        socket.create_server(("127.0.0.1", 0)) as admin,
    ):
        port, admin_port = main.getsockname()[1], admin.getsockname()[1]
    unread, pipe = os.pipe()
    stack.callback(os.close, unread)
    os.set_blocking(pipe, False)
    os.write(pipe, bytes(1 << 20))  # as much as it takes
    os.set_blocking(pipe, True)
    flags = ["--upstream", vllm.url, "--port", str(port), "--admin-port", str(admin_port)]
    command = [sys.executable, "-m", "kvgate", "serve", *flags]
    child = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    os.close(pipe)
    stack.callback(lambda: child.returncode is None and child.kill())
    client = Client(port, admin_port)
    stack.push_async_callback(client.close)
    await until(lambda: vllm.probes)
    child.send_signal(signal.SIGHUP)
    assert (await client.chat()).status == 200
    child.terminate()
    assert await child.wait() == 0
