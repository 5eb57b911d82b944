"""With tenants and otherwise default settings, no tenant's prompt is found in another's cache."""

import json
import uuid

import pytest

from kvgate.api import Api
from tests.contract.answers import CHAT_APIS, events_of, usage_of
from tests.contract.conftest import eventually, run_gate

HITS, QUERIES = "vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"
TENANTS = {name: {"api_keys": [f"sk-{name}"]} for name in "ab"}


@pytest.fixture(scope="module")
def gate(vllm, tmp_path_factory):
    yield from run_gate(vllm, tmp_path_factory.mktemp("gate"), tenants=TENANTS)


def new_request(api, stream=False):
    text = f"{uuid.uuid4().hex} {'Some words to fill the blocks. ' * 60}"
    messages = [{"role": "user", "content": text}]
    body = {"messages": messages, "max_tokens": 1}
    if api is Api.RESPONSES:
        body = {"input": messages, "max_output_tokens": 1}
    elif api is Api.COMPLETIONS:
        body = {"prompt": text, "max_tokens": 1}
    if stream and api in (Api.CHAT, Api.COMPLETIONS):
        body["stream_options"] = {"include_usage": True}
    return {**body, "stream": stream}


def hit_tokens(vllm, server, tenant, api, body):
    """By the engine's own counter, which kvgate cannot rewrite. The reply must agree with it."""
    hits, queries = vllm.metric(HITS), vllm.metric(QUERIES)
    status, text = server.call(api, body, {"Authorization": f"Bearer sk-{tenant}"})
    assert status == 200, text
    _, cached, _ = usage_of(events_of(text.splitlines()) if body["stream"] else [json.loads(text)])
    eventually(lambda: vllm.metric(QUERIES) > queries)
    assert vllm.metric(HITS) - hits == cached
    return cached


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("api", [*CHAT_APIS, Api.COMPLETIONS])
def test_only_the_tenant_that_sent_a_prompt_finds_it_cached(gate, vllm, api, stream):
    body = new_request(api, stream)
    assert hit_tokens(vllm, gate, "a", api, body) == 0
    assert hit_tokens(vllm, gate, "b", api, body) == 0
    assert hit_tokens(vllm, vllm, "nobody", api, body) == 0
    assert hit_tokens(vllm, gate, "a", api, body) > 400


@pytest.mark.parametrize("api", [*CHAT_APIS, Api.COMPLETIONS])
def test_a_salt_of_the_callers_own_does_not_join_two_tenants(gate, vllm, api):
    body = new_request(api) | {"cache_salt": "ours"}
    assert [hit_tokens(vllm, gate, tenant, api, body) > 0 for tenant in "aba"] == [0, 0, 1]
