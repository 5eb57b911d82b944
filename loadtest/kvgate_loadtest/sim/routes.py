"""vLLM's HTTP routes over the simulated engine."""

import contextlib
import time
import uuid
from array import array
from typing import Any, TypeVar

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError

from kvgate_loadtest.sim import replies, requests, tokenizer
from kvgate_loadtest.sim.cost import answer_tokens
from kvgate_loadtest.sim.live import Choice, Job, LiveEngine
from kvgate_loadtest.sim.metrics import Metrics
from kvgate_loadtest.sim.requests import ApiError

VERSION = "0.35.0+simulated"  # the release whose behaviour is modelled
# A path that does not exist, so that no client looks for a tokenizer on the hub.
MODEL_ROOT = "/simulated/no-weights"
MAX_BODY_BYTES = 1 << 28

_Body = TypeVar("_Body", bound=requests.Body)


class Routes:
    def __init__(
        self, live: LiveEngine, metrics: Metrics, *, model: str, window: int, api_key: str | None
    ) -> None:
        self._live = live
        self._metrics = metrics
        self._model = model
        self._window = window
        self._api_key = api_key

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        app.router.add_get("/health", self._health)
        app.router.add_get("/version", self._version)
        app.router.add_get("/metrics", self._metrics_page)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._completion)
        app.router.add_post("/v1/embeddings", self._embeddings)
        app.router.add_post("/v2/embed", self._cohere_embed)
        for prefix in ("", "/v1", "/v2"):
            app.router.add_post(f"{prefix}/rerank", self._rerank)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        needs_key = self._api_key and request.path.startswith(("/v1", "/v2"))
        if needs_key and request.headers.get("Authorization") != f"Bearer {self._api_key}":
            return _json({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except ApiError as error:
            return _json(error.body, error.status)
        except web.HTTPClientError as error:
            return _json({"detail": error.reason}, error.status)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, _: web.Request) -> web.Response:
        return _json({"version": VERSION})

    async def _metrics_page(self, _: web.Request) -> web.Response:
        page = self._metrics.page()
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, _: web.Request) -> web.Response:
        card = {
            "id": self._model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "vllm",
            "root": MODEL_ROOT,
            "parent": None,
            "max_model_len": self._window,
        }
        return _json({"object": "list", "data": [card]})

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request, requests.Tokenize)
        [tokens] = body.encode_messages_or(body.prompt)
        counted = {"count": len(tokens), "max_model_len": self._window, "tokens": tokens}
        return _json(counted | {"token_strs": None})

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request, requests.Detokenize)
        return _json({"prompt": tokenizer.decode(body.tokens)})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, await self._read(request, requests.Chat))

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, await self._read(request, requests.Completion))

    async def _embeddings(self, request: web.Request) -> web.Response:
        body = await self._read(request, requests.Embedding)
        prompts, num_tokens = await self._pool(body, body.encode_messages_or(body.input))
        head = {"id": f"embd-{uuid.uuid4().hex}", "created": int(time.time()), "model": self._model}
        return _json(head | replies.embeddings(body, prompts, num_tokens))

    async def _cohere_embed(self, request: web.Request) -> web.Response:
        body = await self._read(request, requests.CohereEmbed)
        inputs = [tokenizer.encode(text)[: self._window] for text in body.texts]
        reply = replies.cohere_embeddings(body, *await self._pool(body, inputs))
        return _json({"id": f"embd-{uuid.uuid4().hex}", **reply})

    async def _rerank(self, request: web.Request) -> web.Response:
        body = await self._read(request, requests.Rerank)
        inputs = [tokenizer.encode(f"{body.query} {text}") for text in body.documents]
        reply = replies.ranking(body, (await self._pool(body, inputs))[1])
        return _json({"id": f"score-{uuid.uuid4().hex}", "model": self._model, **reply})

    async def _pool(
        self, body: requests.EngineRequest, inputs: list[list[int]]
    ) -> tuple[list[bytes], int]:
        """Gives the prompts, and their tokens in all."""
        inputs = [body.fit(tokens, self._window, generates=False) for tokens in inputs]
        # The engine only generates, so a prefill and one token stand in for pooling.
        prompts = [_pack(tokens[: self._window - 1]) for tokens in inputs]
        choices = [Choice(index, prompt, 1, 1, "stop") for index, prompt in enumerate(prompts)]
        with self._live.submit(choices, body.cache_salt) as job:
            await job.wait()
        return prompts, sum(map(len, inputs))

    async def _generate(
        self, request: web.Request, body: requests.Generation
    ) -> web.StreamResponse:
        choices = _plan_choices(body, self._window)
        request_id = request.headers.get("X-Request-Id") or body.request_id or uuid.uuid4().hex
        reply = replies.Reply(body, choices, self._model, request_id)
        with self._live.submit(choices, body.cache_salt) as job:
            if body.stream:
                return await _stream(request, job, reply)
            await job.wait()
        return _json(reply.whole())

    async def _read(self, request: web.Request, shape: type[_Body]) -> _Body:
        if request.content_type != "application/json":
            raise ApiError("The Content-Type must be application/json.", kind="Bad Request")
        try:
            body = shape.model_validate_json(await request.read())
        except ValidationError as error:
            first = error.errors()[0]
            param = str(first["loc"][0]) if first["loc"] else None
            message = f"{param or 'body'}: {first['msg']}"
            raise ApiError(message, param=param, kind="Bad Request") from None
        if body.model and body.model != self._model:
            message = f"The model `{body.model}` does not exist."
            raise ApiError(message, param="model", status=404, kind="NotFoundError")
        return body


def _plan_choices(body: requests.Generation, window: int) -> list[Choice]:
    choices: list[Choice] = []
    for whole_prompt in body.prompts():
        tokens = body.fit(whole_prompt, window, generates=True)
        prompt, limit = _pack(tokens), body.output_limit(len(tokens), window)
        earlier = tokenizer.num_answered(tokens)
        question = tokens[: len(tokens) - earlier]
        for offset in range(body.n or 1):
            seed = None if body.seed is None else body.seed + offset
            natural = answer_tokens(question, seed=seed, min_tokens=0)
            natural = max(natural - earlier, body.min_tokens, 1)
            stops = not body.ignore_eos and natural <= limit
            length, reason = (natural, "stop") if stops else (limit, "length")
            choices.append(Choice(len(choices), prompt, length, limit, reason, earlier))
    return choices


async def _stream(request: web.Request, job: Job, reply: replies.Reply) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with contextlib.suppress(ConnectionError):  # the client left
        await response.prepare(request)
        async for choice, start in job.progress():
            await response.write(reply.events(choice, start))
        await response.write_eof(reply.last_events())
    return response


def _pack(tokens: list[int]) -> bytes:
    return array("I", tokens).tobytes()


def _json(body: dict[str, Any], status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")
