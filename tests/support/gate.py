"""A real proxy on loopback, with a client for it and a view of what it reports."""

import asyncio
import json
from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from kvgate.server import Proxy
from kvgate.settings import Settings
from tests.support.waiting import until

CHAT = "/v1/chat/completions"


def words(count, tag="w"):
    """A prompt of `count` tokens. Prompts with different tags share no prefix."""
    return " ".join(f"{tag}{index}" for index in range(count))


def chat_body(prompt="hi there", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": prompt}], **fields}


def settings_for(*vllms, **settings):
    upstreams = [vllm if isinstance(vllm, dict) else {"url": vllm.url} for vllm in vllms]
    ports = {"listen": {"port": 0}, "admin": {"port": 0}}
    return Settings.model_validate({"upstreams": upstreams, **ports, **settings})


@dataclass
class Reply:
    status: int
    headers: object
    body: bytes

    @classmethod
    async def read(cls, response):
        async with response:
            return cls(response.status, response.headers, await response.read())

    @property
    def outcome(self):
        return self.headers["x-kvgate-outcome"]

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def message(self):
        return self.json["error"]["message"]

    @property
    def events(self):
        """Each event's data. Fails on one that is not whole."""
        assert self.body.endswith(b"\n\n")
        lines = [line[6:] for line in self.body.split(b"\n") if line.startswith(b"data: ")]
        return ["[DONE]" if line == b"[DONE]" else json.loads(line) for line in lines]


class Client:
    def __init__(self, port, admin_port):
        self.url, self.admin_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{admin_port}"
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._tasks = []

    async def open(self, path=CHAT, method="POST", key=None, headers=None, **options):
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        return await self.session.request(method, self.url + path, headers=headers, **options)

    async def send(self, path=CHAT, method="POST", **options):
        return await Reply.read(await self.open(path, method, **options))

    async def chat(self, prompt="hi there", *, key=None, headers=None, **fields):
        return await self.send(json=chat_body(prompt, **fields), key=key, headers=headers)

    def begin(self, prompt="hi there", **options):
        """A chat in the background. Cancel it, and its client leaves."""
        self._tasks.append(asyncio.create_task(self.chat(prompt, **options)))
        return self._tasks[-1]

    async def admin(self, path):
        return await Reply.read(await self.session.get(self.admin_url + path))

    async def close(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.session.close()


class Gate(Client):
    def __init__(self, proxy, log):
        super().__init__(proxy.port, proxy.admin_port)
        self.proxy = proxy
        self._log = log

    @classmethod
    async def start(cls, stack, settings):
        log = []
        gate = cls(await stack.enter_async_context(Proxy(settings, log.append)), log)
        stack.push_async_callback(gate.close)
        return gate

    @property
    def log_text(self):
        return b"".join(self._log).decode()

    @property
    def states(self):
        return [upstream.state for upstream in self.proxy.status().upstreams]

    @property
    def num_waiting(self):
        return self.metric("requests_waiting")

    def metric(self, name, **labels):
        """The sum of a metric's samples that have these labels, or 0."""
        return sum(
            sample.value
            for family in text_string_to_metric_families("".join(self.proxy.metrics.pieces()))
            for sample in family.samples
            if sample.name == f"kvgate_{name}" and labels.items() <= sample.labels.items()
        )

    async def all_up(self):
        await until(lambda: set(self.states) == {"up"})

    async def records(self, count):
        """The request log, once it has `count` lines."""
        await until(lambda: self.log_text.count("\n") >= count)
        return [json.loads(line) for line in self.log_text.splitlines()]

    async def emptied(self):
        """Wait until nothing is held."""
        gauges = ("requests_waiting", "requests_running", "kv_reserved_tokens")
        await until(lambda: not any(map(self.metric, gauges)))

    async def raw(self, data):
        """A connection that has been sent these bytes, as (reader, writer)."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.proxy.port)
        writer.write(data)
        return reader, writer
