import socket
import time

import pytest

from kvgate.upstream import Broken, CannotConnect, UpstreamError, VllmClient, open_session, pool
from tests.support import behaviours as do
from tests.support.mock_vllm import MockVllm
from tests.support.waiting import until


@pytest.fixture
async def vllm():
    vllm = await MockVllm().start()
    yield vllm
    await vllm.kill()


@pytest.fixture
async def client(vllm):
    async with open_session() as session:
        client = VllmClient(session, vllm.url)
        yield client
        client.connections.close()


async def post(client):
    reply = await client.connections.send("POST", "/v1/completions", [b"{}"], {}, None)
    while await reply.read():
        pass
    client.connections.release(reply)
    return reply


async def test_a_connection_is_reused_except_after_a_500(client, vllm):
    vllm.script += [do.status(400), do.status(500), do.answer()]
    refused, failed, after = [await post(client) for _ in range(3)]
    assert refused is failed is not after


async def test_a_connection_is_not_reused_when_vllm_may_be_closing_it(client, monkeypatch):
    first = await post(client)
    monkeypatch.setattr(pool, "monotonic", lambda: time.monotonic() + 4)
    assert await post(client) is not first
    assert not first.is_reusable


async def test_a_connection_that_vllm_closed_is_not_reused(client, vllm):
    first = await post(client)
    await vllm.kill()
    await until(lambda: not first.is_reusable)
    with pytest.raises(CannotConnect):
        await post(client)
    await vllm.start()
    assert (await post(client)).status == 200


async def test_a_reply_that_is_not_http_is_a_connection_error(client, vllm):
    async def babble(call):
        call.request.transport.write(b"SSH-2.0\r\n\r\n")
        await call.released.wait()

    vllm.behaviour = babble
    with pytest.raises(Broken):
        await post(client)


@pytest.mark.parametrize("code", [400, 404, 501])
async def test_a_model_that_does_not_generate_is_probed_with_an_embedding(client, vllm, code):
    vllm.probe_behaviour = do.status(code)
    await client.probe("m", None, seconds=20)
    assert [call.request.path for call in vllm.calls] == ["/v1/embeddings"]


@pytest.mark.parametrize("code", [500, 503])
async def test_a_probe_that_the_engine_fails_is_a_failure(client, vllm, code):
    vllm.probe_behaviour = do.status(code)
    with pytest.raises(UpstreamError, match=str(code)):
        await client.probe("m", None, seconds=20)


async def test_a_connection_probes_for_a_host_that_has_vanished(client):
    link = (await post(client))._transport.get_extra_info("socket")
    assert link.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert link.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) <= 10
