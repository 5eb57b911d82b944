"""What kvgate adds to a request works on this front end, and what the front end lacks is named."""

import json
import subprocess
import uuid

import pytest

from kvgate.api import Api
from tests.contract.conftest import kvgate_command

HELLO = [{"role": "user", "content": "Hello"}]


def test_check_names_the_front_end_and_what_it_lacks(vllm, tmp_path):
    command, environment = kvgate_command("check", vllm, tmp_path)
    command += ["--seconds", "0.1", "--json"]
    result = json.loads(subprocess.run(command, env=environment, capture_output=True).stdout)
    (upstream,) = result["upstreams"]
    assert upstream["front_end"] == ("Rust" if vllm.is_rust else "Python")
    assert upstream["missing_routes"] == ([Api.CHAT_BATCH] if vllm.is_rust else [])
    assert ("missing_routes" in [each["code"] for each in result["findings"]]) == vllm.is_rust
    assert (upstream["missing_metrics"], upstream["counts_match"]) == ([], True)
    assert upstream["kv_cache_tokens"] >= vllm.window


def test_a_missing_route_is_the_callers_error_and_not_the_replicas(gate, vllm):
    body = {"messages": [HELLO, HELLO], "max_tokens": 1}
    for _ in range(10):
        request_id = uuid.uuid4().hex
        status, text = gate.call(Api.CHAT_BATCH, body, {"X-Request-Id": request_id})
        assert status == (501 if vllm.is_rust else 200)
        assert ("VLLM_USE_RUST_FRONTEND=0" in text) == vllm.is_rust
        assert gate.admin.call("/ready")[0] == 200
    line = gate.logged(request_id)
    assert (line["attempts"], bool(line["prompt_tokens"])) == (1, not vllm.is_rust)


@pytest.mark.parametrize(
    ("api", "body", "prefix"),
    [
        (Api.CHAT, {"messages": HELLO, "max_tokens": 1}, "chatcmpl-"),
        (Api.COMPLETIONS, {"prompt": "Hello", "max_tokens": 1}, "cmpl-"),
        (Api.RESPONSES, {"input": "Hello", "max_output_tokens": 1}, "resp_"),
    ],
)
def test_a_reply_is_named_after_its_request(gate, api, body, prefix):
    with gate.open(api, body) as reply:
        assert json.load(reply)["id"] == prefix + reply.headers["x-request-id"]


def test_the_callers_request_id_names_the_reply(gate):
    body = {"messages": HELLO, "max_tokens": 1}
    _, text = gate.call(Api.CHAT, body, {"X-Request-Id": "mine"})
    assert json.loads(text)["id"] == "chatcmpl-mine"


def test_the_version_is_vllms(gate, vllm):
    version = json.loads(vllm.call("/version")[1])["version"]
    assert json.loads(gate.call("/version")[1]) == {"version": version}
