"""What a request asks of the engine, in the same terms for every API."""

from dataclasses import dataclass, field
from enum import StrEnum

from kvgate.api.codec import Body
from kvgate.api.fields import Json
from kvgate.api.medium import Medium
from kvgate.api.routes import Api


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

    messages: list[Json]  # each image or sound is replaced by a text part that stands in for it
    options: Json  # the top-level fields that reach the template, `tools` among them
    traits: set[Trait]
    media: list[Medium] = field(default_factory=list)  # in the order of their stand-ins
    approximate: bool = False  # apart from media, we cannot render it as vLLM will
    # The Messages API leaves these two to what the template can do.
    may_merge_system: bool = False
    thinking_disabled: bool = False


Prompt = Chat | str | bytes  # bytes are token ids, packed as by array("I")


@dataclass(slots=True)
class Demand:
    api: Api
    body: Body  # normalised, so that vLLM reads the values that we read
    num_bytes: int
    model: str | None = None
    user: str | None = None  # who the caller says that it acts for
    is_flex: bool = False  # it can wait, and asks for the batch class
    stream: bool = False
    wants_usage: bool = False  # the client itself asked for a stream's usage chunk
    wants_running_usage: bool = False  # and for usage in every event
    wants_ids: bool = False  # and for token ids
    offers_ids: bool = True  # vLLM gives its tokens' ids if asked, and changes nothing else
    n: int = 1
    max_tokens: int | None = None
    forced_output: bool = False  # the answer is likely to run to its limit
    least_output_tokens: int = 1  # of each sequence, whatever the model does; up to its limit
    reads_cache: bool = True
    cache_salt: str | None = None
    hides_tokens: bool = False  # its stream can be silent while the engine works

    prompts: list[Prompt] = field(default_factory=list)
    media: dict[int, list[Medium]] = field(default_factory=dict)  # by the index of their prompt
    media_namespace: str | None = None  # whose the ids of those media are
    traits: frozenset[Trait] = frozenset()
    approximate: bool = False  # even without media, no count of `prompts` could be exact
    add_special_tokens: bool = False
    truncate_tokens: int | None = None  # -1: to what the window holds
    truncation_keeps_end: bool = True
    pads_to_window: bool = False
