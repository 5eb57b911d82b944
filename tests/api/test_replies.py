import json

import pytest

from kvgate.admission.messages import Usage
from kvgate.api import Api, error_body, usage_of_reply
from kvgate.outcome import Outcome, Refusal


@pytest.mark.parametrize(
    ("api", "reply", "usage"),
    [
        (Api.CHAT, {"usage": {"prompt_tokens": 9, "completion_tokens": 2}}, Usage(9, 2)),
        (Api.RESPONSES, {"usage": {"input_tokens": 9, "output_tokens": 2}}, Usage(9, 2)),
        (
            Api.MESSAGES,
            {"usage": {"input_tokens": 1, "cache_read_input_tokens": 8}},
            Usage(9, 0, 8),
        ),
        (Api.EMBEDDINGS, {"data": [0.5] * 9000, "usage": {"prompt_tokens": 9}}, Usage(9, 0)),
        (Api.EMBEDDINGS, {"usage": {"prompt_tokens": 9}, "data": [0.5] * 9000}, Usage(9, 0)),
        (Api.CHAT, {"usage": {"prompt_tokens": "9"}}, None),
        (Api.CHAT, {"usage": None}, None),
        (Api.CHAT, [], None),
    ],
)
def test_usage_is_read_from_each_kind_of_reply(api, reply, usage):
    assert usage_of_reply(api, json.dumps(reply).encode()) == usage


def test_a_reply_that_is_not_json_has_no_usage():
    assert usage_of_reply(Api.CHAT, b"<html>") is None


def test_a_refusal_takes_the_shape_of_the_api():
    refusal = Refusal(Outcome.CONTEXT_LENGTH_EXCEEDED, "Too long.", param="messages")
    error = {"type": "invalid_request_error", "message": "Too long."}
    assert json.loads(error_body(Api.MESSAGES, refusal, 400)) == {"type": "error", "error": error}
    assert json.loads(error_body(Api.CHAT, refusal, 400)) == {
        "error": {**error, "param": "messages", "code": "context_length_exceeded"}
    }


@pytest.mark.parametrize("api", [None, Api.MESSAGES])
@pytest.mark.parametrize("outcome", [outcome for outcome in Outcome if outcome.status() >= 400])
def test_only_temporary_refusals_look_temporary(api, outcome):
    status = outcome.status()
    body = error_body(api, Refusal(outcome, "No \udcff."), status)
    assert (b"rate_limit" in body) == (status == 429)
    assert status < 500 or b"invalid_request_error" not in body
