"""Reading vLLM's metrics and model list, across its versions."""

import pytest

from kvgate.admission import PoolSpec, Sizing
from kvgate.outcome import Outcome, Refusal
from kvgate.upstream import (
    Facts,
    KeyRefused,
    Unreachable,
    VllmClient,
    addresses_of,
    discover,
    open_session,
    parse_metrics,
)
from kvgate.upstream.discovery import Listing
from tests.support.mock_vllm import MockVllm

NEW = 'vllm:kv_cache_usage_perc{engine="0",model_name="m"} %s'
RUNNING = 'vllm:num_requests_running{engine="0",model_name="m"} 3.0'


def scrape(*lines):
    return parse_metrics("\n".join(lines).encode())


def facts(*lines):
    return Facts(Listing(("m",), (), None, 4096, protected=False), None, scrape(*lines))


def config(engine=0, **labels):
    labels |= {"dtypes": "['a', \\\"b\\\"]", "sliding_window": "None"}
    labels |= {"engine": engine}
    pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return f"vllm:cache_config_info{{{pairs}}} 1.0"


@pytest.mark.parametrize(
    ("lines", "usage"),
    [
        ([NEW % 0.4], 0.4),
        ([NEW % "1.0"], 1.0),
        ([NEW % "4e-01 1700000000\r"], 0.4),
        ([], None),
        *(([NEW % junk], None) for junk in ("NaN", "+Inf", "-1", "many")),
    ],
)
def test_cache_usage_is_read_or_else_is_unknown(lines, usage):
    assert scrape(*lines, RUNNING).readings[0].kv_usage == usage


def test_series_with_longer_names_and_comments_are_not_mistaken_for_ours():
    reading = scrape(
        "# HELP vllm:num_requests_waiting 5",
        'vllm:num_requests_waiting{engine="0",model_name="a} 9"} 7.0',
        'vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 2.0',
        'vllm:num_requests_waiting_by_reason{engine="0",reason="deferred"} 5.0',
        'vllm:prompt_tokens_total{engine="0"} 100.0',
        'vllm:prompt_tokens_by_source_total{engine="0",source="local"} 1.0',
        'vllm:prompt_tokens_cached_total{engine="0"} 40.0',
    ).readings[0]
    assert (reading.num_waiting, reading.num_deferred, reading.prompt_tokens_total) == (7, 5, 100)


@pytest.mark.parametrize("order", [1, -1])
def test_engines_are_kept_apart_in_any_line_order(order):
    lines = [
        f'vllm:{name}{{engine="{rank}",model_name="m"}} {value}'
        for name, values in (("kv_cache_usage_perc", (0.9, 0.1)), ("num_requests_waiting", (7, 0)))
        for rank, value in enumerate(values)
    ]
    readings = scrape(*lines[::order]).readings
    assert [(r.kv_usage, r.num_waiting) for r in readings.values()] == [(0.9, 7), (0.1, 0)]


@pytest.mark.parametrize("page", [b"", b"<html>\xff</html>", b"vllm:cache_config_info{a=\xff} 1"])
def test_a_page_of_junk_reveals_nothing(page):
    assert parse_metrics(page).cache_config == {}


@pytest.mark.parametrize(
    ("lines", "tokens", "source"),
    [
        ([config(block_size=16, num_gpu_blocks=4097, kv_cache_size_tokens=65552)], 65536, "size"),
        (
            [config(block_size=16, num_gpu_blocks=4097, kv_cache_size_tokens="None")],
            65536,
            "blocks",
        ),
        ([config(rank, block_size=64, num_gpu_blocks=202) for rank in (0, 1)], 6400, "blocks"),
        ([config(block_size=16, num_gpu_blocks="None")], None, "not in"),
        ([], None, "not in"),
    ],
    ids=["current", "older", "data parallel", "unset", "no stats"],
)
def test_capacity_is_per_engine_and_has_a_source(lines, tokens, source):
    capacity = facts(*lines).capacity()
    assert (capacity.tokens, bool(capacity.warning)) == (tokens, tokens is None)
    assert source in capacity.source


@pytest.mark.parametrize(
    ("labels", "tokens", "sizing"),
    [
        ({"kv_cache_size_tokens": 16_016}, 16_000, Sizing.EXACT),
        ({"kv_cache_size_tokens": 15_953}, 15_953, Sizing.LEARNED),
        ({"kv_cache_size_tokens": 8000}, 8000, Sizing.LEARNED),
        (
            {"kv_cache_size_tokens": 32_032, "effective_attention_block_size": 32},
            32_000,
            Sizing.EXACT,
        ),
        ({}, 16_000, Sizing.LEARNED),
        ({"num_gpu_blocks": 101, "mamba_block_size": 16}, 4096, Sizing.LEARNED),
    ],
    ids=["dense", "a block more", "window", "context parallel", "older", "older hybrid"],
)
def test_a_size_is_trusted_only_if_the_labels_prove_that_all_tokens_are_alike(
    labels, tokens, sizing
):
    capacity = facts(config(**{"block_size": 16, "num_gpu_blocks": 1001} | labels)).capacity()
    assert (capacity.tokens, capacity.sizing, capacity.warning) == (tokens, sizing, None)


def test_the_setting_overrides_what_would_be_learned():
    hybrid = facts(config(block_size=4, num_gpu_blocks=1000, kv_cache_size_tokens=90_000))
    assert hybrid.pool_spec(5000, None, 64) == PoolSpec(5000, 4, sizing=Sizing.STATED)
    assert ("KV cache", "5,000 tokens", "the kv_cache_tokens setting") in hybrid.describe(5000)


def test_an_encoder_has_no_cache_to_limit_it_but_a_server_without_metrics_gets_the_fallback():
    encoder = facts(config(block_size=16, num_gpu_blocks=1))
    assert encoder.pool_spec(None, None, 64) == PoolSpec(None)
    assert encoder.capacity().warning is None
    assert facts().pool_spec(None, None, 64) == PoolSpec(None, max_num_seqs=64)


@pytest.mark.parametrize(
    ("before", "after", "restarted"),
    [
        ("process_start_time_seconds 1", "process_start_time_seconds 2", True),
        ("vllm:prompt_tokens_total 9", "vllm:prompt_tokens_total 0", True),
        (config(block_size=16), config(block_size=64), True),
        ("vllm:prompt_tokens_total 9", "vllm:prompt_tokens_total 10", False),
        (config(block_size=16), "", False),
        ("", "process_start_time_seconds 2", False),
    ],
)
def test_a_restart_shows_in_the_metrics(before, after, restarted):
    assert scrape(after).follows_restart(scrape(before)) is restarted


async def test_discovery_and_tokenizing_need_no_server_of_ours():
    vllm = await MockVllm(names=("a", "b"), adapters=("c",), api_key="sk-v").start()
    async with open_session() as session:
        client = VllmClient(session, vllm.url, api_key="sk-v")
        try:
            found = await discover(client)
            assert len(await client.tokenize({"prompt": "one two"})) == 2
            with pytest.raises(KeyRefused, match="refused the api_key"):
                await discover(VllmClient(session, vllm.url, api_key="sk-wrong"))
        finally:
            await vllm.kill()
        with pytest.raises(Refusal) as refusal:
            await client.tokenize({"prompt": "one"})
        with pytest.raises(Unreachable):
            await discover(client)
    assert refusal.value.outcome is Outcome.UPSTREAM_UNAVAILABLE
    assert found.listing == Listing(("a", "b"), ("c",), "/no/such/model", 4096, protected=True)
    assert (found.version, found.capacity().tokens) == ("0.35.0", 65536)


async def test_a_dual_stack_name_is_one_replica_and_keeps_its_path():
    (address,) = await addresses_of("v", "http://localhost:8000/base")
    assert (address.name, address.url) == ("v@127.0.0.1", "http://127.0.0.1:8000/base")
    assert address.host == "localhost:8000"
