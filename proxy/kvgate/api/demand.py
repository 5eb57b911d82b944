"""What a request asks of the engine, in the same terms for every API."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

Json = dict[str, Any]


class Api(StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    EMBEDDINGS = "/v1/embeddings"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    COUNT_TOKENS = "/v1/messages/count_tokens"
    TOKENIZE = "/tokenize"
    DETOKENIZE = "/detokenize"

    @property
    def uses_engine(self) -> bool:
        return self in PROMPT_FIELD

    @property
    def is_anthropic(self) -> bool:
        return self in (Api.MESSAGES, Api.COUNT_TOKENS)


PROMPT_FIELD = {
    Api.CHAT: "messages",
    Api.COMPLETIONS: "prompt",
    Api.EMBEDDINGS: "input",
    Api.RESPONSES: "input",
    Api.MESSAGES: "messages",
}

# The fields that limit the output. Where a request has several, the first wins.
LIMIT_FIELDS = {
    Api.CHAT: ("max_completion_tokens", "max_tokens"),
    Api.COMPLETIONS: ("max_tokens",),
    Api.RESPONSES: ("max_output_tokens",),
    Api.MESSAGES: ("max_tokens",),
}


class Trait(StrEnum):
    """Something in a request that vLLM's version or flags may render differently from us.

    Counts are trusted trait by trait, so that one odd request does not discredit the rest.
    """

    TEXT = "text prompts"
    TOKEN_IDS = "token ids"
    CHAT = "chat"
    PARTS = "content parts"
    TOOLS = "tools"
    TOOL_CALLS = "tool calls"
    TOOLS_OFF = "tool_choice none"
    DEVELOPER = "the developer role"
    REASONING = "reasoning"
    VARIABLES = "template variables"
    CONTINUATION = "continued messages"
    TRUNCATION = "truncation"
    RESPONSES = "the Responses API"
    MESSAGES = "the Messages API"
    EMBEDDINGS = "embeddings"


@dataclass(slots=True)
class Chat:
    """A prompt that goes through the chat template, as a Chat Completions request has it."""

    messages: list[Json]  # each image or sound is replaced by a text part that fingerprints it
    options: Json  # the top-level fields that reach the template, `tools` among them
    traits: set[Trait]
    num_media: int = 0
    approximate: bool = False  # it holds something that we cannot render as vLLM will
    # The Messages API leaves these two to what the template can do.
    may_merge_system: bool = False
    thinking_disabled: bool = False


Prompt = Chat | str | bytes  # bytes are token ids, packed as by array("I")


@dataclass(slots=True)
class Demand:
    api: Api
    body: Json  # normalised, so that vLLM reads the values that we read
    num_bytes: int
    model: str | None = None
    stream: bool = False
    wants_usage: bool = False  # the client itself asked for a stream's usage chunk
    n: int = 1
    max_tokens: int | None = None
    forced_output: bool = False
    reads_cache: bool = True
    cache_salt: str | None = None

    prompts: list[Prompt] = field(default_factory=list)
    traits: frozenset[Trait] = frozenset()
    approximate: bool = False  # no count of `prompts` can be exact
    add_special_tokens: bool = False
    truncate_tokens: int | None = None  # -1: to what the window holds
    truncation_keeps_end: bool = True
    pads_to_window: bool = False
