"""The routes that kvgate understands, and how each API's wire format differs."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property


@dataclass(frozen=True, slots=True)
class UsageKeys:
    holder: str = "usage"
    prompt: str = "prompt_tokens"
    output: str = "completion_tokens"
    details: str | None = "prompt_tokens_details"  # holds the next two; None if the usage does
    cache_read: str = "cached_tokens"
    cache_written: str = "created_cache_tokens"


@dataclass(frozen=True, slots=True)
class Format:
    prompt_field: str | None = None  # None if the call takes no room in an engine
    limit_fields: tuple[str, ...] = ()  # of the output. Where a request has several, the first wins
    other_paths: tuple[str, ...] = ()
    usage: UsageKeys = UsageKeys()
    # How the name of an event that carries a token ends. No JSON string can hold its line break.
    # None if events have no names, and a stream reports its usage only when asked.
    delta_mark: bytes | None = None
    is_anthropic: bool = False


class Api(StrEnum):
    CHAT = "/v1/chat/completions"
    CHAT_BATCH = "/v1/chat/completions/batch"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    EMBEDDINGS = "/v1/embeddings"
    COHERE_EMBED = "/v2/embed"
    RERANK = "/rerank"
    SCORE = "/score"
    CLASSIFY = "/classify"
    POOLING = "/pooling"
    COUNT_TOKENS = "/v1/messages/count_tokens"
    TOKENIZE = "/tokenize"
    DETOKENIZE = "/detokenize"

    @cached_property
    def wire(self) -> Format:
        return _FORMATS[self]

    @cached_property
    def uses_engine(self) -> bool:
        return _FORMATS[self].prompt_field is not None

    @cached_property
    def streams(self) -> bool:
        return self.generates and self is not Api.CHAT_BATCH

    @cached_property
    def generates(self) -> bool:
        return bool(_FORMATS[self].limit_fields)


_CHAT_LIMITS = ("max_completion_tokens", "max_tokens")
_RESPONSES_USAGE = UsageKeys(
    prompt="input_tokens",
    output="output_tokens",
    details="input_tokens_details",
    cache_written="cache_write_tokens",
)
_MESSAGES_USAGE = UsageKeys(
    prompt="input_tokens",
    output="output_tokens",
    details=None,
    cache_read="cache_read_input_tokens",
    cache_written="cache_creation_input_tokens",
)
_FORMATS = {
    Api.CHAT: Format("messages", _CHAT_LIMITS),
    Api.CHAT_BATCH: Format("messages", _CHAT_LIMITS),
    Api.COMPLETIONS: Format("prompt", ("max_tokens",)),
    Api.RESPONSES: Format(
        "input", ("max_output_tokens",), usage=_RESPONSES_USAGE, delta_mark=b".delta\ndata:"
    ),
    Api.MESSAGES: Format(
        "messages",
        ("max_tokens",),
        usage=_MESSAGES_USAGE,
        delta_mark=b"_block_delta\ndata:",
        is_anthropic=True,
    ),
    Api.EMBEDDINGS: Format("input"),
    Api.COHERE_EMBED: Format("texts", usage=UsageKeys("billed_units", "input_tokens")),
    Api.RERANK: Format("documents", other_paths=("/v1/rerank", "/v2/rerank")),
    Api.SCORE: Format("documents", other_paths=("/v1/score",)),
    Api.CLASSIFY: Format("input"),
    Api.POOLING: Format("input"),
    Api.COUNT_TOKENS: Format(is_anthropic=True),
    Api.TOKENIZE: Format(),
    Api.DETOKENIZE: Format(),
}

API_OF_PATH = {path: api for api in Api for path in (api.value, *api.wire.other_paths)}
