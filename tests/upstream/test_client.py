import pytest

from kvgate.upstream import UpstreamError, VllmClient, open_session
from tests.support import behaviours as do
from tests.support.mock_vllm import MockVllm


@pytest.fixture
async def vllm():
    vllm = await MockVllm().start()
    yield vllm
    await vllm.kill()


@pytest.fixture
async def client(vllm):
    async with open_session() as session:
        yield VllmClient(session, vllm.url)


async def test_a_connection_is_reused_except_after_a_500(client, vllm):
    vllm.script += [do.status(400), do.status(500), do.answer()]
    for _ in range(3):
        async with await client.send("POST", "/v1/completions", b"{}", {}, None) as response:
            await response.read()
    refused, failed, after = (call.request.protocol for call in vllm.calls)
    assert refused is failed is not after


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


async def test_a_reading_says_how_long_its_scrape_took(client, monkeypatch):
    monkeypatch.setattr("kvgate.upstream.client.monotonic", iter([10.0, 10.25]).__next__)
    assert (await client.scrape()).readings[0].round_trip_seconds == 0.25
