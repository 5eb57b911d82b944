"""Chat requests of English-like text that no cache has seen, each with its true token count."""

import os
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pydoc_data.topics import topics
from typing import Any

import orjson

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SYSTEM = ("system", "Answer briefly.")
_PHRASE_WORDS = (3, 12)
_NOVEL_WORDS_PER_PHRASE = 0.15  # one word in 50, so that a tokenizer's word cache keeps missing
_HISTORY_MESSAGES = 30
_TURN_TOKENS = 200

Message = tuple[str, str]  # role, content


@dataclass(frozen=True, slots=True)
class Chat:
    body: bytes
    num_tokens: int
    api_key: str | None = None  # of a tenant other than the usual one


class Prose:
    """Phrases of Python's reference manual in a random order, with invented words among them."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        manual = " ".join(topics[name] for name in sorted(topics))
        self._words = re.findall(r"(?<!\S)\(?[A-Za-z][a-z-]*[,.;:)]*(?!\S)", manual)

    def text(self, num_chars: int) -> str:
        draw, words = self._random, self._words
        phrases, length = [], 0
        while length < num_chars:
            start = draw.randrange(len(words))
            phrase = " ".join(words[start : start + draw.randint(*_PHRASE_WORDS)])
            if draw.random() < _NOVEL_WORDS_PER_PHRASE:
                phrase += f" {draw.choice(words)[:4]}{draw.choice(words)[-4:]}"
            phrases.append(phrase + (".\n\n" if draw.random() < 0.08 else " "))
            length += len(phrases[-1])
        return "".join(phrases).strip()


class Chats:
    """Counts come from transformers alone, so they check kvgate's."""

    def __init__(self, seed: int) -> None:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        from transformers import AutoTokenizer

        self._tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
        self._prose = Prose(seed)
        sample = self._prose.text(50_000)
        self._chars_per_token = len(sample) / len(self.tokenize({"prompt": sample}))
        self._count_after_system = lru_cache(maxsize=1024)(self._count)

    def tokenize(self, request: dict[str, Any]) -> list[int]:
        """As vLLM's /tokenize, for text and for chats of plain messages."""
        text = request.get("prompt") or self._tokenizer.apply_chat_template(
            request["messages"], tokenize=False, add_generation_prompt=True
        )
        [encoding] = self._tokenizer.backend_tokenizer.encode_batch_fast([text])
        return list(encoding.ids)

    def unseen(self, num_tokens: int, *, num_output_tokens: int = 1) -> Chat:
        return self._chat([self._message("user", num_tokens)], num_output_tokens)

    def turns(self, num_tokens: int) -> Iterator[Chat]:
        """One long history, then that history with a new answer and question each time."""
        size = num_tokens // _HISTORY_MESSAGES
        roles = ["user", "assistant"] * (_HISTORY_MESSAGES // 2)
        history = [self._message(role, size) for role in roles[:-1]]
        yield self._chat(history, 1)
        while True:
            turn = [self._message(role, _TURN_TOKENS) for role in ("assistant", "user")]
            yield self._chat(history + turn, 1)

    def oversized(self, num_bytes: int) -> bytes:
        return _body([("user", self._prose.text(num_bytes))], 1, 0)

    def _message(self, role: str, num_tokens: int) -> Message:
        return role, self._prose.text(round(num_tokens * self._chars_per_token))

    def _chat(self, messages: list[Message], num_output_tokens: int) -> Chat:
        # This template wraps each message in special tokens, so messages can be counted singly.
        base = self._count_after_system()
        num_tokens = base + sum(self._count_after_system(message) - base for message in messages)
        return Chat(_body(messages, num_output_tokens, num_tokens), num_tokens)

    def _count(self, *messages: Message) -> int:
        return len(self.tokenize({"messages": _as_json([_SYSTEM, *messages])}))


def _as_json(messages: list[Message]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in messages]


def _body(messages: list[Message], num_output_tokens: int, num_tokens: int) -> bytes:
    """`user` tells the mock what usage to report, which spares it the counting."""
    fields = {"model": MODEL, "stream": True, "max_tokens": num_output_tokens}
    return orjson.dumps(
        fields | {"user": str(num_tokens), "messages": _as_json([_SYSTEM, *messages])}
    )
