"""An ingress that leaves its prefix on each path."""

import pytest
from aiohttp import web
from pydantic import ValidationError

from kvgate.settings import Settings
from tests.support.gate import CHAT, chat_body


async def echo(request):
    return web.Response(text=request.path_qs)


@pytest.mark.parametrize(
    ("given", "path"), [("/llm", "/llm"), ("llm/", "/llm"), ("/a/v1.5/", "/a/v1.5"), ("/", "")]
)
def test_it_is_read_with_or_without_its_slashes(given, path):
    assert Settings(root_path=given).root_path == path


@pytest.mark.parametrize("given", ["https://host/llm", "/a//b", "/a/../b", "/llm?x", "/llm/*"])
def test_it_must_be_a_path(given):
    with pytest.raises(ValidationError, match="such as /llm"):
        Settings(root_path=given)


@pytest.mark.parametrize("prefix", ["/llm", ""])
async def test_every_route_is_served_with_and_without_it(start_gate, start_vllm, prefix):
    vllm = await start_vllm(other_routes={"/extra": echo})
    gate = await start_gate(vllm, root_path="/llm", extra_routes="/extra")
    for path in ("/health", "/health/", "/version", "/v1/models", "/v1/models/m"):
        assert (await gate.send(prefix + path, "GET")).status == 200
    for path in (CHAT, "/tokenize"):
        assert (await gate.send(prefix + path, json=chat_body())).outcome == "ok"
    assert (await gate.send(f"{prefix}/extra?a=b", "GET")).body == b"/extra?a=b"
    assert (await gate.send(prefix + CHAT, "GET")).headers["Allow"] == "POST"
    assert gate.metric("tokens_total", kind="output") > 0


@pytest.mark.parametrize("prefix", ["/ll", "/llmx", "/llm/llm", "/other"])
async def test_another_prefix_is_told_of_the_setting(start_gate, vllm, prefix):
    gate = await start_gate(vllm, root_path="/llm")
    reply = await gate.send(prefix + CHAT, json=chat_body())
    assert (reply.status, "root_path" in reply.message) == (404, True)


async def test_shadow_mode_strips_it_and_passes_no_control_behind_a_prefix(start_gate, start_vllm):
    controls = ("/sleep", "/llm/sleep", "/llm/llm/sleep", "/inference/v1/abort_requests")
    vllm = await start_vllm(other_routes=dict.fromkeys(("/extra", *controls), echo))
    gate = await start_gate(vllm, root_path="/llm", mode="shadow")
    assert (await gate.send(f"/llm{CHAT}", json=chat_body())).outcome == "ok"
    assert (await gate.send("/llm/extra")).body == b"/extra"
    assert {(await gate.send(path)).outcome for path in controls} == {"route_not_found"}
