"""The status page in headless Chromium, with real vLLM's readings behind it."""

import asyncio

import pytest

from tests.telemetry.browser import CHROMIUM, Tab, chromium


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH (Debian's package: chromium)")
async def test_it_shows_vllms_cache_and_a_running_answer_on_a_phone(own_gate, vllm):
    gate, num_prompt_tokens = own_gate, vllm.window // 2
    capacity = int(gate.admin.metric("kvgate_kv_capacity_tokens"))
    with chromium() as devtools:
        async with Tab.open(devtools) as tab:
            await tab.emulate(390)
            await tab.go(gate.admin.url)
            await tab.shows("#replicas", f"Holds {capacity:,} tokens")
            await tab.shows("#replicas", "in vLLM: 0 running")
            with await asyncio.to_thread(
                gate.openai.completions.create,
                model=gate.model,
                prompt=[1000] * num_prompt_tokens,
                max_tokens=vllm.window - num_prompt_tokens,
                stream=True,
                extra_body={"ignore_eos": True},
            ):
                await tab.shows("#replicas", "in vLLM: 1 running")
                await tab.shows("#figures div", "Running\n1\n")
            await tab.shows("#figures div", "Given up\n1\n")
            assert await tab.each("html", "node.scrollWidth - node.clientWidth") == [0]
            assert tab.faults == []
