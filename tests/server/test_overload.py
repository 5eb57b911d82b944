"""Queueing and refusing, and what happens when vLLM's own signals are late or missing."""

import asyncio

import pytest

from kvgate.gateway.replies import retry_headers
from tests.support import behaviours as do
from tests.support.gate import words
from tests.support.waiting import until


def assert_retry_hints(reply):
    seconds, milliseconds = int(reply.headers["Retry-After"]), int(reply.headers["retry-after-ms"])
    assert 1000 <= milliseconds <= seconds * 1000 <= 59_000


@pytest.fixture
def start_full_gate(start_gate, vllm):
    """A proxy whose only place is taken."""

    async def start(**settings):
        gate = await start_gate({"url": vllm.url, "max_num_seqs": 1}, **settings)
        vllm.script.append(do.held())
        gate.begin(stream=True)
        await until(lambda: vllm.calls)
        return gate

    return start


async def test_a_burst_fills_the_room_then_the_queue_and_the_rest_is_refused(start_gate, vllm):
    gate = await start_gate({"url": vllm.url, "max_num_seqs": 4}, queue={"max_requests": 8})
    vllm.behaviour = do.held()
    chats = [gate.begin(stream=True) for _ in range(50)]
    await until(lambda: sum(chat.done() for chat in chats) >= 38 and len(vllm.calls) >= 4)
    refused = [chat.result() for chat in chats if chat.done()]
    assert (len(vllm.calls), gate.num_waiting, len(refused)) == (4, 8, 38)
    for reply in refused:
        assert (reply.status, reply.outcome) == (503, "queue_full")
        assert_retry_hints(reply)
    vllm.release()
    assert sum(reply.status == 200 for reply in await asyncio.gather(*chats)) == 12


async def test_a_full_queue_refuses_before_counting(start_full_gate, vllm):
    gate = await start_full_gate(queue={"max_requests": 2}, overload_status=429)
    gate.begin()
    gate.begin()
    await until(lambda: gate.num_waiting == 2)
    num_counts = vllm.count("/tokenize")
    reply = await gate.chat()
    assert (reply.status, reply.outcome) == (429, "queue_full")
    assert_retry_hints(reply)
    assert vllm.count("/tokenize") == num_counts


@pytest.mark.parametrize(
    ("tenant", "headers"),
    [
        ({"max_wait_seconds": 0.05}, {}),
        ({"priority": "batch"}, {"x-kvgate-max-wait-ms": "50"}),
        ({"priority": "batch"}, {"x-stainless-read-timeout": "0.05"}),
    ],
)
async def test_a_stream_that_waits_too_long_gets_a_real_refusal(start_full_gate, tenant, headers):
    gate = await start_full_gate(tenant_defaults=tenant)
    reply = await gate.chat(stream=True, headers=headers)
    assert (reply.status, reply.json["error"]["code"]) == (503, "queue_timeout")
    assert_retry_hints(reply)


async def test_a_client_that_will_not_wait_is_served_when_there_is_room(gate):
    assert (await gate.chat(headers={"x-kvgate-max-wait-ms": "0"})).status == 200


@pytest.mark.parametrize("busy", [do.status(503), do.streams(do.error_event(503))])
async def test_vllm_being_busy_queues_the_request_again(gate, vllm, busy):
    vllm.script += [busy, busy]
    reply = await gate.chat(stream=True)
    assert reply.body == do.token_event() * 5 + b"data: [DONE]\n\n"
    assert (len(vllm.calls), len(vllm.probes), gate.states) == (3, 1, ["up"])


async def test_vllm_staying_busy_ends_at_the_deadline(start_gate, vllm):
    gate = await start_gate(vllm, tenant_defaults={"max_wait_seconds": 0.3})
    vllm.behaviour = do.status(503)
    reply = await gate.chat()
    assert (reply.status, reply.outcome) == (503, "queue_timeout")
    assert gate.metric("tokens_total") == 0


async def test_a_burst_between_scrapes_cannot_overfill_the_cache(start_vllm, start_gate):
    vllm = await start_vllm(capacity_tokens=10_000, behaviour=do.held())  # usage stays at 0
    gate = await start_gate(vllm)
    for index in range(50):
        gate.begin(words(1000, f"p{index}-"), stream=True, max_tokens=8)
    await until(lambda: gate.num_waiting + len(vllm.calls) == 50 and len(vllm.calls) >= 8)
    await until(lambda: gate.proxy.status().models[0].admission.limit == "kv_cache")
    assert gate.metric("requests_running") <= 10


@pytest.mark.parametrize("fault", ["hang", "error", "empty"])
async def test_admission_carries_on_when_scrapes_break(start_gate, vllm, fault):
    gate = await start_gate(vllm, timeouts={"connect_seconds": 0.5})
    vllm.metrics = fault
    await until(lambda: gate.metric("upstream_scrape_age_seconds") > 0.6)
    assert (await gate.chat()).status == 200
    assert gate.metric("kv_capacity_tokens") == 65536


async def test_without_metrics_a_cap_on_requests_applies(start_vllm, start_gate, caplog):
    vllm = await start_vllm(metrics="empty", behaviour=do.held())
    gate = await start_gate(vllm, limits={"fallback_max_num_seqs": 2})
    for _ in range(3):
        gate.begin(stream=True)
    await until(lambda: (len(vllm.calls), gate.num_waiting) == (2, 1))
    assert "--disable-log-stats" in caplog.text
    vllm.metrics = "ok"
    await until(lambda: gate.metric("kv_capacity_tokens") == 65536 and len(vllm.calls) == 3)


async def test_load_from_another_proxy_shows_in_vllm_and_holds_requests_back(gate, vllm):
    vllm.behaviour, vllm.kv_usage, vllm.num_running = do.held(), 0.99, 30
    await until(
        lambda: gate.proxy.status().upstreams[0].engines[0].admission.foreign_tokens > 63_000
    )
    chats = [gate.begin(words(2000, tag), stream=True) for tag in "abc"]
    await until(lambda: gate.num_waiting + len(vllm.calls) == 3)
    assert gate.num_waiting >= 2
    vllm.kv_usage, vllm.num_running = 0.0, 0
    await until(lambda: len(vllm.calls) == 3)
    vllm.release()
    assert {reply.status for reply in await asyncio.gather(*chats)} == {200}


@pytest.mark.parametrize("predicted", [None, 0.01, 7, 58, 59, 3600])
def test_retry_hints_are_jittered_within_what_clients_follow(predicted):
    hints = [retry_headers(predicted) for _ in range(200)]
    milliseconds = {int(hint["retry-after-ms"]) for hint in hints}
    assert len(milliseconds) > 20
    assert min(milliseconds) >= max(1000, min(predicted or 0, 47) * 1000)
    assert max(int(hint["Retry-After"]) for hint in hints) <= 59


async def test_an_encoder_model_takes_several_batches_at_once(start_gate, start_vllm, caplog):
    vllm = await start_vllm(capacity_tokens=0, behaviour=do.held())
    gate = await start_gate(vllm)
    body = {"model": "m", "input": [[number] for number in range(100)]}
    batches = asyncio.gather(*(gate.send("/v1/embeddings", json=body) for _ in range(3)))
    await until(lambda: len(vllm.calls) == 3)
    vllm.release()
    assert [reply.status for reply in await batches] == [200] * 3
    assert "--disable-log-stats" not in caplog.text
