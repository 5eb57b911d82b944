import asyncio
import contextlib
import json
import re
import shlex
import signal
import socket
import sys
from asyncio.subprocess import PIPE

import aiohttp
import pytest


@contextlib.asynccontextmanager
async def demo(*flags):
    command = [sys.executable, "-m", "kvgate", "demo", "--admin-port", "0", *flags]
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def paste(greeting):
    """Sends what the greeting's curl command would."""
    _, url, *options = shlex.split(re.search(r"curl .*", greeting)[0])
    pairs = list(zip(options[::2], options[1::2], strict=True))
    headers = dict(value.split(": ") for flag, value in pairs if flag == "-H")
    async with aiohttp.request("POST", url, headers=headers, data=dict(pairs)["-d"]) as response:
        return await response.json()


async def served_tenants(greeting):
    url = re.search(r"Status page: (\S+)", greeting)[1] + "metrics"
    async with aiohttp.request("GET", url) as response:
        lines = re.findall(r'^kvgate_requests_total\{.*"ok".* [1-9].*', await response.text(), re.M)
    return {re.search(r'tenant="(\w+)"', line)[1] for line in lines}


@pytest.mark.parametrize("traffic", [False, True])
async def test_the_pasted_request_is_answered_and_ctrl_c_ends_it_cleanly(traffic):
    async with demo("--port", "0", *["--traffic"] * traffic) as process:
        greeting = (await process.stdout.readuntil(b"Ctrl-C stops it.")).decode()
        reply = await paste(greeting)
        assert "simulated model" in reply["choices"][0]["message"]["content"]
        async with asyncio.timeout(60):
            while traffic and not await served_tenants(greeting) - {"visitor"}:
                assert process.returncode is None
        process.send_signal(signal.SIGINT)
        log, messages = await process.communicate()
    assert process.returncode == 0
    assert not re.search(rb"Traceback|ERROR|WARNING|never retrieved|Unclosed", messages)
    outcomes = [json.loads(line)["outcome"] for line in log.split(b"\n") if line]
    assert outcomes == ([] if traffic else ["ok"])


async def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        async with demo("--port", port) as process:
            _, messages = await process.communicate()
    assert process.returncode == 1
    assert port in messages.decode()
    assert b"Traceback" not in messages
