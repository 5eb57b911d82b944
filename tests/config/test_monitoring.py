"""config/monitoring/, checked by promtool and by a real Prometheus that scrapes the demo."""

import asyncio
import contextlib
import json
import math
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from string import Template

import aiohttp
import pytest
import yaml

from kvgate.outcome import OVERLOAD, Outcome
from kvgate.settings import Settings
from kvgate.telemetry import harm
from tests.support.gate import Gate, settings_for
from tests.support.mock_vllm import MockVllm

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "config" / "monitoring"
ALERT_TESTS = Path(__file__).with_name("alerts_test.yaml")
(GROUP,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
RULES = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
VARIABLES = [v for v in DASHBOARD["templating"]["list"] if v["type"] == "query"]
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
KEDA = yaml.safe_load((ROOT / "config" / "kubernetes" / "autoscaling" / "keda.yaml").read_text())
(SCALER,) = KEDA["spec"]["triggers"]

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="prometheus and promtool are not both on PATH (Debian's package: prometheus)",
)


def promtool(*arguments, text=None):
    result = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def scrape_example():
    return yaml.safe_load((MONITORING / "prometheus.yaml").read_text())


@needs_prometheus
def test_promtool_accepts_the_scrape_example_and_the_rules():
    promtool("check", "config", MONITORING / "prometheus.yaml")
    promtool("check", "rules", "--lint-fatal", MONITORING / "alerts.yaml")


@needs_prometheus
def test_each_alert_fires_when_it_should_and_not_otherwise():
    promtool("test", "rules", ALERT_TESTS)


def test_each_alert_is_tested_and_documented():
    for path in (ALERT_TESTS, ROOT / "docs" / "monitoring.md"):
        assert set(re.findall(r"Kvgate\w+", path.read_text())) == RULES.keys(), path


def test_the_alerts_name_real_metrics_and_outcomes():
    """The docs' list of metrics is itself checked against a running proxy."""
    docs, rules = (ROOT / "docs" / "monitoring.md").read_text(), "".join(RULES.values())
    assert [
        name for name in re.findall(r"kvgate_(\w+)", rules) if f"| `{name}` |" not in docs
    ] == []

    def outcomes(alert):
        return set(map(Outcome, re.search(r'outcome=~"(.*?)"', RULES[alert])[1].split("|")))

    assert outcomes("KvgateShedding") == OVERLOAD
    failures = {outcome for outcome in Outcome if outcome.status() >= 500}
    assert outcomes("KvgateRequestsFailing") == failures - OVERLOAD - {Outcome.SHUTTING_DOWN}


def test_the_scrape_example_finds_a_proxy_with_default_settings():
    admin = Settings.model_validate({"upstreams": [{"url": "http://127.0.0.1:8000"}]}).admin
    (job,) = scrape_example()["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"{admin.host}:{admin.port}"]}]


@contextlib.asynccontextmanager
async def running(*command, **options):
    process = await asyncio.create_subprocess_exec(*command, **options)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@pytest.fixture
async def demo():
    """The addresses of its two ports."""
    flags = ("--traffic", "--port=0", "--admin-port=0")
    command = (sys.executable, "-m", "kvgate", "demo", *flags)
    async with running(*command, stdout=subprocess.PIPE) as process:
        greeting = await process.stdout.readuntil(b"Ctrl-C stops it.")
        yield re.findall(r"http://([\d.:]+)", greeting.decode())


@pytest.fixture
async def trial(monkeypatch, tmp_path):
    """A second proxy, in shadow mode and with a budget. Any pause in a stream is a stall to it."""
    monkeypatch.setattr(harm, "STALL_SECONDS", -1)
    async with contextlib.AsyncExitStack() as stack:
        vllm = await MockVllm().start()
        stack.push_async_callback(vllm.kill)
        budget = {
            "state_dir": str(tmp_path / "state"),
            "tenant_defaults": {"tokens_per_day": 10**9},
        }
        gate = await Gate.start(stack, settings_for(vllm, mode="shadow", **budget))
        await gate.all_up()
        yield gate


@pytest.fixture
async def prometheus(demo, trial, tmp_path):
    """The API of a Prometheus that runs the scrape example, sped up and pointed at the demo."""
    config = scrape_example()
    config["global"] = dict.fromkeys(config["global"], "500ms")
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [demo[1], f"127.0.0.1:{trial.proxy.admin_port}"]}
    ]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    shutil.copy(MONITORING / "alerts.yaml", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    async with running(
        "prometheus",
        f"--config.file={tmp_path}/prometheus.yaml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ):
        yield f"http://{address}/api/v1"


async def has_data(http, api, query, variables):
    """Whether the query gives a number, once filled in as Grafana would. NaN is no number."""
    params = {"query": Template(query).substitute(variables, __rate_interval="1m", __range="1m")}
    try:
        reply = await http.get(f"{api}/query", params=params)
    except aiohttp.ClientConnectionError:
        return False  # still starting
    async with reply:
        assert reply.status in (200, 503), await reply.text()
        results = (await reply.json())["data"]["result"] if reply.ok else []
    return any(math.isfinite(float(result["value"][1])) for result in results)


def variable_query(variable):
    """Grafana's `label_values`, as a query for the series that have the label."""
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    return f"{series} unless on ({label}) vector(0)"


@needs_prometheus
@pytest.mark.skipif(sys.platform != "linux", reason="the process metrics exist only on Linux")
async def test_prometheus_scrapes_the_demo_and_every_dashboard_query_has_data(
    demo, trial, prometheus
):
    everything = {variable["name"]: variable["allValue"] for variable in VARIABLES}
    lacking = [*QUERIES, *map(variable_query, VARIABLES), SCALER["metadata"]["query"]]
    async with aiohttp.ClientSession() as http:
        # The demo's own refusals begin only with its overload.
        await http.post(f"http://{demo[0]}/v1/chat/completions", json={})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(60):
                while lacking:
                    await asyncio.sleep(0.25)
                    await trial.chat(stream=True, max_tokens=5000)
                    lacking = [
                        q for q in lacking if not await has_data(http, prometheus, q, everything)
                    ]
        assert lacking == []

        nothing = everything | {"job": "another"}
        assert [q for q in QUERIES if await has_data(http, prometheus, q, nothing)] == []

        (group,) = (await (await http.get(f"{prometheus}/rules")).json())["data"]["groups"]
        assert {r["name"]: r["health"] for r in group["rules"]} == dict.fromkeys(RULES, "ok")

        metrics = await (await http.get(f"http://{demo[1]}/metrics")).text()
    assert "kvgate_queue_wait_seconds_bucket" in metrics
    promtool("check", "metrics", text=metrics)
