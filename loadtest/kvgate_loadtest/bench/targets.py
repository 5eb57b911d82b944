"""The proxies that are compared."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvgate_loadtest.processes import HOST, Child, Failed, Host, Kvgate, local_url

API_KEY = "sk-bench"
_OFFLINE = {"HF_HUB_OFFLINE": "1"}  # the benchmark has just loaded the same tokenizer

# Quotas are kept and never reached, and a slow machine causes no refusal.
_TENANT = {
    "api_keys": [API_KEY],
    "requests_per_minute": 10**7,
    "tokens_per_minute": 10**11,
    "max_wait_seconds": 120,
    "standing_wait_seconds": 120,
}


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    url: str
    child: Child
    kvgate: Kvgate | None = None
    uses_fastokens: bool = False

    async def check_counting(self) -> None:
        """A proxy that left counting to vLLM would look faster than it is."""
        if self.kvgate is None:
            return
        [model] = (await self.kvgate.status())["models"]
        source = model["counting"]
        if not source.startswith("local") or ("fastokens" in source) != self.uses_fastokens:
            raise Failed(f"{self.name} counts with {source}.")


async def start_targets(host: Host, upstream: str, router: Path | None) -> list[Target]:
    """The bare relay comes first."""
    settings = {"upstreams": [{"url": upstream}], "tenants": {"bench": _TENANT}}
    hiding = host.folder / "no-fastokens"
    hiding.mkdir()
    (hiding / "fastokens.py").write_text("raise ImportError('hidden by the benchmark')\n")
    fast = Kvgate(host, "kvgate", settings, _OFFLINE)
    slow = Kvgate(host, "kvgate-slow", settings, _OFFLINE | {"PYTHONPATH": str(hiding)})
    targets = [
        _relay(host, upstream),
        Target("kvgate", fast.url, fast.child, fast, uses_fastokens=True),
        Target("kvgate without fastokens", slow.url, slow.child, slow),
        *([_router(host, upstream, router)] if router else []),
    ]
    for target in targets:
        await host.wait_until_serving(target.child, f"{target.url}/health")
        await target.check_counting()
    return targets


async def start_crowded(host: Host, upstream: str, keys: list[str]) -> Target:
    """A kvgate that also has a tenant for each of `keys`."""
    tenants = {"bench": _TENANT} | {key: _TENANT | {"api_keys": [key]} for key in keys}
    return await start_kvgate(host, "kvgate-crowded", upstream, tenants=tenants)


async def start_kvgate(host: Host, name: str, upstream: str, **settings: Any) -> Target:
    usual = {"upstreams": [{"url": upstream}], "tenants": {"bench": _TENANT}}
    proxy = Kvgate(host, name, usual | settings, _OFFLINE)
    await proxy.wait_until_ready()
    return Target(name, proxy.url, proxy.child, proxy, uses_fastokens=True)


def _relay(host: Host, upstream: str) -> Target:
    port = host.reserve_port()
    child = host.spawn("relay", sys.executable, "-m", "kvgate_loadtest.bench.relay", port, upstream)
    return Target("Bare relay", local_url(port), child)


def _router(host: Host, upstream: str, program: Path) -> Target:
    """Its `cache_aware` policy has vLLM tokenize each prompt, so that cost would not show here."""
    port = host.reserve_port()
    child = host.spawn(
        "vllm-router",
        program.absolute(),
        *("--host", HOST, "--port", port, "--worker-urls", upstream, "--policy", "round_robin"),
        *("--prometheus-host", HOST, "--prometheus-port", host.reserve_port()),
        *("--log-level", "warning", "--worker-startup-check-interval", 1),
    )
    return Target("vllm-router, round robin", local_url(port), child)
