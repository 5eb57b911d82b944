"""Pins what we rely on in aiohttp beyond its public interface. Run it before allowing a release."""

import ast
import asyncio
import math
from pathlib import Path

import pytest
from aiohttp import web

import kvgate
from kvgate.gateway.relay import _OpenedStream
from kvgate.server import connections
from kvgate.server.listener import bind, listen, open_port
from tests.support.waiting import until

GET = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.fixture
def connect(stack):
    async def connect(handler):
        port = open_port(handler, max_connections=1)
        number = await stack.enter_async_context(listen(port, bind("127.0.0.1", 0), lambda: 60))
        reader, writer = await asyncio.open_connection("127.0.0.1", number)
        stack.callback(writer.close)
        await until(lambda: port.connections)
        return port.connections[0], reader, writer

    return connect


async def test_our_subclasses_use_no_other_private_name():
    async def handler(request): ...

    server = web.Server(handler)
    theirs = {
        "web.Server": dir(server),
        "web.RequestHandler": dir(server()),
        "web.BaseRequest": dir(web.BaseRequest),
        "web.StreamResponse": dir(web.StreamResponse()),
    }
    shared = set()
    for path in Path(kvgate.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            for base in map(ast.unparse, getattr(node, "bases", ())):
                if base.startswith("web."):
                    used = {getattr(n, "attr", getattr(n, "id", "")) for n in ast.walk(node)}
                    shared |= used.intersection(theirs[base])
    private = {name for name in shared if name.startswith("_") and not name.endswith("__")}
    assert private == {"_messages", "_pause_reading_for_buffer", "_send_headers_immediately"}


async def test_a_parsed_request_is_in_messages_at_once_with_its_body(connect):
    async def handler(request, _):
        return web.Response(body=await request.read())

    connection, reader, _ = await connect(handler)
    connection.data_received(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 3\r\n")
    assert not connection._messages
    connection.data_received(b"\r\nabc")
    ((_, body),) = connection._messages
    assert (body.total_bytes, body.is_eof()) == (3, True)
    await reader.readuntil(b"abc")
    assert not connection._messages


async def test_reading_pauses_for_a_pipelined_request_and_goes_on_at_its_turn(connect):
    async def handler(request, _):
        await released.wait()
        return web.Response(text="done")

    released = asyncio.Event()
    connection, reader, writer = await connect(handler)
    writer.write(GET)
    await until(lambda: connection.is_serving)
    writer.write(GET)
    await until(lambda: not connection.transport.is_reading())
    writer.write(GET)
    released.set()
    for _ in range(3):
        await reader.readuntil(b"done")


async def test_an_opened_streams_headers_wait_for_its_first_bytes(connect):
    async def handler(request, _):
        await (response := _OpenedStream()).prepare(request)
        num_sent.append(request.writer.output_size)
        await response.write(b"first")
        return response

    num_sent = []
    _, reader, writer = await connect(handler)
    writer.write(GET)
    assert (await reader.readuntil(b"first")).startswith(b"HTTP/1.1 200")
    assert num_sent == [0]


@pytest.mark.parametrize("is_wanted", [True, False])
async def test_the_end_of_a_full_turn_does_not_undo_aiohttps_own_pause(connect, is_wanted):
    connection, _, writer = await connect(lambda *_: asyncio.Event().wait())
    writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 1000000\r\n\r\n")
    await until(lambda: connection.is_serving)
    connection.port.note_large_read(connections.MAX_TURN_BYTES + 1)
    assert not connection.transport.is_reading()
    if not is_wanted:
        connection.data_received(bytes(connections.FIRST_READ_BYTES))  # which nobody reads
    await asyncio.sleep(0)
    assert connection.transport.is_reading() == is_wanted


async def test_a_connection_is_not_idle_until_its_reply_has_left(connect):
    async def handler(request, _):
        request.transport.set_write_buffer_limits(2 * len(body))  # so the handler ends first
        return web.Response(body=body)

    body = bytes(16 << 20)
    connection, reader, writer = await connect(handler)
    writer.write(GET)
    await reader.readuntil(b"\r\n\r\n")
    connection.port.close_idle(math.inf)
    assert connection.port.num_open == 1
    await reader.readexactly(len(body))
    connection.port.close_idle(math.inf)
    assert (connection.port.num_open, await reader.read()) == (0, b"")
