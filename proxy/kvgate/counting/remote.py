"""Counting through vLLM's /tokenize."""

import asyncio
from array import array
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from kvgate.api import Chat, Json, Trait
from kvgate.api.fields import as_object
from kvgate.counting.conversation import merge_system
from kvgate.outcome import Outcome, Refusal

RemoteTokenize = Callable[[Json], Awaitable[list[int]]]

TIMEOUT_SECONDS = 10.0
_RESPONSES_TEXT = ("input_text", "output_text")


@dataclass(frozen=True, slots=True)
class RemoteTokenizer:
    model: str
    call: RemoteTokenize

    async def encode(self, prompt: Chat | str, add_special_tokens: bool) -> bytes:
        """Raises a Refusal if vLLM gives no tokens, for whatever reason."""
        try:
            return await self._ask(prompt, add_special_tokens)
        except Refusal as refusal:
            is_rejected = refusal.outcome.status() == 400
            if not (is_rejected and isinstance(prompt, Chat) and prompt.may_merge_system):
                raise
        # For a template that wants system text first, the Messages API moves it and /tokenize not.
        merged = replace(prompt, messages=merge_system(prompt.messages, ""))
        return await self._ask(merged, add_special_tokens)

    async def _ask(self, prompt: Chat | str, add_special_tokens: bool) -> bytes:
        body: Json = {"model": self.model, "add_special_tokens": add_special_tokens}
        if isinstance(prompt, Chat):
            messages = prompt.messages
            if Trait.RESPONSES in prompt.traits:
                messages = [_with_chat_parts(message) for message in messages]
            body.update(messages=messages, **prompt.options)
        else:
            body["prompt"] = prompt
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return array("I", await self.call(body)).tobytes()
        except TimeoutError:
            raise Refusal(Outcome.UPSTREAM_TIMEOUT, "/tokenize did not answer in time") from None
        except (TypeError, OverflowError) as error:
            raise Refusal(Outcome.UPSTREAM_ERROR, "/tokenize gave no token ids") from error


def _with_chat_parts(message: Json) -> Json:
    """/tokenize refuses the names that the Responses API has for a text part."""
    if not isinstance(message.get("content"), list):
        return message
    parts = [
        {**part, "type": "text"} if as_object(part).get("type") in _RESPONSES_TEXT else part
        for part in message["content"]
    ]
    return {**message, "content": parts}
