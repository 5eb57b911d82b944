import asyncio
import json

import pytest
from aiohttp import web
from typer.testing import CliRunner

from kvgate.cli import app
from kvgate.settings import Settings
from kvgate.sizing.check_report import render, report
from kvgate.sizing.checkup import Checkup, Watch
from kvgate.sizing.history import History, Lengths
from kvgate.sizing.survey import survey
from kvgate.upstream import Facts, Scrape
from kvgate.upstream.discovery import Listing
from tests.counting.tiny import TEMPLATES, Tokenize, tiny_backend
from tests.support import mock_vllm


@pytest.fixture
async def vllm():
    server = await mock_vllm.MockVllm().start()
    yield server
    await server.kill()


async def check(*upstreams, **settings):
    settings = Settings.model_validate({"upstreams": list(upstreams), **settings})
    return report(await survey(settings, seconds=0.01), settings.models)


def codes(result):
    return [finding["code"] for finding in result["findings"]]


def command(*arguments):
    return asyncio.to_thread(CliRunner().invoke, app, ["check", "--seconds", "0.01", *arguments])


async def test_each_fact_comes_with_its_source(vllm):
    done = await command("--upstream", vllm.url)
    assert done.exit_code == 0
    text = " ".join(done.stdout.split())
    assert "version 0.35.0 (/version)" in text
    assert "65,536 tokens, or 16.0 requests that fill the window (/metrics" in text
    assert "missing metrics vllm:num_preemptions_total" in text
    assert len(vllm.probes) == 1


async def test_bad_flags_are_json_too():
    done = await command("--seconds", "0", "--json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["can_serve"]) == (2, False)
    assert "--seconds must be" in result["error"]


async def test_a_server_without_statistics_can_still_be_served(vllm):
    vllm.metrics = "empty"
    result = await check(vllm.url)
    assert (result["can_serve"], codes(result)) == (True, ["missing_metrics", "remote_counting"])
    assert "--disable-log-stats" in result["findings"][0]["advice"]
    assert result["upstreams"][0]["kv_cache_tokens"] is None


async def test_a_template_that_kvgate_was_not_told_of(vllm, tmp_path, monkeypatch):
    from transformers import PreTrainedTokenizerFast

    own = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tiny_backend(), chat_template=own)
    tokenizer.save_pretrained(tmp_path)
    tokenizer.chat_template = (TEMPLATES / "string.jinja").read_text()
    monkeypatch.setattr(mock_vllm, "tokens_of", Tokenize(tokenizer).ids)

    model = {"tokenizer": str(tmp_path)}
    untold = await check(vllm.url, models={"m": model})
    assert untold["upstreams"][0]["counts_match"] is False
    assert (untold["can_serve"], codes(untold)[-1]) == (True, "count_mismatch")
    model["chat_template"] = str(TEMPLATES / "string.jinja")
    told = await check(vllm.url, models={"m": model})
    assert told["upstreams"][0]["counts_match"] is True
    assert "count_mismatch" not in codes(told)


async def test_a_busy_engine_is_diagnosed_and_not_probed(vllm):
    vllm.generating, vllm.num_running, vllm.kv_usage = True, 40, 0.97
    assert "cache_pressure" in codes(await check(vllm.url))
    assert not vllm.probes


@pytest.mark.parametrize(
    ("fault", "value", "expected"),
    [
        ("api_key", "secret", "API key"),
        ("healthy", False, "/health"),
        ("asleep", True, "asleep"),
        ("hung", True, "did not answer"),
    ],
)
async def test_an_unusable_server_is_explained(vllm, fault, value, expected):
    setattr(vllm, fault, value)
    result = await check(vllm.url, timeouts={"stall_seconds": 0.1})
    assert (result["can_serve"], codes(result)[0]) == (False, "cannot_serve")
    assert expected in result["findings"][0]["evidence"]


async def test_the_exit_code_says_whether_any_upstream_can_serve(vllm):
    away = await mock_vllm.MockVllm().start()
    await away.kill()
    alone = await command("--upstream", away.url, "--json")
    assert (alone.exit_code, codes(json.loads(alone.stdout))) == (1, ["cannot_serve"])
    both = await command("--upstream", away.url, "--upstream", vllm.url, "--json")
    assert (both.exit_code, codes(json.loads(both.stdout))[0]) == (0, "cannot_serve")
    assert (await command("--config", "absent.yaml")).exit_code == 2
    assert (await command("--upstream", vllm.url, "--seconds", "nan")).exit_code == 2


async def test_the_key_is_used_and_never_shown(vllm):
    vllm.api_key = "sk-upstream-secret"
    result = await check({"url": vllm.url, "api_key": vllm.api_key}, models={"typo": {}})
    assert (result["can_serve"], codes(result)[-1]) == (True, "unknown_model")
    assert vllm.api_key not in json.dumps(result)


async def test_a_name_cannot_steer_the_terminal(vllm):
    vllm.names = ("m\x07\x9b2J",)
    assert (await command("--upstream", vllm.url)).stdout.replace("\n", "").isprintable()


def test_a_window_that_is_little_used_is_shown_with_what_shortening_it_gives():
    facts = Facts(Listing(("m",), (), None, 100_000, protected=False), None, Scrape())
    history = History(Lengths(50, 500, 2000, 5000), Lengths(50, 100, 500, 500))
    result = report([Checkup("a", facts, watch=Watch(last=history))], [])
    assert result["upstreams"][0]["window_use"]["fraction"] == 0.025
    assert "frees little" in " ".join(render(result).split())


async def refuses(call):
    return web.json_response({"detail": "Not Found"}, status=404)


@pytest.mark.parametrize(
    ("labels", "continues_text", "is_advised"),
    [
        pytest.param('num_gpu_blocks="4097"', True, True, id="turned off"),
        pytest.param('num_gpu_blocks="1"', True, False, id="an encoder"),
        pytest.param('num_gpu_blocks="4097"', False, False, id="Whisper, or mean pooling"),
        pytest.param('num_gpu_blocks="4097",is_attention_free="True"', True, False, id="Mamba"),
    ],
)
async def test_prefix_caching_is_advised_only_where_it_can_be_had(
    vllm, labels, continues_text, is_advised
):
    async def metrics(request):
        info = f'vllm:cache_config_info{{engine="0",enable_prefix_caching="False",{labels}}} 1\n'
        return web.Response(text=info)

    vllm.other_routes = {"/metrics": metrics}
    if not continues_text:
        vllm.other_routes |= dict.fromkeys(("/v1/completions", "/v1/embeddings"), refuses)
    result = await check(vllm.url)
    assert result["can_serve"]
    assert ("--enable-prefix-caching" in render(result)) == is_advised


async def test_the_routes_that_the_rust_front_end_lacks_are_named(vllm):
    async def models(request):
        card = {"id": "m", "max_model_len": 4096, "owned_by": "vllm-frontend-rs"}
        return web.json_response({"data": [card]})

    async def not_yet(request):
        return web.json_response({"error": {"message": "Not yet."}}, status=501)

    vllm.other_routes = {"/v1/models": models, "/v1/responses": not_yet}
    result = await check(vllm.url)
    (upstream,) = result["upstreams"]
    assert (upstream["front_end"], upstream["missing_routes"]) == ("Rust", ["/v1/responses"])
    assert "lacks /v1/responses." in render(result)
