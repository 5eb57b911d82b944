"""A vLLM that does no work. Each token is its own write, and its text is the time of that write."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import orjson
from aiohttp import web

from kvgate_loadtest.bench.chats import MODEL, Chats
from kvgate_loadtest.processes import HOST
from kvgate_loadtest.sim.engine import Engine, EngineConfig
from kvgate_loadtest.sim.metrics import Metrics

WINDOW = 131_072
STEP_SECONDS = 0.02
_CACHE = EngineConfig(num_blocks=65_537, max_model_len=WINDOW)
_MAX_PROMPT_BYTES = 1 << 20  # certainly more than the window
_OTHER_KINDS = ("tools", "chat_template_kwargs", "continue_final_message")

_HEAD = (
    b'data: {"id":"chatcmpl-0123456789abcdef0123456789abcdef","object":"chat.completion.chunk",'
    b'"created":1700000000,"model":"%b","choices":' % MODEL.encode()
)
_DELTA = _HEAD + b'[{"index":0,"delta":{%b},"logprobs":null,"finish_reason":%b}]}\n\n'
_USAGE = _HEAD + b'[],"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d}}\n\n'


class MockVllm:
    def __init__(self, chats: Chats) -> None:
        self.num_tokenize_calls = 0
        self._chats = chats

    @asynccontextmanager
    async def serving(self, port: int) -> AsyncIterator[None]:
        card = {"id": MODEL, "root": MODEL, "max_model_len": WINDOW}
        pages = {
            "/health": b"",
            "/metrics": Metrics(Engine(_CACHE), MODEL).page(),
            "/v1/models": orjson.dumps({"data": [card]}),
            "/v1/completions": b"{}",  # kvgate's warm-up
        }

        async def page(request: web.Request) -> web.Response:
            return web.Response(body=pages[request.path], content_type="application/json")

        app = web.Application(client_max_size=1 << 26)
        app.add_routes([web.route("*", path, page) for path in pages])
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/v1/chat/completions", _chat)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, HOST, port).start()
            yield
        finally:
            await runner.cleanup()

    async def _tokenize(self, request: web.Request) -> web.Response:
        self.num_tokenize_calls += 1
        body = await request.json()
        contents = [message["content"] for message in body.get("messages", ())]
        if any(map(body.get, _OTHER_KINDS)) or not all(isinstance(text, str) for text in contents):
            raise web.HTTPNotImplemented
        return web.json_response({"tokens": self._chats.tokenize(body)})


async def _chat(request: web.Request) -> web.StreamResponse:
    raw = await request.read()
    if len(raw) > _MAX_PROMPT_BYTES:
        return web.json_response({"error": {"message": "The prompt is too long."}}, status=400)
    body = orjson.loads(raw)
    num_prompt, num_output = int(body["user"]), body["max_tokens"]
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(_DELTA % (b'"role":"assistant","content":""', b"null"))
        for _ in range(num_output - 1):
            await response.write(_DELTA % (b'"content":"%.6f"' % time.monotonic(), b"null"))
            await asyncio.sleep(STEP_SECONDS - time.monotonic() % STEP_SECONDS)  # all in step
        await response.write(_DELTA % (b'"content":"."', b'"length"'))
        if (body.get("stream_options") or {}).get("include_usage"):
            await response.write(_USAGE % (num_prompt, num_prompt + num_output, num_output))
        await response.write_eof(b"data: [DONE]\n\n")
    return response
