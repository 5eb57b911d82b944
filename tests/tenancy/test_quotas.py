"""One proxy's quotas, on an event loop whose clock jumps to the next timer."""

import asyncio
import functools
import inspect
import random
import re
import selectors
from dataclasses import replace

import pytest

from kvgate.admission.messages import Priority, Usage
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Member, Tenant
from kvgate.tenancy import Quotas, QuotaStatus, refusals
from kvgate.tenancy.account import Shortage
from tests.tenancy.helpers import granted, refused, remaining, reserve

CHAT = Tenant("chat", tokens_per_minute=1200)  # 20 a second
BATCH = replace(CHAT, name="batch", priority=Priority.BATCH)


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and no timer is set"
        self.now += timeout
        return super().select(0)


def in_virtual_time(test):
    """Runs an async test that takes a `Quotas` as its first argument."""

    @functools.wraps(test)
    def run(**parameters):
        selector = JumpingSelector()
        loop = asyncio.SelectorEventLoop(selector)
        loop.time = lambda: selector.now
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(test(Quotas(clock=loop.time), **parameters))

    run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return run


def now():
    return asyncio.get_running_loop().time()


@in_virtual_time
async def test_parallel_calls_cannot_overspend(quotas):
    tenant = Tenant("a", tokens_per_minute=1000)
    assert len(await granted([reserve(quotas, tenant, 300, 100) for _ in range(5)])) == 2


@in_virtual_time
async def test_the_retry_hint_is_when_the_request_will_fit(quotas):
    await reserve(quotas, CHAT, 1000)
    refusal = await refused(reserve(quotas, CHAT, 400, wait=20))
    assert (refusal.outcome, refusal.retry_after_seconds) == (Outcome.RATE_LIMIT_EXCEEDED, 10)
    await asyncio.sleep(9.9)
    await refused(reserve(quotas, CHAT, 400))
    await asyncio.sleep(0.1)
    await reserve(quotas, CHAT, 400)


@in_virtual_time
async def test_an_idle_tenant_saves_up_one_minute_only(quotas):
    await reserve(quotas, CHAT, 100)
    await asyncio.sleep(3600)
    assert len(await granted([reserve(quotas, CHAT, 100) for _ in range(20)])) == 12


@in_virtual_time
async def test_a_forecast_above_the_quota_is_cut_down(quotas):
    grant = await reserve(quotas, CHAT, 10, 128_000)
    grant.settle(Usage(10, 40))
    grant.settle(Usage(0, 0))
    assert remaining(quotas, CHAT) == 1150


@pytest.mark.parametrize(
    "demand",
    [{"prompt": 1200, "output": 1}, {"output": 1201, "forced": True}, {"sequences": 5}],
    ids=str,
)
@in_virtual_time
async def test_what_can_never_fit_is_refused_for_good_and_costs_nothing(quotas, demand):
    tenant = replace(BATCH, max_concurrent=4, requests_per_minute=1)
    refusal = await refused(reserve(quotas, tenant, wait=540, **demand))
    assert (refusal.outcome, now()) == (Outcome.REQUEST_TOO_LARGE_FOR_TENANT, 0)
    assert not re.search("rate.limit", refusal.message, re.IGNORECASE)
    await reserve(quotas, tenant, 1200)


def test_no_refusal_reads_as_a_full_context():
    every = [
        refusals.too_many_tokens(CHAT, 2000),
        refusals.too_many_sequences(CHAT, 9),
        refusals.line_full(1),
        *(refusals.short_of(shortage, CHAT, 1) for shortage in Shortage),
    ]
    for refusal in every:
        assert not re.search("exceeds the limit|context|too many tokens|too long", refusal.message)


@in_virtual_time
async def test_a_longer_answer_than_forecast_leaves_a_debt(quotas):
    (await reserve(quotas, CHAT, 100, 100)).settle(Usage(100, 2300))
    assert quotas.status(CHAT) == QuotaStatus(requests_used=None, tokens_used=2)
    assert (await refused(reserve(quotas, CHAT, 20))).retry_after_seconds == 61
    await reserve(quotas, CHAT, 0)  # counting tokens uses none


@in_virtual_time
async def test_cached_tokens_cost_their_weight(quotas):
    tenant = replace(CHAT, cached_token_weight=0.25)
    (await reserve(quotas, tenant, 1000, 100)).settle(Usage(1000, 50, cached_tokens=800))
    assert remaining(quotas, tenant) == 1200 - (200 + 200 + 50)


@in_virtual_time
async def test_a_refused_request_takes_from_neither_quota(quotas):
    tenant = replace(CHAT, requests_per_minute=2)
    await reserve(quotas, tenant, 1000)
    await refused(reserve(quotas, tenant, 1000))
    with quotas.charge_early(tenant):
        pass
    await reserve(quotas, tenant, 100)
    await refused(reserve(quotas, tenant, 100))
    assert remaining(quotas, tenant) == 100
    with pytest.raises(Refusal, match="2 requests a minute"):
        quotas.charge_early(tenant)
    assert not quotas.charge_early(replace(tenant, priority=Priority.BATCH)).lines


@in_virtual_time
async def test_headers_are_openais(quotas):
    tenant = replace(CHAT, requests_per_minute=600)
    assert quotas.headers(Tenant("free")) == {}
    assert quotas.headers(tenant)["x-ratelimit-reset-tokens"] == "0s"
    grant = await reserve(quotas, tenant, 30)
    assert quotas.headers(tenant) == {
        "x-ratelimit-limit-requests": "600",
        "x-ratelimit-remaining-requests": "599",
        "x-ratelimit-reset-requests": "100ms",
        "x-ratelimit-limit-tokens": "1200",
        "x-ratelimit-remaining-tokens": "1170",
        "x-ratelimit-reset-tokens": "1.5s",
    }
    grant.settle(Usage(7200, 0))
    assert quotas.headers(tenant)["x-ratelimit-reset-tokens"] == "6m0s"
    assert remaining(quotas, tenant) == 0


@in_virtual_time
async def test_a_reload_keeps_what_was_used(quotas):
    await reserve(quotas, CHAT, 1000)
    larger = replace(CHAT, tokens_per_minute=6000)
    await reserve(quotas, larger, 1000)
    quotas.headers(CHAT)  # the reply to a request from before the reload
    await asyncio.sleep(10)
    assert remaining(quotas, larger) == 5000


@in_virtual_time
async def test_a_batch_tenant_waits_for_quota_in_order_of_arrival(quotas):
    await reserve(quotas, BATCH, 1200)
    large, small = reserve(quotas, BATCH, 1000, wait=540), reserve(quotas, BATCH, 20, wait=540)
    await large
    assert now() == pytest.approx(50)
    await small
    assert now() == pytest.approx(51)


@in_virtual_time
async def test_what_takes_no_tokens_does_not_wait_behind_what_lacks_them(quotas):
    await reserve(quotas, BATCH, 1200)
    large = reserve(quotas, BATCH, 1000, wait=540)
    await reserve(quotas, BATCH, 0, sequences=0, wait=540)
    assert now() == 0
    await large


@in_virtual_time
async def test_members_share_a_quota_by_tokens_and_weight(quotas):
    heavy = replace(BATCH, member=Member("batch", "heavy", weight=3))
    (await reserve(quotas, BATCH, 1200)).settle(Usage(1200, 0))
    large = [reserve(quotas, BATCH, 100, wait=9999, member="large") for _ in range(60)]
    small = [reserve(quotas, heavy, 20, wait=9999, member="heavy") for _ in range(400)]
    await asyncio.sleep(400)
    assert 100 * sum(task.done() for task in large) == pytest.approx(2000, abs=200)
    assert len(await granted(large + small)) == 460


@in_virtual_time
async def test_a_refund_wakes_a_waiting_request(quotas):
    running = await reserve(quotas, BATCH, 100, 1100)
    waiting = reserve(quotas, BATCH, 1000, wait=5)
    await asyncio.sleep(1)
    running.settle(Usage(100, 10))
    await waiting
    assert now() == 1


@in_virtual_time
async def test_a_wait_ends_at_its_deadline_or_at_once_if_hopeless(quotas):
    running = await reserve(quotas, BATCH, 1200)
    refusal = await refused(reserve(quotas, BATCH, 1000, wait=5))
    assert (refusal.outcome, now()) == (Outcome.RATE_LIMIT_EXCEEDED, 5)
    running.settle(Usage(1200, 0))
    refusal = await refused(reserve(quotas, BATCH, 1000, wait=5))
    assert (refusal.retry_after_seconds, now()) == (45, 5)


@in_virtual_time
async def test_waiting_is_bounded(quotas):
    quotas.max_waiting = 2
    await reserve(quotas, BATCH, 1200)
    tasks = [reserve(quotas, BATCH, 100, wait=540) for _ in range(3)]
    assert (await refused(tasks[2])).outcome is Outcome.QUEUE_FULL
    assert len(await granted(tasks)) == 2


@in_virtual_time
async def test_a_waiter_that_leaves_holds_nothing_and_blocks_nobody(quotas):
    await reserve(quotas, BATCH, 1200)
    leaving, staying = reserve(quotas, BATCH, 1000, wait=540), reserve(quotas, BATCH, 200, wait=540)
    await asyncio.sleep(20)
    leaving.cancel()
    await staying
    assert (now(), remaining(quotas, BATCH)) == (20, 200)


@pytest.mark.parametrize("seed", range(3))
@in_virtual_time
async def test_a_flood_is_served_at_the_quota(quotas, seed):
    rng = random.Random(seed)
    served = []

    async def client():
        while now() < 3600:
            prompt, output = rng.randrange(1, 200), rng.randrange(1, 200)
            task = reserve(quotas, BATCH, prompt, rng.randrange(1, 400), wait=rng.uniform(0, 90))
            asyncio.get_running_loop().call_later(rng.uniform(0, 200), task.cancel)
            await asyncio.wait([task])
            await asyncio.sleep(rng.uniform(0, 5))
            if not task.cancelled() and not task.exception():
                task.result().settle(Usage(prompt, output))
                served.append(prompt + output)

    await asyncio.gather(*(client() for _ in range(6)))
    assert sum(served) == pytest.approx(1200 * (1 + now() / 60), rel=0.03)


def test_the_first_request_fits_a_quota_of_one_however_slowly_the_clock_is_read():
    ticks = iter(range(100))
    quotas = Quotas(clock=lambda: next(ticks))
    assert len(quotas.charge_early(Tenant("t", requests_per_minute=1)).lines) == 1
