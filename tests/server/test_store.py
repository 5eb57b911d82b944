"""Two proxies in front of one vLLM."""


async def test_proxies_with_a_store_share_a_quota(store, start_gate, vllm):
    settings = {"store": {"url": store.url}, "tenant_defaults": {"requests_per_minute": 2}}
    a, b = await start_gate(vllm, **settings), await start_gate(vllm, **settings)
    assert [(await gate.chat()).status for gate in (a, b, a, b)] == [200, 200, 429, 429]


async def test_proxies_without_a_store_each_grant_the_whole_quota(start_gate, vllm):
    settings = {"tenant_defaults": {"requests_per_minute": 1}}
    a, b = await start_gate(vllm, **settings), await start_gate(vllm, **settings)
    assert [(await gate.chat()).status for gate in (a, b, a, b)] == [200, 200, 429, 429]
