"""Starting and stopping, in this process and as a real one."""

import asyncio
import contextlib
import errno
import json
import os
import re
import signal
import socket
import sys

import pytest
import yaml

from kvgate.server import Proxy, StartupError, front
from tests.support import behaviours as do
from tests.support.gate import Client, Reply, chat_body, settings_for, words
from tests.support.waiting import until

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
MODELS = b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n"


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
    await process.says("Draining")
    assert [(await client.admin(path)).status for path in ("/ready", "/health")] == [503, 200]
    late = await client.send("/v1/models", "GET", key="sk-new")
    vllm.behaviour = do.replies({"choices": []})
    vllm.release()
    for reply in (late, await waiting):
        assert (reply.status, reply.headers["Connection"]) == (200, "close")
    assert (await Reply.read(running)).body == do.token_event() * 5 + b"data: [DONE]\n\n"
    log, errors = await child.communicate()
    assert (child.returncode, b"Traceback" in errors) == (0, False)
    outcomes = [json.loads(line)["outcome"] for line in log.splitlines()]
    assert outcomes == ["ok"] * 3


async def test_ctrl_c_closes_the_port_at_once_and_a_second_ends_what_runs(stack, vllm, tmp_path):
    (path := tmp_path / "kvgate.yaml").write_text(yaml.safe_dump({"upstreams": [vllm.url]}))
    process = await Process().start(stack, path)
    vllm.behaviour = do.held()
    running = await process.client.open(json=chat_body(stream=True))
    process.child.send_signal(signal.SIGINT)
    await process.says("Draining")
    await process.client.admin("/ready")  # its loop has turned since
    assert is_refused(running.url.port)
    process.child.send_signal(signal.SIGINT)
    assert (await Reply.read(running)).events[1]["error"]["code"] == "shutting_down"
    assert await process.child.wait() == 0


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


@pytest.fixture
def pass_time(monkeypatch):
    """A drain's clock moves only when the test says so."""
    now, real = None, front.monotonic

    async def pass_time(seconds):
        nonlocal now
        now = (now or real()) + seconds
        await asyncio.sleep(0.01)  # for the drain to look at it

    monkeypatch.setattr(front, "monotonic", lambda: now or real())
    monkeypatch.setattr(front, "_DRAIN_POLL_SECONDS", 0.001)
    return pass_time


async def begin_drain(gate, **options):
    task = asyncio.create_task(gate.proxy.drain(asyncio.Event(), **options))
    await until(lambda: gate.proxy.problem)
    return task


def is_refused(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == errno.ECONNREFUSED


async def test_the_port_takes_requests_during_the_notice_and_then_closes(gate, vllm, pass_time):
    await pass_time(0)
    vllm.script.append(do.held())
    running = gate.begin()
    await until(lambda: vllm.calls)
    drain = await begin_drain(gate)
    await pass_time(front.NOTICE_SECONDS - 1)
    assert (await gate.send("/health", "GET")).status == 503
    late = await gate.chat()
    assert (late.status, late.headers["Connection"]) == (200, "close")
    await pass_time(2)
    await until(lambda: is_refused(gate.proxy.port))
    assert (await gate.admin("/health")).status == 200
    vllm.release()
    assert (await running).status == 200
    await drain


async def test_a_proxy_between_requests_stays_until_it_has_been_quiet(gate, pass_time):
    await pass_time(0)
    await gate.chat()
    drain = await begin_drain(gate)
    for _ in range(3):
        await pass_time(front.QUIET_SECONDS * 0.9)
        assert (await gate.chat()).status == 200
    await pass_time(front.QUIET_SECONDS * 1.1)
    await drain


@pytest.mark.parametrize("gives_notice", [True, False], ids=["only probed", "Ctrl-C"])
async def test_an_idle_proxy_stops_with_no_time_passing(gate, pass_time, gives_notice):
    await pass_time(0)
    if gives_notice:
        await gate.send("/health", "GET", headers={"Connection": "close"})
    else:
        await gate.chat()
    await gate.proxy.drain(asyncio.Event(), gives_notice=gives_notice)
    assert is_refused(gate.proxy.port)


async def test_a_kept_connection_is_served_once_more_or_closed_when_quiet(gate, pass_time):
    await pass_time(0)
    used, unused = await gate.raw(HEALTH), await gate.raw(HEALTH)
    for reader, _ in (used, unused):
        await reader.readuntil(b"ok\n")
    drain = await begin_drain(gate)
    await until(lambda: is_refused(gate.proxy.port))
    used[1].write(MODELS)
    reply = await used[0].read()
    assert (b" 200 " in reply, b"Connection: close" in reply, drain.done()) == (True, True, False)
    await pass_time(100)
    assert await unused[0].read() == b""
    await drain
    for _, writer in (used, unused):
        writer.close()


async def test_connections_in_the_backlog_are_served_before_the_port_closes(gate, pass_time):
    await pass_time(0)
    clients = [socket.create_connection(("127.0.0.1", gate.proxy.port)) for _ in range(5)]
    for client in clients:
        client.sendall(MODELS)
    await gate.proxy.drain(asyncio.Event())
    for client in clients:
        with client:
            assert b" 200 " in client.recv(100)


async def test_a_drain_serves_those_who_wait_for_memory_or_a_turn(start_gate, vllm):
    limits = {"max_body_bytes": 2 << 20, "max_memory_bytes": 20 << 20}
    gate = await start_gate(vllm, limits=limits, tenant_defaults={"max_concurrent": 1})
    vllm.script.append(do.held())
    chats = [gate.begin(padding="x" * 900_000) for _ in range(16)]
    memory = gate.proxy.front.memory
    await until(lambda: memory.num_requests == len(chats) and not memory.line.is_empty)
    await until(lambda: vllm.calls and gate.num_waiting)
    drain = await begin_drain(gate, gives_notice=False)
    vllm.release()
    assert {reply.status for reply in await asyncio.gather(*chats)} == {200}
    await drain


async def test_a_wait_for_quota_lasts_until_the_drains_time_is_up(start_gate, vllm, pass_time):
    gate = await start_gate(vllm, tenant_defaults={"priority": "batch", "tokens_per_minute": 100})
    await gate.chat(words(90))
    waiting = gate.begin(words(90))
    await until(lambda: vllm.count("/tokenize") == 2)
    await pass_time(0)
    drain = await begin_drain(gate)
    await pass_time(gate.proxy.settings.timeouts.drain_seconds - 1)
    assert not waiting.done()
    await pass_time(2)
    reply = await waiting
    assert (reply.outcome, "Retry-After" in reply.headers) == ("shutting_down", True)
    await drain


async def test_background_work_that_misses_a_cancellation_is_still_stopped(vllm):
    async def work():
        with contextlib.suppress(asyncio.CancelledError):
            started.set()
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    started = asyncio.Event()
    async with asyncio.timeout(20), Proxy(settings_for(vllm)) as running:
        task = running.spawn(work())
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
