"""A model for the mock vLLM that continues an answer from its token ids, through quirky parsers.

As vLLM's do, they hold back the white space that ends reasoning and the start of a marker, drop the
white space that an answer begins with, and cannot start inside a tool call.
"""

import re
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.behaviours import event, streams

SCRIPT = "<think>|Let| me| think|.\n\n|So| it| is|.\n|</think>|One| two| <|b|>| three| four| five"
CALL = "|<call>|write|{a|:1|}|</call>"
_END, _FIRST_ID, _PROMPT = 0, 1000, [7] * 20


@dataclass
class ScriptedModel:
    script: str = SCRIPT
    takes_ids: bool = True
    finds_phase: bool = True  # its parser sees in the prompt that reasoning has ended
    vocabulary: list = field(default_factory=list)

    def decode(self, ids):
        return "".join(self.vocabulary[each - _FIRST_ID] for each in ids if each >= _FIRST_ID)

    def sample(self, body):
        ids = body.get("kv_transfer_params", {}).get("prompt_token_ids")
        message = {"role": "assistant", "content": "x", "refusal": None, "reasoning": None}
        choice = {"index": 0, "finish_reason": "length"}
        choice |= {"message": message} if ids else {"text": "x"}
        usage = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}
        reply = {"id": "1", "object": "whole", "created": 1, "choices": [choice], "usage": usage}
        return reply | {"prompt_token_ids": ids if self.takes_ids else _PROMPT}

    def answer(self, *, script=None, cut_after=None, hold_after=None, then="die", last=b""):
        """With `cut_after` events, it sends `last` and ends as `then` says, once it is released."""

        async def behave(call):
            if not call.body.get("stream"):
                await call.released.wait() if cut_after is not None else None
                return web.json_response(self.sample({}))
            events = list(self._events(call.body, script or self.script))
            if cut_after is not None:
                return await streams(*events[:cut_after], last, then=then)(call)
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(call.request)
            for index, each in enumerate(events):
                if hold_after is not None and index >= hold_after:
                    await call.step()
                await response.write(each)
            return response

        return behave

    def _id(self, token):
        if token not in self.vocabulary:
            self.vocabulary.append(token)
        return _FIRST_ID + self.vocabulary.index(token)

    def _events(self, body, script):
        is_chat = "messages" in body
        given = body.get("kv_transfer_params", {}).get("prompt_token_ids") or body.get("prompt")
        prompt = given if self.takes_ids and isinstance(given, list) else _PROMPT
        tokens = script.split("|")
        earlier, rest = tokens[: len(prompt) - len(_PROMPT)], tokens[len(prompt) - len(_PROMPT) :]
        limit = body.get("max_tokens") or 10**6
        rest, is_cut_off = rest[:limit], limit <= len(rest)
        parser = _Parser(is_reasoning="</think>" not in earlier or not self.finds_phase)
        head, asks_ids = {"id": "1", "created": len(prompt)}, body.get("return_token_ids")

        def chunk(delta, ids, finish=None, **more):
            choice = {"index": 0, **({"delta": delta} if is_chat else {"text": delta})}
            choice |= {"finish_reason": finish} | ({"token_ids": ids} if asks_ids and ids else {})
            return event(head | {"choices": [choice], **more})

        opening = {"prompt_token_ids": prompt} if asks_ids else {}
        yield chunk({"role": "assistant", "content": ""} if is_chat else "", None, **opening)
        for token in rest:
            yield chunk(parser.read(token) if is_chat else token, [self._id(token)])
        yield chunk(
            {} if is_chat else "", [_END] * (not is_cut_off), "length" if is_cut_off else "stop"
        )
        count = len(rest) + (not is_cut_off)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        usage["total_tokens"] = len(prompt) + count
        if is_chat:
            usage["completion_tokens_details"] = {"reasoning_tokens": parser.num_reasoning_tokens}
        yield event(head | {"choices": [], "usage": usage})
        yield b"data: [DONE]\n\n"


@dataclass
class _Parser:
    is_reasoning: bool
    num_reasoning_tokens: int = 0
    _held: str = ""
    _has_text: bool = False
    _call: str | None = None

    def read(self, token):
        if re.fullmatch("</?[a-z]+>", token):
            self.is_reasoning, self._held = token == "<think>", ""
            self._call = "" if token == "<call>" else None
            return {}
        if self._call is not None:
            is_name, self._call = not self._call, self._call + token
            call = {"id": f"call-{id(self)}", "function": {"name": token}}
            return {
                "tool_calls": [
                    {"index": 0, **(call if is_name else {"function": {"arguments": token}})}
                ]
            }
        self.num_reasoning_tokens += self.is_reasoning
        text = self._held + token if self._has_text else token.lstrip()
        shown = text.rstrip() if self.is_reasoning else text.removesuffix("<")
        self._held, self._has_text = text[len(shown) :], True
        return {"reasoning" if self.is_reasoning else "content": shown} if shown else {}
