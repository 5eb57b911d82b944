"""The status page of a real proxy, read in headless Chromium."""

import re
from contextlib import AsyncExitStack
from importlib.resources import files

import pytest

from kvgate.admission import Limit
from kvgate.outcome import Outcome
from tests.support import behaviours as do
from tests.support.gate import Gate, settings_for, words
from tests.support.mock_vllm import MockVllm
from tests.support.waiting import until
from tests.telemetry.browser import CHROMIUM, Tab, chromium

MARKUP = "<img src=x onerror=alert(1)></script><b>&amp;"


@pytest.fixture(scope="module")
def devtools():
    if CHROMIUM is None:
        pytest.skip("chromium is not on PATH (Debian's package: chromium)")
    with chromium() as address:
        yield address


@pytest.fixture
async def tab(devtools):
    async with Tab.open(devtools) as tab:
        yield tab
        assert tab.faults == []


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


async def start_vllm(stack, **options):
    vllm = await MockVllm(**options).start()
    stack.push_async_callback(vllm.kill)
    return vllm


async def start_gate(stack, *vllms, **settings):
    gate = await Gate.start(stack, settings_for(*vllms, **settings))
    await gate.all_up()
    return gate


async def test_it_follows_the_cache_the_tenants_and_the_refusals(tab, stack):
    vllm = await start_vllm(stack, capacity_tokens=16000)
    team = {"api_keys": ["sk-team"], "max_concurrent": 1, "requests_per_minute": 1000}
    gate = await start_gate(stack, vllm, tenants={"team": team})
    await gate.chat(key="sk-wrong")
    await tab.go(gate.admin_url)
    await tab.shows("#verdict", "Nothing limits admission.")

    for _ in range(2):
        await gate.chat(words(100), stream=True, key="sk-team")
        await gate.chat(key="sk-wrong")
    vllm.behaviour, vllm.kv_usage = do.held(), 0.25
    vllm.num_running = 3  # two of them are other people's
    for _ in range(3):
        gate.begin(words(1600, "held"), stream=True, key="sk-team")
    await until(lambda: gate.num_waiting == 2)
    await tab.shows("#replicas", "25% observed")
    await tab.shows("#figures div", "Waiting\n2\n")

    await tab.shows("#verdict", "Limited by a tenant's own cap.")
    await tab.shows("#replicas", "10% reserved")
    await tab.shows("#figures div", "Prefix hits\n48%")
    assert await tab.rows("#refusals") == [["invalid_api_key\nmissing or unknown key", "2", "3"]]
    (row,) = await tab.rows("#tenants")
    assert re.fullmatch(r"team standard,1,2,\d+ ms,\d+ ms,\d+%,none,48%,2,0", ",".join(row))
    for name, fraction in (("reserved", 0.1), ("observed", 0.25)):
        (box,) = await tab.each(f"path.{name}", "[node.getBBox().width, node.getBBox().height]")
        assert box[0] > 0
        assert box[1] == pytest.approx(100 * fraction, abs=1)

    asked = {event["request"]["url"] for event in tab.params_of("Network.requestWillBeSent")}
    assert asked - {"data:,"} == {f"{gate.admin_url}/", f"{gate.admin_url}/status"}


async def test_it_names_a_spent_quota_and_shows_no_hits_as_zero(tab, stack):
    tenants = {"team": {"api_keys": ["sk-team"], "requests_per_minute": 1}}
    gate = await start_gate(stack, await start_vllm(stack), tenants=tenants)
    await tab.go(gate.admin_url)
    await tab.shows("#verdict", "Nothing limits admission.")
    await gate.chat(key="sk-team")
    await tab.shows("#verdict", "Only quotas limit admission. Spent, or nearly: team.")
    await tab.shows("#figures div", "Prefix hits\n0%")


async def test_names_stay_text(tab, stack):
    vllm = await start_vllm(stack, names=(f"model{MARKUP}",))
    upstream = {"url": vllm.url, "name": f"replica{MARKUP}"}
    gate = await start_gate(stack, upstream, tenants={f"tenant{MARKUP}": {"api_keys": ["sk-a"]}})
    await tab.go(gate.admin_url)
    await tab.shows("#tenants", f"tenant{MARKUP}")
    await tab.shows("#replicas", f"replica{MARKUP}")
    await tab.shows("#replicas", f"model{MARKUP}")
    await tab.shows("#models", f"model{MARKUP}")
    assert await tab.each("img, b") == []

    # The policy would hold even if the page's code slipped.
    with pytest.raises(RuntimeError, match="TrustedHTML"):
        await tab.evaluate("document.body.innerHTML = '<b>'")
    policy = (await gate.admin("/")).headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert "unsafe" not in policy
    tab.events.clear()


async def test_it_says_when_no_replica_is_up_and_when_the_proxy_is_gone_or_back(tab, stack):
    vllm = await start_vllm(stack)
    await vllm.kill()
    async with AsyncExitStack() as first:
        gate = await Gate.start(first, settings_for(vllm))
        await gate.chat()
        await tab.go(gate.admin_url)
        await tab.shows("#verdict", f"Not ready: {vllm.name}")
        assert await tab.each(".state") == ["down"]
        assert len(await tab.rows("#refusals")) == 1

    await tab.shows("#verdict", "kvgate does not answer.")
    assert await tab.each("main", "node.className") == ["stale"]

    await start_gate(stack, await vllm.start(), admin={"port": gate.proxy.admin_port})
    await tab.shows("#verdict", "Nothing limits admission.")
    assert await tab.each("main", "node.className") == [""]
    assert not re.search(r"-\d|NaN", *await tab.each("#figures")), "the counters began again"


async def test_a_crowd_fits_a_phone_in_light_and_dark_and_can_be_filtered(tab, stack):
    tenants = {f"team-{n}-" + "x" * 60: {"api_keys": [f"sk-{n}"]} for n in range(200)}
    vllms = [await start_vllm(stack, num_engines=2), await start_vllm(stack, names=("y" * 90,))]
    gate = await start_gate(stack, *vllms, tenants=tenants)
    await gate.chat(key="sk-150")
    await tab.go(gate.admin_url)
    await tab.shows("#tenants tbody tr:first-child", "team-150-")
    assert len(await tab.rows("#tenants")) == 200
    assert len(await tab.each(".chart")) == 3

    backgrounds = set()
    for scheme in ("light", "dark"):
        await tab.emulate(width=360, scheme=scheme)
        assert await tab.each("html", "node.scrollWidth - node.clientWidth") == [0]
        backgrounds.update(await tab.each("body", "getComputedStyle(node).backgroundColor"))
    assert len(backgrounds) == 2

    await tab.each("#filter", "node.focus()")
    await tab.call("Input.insertText", text="TEAM-42-")
    assert [row[0][:8] for row in await tab.rows("#tenants")] == ["team-42-"]


def test_it_has_words_for_every_limit_and_refusal():
    script = files("kvgate.telemetry.page").joinpath("words.js").read_text(encoding="utf-8")
    explained = set(re.findall(r"^  (\w+): ", script, re.MULTILINE))
    assert explained == {*Limit, *Outcome} - {Outcome.OK, Outcome.CLIENT_CLOSED}
