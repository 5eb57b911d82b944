"""The official clients' embedding and rerank calls, through kvgate to the simulator."""

import cohere
import openai
import pytest

from kvgate_loadtest.sim.engine import EngineConfig
from kvgate_loadtest.sim.server import SimulatedVllm

TEXTS = [f"note number {index} about the sea" for index in range(2048)]  # OpenAI's largest batch


@pytest.fixture
async def gate(stack, start_gate):
    vllm = await stack.enter_async_context(SimulatedVllm(EngineConfig(speed=1000)))
    limits = {"api_keys": "k", "max_concurrent": 32, "max_kv_share": 0.1}
    gate = await start_gate(vllm, tenants={"rag": limits})
    gate.model = vllm.model
    return gate


async def test_openai_embeddings(gate):
    async with openai.AsyncOpenAI(base_url=f"{gate.url}/v1", api_key="k", max_retries=0) as client:
        reply = await client.embeddings.create(model=gate.model, input=TEXTS)
        last = await client.embeddings.create(model=gate.model, input=TEXTS[-1])
    assert [each.index for each in reply.data] == list(range(len(TEXTS)))
    assert reply.data[-1].embedding == last.data[0].embedding != reply.data[0].embedding
    assert (await gate.records(2))[0]["prompt_tokens"] == reply.usage.prompt_tokens


async def test_cohere_embeddings(gate):
    async with cohere.AsyncClientV2("k", base_url=gate.url) as client:
        options = {"input_type": "search_document", "embedding_types": ["float"]}
        reply = await client.embed(model=gate.model, texts=TEXTS[:96], **options)
    assert len(reply.embeddings.float_) == 96
    assert (await gate.records(1))[0]["prompt_tokens"] == reply.meta.billed_units.input_tokens


@pytest.mark.parametrize("kind", [cohere.AsyncClient, cohere.AsyncClientV2])
async def test_cohere_rerank(gate, kind):
    async with kind("k", base_url=gate.url) as client:
        reply = await client.rerank(model=gate.model, query="777", documents=TEXTS[:1000], top_n=3)
    assert (len(reply.results), reply.results[0].index) == (3, 777)
    (record,) = await gate.records(1)
    assert (record["prompt_tokens"] > 5000, record["usage_estimated"]) == (True, False)
