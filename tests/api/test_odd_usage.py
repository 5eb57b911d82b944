"""A usage that no working vLLM sends never breaks the reply that holds it."""

import json

import pytest

from kvgate.api import Api, LargeReply, usage_of_reply, with_limited_cached


def small(api, reply, max_cached_tokens):
    return with_limited_cached(api, reply, max_cached_tokens), usage_of_reply(api, reply)


def large(api, reply, max_cached_tokens):
    reader = LargeReply(api, max_cached_tokens)
    return reader.feed(reply) + reader.feed(b""), reader.usage


def reply_with(**fields):
    usage = {"input_tokens": 9, "cache_read_input_tokens": 8} | fields
    return json.dumps({"usage": usage}, ensure_ascii=False).encode()


@pytest.mark.parametrize("relay", [small, large])
class TestOddUsage:
    @pytest.mark.parametrize("count", [2**63, 2**64 - 1, 10**100])
    def test_an_impossible_count_is_not_charged(self, relay, count):
        passed, usage = relay(Api.MESSAGES, reply_with(input_tokens=count), 1)
        assert usage is None
        assert json.loads(passed)["usage"]["cache_read_input_tokens"] == 1

    def test_what_is_too_deep_to_rewrite_is_passed_on_as_it_came(self, relay):
        reply = reply_with(extra=json.loads("[" * 300 + "]" * 300))
        passed, usage = relay(Api.MESSAGES, reply, 1)
        assert (passed, usage.prompt_tokens) == (reply, 17)

    def test_text_in_it_survives_rewriting(self, relay):
        passed, _ = relay(Api.MESSAGES, reply_with(tier="été"), 1)
        expected = {"input_tokens": 16, "cache_read_input_tokens": 1, "tier": "été"}
        assert json.loads(passed)["usage"] == expected
