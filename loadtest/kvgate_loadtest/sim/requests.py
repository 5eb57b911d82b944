"""The request bodies that the simulator reads, and vLLM's checks on them.

As in vLLM, validation is lax and unknown fields are accepted.
"""

from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BaseModel, Field, model_validator

from kvgate_loadtest.sim import tokenizer

TokenId = Annotated[int, Field(strict=True, ge=0, lt=tokenizer.VOCABULARY_SIZE)]
Prompts = str | list[str] | list[TokenId] | list[list[TokenId]]


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        status: int = 400,
        kind: str = "BadRequestError",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


def _bad_value(message: str, param: str, value: int) -> ApiError:
    return ApiError(f"{message} (parameter={param}, value={value})", param=param)


class Body(BaseModel):
    model: str | None = None


class Detokenize(Body):
    tokens: list[TokenId]


class _Messages(Body):
    messages: list[dict[str, Any]] | None = Field(default=None, min_length=1)
    tools: list[Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def encode_messages_or(self, prompts: Prompts | None) -> list[list[int]]:
        if self.messages is None:
            return _encode_prompts(prompts)
        if self.add_generation_prompt and self.continue_final_message:
            raise ApiError("Set only one of `continue_final_message` and `add_generation_prompt`.")
        try:
            tokens = tokenizer.encode_chat(
                self.messages,
                tools=self.tools,
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
            )
        except (ValueError, orjson.JSONEncodeError) as error:
            raise ApiError(str(error), param="messages") from None
        return [tokens]


class Tokenize(_Messages):
    prompt: str | None = None


class EngineRequest(Body):
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    truncation_side: Literal["left", "right"] | None = None

    def fit(self, tokens: list[int], window: int, *, generates: bool) -> list[int]:
        """Truncate a prompt as asked, and check it against the window."""
        if (keep := self.truncate_prompt_tokens) is not None:
            if keep > window:
                message = f"truncate_prompt_tokens cannot be greater than max_model_len={window}."
                raise _bad_value(message, "truncate_prompt_tokens", keep)
            if keep == -1:
                keep = window - 1 if generates else window
            side = self.truncation_side or ("left" if generates else "right")
            tokens = tokens[max(0, len(tokens) - keep) :] if side == "left" else tokens[:keep]
        if not tokens:
            raise ApiError("The prompt cannot be empty.")
        if len(tokens) > window:
            message = (
                f"This model's maximum context length is {window} tokens. However, your prompt"
                f" contains at least {window + 1} input tokens."
            )
            raise _bad_value(message, "input_tokens", window + 1)
        return tokens


class Embedding(EngineRequest, _Messages):
    input: Prompts | None = None
    add_generation_prompt: bool = False
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1, le=8192)


class CohereEmbed(EngineRequest):
    texts: list[str] = Field(min_length=1)


class Rerank(EngineRequest):
    query: str
    documents: list[str] = Field(min_length=1)
    top_n: int = Field(default=0, ge=0)


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(EngineRequest):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    n: int | None = Field(default=None, ge=1, le=16384)
    max_tokens: int | None = None
    min_tokens: int = Field(default=0, ge=0)
    ignore_eos: bool = False
    seed: int | None = None
    temperature: float | None = None
    request_id: str | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("`stream_options` needs `stream`")
        if self.temperature == 0 and (self.n or 1) > 1:
            raise ValueError("`n` must be 1 when the temperature is 0")
        return self

    def prompts(self) -> list[list[int]]:
        raise NotImplementedError

    def asked_limit(self) -> tuple[str, int | None]:
        """The field that limits the answer, and its value."""
        return "max_tokens", self.max_tokens

    def output_limit(self, num_prompt_tokens: int, window: int) -> int:
        """A limit that overruns the window is lowered silently, as current vLLM does."""
        param, asked = self.asked_limit()
        if asked is not None and asked > window:
            message = f"{param}={asked} cannot be greater than max_model_len={window}."
            raise _bad_value(message, param, asked)
        limit = min(window - num_prompt_tokens, window if asked is None else asked)
        if limit < 1:
            raise _bad_value(f"max_tokens must be at least 1, got {limit}.", "max_tokens", limit)
        if self.min_tokens > limit:
            message = f"min_tokens cannot be greater than max_tokens={limit}."
            raise _bad_value(message, "min_tokens", self.min_tokens)
        return limit


class _Transfer(BaseModel):
    prompt_token_ids: list[TokenId] | None = None


class Chat(Generation, _Messages):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = None
    kv_transfer_params: _Transfer = _Transfer()

    def prompts(self) -> list[list[int]]:
        """As with --enable-prompt-token-ids."""
        ids = self.kv_transfer_params.prompt_token_ids
        return [ids] if ids else self.encode_messages_or(None)

    def asked_limit(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is None:
            return super().asked_limit()
        return "max_completion_tokens", self.max_completion_tokens


class Completion(Generation):
    prompt: Prompts

    def prompts(self) -> list[list[int]]:
        return _encode_prompts(self.prompt)

    def asked_limit(self) -> tuple[str, int | None]:
        return "max_tokens", 16 if self.max_tokens is None else self.max_tokens


def _encode_prompts(prompts: Prompts | None) -> list[list[int]]:
    if isinstance(prompts, str):
        return [tokenizer.encode(prompts)]
    if not prompts:
        raise ApiError("The request has no prompt.")
    if token_ids := [item for item in prompts if isinstance(item, int)]:
        return [token_ids]
    return [
        tokenizer.encode(item) if isinstance(item, str) else item
        for item in prompts
        if not isinstance(item, int)
    ]
