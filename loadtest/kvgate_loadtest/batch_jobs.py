"""Measures `kvgate batch` through a real proxy on loopback, and prints its figures as JSON."""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from kvgate_loadtest.processes import Child, Failed, Host, Kvgate, local_url, open_host, run_command
from kvgate_loadtest.words import filler

Figures = dict[str, Any]

_KVGATE = (sys.executable, "-m", "kvgate")
_TENANTS = {
    "chat": {"api_keys": ["sk-chat"], "priority": "interactive"},
    "batch": {"api_keys": ["sk-batch"], "priority": "batch"},
}
_MAX_RUN_SECONDS = 900


class Job:
    """Shuffled questions on documents. `seed` plans each answer's length, to know it by."""

    def __init__(self, host: Host, proxy: Kvgate, model: str) -> None:
        self.path, self.out = host.folder / "in.jsonl", host.folder / "out.jsonl"
        self.peak_bytes = 0
        self._host, self._proxy, self._model = host, proxy, model
        self._answer_tokens: dict[str, int] = {}

    def write(self, documents: list[str], num_questions: int, answer_tokens: range) -> None:
        draw = random.Random(1)
        numbers = list(range(len(documents) * num_questions))
        draw.shuffle(numbers)
        with self.path.open("wb") as file:
            for number in numbers:
                name = f"q{number}"
                seed = self._answer_tokens[name] = draw.choice(answer_tokens)
                text = documents[number // num_questions] + filler(name, 40)
                messages = [{"role": "user", "content": text}]
                body = {"model": self._model, "messages": messages, "max_tokens": 512, "seed": seed}
                line = {"custom_id": name, "url": "/v1/chat/completions", "body": body}
                file.write(orjson.dumps(line) + b"\n")

    async def run(self, kill_at_rows: int | None = None) -> int:
        """The rows in the output when it ended, or was killed."""
        flags = ("--out", self.out, "--url", self._proxy.url, "--key", "sk-batch")
        self.out.touch()
        child, num_rows = self._host.spawn("batch", *_KVGATE, "batch", self.path, *flags), 0
        with self.out.open("rb") as rows:
            async with asyncio.timeout(_MAX_RUN_SECONDS):
                while child.process.poll() is None:
                    with suppress(IndexError, OSError):  # it has just ended
                        self.peak_bytes = max(self.peak_bytes, child.peak_rss_bytes())
                    num_rows += rows.read().count(b"\n")
                    if kill_at_rows and num_rows >= kill_at_rows:
                        child.kill()
                        return num_rows + rows.read().count(b"\n")
                    await asyncio.sleep(0.05)
            _check_ended_well(child)
            return num_rows + rows.read().count(b"\n")

    def figures(self) -> Figures:
        """Fails unless every line has exactly one row, which holds that line's own answer."""
        counts, usages = Counter[str](), []
        for row in _records(self.out):
            counts[row["custom_id"]] += 1
            usages.append(usage := row["response"]["body"]["usage"])
            if usage["completion_tokens"] != self._answer_tokens[row["custom_id"]]:
                raise Failed(f"The row of {row['custom_id']} does not hold its answer.")
        if counts != Counter(self._answer_tokens.keys()):
            raise Failed("Rows were lost or doubled.")
        return {
            "input_mb": round(self.path.stat().st_size / 1e6),
            "rows": counts.total(),
            "peak_mb": round(self.peak_bytes / 1e6),
            "cached_share": _cached_share(usages),
            "outcomes": Counter(
                record["outcome"]
                for record in _records(self._proxy.child.stdout)
                if record.get("tenant") == "batch" and record.get("counted_tokens")
            ),
        }


async def kills(host: Host, options: argparse.Namespace) -> Figures:
    port = host.reserve_port()
    flags = ("--port", port, "--speed", 1000, "--num-blocks", 65_537)
    sim = host.spawn("sim", sys.executable, "-m", "kvgate_loadtest.sim", *flags)
    await host.wait_until_serving(sim, f"{local_url(port)}/health")
    job = Job(host, *await _proxy_for(host, local_url(port)))
    documents = [filler(str(n), options.document_tokens) for n in range(options.lines // 100)]
    job.write(documents, 100, range(2, 10))
    began = time.monotonic()
    killed_at = [await job.run(options.lines * third // 3) for third in (1, 2)]
    await job.run()
    return {"killed_at": killed_at, "seconds": round(time.monotonic() - began), **job.figures()}


async def documents(host: Host, options: argparse.Namespace) -> Figures:
    proxy, model = await _proxy_for(host, local_url(options.vllm_port))
    job, fresh = Job(host, proxy, model), time.time()  # so that no cache carries over
    job.write([filler(f"{fresh} {n}", 4000) for n in range(50)], 10, range(10, 51))
    record = host.folder / "chats.json"
    flags = ("--url", proxy.url, "--duration-scale", options.chat_seconds / 30, "--out", record)
    chats = host.spawn("chats", *_KVGATE, "load", "light", *flags)
    await asyncio.sleep(8)  # for their warm-up
    began = time.monotonic()
    await job.run()
    figures = {"seconds": round(time.monotonic() - began), **job.figures()}
    figures["chats_outlasted_it"] = chats.process.poll() is None
    await asyncio.to_thread(chats.process.wait, _MAX_RUN_SECONDS)
    _check_ended_well(chats)
    return figures | {"chats": orjson.loads(record.read_bytes())["summary"]}


async def _proxy_for(host: Host, vllm_url: str) -> tuple[Kvgate, str]:
    """A proxy that is ready, and the model's name."""
    proxy = Kvgate(host, "kvgate", {"upstreams": [{"url": vllm_url}], "tenants": _TENANTS})
    await proxy.wait_until_ready()
    async with host.http.get(f"{vllm_url}/v1/models") as reply:
        return proxy, (await reply.json())["data"][0]["id"]


def _check_ended_well(child: Child) -> None:
    if child.process.returncode:
        child.check_alive()


def _records(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from map(orjson.loads, file)


def _cached_share(usages: Iterable[Any]) -> float:
    prompt_tokens = cached_tokens = 0
    for usage in usages:
        prompt_tokens += usage["prompt_tokens"]
        cached_tokens += (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return round(cached_tokens / prompt_tokens, 3)


async def _measure(options: argparse.Namespace) -> None:
    async with open_host() as host:
        print(orjson.dumps(await options.study(host, options)).decode())


def main() -> None:
    parser = argparse.ArgumentParser("python -m kvgate_loadtest.batch_jobs", description=__doc__)
    studies = parser.add_subparsers(required=True)
    study = studies.add_parser("kills", help="a large job on the simulator, killed twice")
    study.add_argument("--lines", type=int, default=50_000, help="a multiple of 100")
    study.add_argument("--document-tokens", type=int, default=600)
    study.set_defaults(study=kills)
    study = studies.add_parser("documents", help="shuffled questions on the rig, beside chats")
    study.add_argument("--vllm-port", type=int, default=8000)
    study.add_argument("--chat-seconds", type=int, default=100)
    study.set_defaults(study=documents)
    run_command(_measure(parser.parse_args()))


if __name__ == "__main__":
    main()
