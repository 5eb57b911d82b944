"""The client and the warm-up, against servers that misbehave or act like a real model."""

import asyncio
import json
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvgate_loadtest.load.client import Ask, Client
from kvgate_loadtest.load.plan import Lengths, Plan
from kvgate_loadtest.load.probe import Watcher
from kvgate_loadtest.load.target import EndpointError, Target, open_session, parse_keys
from kvgate_loadtest.load.warmup import warm_up

ASK = Ask("batch", [{"role": "user", "content": "Hi"}], 1, 2, 4096)
TOKEN = {"choices": [{"delta": {"content": "x"}}]}
THOUGHT = {"choices": [{"delta": {"content": None, "reasoning": "hm"}}]}
BUSY = {"error": {"message": "busy", "code": 503}}


def usage(num_tokens):
    return {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": num_tokens}}


def stream(*events, end="data: [DONE]\n\n"):
    return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events) + end)


def plan(**flags):
    return Plan.from_flags("light", {"lengths": "seed"} | flags)


@pytest.fixture
async def serve():
    """Gives a session, a target that answers with `reply(body)`, and the bodies that it got."""
    bodies, replies = [], []

    async def handle(request):
        bodies.append(await request.json() if request.can_read_body else None)
        return replies[0](bodies[-1]) or await asyncio.Future()

    def start(reply):
        replies.append(reply)
        return http, Target(f"http://127.0.0.1:{server.port}", keys={"": "s3cret"}), bodies

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    async with TestServer(app) as server, open_session() as http:
        yield start


@pytest.mark.parametrize(
    ("reply", "status", "error"),
    [
        (lambda: stream(TOKEN, usage(2)), "ok", None),
        (lambda: stream(THOUGHT, usage(2), end=": ping\n\ndata:[DONE]\r\n"), "ok", None),
        (lambda: stream(TOKEN, usage(1)), "cut_short", "not of the planned length"),
        (lambda: stream(BUSY), "refused", "busy"),
        (lambda: stream(TOKEN, BUSY), "failed", "busy"),
        (lambda: stream({"error": {"message": "empty", "code": 400}}), "failed", "empty"),
        (lambda: stream(TOKEN, usage(2), end=""), "failed", "without [DONE]"),
        (lambda: stream(TOKEN), "failed", "no token usage"),
        (lambda: stream([1]), "failed", "not an OpenAI chat completion"),
        (lambda: stream(end="data: {broken\n"), "failed", "not an OpenAI chat completion"),
        (lambda: web.json_response(BUSY, status=429), "refused", "busy"),
        (lambda: web.Response(status=401, text="bad s3cret\x1b[0m"), "failed", "bad [key] [0m"),
        (lambda: web.Response(status=307, headers={"Location": "/next"}), "failed", "HTTP 307"),
    ],
)
async def test_each_kind_of_reply_gets_its_status(serve, reply, status, error):
    http, target, _ = serve(lambda _: reply())
    entry = (await Client(http, target, plan()).ask(ASK)).entry
    assert entry.status == status
    assert error in entry.error if error else entry.error is None


async def test_a_client_leaves_when_its_patience_ends(serve):
    http, target, _ = serve(lambda _: None)
    answer = await Client(http, target, plan()).ask(replace(ASK, patience_seconds=0.01))
    assert answer.entry.status == "gave_up"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"retry-after-ms": "2", "Retry-After": "50"}, 0.002), ({"Retry-After": "0.003"}, 0.003)],
)
async def test_retries_follow_the_hint_and_each_attempt_is_kept(serve, headers, seconds):
    headers = headers | {"x-kvgate-outcome": "queue_full"}
    http, target, _ = serve(lambda _: web.Response(status=503, headers=headers))
    client = Client(http, target, plan(retries=2))
    await client.ask(ASK)
    kept = [(entry.attempt, entry.retry_after, entry.outcome) for entry in client.ledger]
    assert kept == [(attempt, seconds, "queue_full") for attempt in range(3)]


async def test_a_refusal_of_any_name_is_kept_and_a_final_one_is_not_retried(serve):
    headers = {"x-kvgate-outcome": "budget_exceeded", "x-should-retry": "false"}
    http, target, _ = serve(lambda _: web.Response(status=429, headers=headers))
    client = Client(http, target, plan(retries=2))
    await client.ask(ASK)
    assert [(e.status, e.outcome) for e in client.ledger] == [("refused", "budget_exceeded")]


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ({"lengths": "seed"}, {"seed": 2, "max_tokens": 4096}),
        ({"lengths": "forced"}, {"ignore_eos": True, "max_tokens": 2}),
        ({"lengths": "natural", "priority": True}, {"max_tokens": 4096, "priority": 2}),
    ],
)
async def test_the_plan_decides_which_fields_are_sent(serve, flags, fields):
    http, target, bodies = serve(lambda _: web.Response())
    await Client(http, target, plan(plain=True, **flags)).ask(ASK)
    assert bodies == [{"model": None, "messages": ASK.messages} | fields]


async def test_the_warm_up_forces_lengths_on_a_real_model(serve):
    def model(body):
        return stream(TOKEN, usage(body["max_tokens"] if body.get("ignore_eos") else 11))

    http, target, _ = serve(model)
    assert (await warm_up(http, target, plan(lengths="auto"), ["chat"])).lengths is Lengths.FORCED


async def test_the_warm_up_says_what_to_do_if_lengths_cannot_be_set(serve):
    http, target, _ = serve(lambda _: stream(TOKEN, usage(11)))
    with pytest.raises(EndpointError, match="--lengths natural"):
        await warm_up(http, target, plan(lengths="auto"), ["chat"])
    assert await warm_up(http, target, plan(lengths="natural"), ["chat"]) == plan(lengths="natural")


async def test_preemptions_are_counted_over_a_restart_and_a_broken_scrape(serve):
    totals = iter(["40", "45", "broken", "2"])
    http, target, _ = serve(
        lambda _: web.Response(text=f"vllm:num_preemptions_total {next(totals)}\n")
    )
    watcher = Watcher(http, [target.url])
    for seconds in range(4):
        await watcher.sample(seconds)
    assert [(s.seconds, s.preemptions) for s in watcher.samples] == [(0, 0), (1, 5), (3, 7)]


def test_a_key_may_end_in_padding():
    target = Target("unused", keys=parse_keys(["abc==", "rag=def="]))
    sent = [target.headers(tenant)["Authorization"] for tenant in ("chat", "rag")]
    assert sent == ["Bearer abc==", "Bearer def="]
