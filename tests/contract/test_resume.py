"""An answer that is cut off inside vLLM's stream reaches its client as if it had not been."""

import json
import os
import subprocess
import uuid
from dataclasses import replace

import pytest

from kvgate.api import Api
from tests.contract.answers import Answer, answer_of, events_of
from tests.contract.conftest import eventually, kvgate_command, run_gate
from tests.contract.cutter import cutting

# vLLM's own count of reasoning tokens varies if a character takes several, so those come later.
ANSWER = Answer("\nLet me see.\n\nIt is so.\n", "\n\nHere is <b> one 🙂 note.\n", '{"note": "a b"}')
SECOND_CALL = '\n<tool_call>{"name": "write", "arguments": {"note": "c"}}</tool_call>'


@pytest.fixture(scope="module")
def cutter(vllm, scripted):
    with cutting(vllm.url) as cutter:
        yield cutter


@pytest.fixture(scope="module")
def cut_gate(vllm, cutter, tmp_path_factory):
    yield from run_gate(replace(vllm, url=cutter.url), tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def resumes(cut_gate):
    def problem():
        [upstream] = json.loads(cut_gate.admin.call("/status")[1])["upstreams"]
        return "probe" not in (found := upstream["resume_problem"] or "none") and found

    found = eventually(problem)
    assert found == "none" or os.environ.get("KVGATE_TEST_HAS_IDS_FLAG") != "1"
    return found == "none"


def request(api, *, stream, has_calls):
    body = ANSWER.request(api, stream=stream)
    if api is Api.COMPLETIONS:
        body["prompt"] = f"§{ANSWER.reasoning}{ANSWER.text}§"
    if api is Api.CHAT:
        script = ANSWER.script + SECOND_CALL if has_calls else ANSWER.script.partition("<tool")[0]
        body["messages"] = [{"role": "user", "content": f"§{script}§"}]
        body = {key: value for key, value in body.items() if has_calls or key != "tools"}
    return body | ({"stream_options": {"include_usage": True}} if stream else {})


def seen(server, api, body):
    """What a client makes of the answer. It is the first in its cache, and has names of its own."""
    status, text = server.call(api, body | {"cache_salt": uuid.uuid4().hex})
    assert status == 200, text
    if not body["stream"]:
        reply = json.loads(text) | {"id": "", "created": 0}
        for call in reply["choices"][0].get("message", {}).get("tool_calls") or ():
            call["id"] = ""
        return reply
    events = list(events_of(text.splitlines()))
    assert len({(each.get("id"), each.get("created")) for each in events}) == 1, text
    choices = [choice for each in events for choice in each["choices"]]
    calls = [call for each in choices for call in each.get("delta", {}).get("tool_calls") or ()]
    return {
        "answer": answer_of(events),
        "calls": [(call["index"], call["function"]["name"]) for call in calls if call.get("id")],
        "roles": sum("role" in each.get("delta", {}) for each in choices),
        "endings": [each["finish_reason"] for each in choices if each.get("finish_reason")],
        "usage": [each["usage"] for each in events if each.get("usage")],
        "has ids": any(
            each.get("token_ids") or each.get("prompt_token_ids") for each in choices + events
        ),
    }


@pytest.mark.parametrize(
    ("api", "stream", "has_calls"),
    [
        (Api.CHAT, True, True),
        (Api.CHAT, False, True),
        (Api.CHAT, False, False),
        (Api.COMPLETIONS, True, False),
        (Api.COMPLETIONS, False, False),
    ],
)
def test_a_cut_after_every_event_does_not_show(
    vllm, cutter, cut_gate, resumes, api, stream, has_calls
):
    if not resumes:
        pytest.skip("this vLLM cannot continue answers")
    body = request(api, stream=stream, has_calls=has_calls)
    uncut = seen(vllm, api, body)
    assert seen(cut_gate, api, body) == uncut
    for num_events in range(1, 200):
        before = cutter.num_cuts
        cutter.cuts.append(num_events)
        assert seen(cut_gate, api, body) == uncut, num_events
        if cutter.num_cuts == before:
            break
    # A plain reply with tools is not streamed from vLLM, so it has no events to cut between.
    # On a busy machine vLLM puts several tokens in one event, so the number of events varies.
    assert num_events > (0 if has_calls and not stream else 4)


@pytest.mark.parametrize(
    "limit", [{"max_tokens": 30}, {"max_completion_tokens": 30, "min_tokens": 9}]
)
def test_a_continued_answer_keeps_its_limit(vllm, cutter, cut_gate, resumes, limit):
    if not resumes:
        pytest.skip("this vLLM cannot continue answers")
    body = request(Api.CHAT, stream=True, has_calls=False) | limit
    cutter.cuts += [8, 6]
    assert seen(cut_gate, Api.CHAT, body) == seen(vllm, Api.CHAT, body)
    assert cutter.bodies[-1]["max_tokens"] < 25


def test_where_ids_are_ignored_no_answer_starts_again(vllm, cutter, cut_gate, resumes, tmp_path):
    command, environment = kvgate_command("check", vllm, tmp_path)
    checked = subprocess.run([*command, "--seconds", "0.5"], env=environment, capture_output=True)
    assert (b"cannot be paused" in checked.stdout) != resumes
    if not resumes:
        assert b"--enable-prompt-token-ids" in checked.stdout
        cutter.bodies.clear()
        cutter.cuts.append(8)
        _, text = cut_gate.call(Api.CHAT, request(Api.CHAT, stream=True, has_calls=False))
        assert ("error" in list(events_of(text.splitlines()))[-1], len(cutter.bodies)) == (True, 1)
