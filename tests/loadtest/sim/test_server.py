import asyncio
import signal
import sys

import aiohttp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvgate_loadtest.sim import tokenizer
from kvgate_loadtest.sim.engine import EngineConfig
from kvgate_loadtest.sim.server import SimulatedVllm
from kvgate_loadtest.words import WORDS, filler

# The openai package marks text completions as deprecated; vLLM still serves them.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

WINDOW = 1024
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
async def sim():
    async with SimulatedVllm(EngineConfig(max_model_len=WINDOW, speed=200)) as server:
        yield server


@pytest.fixture
async def client(sim):
    async with openai.AsyncOpenAI(base_url=f"{sim.url}/v1", api_key="any", max_retries=0) as client:
        yield client


async def post(sim, path, **options):
    async with aiohttp.request("POST", sim.url + path, **options) as response:
        return response.status, await response.json()


async def samples(sim):
    async with aiohttp.request("GET", f"{sim.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {sample.name: sample for family in families for sample in family.samples}


def test_each_filler_word_is_one_token():
    assert len(tokenizer.encode("".join(WORDS))) == len(WORDS) == len(set(WORDS))


@pytest.mark.parametrize("text", ["", "Hello,  world\n", "日本語 🙂 naïve", "\0\x01", "<|end|>"])
def test_any_text_survives_a_round_trip(text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("fields", "num_tokens", "reason"),
    [
        ({"seed": 5}, 5, "stop"),
        ({"seed": 5, "max_tokens": 3}, 3, "length"),
        ({"seed": 5, "max_tokens": 3, "max_completion_tokens": 4}, 4, "length"),
        ({"seed": 5, "max_tokens": "9", "ignore_eos": True}, 9, "length"),
        ({"seed": 5, "min_tokens": 8}, 8, "stop"),
    ],
)
async def test_the_answer_length_follows_the_request(client, fields, num_tokens, reason):
    reply = await client.chat.completions.create(model="", messages=HELLO, extra_body=fields)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (num_tokens, reason)


async def test_a_stream_has_a_role_chunk_the_same_text_and_usage_only_if_asked(client):
    request = {"model": "simulated", "messages": HELLO, "seed": 20}
    whole = await client.chat.completions.create(**request)
    bare = [c async for c in await client.chat.completions.create(**request, stream=True)]
    assert bare[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in bare) == whole.choices[0].message.content
    assert all(chunk.usage is None for chunk in bare)

    options = {"include_usage": True, "continuous_usage_stats": True}
    stream = await client.chat.completions.create(**request, stream=True, stream_options=options)
    *chunks, last = [chunk async for chunk in stream]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert (chunks[0].usage.completion_tokens, chunks[-1].usage.completion_tokens) == (0, 20)


async def test_prompt_lists_and_n_multiply_choices_but_count_each_prompt_once(client):
    reply = await client.completions.create(model="", prompt=[[5, 6], [7, 8, 9]], n=2, seed=3)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 2 * (3 + 4))


async def test_a_completion_is_limited_to_16_tokens_or_to_the_rest_of_the_window(client):
    short = await client.completions.create(model="", prompt="x", seed=99)
    long = await client.completions.create(model="", prompt=[5] * 1020, seed=99, max_tokens=50)
    assert (short.usage.completion_tokens, long.usage.completion_tokens) == (16, 4)


async def test_a_next_turn_finds_the_whole_last_one_cached(client):
    history = [{"role": "user", "content": filler("a", 100)}]
    first = await client.chat.completions.create(model="", messages=history, seed=60)
    history += [{"role": "assistant", "content": first.choices[0].message.content}, *HELLO]
    second = await client.chat.completions.create(model="", messages=history, seed=1)
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert cached == (first.usage.total_tokens - 1) // 16 * 16


async def test_tokenize_counts_as_chat_does(sim):
    parts = [{"type": "text", "text": "Look"}, {"image_url": {"url": "data:,"}}]
    body = {"messages": [{"role": "user", "content": parts}], "tools": [{"type": "function"}]}
    _, counted = await post(sim, "/tokenize", json=body)
    _, reply = await post(sim, "/v1/chat/completions", json=body | {"seed": 1})
    assert counted["count"] == reply["usage"]["prompt_tokens"] > tokenizer.MEDIA_TOKENS
    _, decoded = await post(sim, "/detokenize", json={"tokens": counted["tokens"]})
    assert "user\nLook" in decoded["prompt"]


async def test_embeddings_are_unit_vectors_fixed_by_their_input(client):
    reply = await client.embeddings.create(model="", input=[" air", " sea sun", " air"])
    first, second, third = (item.embedding for item in reply.data)
    assert first == third != second
    assert sum(x * x for x in first) == pytest.approx(1)
    assert reply.usage.prompt_tokens == 4


@pytest.mark.parametrize(
    ("body", "status", "param", "words"),
    [
        ({"max_tokens": WINDOW + 1}, 400, "max_tokens", "greater than max_model_len=1024"),
        ({"prompt": [5] * (WINDOW + 1)}, 400, "input_tokens", "maximum context length is 1024"),
        ({"prompt": [5] * WINDOW}, 400, "max_tokens", "at least 1, got 0"),
        ({"prompt": ""}, 400, None, "empty"),
        ({"prompt": [-1]}, 400, "prompt", "prompt"),
        ({"max_tokens": 1.5}, 400, "max_tokens", "integer"),
        ({"min_tokens": 17}, 400, "min_tokens", "max_tokens=16"),
        ({"stream_options": {"include_usage": True}}, 400, None, "needs `stream`"),
        ({"model": "other"}, 404, "model", "`other` does not exist"),
    ],
)
async def test_bad_requests_get_vllms_error_body(sim, body, status, param, words):
    got, reply = await post(sim, "/v1/completions", json={"prompt": "x"} | body)
    assert (got, reply["error"]["code"], reply["error"]["param"]) == (status, status, param)
    assert words in reply["error"]["message"]


@pytest.mark.parametrize(
    "raw",
    [
        "{",
        '{"messages": []}',
        '{"messages": [{"content": "no role"}]}',
        '{"messages": [{"role": "user", "content": 5}]}',
        '{"messages": [{"role": "user", "content": "\\ud800"}]}',
        '{"messages": [{"role": "user"}], "tools": [100000000000000000000000]}',
    ],
)
async def test_malformed_chats_get_400(sim, raw):
    headers = {"Content-Type": "application/json"}
    status, _ = await post(sim, "/v1/chat/completions", data=raw, headers=headers)
    assert status == 400


async def test_the_key_guards_v1_only():
    async with SimulatedVllm(api_key="secret") as sim:
        body = {"prompt": "x", "max_tokens": 1}
        assert await post(sim, "/v1/completions", json=body) == (401, {"error": "Unauthorized"})
        assert (await post(sim, "/tokenize", json=body))[0] == 200
        key = {"Authorization": "Bearer secret"}
        assert (await post(sim, "/v1/completions", json=body, headers=key))[0] == 200


async def test_metrics_give_the_capacity_the_counters_and_the_lengths(sim, client):
    await client.completions.create(model="", prompt=[5] * 40, seed=7)
    page = await samples(sim)
    cache = page["vllm:cache_config_info"].labels
    assert (cache["num_gpu_blocks"], cache["kv_cache_size_tokens"]) == ("4097", "65552")
    assert page["vllm:generation_tokens_total"].value == 7
    assert page["vllm:request_prompt_tokens_sum"].value == 40
    assert page["vllm:kv_cache_usage_perc"].labels == {"engine": "0", "model_name": "simulated"}


@pytest.mark.parametrize("stream", [True, False])
async def test_a_disconnect_aborts_the_request(stream):
    async with SimulatedVllm() as sim, asyncio.timeout(10):
        body = {"prompt": "x", "seed": 9999, "max_tokens": 9999, "stream": stream}
        call = asyncio.create_task(post_and_read(sim, body))
        while not (await samples(sim))["vllm:generation_tokens_total"].value:
            assert not call.done()
        call.cancel()
        while (await samples(sim))["vllm:num_requests_running"].value:
            pass
        assert sim.engine.stats().kv_usage == 0


async def post_and_read(sim, body):
    async with aiohttp.request("POST", f"{sim.url}/v1/completions", json=body) as response:
        await response.read()


async def test_stopping_cuts_streams_and_a_restart_keeps_the_port():
    async with SimulatedVllm() as sim:
        port, body = sim.port, {"prompt": "x", "seed": 9999, "max_tokens": 9999, "stream": True}
        async with aiohttp.request("POST", f"{sim.url}/v1/completions", json=body) as response:
            await response.content.readline()
            await sim.stop()
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
        await sim.start()
        assert sim.port == port
        assert (await samples(sim))["vllm:generation_tokens_total"].value == 0


async def test_it_runs_as_a_module_and_ends_on_sigterm():
    flags = ["--port", "0", "--num-blocks", "65", "--max-model-len", "512"]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "kvgate_loadtest.sim", *flags, stdout=asyncio.subprocess.PIPE
    )
    try:
        url = (await process.stdout.readline()).decode().split()[-1]
        async with aiohttp.request("GET", f"{url}/v1/models") as response:
            assert (await response.json())["data"][0]["max_model_len"] == 512
    finally:
        process.send_signal(signal.SIGTERM)
    assert await process.wait() == 0
