"""A scriptable stand-in for vLLM, for faults that a real one will not produce on demand.

A word is a token. Each request is answered by the next behaviour in `script`, or else by
`behaviour`; both are in `tests.support.behaviours`. kvgate's own probes are kept apart.
"""

import asyncio
import contextlib
import itertools
import json
import math
import zlib
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

from kvgate.api import API_OF_PATH
from tests.support.behaviours import answer

_START_TIMES = itertools.count(1_700_000_000)
_PROBE_IDS = [100, 101, 102]
_NO_ENGINE = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")


def tokens_of(body):
    if "messages" in body and all(isinstance(each, dict) for each in body["messages"]):
        text = " ".join(str(message.get("content")) for message in body["messages"])
    else:
        text = str(body.get("prompt") or body.get("input") or "")
    return list(map(zlib.crc32, text.encode().split()))


@dataclass
class Call:
    request: web.Request
    raw: bytes
    body: dict
    open: bool = True
    aborted: bool = False  # the proxy closed the connection
    released: asyncio.Event = field(default_factory=asyncio.Event)

    async def step(self):
        """One step of a slow answer, or none once it is released."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.released.wait(), 0.01)

    @property
    def headers(self):
        return self.request.headers

    @property
    def num_prompt_tokens(self):
        return len(tokens_of(self.body))


@dataclass
class MockVllm:
    names: tuple = ("m",)
    window: int = 4096
    capacity_tokens: int = 65536
    num_engines: int = 1
    api_key: str | None = None
    adapters: tuple = ()
    unloaded_adapters: tuple = ()  # each is loaded by the first request that names it
    version: str = "0.35.0"
    default_max_tokens: int | None = None
    first_rank: int = 0
    takes_local_ranks: bool = False
    other_routes: dict = field(default_factory=dict)
    tls: object = None
    host: str = "127.0.0.1"
    port: int = 0

    model: object = None  # a `ScriptedModel`, with which it can continue answers
    behaviour: object = field(default_factory=answer)
    script: deque = field(default_factory=deque)
    probe_behaviour: object = field(default_factory=answer)
    hung: bool = False  # requests and probes are accepted, and get no answer
    asleep: bool = False
    healthy: bool = True
    metrics: str = "ok"  # or "hang", "error", "empty"
    tokenizes_up_to_bytes: float = math.inf  # a larger call to /tokenize gets no answer
    kv_usage: float = 0.0
    num_running: int = 0
    generating: bool = False  # the token counter moves at each scrape

    calls: list = field(default_factory=list)
    probes: list = field(default_factory=list)
    requests: list = field(default_factory=list)  # every one, of whatever kind
    _runner: web.AppRunner | None = None
    _started_at: int = 0
    _generated: int = 0

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://{self.host}:{self.port}"

    @property
    def name(self):
        return f"{self.host}:{self.port}"

    @property
    def open_calls(self):
        return [call for call in self.calls if call.open]

    def count(self, path):
        return sum(request.path == path for request in self.requests)

    def release(self):
        """Let every held request finish, and answer later ones at once."""
        self.behaviour = answer()
        for call in self.calls:
            call.released.set()

    def restart_in_place(self):
        """A restart so quick that no connection fails."""
        self._started_at, self._generated = next(_START_TIMES), 0

    async def start(self):
        self.restart_in_place()
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(
            self._runner, self.host, self.port, backlog=1024, ssl_context=self.tls
        ).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def kill(self):
        runner, self._runner = self._runner, None
        if runner:
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def _handle(self, request):
        self.requests.append(request)
        path = request.path
        guarded = self.api_key and path.startswith("/v1")
        if guarded and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if path in self.other_routes:
            return await self.other_routes[path](request)
        if path in API_OF_PATH and path not in _NO_ENGINE:
            return await self._generate(request)
        match path:
            case "/health":
                return web.Response(status=200 if self.healthy else 503)
            case "/version":
                return web.json_response({"version": self.version})
            case "/v1/models":
                return web.json_response({"object": "list", "data": self._cards()})
            case "/metrics":
                return await self._metrics()
            case "/tokenize":
                if len(await request.read()) > self.tokenizes_up_to_bytes:
                    await asyncio.Event().wait()
                tokens = tokens_of(await request.json())
                return web.json_response({"tokens": tokens, "count": len(tokens)})
            case "/detokenize":
                text = (
                    self.model.decode((await request.json())["tokens"]) if self.model else "words"
                )
                return web.json_response({"prompt": text})
            case "/v1/messages/count_tokens":
                return web.json_response({"input_tokens": len(tokens_of(await request.json()))})
        return web.json_response({"detail": "Not Found"}, status=404)

    async def _generate(self, request):
        raw = await request.read()
        try:
            call = Call(request, raw, json.loads(raw))
        except ValueError:
            return web.json_response({"error": {"message": "Bad JSON", "code": 400}}, status=400)
        if call.body.get("min_tokens", 0) == 10**9:
            most = self.default_max_tokens or self.window
            message = f"min_tokens must be less than or equal to max_tokens={most}, got 1000000000."
            return web.json_response({"error": {"message": message, "code": 400}}, status=400)
        if call.body.get("max_tokens") == 1 and _PROBE_IDS in (
            call.body.get("prompt"),
            call.body.get("kv_transfer_params", {}).get("prompt_token_ids"),
        ):
            return web.json_response(self.model.sample(call.body) if self.model else {})
        if self.model and str(call.body.get("request_id")).endswith("-rehearsal"):
            return await self.model.answer()(call)
        is_probe = call.body.get("prompt") == "Hello" and call.body.get("max_tokens") == 1
        (self.probes if is_probe else self.calls).append(call)
        try:
            if self.hung or self.asleep:
                await asyncio.Event().wait()
            if (name := call.body.get("model")) in self.unloaded_adapters:
                self.adapters = (name,)
            rank = int(call.headers.get("X-data-parallel-rank", 0))
            if self.takes_local_ranks and rank >= self.num_engines:
                return web.json_response({"error": {"message": "Out of range"}}, status=400)
            if call.body.get("model", self.names[0]) not in (*self.names, *self.adapters):
                return web.json_response({"error": {"message": "No such model"}}, status=404)
            if is_probe:
                return await self.probe_behaviour(call)
            return await (self.script.popleft() if self.script else self.behaviour)(call)
        except (asyncio.CancelledError, ConnectionError):
            call.aborted = True
            raise asyncio.CancelledError from None
        finally:
            call.open = False

    def _cards(self):
        base = {"root": "/no/such/model", "parent": None, "max_model_len": self.window}
        adapter = {"root": "/no/such/adapter", "parent": self.names[0], "max_model_len": None}
        return [{"id": name, **base} for name in self.names] + [
            {"id": name, **adapter} for name in self.adapters
        ]

    async def _metrics(self):
        if self.metrics == "hang":
            await asyncio.Event().wait()
        if self.metrics == "error":
            return web.Response(status=500)
        self._generated += self.generating
        lines = [f"process_start_time_seconds {self._started_at}"]
        for rank in range(0 if self.metrics == "empty" else self.num_engines):
            lines += self._engine_lines(f'engine="{self.first_rank + rank}"')
        return web.Response(text="\n".join(lines) + "\n")

    def _engine_lines(self, engine):
        num_blocks = (self.capacity_tokens // 16 + 1) * self.num_engines
        labels = f'{engine},model_name="{self.names[0]}"'
        return [
            f'vllm:cache_config_info{{block_size="16",{engine},num_gpu_blocks="{num_blocks}"}} 1.0',
            f"vllm:kv_cache_usage_perc{{{labels}}} {self.kv_usage}",
            f"vllm:num_requests_running{{{labels}}} {self.num_running}",
            f"vllm:num_requests_waiting{{{labels}}} 0.0",
            f"vllm:generation_tokens_total{{{labels}}} {self._generated}",
            f'vllm:engine_sleep_state{{{labels},sleep_state="awake"}} {int(not self.asleep)}',
        ]
