"""A vLLM that does no work. Each token is its own write, and its text is the time of that write."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import orjson
from aiohttp import web

from kvgate_loadtest.bench.chats import MODEL, Chats
from kvgate_loadtest.processes import HOST
from kvgate_loadtest.sim.engine import Engine, EngineConfig
from kvgate_loadtest.sim.metrics import Metrics

WINDOW = 131_072
STEP_SECONDS = 0.02
SENT_AT = re.compile(rb'"content":"([\d.]{7,})"')
# A request's `user` is the prompt length to report, or one of these.
HELD, HUGE_REPLY = "held", "huge"
_LOGPROB = b'{"token":" word","logprob":-1.25,"bytes":[32,119,111,114,100]},'
_CACHE = EngineConfig(num_blocks=2**21 + 1, max_model_len=WINDOW)
_MAX_PROMPT_BYTES = 1 << 20  # certainly more than the window, unless it is images
_OTHER_KINDS = ("tools", "chat_template_kwargs", "continue_final_message")

_HEAD = (
    b'data: {"id":"chatcmpl-0123456789abcdef0123456789abcdef","object":"chat.completion.chunk",'
    b'"created":1700000000,"model":"%b","choices":' % MODEL.encode()
)
_DELTA = _HEAD + b'[{"index":0,"delta":{%b},"logprobs":null,"finish_reason":%b}]}\n\n'
# As vLLM writes them with `return_token_ids`.
_IDS_ROLE = _DELTA.replace(b"}]}", b'}],"prompt_token_ids":[%b]}')
_IDS_DELTA = _DELTA.replace(b"}]}", b',"token_ids":[19556]}]}')
_USAGE = _HEAD + b'[],"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d}}\n\n'


class MockVllm:
    def __init__(self, chats: Chats) -> None:
        self.num_tokenize_calls = 0
        self.step_seconds = STEP_SECONDS
        self._chats = chats
        self._flowing: dict[asyncio.Transport, bytes] = {}  # each with the form of its events

    @asynccontextmanager
    async def serving(self, port: int) -> AsyncIterator[None]:
        card = {"id": MODEL, "root": MODEL, "max_model_len": WINDOW}
        pages = {
            "/health": b"",
            "/metrics": Metrics(Engine(_CACHE), MODEL).page(),
            "/v1/models": orjson.dumps({"data": [card]}),
        }

        async def page(request: web.Request) -> web.Response:
            return web.Response(body=pages[request.path], content_type="application/json")

        app = web.Application(client_max_size=1 << 26)
        app.add_routes([web.route("*", path, page) for path in pages])
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", _detokenize)
        app.router.add_post("/{path:.*}", self._generate)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        stepping = asyncio.create_task(self._step())
        try:
            await web.TCPSite(runner, HOST, port, backlog=4096).start()
            yield
        finally:
            stepping.cancel()
            await runner.cleanup()

    async def _tokenize(self, request: web.Request) -> web.Response:
        self.num_tokenize_calls += 1
        if b'"tools":' in await request.read():
            raise web.HTTPNotImplemented
        body = await request.json()
        contents = [message["content"] for message in body.get("messages", ())]
        if any(map(body.get, _OTHER_KINDS)) or not all(isinstance(text, str) for text in contents):
            raise web.HTTPNotImplemented
        return web.json_response({"tokens": self._chats.tokenize(body)})

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        if (request.content_length or 0) > _MAX_PROMPT_BYTES:
            start = b""
            async for data in request.content.iter_any():
                start = start or data
            if b"image_url" in start:
                return web.json_response({})
            return web.json_response({"error": {"message": "The prompt is too long."}}, status=400)
        raw = await request.read()
        if raw.startswith(b'{"user":"%b"' % HELD.encode()):
            await asyncio.Future()
        body = orjson.loads(raw)
        if body.get("user") == HUGE_REPLY:
            return await _huge_reply(request)
        if body.get("stream"):
            return await self._stream(request, body)
        # This passes kvgate's probe, so that it follows each answer as it would a current vLLM's.
        ids = body.get("kv_transfer_params", {}).get("prompt_token_ids")
        return web.json_response(
            {"object": "", "choices": [], "usage": {}, "prompt_token_ids": ids}
        )

    async def _stream(self, request: web.Request, body: dict[str, Any]) -> web.StreamResponse:
        """An answer of more than one token goes on until its client leaves."""
        num_prompt = int(body["user"])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            role, form = (b'"role":"assistant","content":""', b"null"), _DELTA
            if body.get("return_token_ids"):
                form = _IDS_DELTA
                given = body.get("kv_transfer_params", {}).get("prompt_token_ids")
                ids = orjson.dumps(given)[1:-1] if given else (b"19556," * num_prompt)[:-1]
                await response.write(_IDS_ROLE % (*role, ids))
            else:
                await response.write(_DELTA % role)
            is_endless = body["max_tokens"] > 1 and "kv_transfer_params" not in body
            if is_endless and (transport := request.transport):
                self._flowing[transport] = form
                try:
                    await asyncio.Future()
                finally:
                    del self._flowing[transport]
            await response.write(form % (b'"content":"."', b'"length"'))
            if (body.get("stream_options") or {}).get("include_usage"):
                await response.write(_USAGE % (num_prompt, num_prompt + 1, 1))
            await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def _step(self) -> None:
        """All streams get their token together, as from an engine."""
        while True:
            await asyncio.sleep(self.step_seconds - time.monotonic() % self.step_seconds)
            text = b'"content":"%.6f"' % time.monotonic()
            events = {form: form % (text, b"null") for form in (_DELTA, _IDS_DELTA)}
            chunks = {form: b"%x\r\n%b\r\n" % (len(each), each) for form, each in events.items()}
            for transport, form in self._flowing.items():
                if not transport.is_closing():
                    transport.write(chunks[form])


async def _detokenize(_: web.Request) -> web.Response:
    return web.json_response({"prompt": ""})


async def _huge_reply(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(b'{"choices":[{"logprobs":[')
        for _ in range(730):
            await response.write(_LOGPROB * 1000)
            await asyncio.sleep(0)
        await response.write_eof(b'0]}],"usage":{"prompt_tokens":31,"completion_tokens":1}}')
    return response
