import asyncio
import io
import json
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

from kvgate.batch.job import Job
from kvgate.batch.progress import Progress
from kvgate.batch.server import Server

CHAT = "/v1/chat/completions"
KEY = "sk-secret-key"


def line(custom_id, text=None, url=CHAT, **body):
    messages = [{"role": "user", "content": text or f"question {custom_id}"}]
    body = {"model": "m", "messages": messages, **body}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def lines(count):
    return [line(f"r{number}") for number in range(count)]


def refusal(status, outcome, message="No.", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"x-kvgate-outcome": outcome} if outcome else {}
    body = {"error": {"message": message, "param": None, "code": outcome}}
    return lambda _: web.json_response(body, status=status, headers=headers)


def answer(_):
    body = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}
    headers = {"x-kvgate-outcome": "ok", "x-kvgate-queue-ms": "0", "x-request-id": "id"}
    return web.json_response(body, headers=headers)


def drop(request):
    request.transport.abort()
    return web.Response()


def hold(_):
    return asyncio.Event().wait()


@dataclass
class Stub:
    """Stands in for kvgate. A post gets the next reply in `script`, or else `reply`."""

    reply: object = answer
    script: deque = field(default_factory=deque)
    models: object = lambda _: web.json_response({"data": []})
    posts: list = field(default_factory=list)
    url: str = ""

    async def handle(self, request):
        if request.method == "GET":
            return self.models(request)
        self.posts.append(await request.read())
        reply = (self.script.popleft() if self.script else self.reply)(request)
        return await reply if asyncio.iscoroutine(reply) else reply

    @property
    def prompts(self):
        return [json.loads(body)["messages"][0]["content"] for body in self.posts]


class Files:
    def __init__(self, folder):
        self.input, self.out = folder / "in.jsonl", folder / "out.jsonl"
        self.said = ""

    def write(self, items):
        raws = (each if isinstance(each, bytes) else json.dumps(each).encode() for each in items)
        self.input.write_bytes(b"".join(raw + b"\n" for raw in raws))

    def job(self, url, key=KEY, stream=None):
        return Job(self.input, self.out, Server(url, key), Progress(stream or io.StringIO()))

    async def run(self, url, key=KEY):
        stream = io.StringIO()
        try:
            job = self.job(url, key, stream)
            await job.check_server()
            with job:
                await job.run()
        finally:
            self.said = stream.getvalue()
        return self.rows

    @property
    def rows(self):
        return [json.loads(raw) for raw in self.out.read_bytes().splitlines()]

    def assert_all_answered(self, count):
        assert sorted(row["custom_id"] for row in self.rows) == sorted(
            each["custom_id"] for each in lines(count)
        )
        assert [row["error"] for row in self.rows] == [None] * count
