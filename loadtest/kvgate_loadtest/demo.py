"""What `kvgate demo` puts around the proxy: its settings, its greeting and its traffic."""

import asyncio
import itertools
import json
import shlex
from dataclasses import replace

from kvgate.settings import Settings
from kvgate_loadtest.load.client import Client
from kvgate_loadtest.load.plan import Lengths, Plan
from kvgate_loadtest.load.target import Target, open_session
from kvgate_loadtest.load.traffic import Scheduled
from kvgate_loadtest.sim.engine import ANSWER_IDS
from kvgate_loadtest.workloads import Conversation, Sizes, build

VISITOR_KEY = "sk-demo"

_TENANTS = {
    # Short requests of its own, with weight and patience, get through even during the overload.
    "visitor": {
        "api_keys": [VISITOR_KEY],
        "priority": "interactive",
        "weight": 10,
        "max_wait_seconds": 30,
        "standing_wait_seconds": 30,
    },
    "chat": {"api_keys": ["sk-chat"], "priority": "interactive", "requests_per_minute": 600},
    "agents": {"api_keys": ["sk-agents"], "max_wait_seconds": 120, "standing_wait_seconds": 120},
    "batch": {"api_keys": ["sk-batch"], "priority": "batch", "tokens_per_minute": 100_000},
}
# (start in seconds, tenant, workload, its sizes): calm, then busy, then overloaded, then calm.
_ROUND = (
    (0, "chat", "light", Sizes(load=0.5, duration=2.5)),
    (4, "agents", "agents", Sizes(load=0.15, prompt=0.5, pause=3)),
    (10, "batch", "reasoning", Sizes(load=0.4, answer=0.35)),
    (25, "chat", "overload", Sizes(duration=0.3)),
)


def settings(upstream_url: str, port: int, admin_port: int, *, traffic: bool) -> Settings:
    """The environment is not read: a variable meant for `kvgate serve` must not reach the demo."""
    return Settings.model_validate(
        {
            "listen": {"port": port},
            "admin": {"port": admin_port},
            "upstreams": [{"url": upstream_url, "name": "simulated-gpu"}],
            "timeouts": {"drain_seconds": 0.1},  # nothing here is worth waiting for after Ctrl-C
            "tenants": _TENANTS if traffic else {},
        }
    )


def greeting(url: str, admin_url: str, model: str, *, traffic: bool) -> str:
    messages = [{"role": "user", "content": "Hello"}]
    body = json.dumps({"model": model, "messages": messages, "max_tokens": len(ANSWER_IDS)})
    key = f" -H 'Authorization: Bearer {VISITOR_KEY}'" if traffic else ""
    activity = (
        "Three tenants send traffic that rises from calm to overload and back, over and over."
        if traffic
        else "To see it under load, start the demo with --traffic."
    )
    return f"""
kvgate is running in front of a simulated vLLM. Paste this into another terminal:

  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}

Status page: {admin_url}/
{activity}
Ctrl-C stops it.
"""


async def send_traffic(url: str, model: str) -> None:
    """Runs until it is cancelled."""
    target, plan = Target(url, model=model), Plan.from_flags("light", {"lengths": Lengths.SEED})
    async with open_session() as http:

        async def play(tenant: str, start_seconds: float, workload: list[Conversation]) -> None:
            await asyncio.sleep(start_seconds)
            traffic = Scheduled([replace(conversation, tenant=tenant) for conversation in workload])
            await traffic.play(Client(http, target, plan))

        for seed in itertools.count(1):
            async with asyncio.TaskGroup() as group:
                for start_seconds, tenant, name, sizes in _ROUND:
                    workload = build(name, seed=seed, sizes=sizes)
                    group.create_task(play(tenant, start_seconds, workload))
