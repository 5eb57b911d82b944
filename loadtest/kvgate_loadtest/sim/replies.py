"""The bodies and stream events that the simulator sends, in vLLM's shapes."""

import base64
import random
import time
from array import array
from collections.abc import Iterator
from typing import Any

import orjson

from kvgate_loadtest.sim.live import Choice
from kvgate_loadtest.sim.requests import (
    Chat,
    CohereEmbed,
    Embedding,
    Generation,
    Rerank,
    StreamOptions,
)
from kvgate_loadtest.sim.tokenizer import answer_ids, decode

EMBEDDING_DIMENSIONS = 64

Json = dict[str, Any]


class Reply:
    """The answer to one chat or text completion."""

    def __init__(self, body: Generation, choices: list[Choice], model: str, id_: str) -> None:
        self._chat = isinstance(body, Chat)
        self._options = body.stream_options or StreamOptions()
        self._has_ids = bool(body.return_token_ids)
        self._choices = choices
        self._n = body.n or 1
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"chatcmpl-{id_}" if self._chat else f"cmpl-{id_}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> Json:
        choices = [self._whole_choice(choice) for choice in self._choices]
        reply = self._head | {"choices": choices, "usage": self._total_usage()}
        if self._has_ids and self._chat:
            reply["prompt_token_ids"] = array("I", self._choices[0].prompt).tolist()
        return reply

    def events(self, choice: Choice, start: int) -> bytes:
        """What a stream sends for this choice's tokens from `start` on."""
        return b"".join(_event(self._head | chunk) for chunk in self._chunks(choice, start))

    def last_events(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._options.include_usage:
            return done
        return _event(self._head | {"choices": [], "usage": self._total_usage()}) + done

    def _whole_choice(self, choice: Choice) -> Json:
        text = _text(choice, 0)
        message = {"role": "assistant", "content": text}
        content: Json = {"message": message} if self._chat else {"text": text}
        return _entry(choice, content, choice.finish_reason)

    def _chunks(self, choice: Choice, start: int) -> Iterator[Json]:
        has_prompt = self._has_ids and start == 0
        prompt = {"prompt_token_ids": array("I", choice.prompt).tolist()} if has_prompt else {}
        if self._chat and start == 0:
            role = _entry(choice, {"delta": {"role": "assistant", "content": ""}}, None)
            yield {"choices": [role]} | self._running_usage(choice, 0) | prompt
        text = _text(choice, start)
        content: Json = {"delta": {"content": text}} if self._chat else {"text": text}
        entry = _entry(choice, content, choice.finish_reason if choice.finished else None)
        if self._has_ids:
            entry |= {} if self._chat else prompt
            entry["token_ids"] = _ids(choice, start)
        yield {"choices": [entry]} | self._running_usage(choice, choice.num_output_tokens)

    def _running_usage(self, choice: Choice, num_output_tokens: int) -> Json:
        if self._options.include_usage and self._options.continuous_usage_stats:
            return {"usage": _usage(choice.num_prompt_tokens, num_output_tokens)}
        return {}

    def _total_usage(self) -> Json:
        firsts = self._choices[:: self._n]  # a prompt counts once, whatever `n` is
        usage = _usage(
            sum(choice.num_prompt_tokens for choice in firsts),
            sum(choice.num_output_tokens for choice in self._choices),
        )
        cached = sum(choice.num_cached_tokens for choice in firsts)
        return usage | {"prompt_tokens_details": {"cached_tokens": cached}}


def embeddings(body: Embedding, prompts: list[bytes], num_tokens: int) -> Json:
    data = [
        {"index": index, "object": "embedding", "embedding": _vector(body, prompt)}
        for index, prompt in enumerate(prompts)
    ]
    return {"object": "list", "data": data, "usage": _usage(num_tokens, 0)}


def cohere_embeddings(body: CohereEmbed, prompts: list[bytes], num_tokens: int) -> Json:
    return {
        "embeddings": {"float": [_vector(Embedding(), prompt) for prompt in prompts]},
        "texts": body.texts,
        "meta": {"api_version": {"version": "2"}, "billed_units": {"input_tokens": num_tokens}},
        "response_type": "embeddings_by_type",
    }


def ranking(body: Rerank, num_tokens: int) -> Json:
    """A document's score is the share of the query's words that it has."""
    words = set(body.query.split())
    scores = [len(words & set(text.split())) / max(1, len(words)) for text in body.documents]
    results = [
        {"index": i, "document": {"text": body.documents[i]}, "relevance_score": scores[i]}
        for i in sorted(range(len(scores)), key=lambda index: -scores[index])
    ]
    usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
    return {"usage": usage, "results": results[: body.top_n or None]}


def _vector(body: Embedding, prompt: bytes) -> list[float] | str:
    """A unit vector that depends on the prompt and means nothing."""
    draws, size = random.Random(prompt), body.dimensions or EMBEDDING_DIMENSIONS
    vector = array("f", (draws.choice((-1, 1)) / size**0.5 for _ in range(size)))
    return base64.b64encode(vector).decode() if body.encoding_format == "base64" else list(vector)


def _ids(choice: Choice, start: int) -> list[int]:
    earlier = choice.num_earlier_tokens
    return answer_ids(earlier + start, earlier + choice.num_output_tokens, ends=_has_ended(choice))


def _text(choice: Choice, start: int) -> str:
    """The end token counts, but has no text."""
    return decode(_ids(choice, start)[: -1 if _has_ended(choice) else None])


def _has_ended(choice: Choice) -> bool:
    return choice.finished and choice.finish_reason == "stop"


def _entry(choice: Choice, content: Json, finish_reason: str | None) -> Json:
    return {"index": choice.index, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(num_prompt_tokens: int, num_output_tokens: int) -> Json:
    return {
        "prompt_tokens": num_prompt_tokens,
        "total_tokens": num_prompt_tokens + num_output_tokens,
        "completion_tokens": num_output_tokens,
    }


def _event(data: Json) -> bytes:
    return b"data: %s\n\n" % orjson.dumps(data)
