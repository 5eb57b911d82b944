"""The status page of a real proxy, read in headless Chromium."""

import re
from contextlib import AsyncExitStack
from importlib.resources import files

import pytest

from kvgate.admission import Limit
from kvgate.outcome import Outcome
from kvgate.telemetry.harm import Harm
from kvgate.telemetry.history.limits import INSIDE_VLLM, QUOTA
from tests.support import behaviours as do
from tests.support.gate import Gate, settings_for, words
from tests.support.waiting import until

MARKUP = "<img src=x onerror=alert(1)></script><b>&amp;"


async def test_it_follows_the_cache_the_queue_and_the_tenants(tab, start_vllm, start_gate):
    vllm = await start_vllm(capacity_tokens=16000)
    team = {"api_keys": ["sk-team"], "max_concurrent": 1, "requests_per_minute": 1000}
    gate = await start_gate(vllm, tenants={"team": team})
    await gate.chat(key="sk-wrong")
    await tab.go(gate.admin_url)
    await tab.shows("#verdict .good", "Healthy.")

    for _ in range(2):
        await gate.chat(words(100), stream=True, key="sk-team")
    vllm.behaviour, vllm.kv_usage = do.held(), 0.25
    vllm.num_running = 3  # two of them are other people's
    for _ in range(3):
        gate.begin(words(1600, "held"), stream=True, key="sk-team")
    await until(lambda: gate.num_waiting == 2)
    await tab.shows("#replicas", "25% observed")
    await tab.shows("#figures div", "Waiting\n2\n")
    await tab.shows("#verdict", "Limited by a tenant's own cap.")
    await tab.shows("#verdict", "Waiting: team (2).")
    await tab.shows("#replicas", "10% reserved")
    await tab.shows("#traffic", "tenant's cap")
    await tab.shows("#nobody", "1 refused\nmissing or unknown key")
    (row,) = await tab.rows("#tenants")
    assert re.fullmatch(r"team standard,1,2(\noldest .*)?,[\d.]+ m?s,2,0,0", ",".join(row))
    tops = await tab.each("#replicas .line", "100 - node.getBBox().y")
    assert tops == pytest.approx([10, 25], abs=1)

    await tab.click("[data-tenant=team]")
    await tab.shows(".details", "48% since the start")
    await tab.shows(".details", "Request quota")
    await tab.click("[data-seconds='3600']")
    await tab.shows("#figures div", "Served\n2\nlast hour")
    await tab.call("Page.reload")
    await tab.shows(".details", "2 served\nin the last hour")

    urls = (event["request"]["url"] for event in tab.params_of("Network.requestWillBeSent"))
    asked = {re.split("[?#]", url)[0] for url in urls}
    assert asked - {"data:,"} == {f"{gate.admin_url}/", f"{gate.admin_url}/history"}


async def test_names_stay_text(tab, start_vllm, start_gate):
    vllm = await start_vllm(names=(f"model{MARKUP}",))
    upstream = {"url": vllm.url, "name": f"replica{MARKUP}"}
    gate = await start_gate(upstream, tenants={f"tenant{MARKUP}": {"api_keys": ["sk-a"]}})
    await gate.chat(key="sk-a")
    await tab.go(gate.admin_url)
    await tab.shows("#tenants", f"tenant{MARKUP}")
    await tab.shows("#verdict", f"tenant{MARKUP}")
    await tab.shows("#replicas", f"replica{MARKUP}")
    await tab.shows("#events", f"replica{MARKUP}")
    await tab.shows("#replicas", f"model{MARKUP}")
    await tab.shows("#models", f"model{MARKUP}")
    await tab.click("[data-tenant]")
    await tab.shows(".details", "no such model")
    assert await tab.each("img, b") == []

    # The policy would hold even if the page's code slipped.
    with pytest.raises(RuntimeError, match="TrustedHTML"):
        await tab.evaluate("document.body.innerHTML = '<b>'")
    policy = (await gate.admin("/")).headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert "unsafe" not in policy
    tab.events.clear()


async def test_it_says_when_no_replica_is_up_and_when_the_proxy_is_gone_or_back(
    tab, start_vllm, start_gate
):
    vllm = await start_vllm()
    await vllm.kill()
    async with AsyncExitStack() as first:
        gate = await Gate.start(first, settings_for(vllm))
        await gate.chat()
        await tab.go(gate.admin_url)
        await tab.shows("#verdict", f"Not ready: {vllm.name}")
        await tab.shows("#verdict", "Of 1 request in the last 5 min, 1 failed (no replica was up).")
        assert await tab.each(".state") == ["down"]

    await tab.shows("#verdict", "kvgate does not answer.")
    assert await tab.each("main", "node.className") == ["stale"]

    await start_gate(await vllm.start(), admin={"port": gate.proxy.admin_port})
    await tab.shows("#verdict", "Healthy.")
    assert await tab.each("main", "node.className") == [""]
    assert not re.search(r" -\d|NaN|undefined|null", *await tab.each("main"))


async def test_a_crowd_fits_a_phone_in_light_and_dark_and_can_be_filtered(
    tab, start_vllm, start_gate
):
    tenants = {f"team-{n}-" + "x" * 60: {"api_keys": [f"sk-{n}"]} for n in range(200)}
    vllms = [await start_vllm(num_engines=2), await start_vllm(names=("y" * 90,))]
    gate = await start_gate(*vllms, tenants=tenants)
    await gate.chat(key="sk-140")
    await gate.chat(key="sk-150", max_tokens=5000)
    await tab.emulate(width=390)
    await tab.go(gate.admin_url)
    await tab.shows("#tenants", "150 more.")
    await tab.click("[data-tenant]")
    await tab.shows(".details", "context_length_exceeded")
    names = await tab.each("[data-tenant]")
    assert [name[:8] for name in names[:3]] == ["team-150", "team-140", "team-0-x"]
    assert len(await tab.each("#replicas .chart")) == 3

    backgrounds = set()
    for width, scheme in ((390, "light"), (320, "dark")):
        await tab.emulate(width=width, scheme=scheme)
        assert await tab.each("html", "node.scrollWidth - node.clientWidth") == [0]
        # Its name, its reason and its count of refusals are on the screen together.
        first = "#tenants tbody tr:first-child :is(button, .reason, td .bad)"
        boxes = await tab.each(first, "node.getBoundingClientRect().toJSON()")
        assert [0 <= box["left"] < box["right"] <= width for box in boxes] == [True] * 3
        backgrounds.update(await tab.each("body", "getComputedStyle(node).backgroundColor"))
    assert len(backgrounds) == 2

    await tab.each("#filter", "node.focus()")
    await tab.call("Input.insertText", text="TEAM-99-")
    await tab.shows("#tenants", "team-99-")
    assert len(await tab.rows("#tenants")) == 1


async def test_the_keyboard_stays_with_its_tenant_and_the_charts_come_early_at_320_px(
    tab, start_vllm, start_gate
):
    tenants = {f"t{n}": {"api_keys": [f"sk-{n}"]} for n in range(40)}
    gate = await start_gate(await start_vllm(), tenants=tenants)
    await tab.emulate(width=320)
    await tab.go(gate.admin_url)
    await tab.shows("#tenants", "t39")
    assert (await tab.each(".charts", "node.getBoundingClientRect().top"))[0] < 600

    async def focused():
        return await tab.evaluate("({...document.activeElement.dataset})")

    for _ in range(7):  # two spans, two links, the filter, and two rows
        await tab.press("Tab")
    assert await focused() == {"tenant": "t1"}
    await gate.chat(key="sk-30", max_tokens=5000)
    await tab.shows("#tenants tbody tr:first-child", "t30")
    assert await focused() == {"tenant": "t1"}
    await tab.press("Enter")
    await tab.shows("[aria-expanded=true]", "t1")

    await tab.each("#verdict button", "node.focus()")
    await tab.press("Enter")
    await tab.shows("[aria-expanded=true]:focus", "t30")
    assert await tab.each("html", "node.scrollWidth - node.clientWidth") == [0]
    assert await tab.each("[role=status]") == ["Needs attention."]


def test_it_has_words_for_every_limit_and_outcome():
    script = files("kvgate.telemetry.page").joinpath("words.js").read_text(encoding="utf-8")
    explained = set(re.findall(r"^  (\w+): ", script, re.MULTILINE))
    assert explained >= {*Limit, INSIDE_VLLM, QUOTA, *Outcome, *Harm} - {Limit.NOTHING}
