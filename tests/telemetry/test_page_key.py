"""The status page in Chromium, where it needs a key."""

import json
import logging
import re

import pytest

from tests.support.gate import settings_for

EVERYWHERE = {"host": "0.0.0.0", "port": 0}

pytestmark = pytest.mark.usefixtures("only_loopback")


async def test_the_printed_link_opens_it_and_leaves_no_token_about(
    tab, start_vllm, start_gate, caplog
):
    caplog.set_level(logging.INFO, "kvgate")
    gate = await start_gate(await start_vllm(), admin=EVERYWHERE)
    link, token = re.search(r"http\S+token=(\w+)", caplog.text).group(0, 1)
    await tab.go(link)
    await tab.shows("#verdict .good", "Healthy.")
    assert await tab.evaluate("location.href") == f"{gate.admin_url}/"
    await gate.chat()
    await tab.call("Page.reload")
    # The old page shows the same figures until the new one replaces it.
    await tab.shows("body", "reload", "performance.getEntriesByType('navigation')[0].type")
    await tab.shows("#figures div", "Served\n1\n")
    await tab.click("nav a[href=status]")
    await tab.shows("body", '"uptime_seconds"')

    _, *later = (each["request"] for each in tab.params_of("Network.requestWillBeSent"))
    for request in later:
        request["headers"].pop("Authorization", None)
    assert later
    assert token not in json.dumps(later)


async def test_it_asks_for_a_key_and_again_when_that_is_withdrawn(tab, start_vllm, start_gate):
    async def enter(key):
        await tab.call("Input.insertText", text=key)
        await tab.click("#sign-in button")

    gate = await start_gate(vllm := await start_vllm(), admin=EVERYWHERE | {"api_keys": "first"})
    await tab.go(gate.admin_url)
    await tab.shows("#verdict", "This page needs a key.")
    await enter("“first”")
    await tab.shows("#verdict", "That key is not valid.")
    await enter(" first ")
    await tab.shows("#verdict .good", "Healthy.")
    assert await tab.each("#sign-in, main", "node.hidden") == [True, False]

    gate.proxy.reconfigure(settings_for(vllm, admin=EVERYWHERE | {"api_keys": "second"}))
    await tab.shows("#verdict", "That key is not valid.")
    assert await tab.each("#sign-in, main", "node.hidden") == [False, True]
    await enter("second")
    await tab.shows("#verdict .good", "Healthy.")
