import json

import pytest

from kvgate.api import Api, FieldPolicy, parse_request, upstream_body
from kvgate.outcome import Refusal

HELLO = [{"role": "user", "content": "Hello"}]
MINIMAL = {
    Api.CHAT: {"messages": HELLO},
    Api.COMPLETIONS: {"prompt": "Hello"},
    Api.EMBEDDINGS: {"input": "Hello"},
    Api.RESPONSES: {"input": "Hello"},
    Api.MESSAGES: {"messages": HELLO, "max_tokens": 10},
    Api.CHAT_BATCH: {"messages": [HELLO, HELLO]},
    Api.COHERE_EMBED: {"texts": ["Hello"]},
    Api.RERANK: {"query": "Who", "documents": ["Ann", "Bo"]},
    Api.SCORE: {"text_1": "Who", "text_2": "Ann"},
    Api.CLASSIFY: {"input": "Hello"},
    Api.POOLING: {"input": "Hello"},
    Api.COUNT_TOKENS: {"messages": HELLO},
    Api.TOKENIZE: {"prompt": "Hello"},
    Api.DETOKENIZE: {"tokens": [1, 2]},
}


def demand_of(api=Api.CHAT, policy=None, namespace=None, **fields):
    raw = json.dumps({**MINIMAL[api], **fields}).encode()
    return parse_request(api, raw, policy or FieldPolicy(), namespace)


def refusal_of(api=Api.CHAT, policy=None, **fields):
    with pytest.raises(Refusal) as raised:
        demand_of(api, policy, **fields)
    return raised.value


def forwarded(demand, *, limit=None, priority=None, cache_salt=None):
    body = upstream_body(
        demand, model="m", limit=limit, priority=priority, request_id="id", cache_salt=cache_salt
    )
    return json.loads(b"".join(body))


def user_says(*parts):
    return [{"role": "user", "content": list(parts)}]


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}
