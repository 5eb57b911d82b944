"""A patient tenant: nothing is refused for the standing wait, and fresh requests may pass."""

import math
from dataclasses import replace

import pytest

from kvgate.admission import QueueLimits, TenantPolicy
from kvgate.outcome import Outcome, Refusal
from tests.admission.gate import Gate, text

PATIENT = TenantPolicy("t", max_wait_seconds=540, patient=True)


class Server:
    """One slot, and ten requests a second."""

    def __init__(self, policy=PATIENT, **options):
        self.gate = Gate(policy, max_num_seqs=1, **options)
        self.arrived_at, self.waits = {}, []

    def send(self, count):
        for _ in range(count):
            self.arrived_at[self.gate.send(10)] = self.gate.now

    def tick(self, num_arrivals=0):
        self.send(num_arrivals)
        for request in list(self.gate.started):
            del self.gate.started[request]
            self.waits.append(self.gate.now - self.arrived_at.pop(request))
            self.gate.end(request)
        self.gate.wait(0.1)

    def finish(self):
        while self.arrived_at:
            self.tick()


@pytest.mark.parametrize("ramp_ticks", [1, 100])
def test_a_closed_loop_loses_nothing_and_is_served_about_in_order(ramp_ticks):
    server = Server()
    for _ in range(ramp_ticks):
        server.tick(1 + 200 // ramp_ticks)
    for _ in range(800):
        server.tick(1)
    server.finish()
    assert not server.gate.refused
    assert max(server.waits) < 1.3 * 20


def test_under_lasting_overload_fresh_requests_are_prompt_and_the_rest_are_served_later():
    server = Server()
    for _ in range(400):
        server.tick(3)
    assert max(server.waits[-300:]) < 2.5
    server.finish()
    assert (len(server.waits), server.gate.refused) == (1200, {})


def test_under_mild_overload_nobody_waits_much_longer_than_in_order_of_arrival():
    server = Server()
    for tick in range(900):
        server.tick(1 + (tick % 3 == 0))
    server.finish()
    assert max(server.waits) < 1.15 * 30
    assert sum(wait < 2.5 for wait in server.waits) > 300


def test_once_callers_give_up_the_fresh_come_first_even_under_mild_overload():
    server = Server()
    for tick in range(900):
        server.tick(1 + (tick % 3 == 0))
        leaving = [r for r, at in server.arrived_at.items() if server.gate.now - at > 10]
        for request in leaving:
            if request not in server.gate.started:
                server.gate.core.finish(request, server.gate.now)
                del server.arrived_at[request]
    assert sum(wait < 2.5 for wait in server.waits[-200:]) > 190


@pytest.mark.parametrize("max_requests", [200, 10_000])
def test_overload_that_outlasts_the_queue_stays_prompt_and_so_does_what_follows(max_requests):
    server = Server(replace(PATIENT, max_wait_seconds=60), limits=QueueLimits(max_requests))
    for tick in range(1500):
        server.tick(2 + tick % 2)
    assert max(server.waits[100:]) < 2.5
    assert min(server.arrived_at[r] for r in server.gate.refused) < 3  # the stalest go
    server.waits.clear()
    server.arrived_at = dict.fromkeys(server.arrived_at, math.nan)
    for tick in range(405):
        server.tick(tick % 2 * (tick < 400))
    later = [wait for wait in server.waits if not math.isnan(wait)]
    assert (len(later), max(later) < 1) == (200, True)


@pytest.mark.parametrize("every", [50, 5])
def test_a_closed_loop_loses_nothing_whoever_hangs_up_beside_it(every):
    server, leavers = Server(replace(PATIENT, max_wait_seconds=45)), {}
    server.send(250)
    for tick in range(2000):
        if not tick % every:
            server.send(1)
            leavers[next(reversed(server.arrived_at))] = server.gate.now
        num_done = sum(request not in leavers for request in server.gate.started)
        server.tick()
        server.send(num_done)
        for request, at in leavers.items():
            is_waiting = request in server.arrived_at and request not in server.gate.started
            if is_waiting and server.gate.now - at > 4:
                server.gate.core.finish(request, server.gate.now)
                del server.arrived_at[request]
    assert not server.gate.refused


def test_the_queue_is_bounded_in_requests_and_in_time():
    gate = Gate(PATIENT, max_num_seqs=1, limits=QueueLimits(max_requests=5))
    for _ in range(8):
        gate.send(10)
    gate.wait(539)
    assert [refusal.outcome for refusal in gate.refused.values()] == [Outcome.QUEUE_FULL] * 2
    gate.wait(2)
    assert [r.outcome for r in gate.refused.values()][2:] == [Outcome.QUEUE_TIMEOUT] * 5


def test_a_wait_that_the_full_rate_could_not_meet_is_refused_at_once():
    server = Server()
    server.send(400)
    for _ in range(100):
        server.tick()
    with pytest.raises(Refusal, match=r"may wait 5\.0 s") as raised:
        server.gate.send(10, max_wait_seconds=5)
    assert raised.value.outcome is Outcome.WAIT_TOO_LONG
    server.gate.send(10, max_wait_seconds=40)


def test_one_long_prefill_is_not_taken_for_a_stalled_engine():
    server = Server()
    server.send(300)
    for _ in range(100):
        server.tick()
    server.gate.wait(20)
    server.gate.send(10, max_wait_seconds=60)
    assert not server.gate.refused


def test_with_no_replica_its_callers_are_told_as_soon_as_anyones():
    gate = Gate(PATIENT)
    gate.core.set_available("a", False)
    request = gate.send(10)
    gate.wait(19)
    assert not gate.refused
    gate.wait(2)
    assert gate.refused[request].outcome is Outcome.UPSTREAM_UNAVAILABLE


def talk(gate, history, turns):
    """A conversation that holds most of the cache, beside a request that never ends."""
    for _ in range(turns):
        gate.wait(0.25)
        history += text(gate.now, 100)
        gate.end(gate.send(history))
    return history


def seated():
    gate = Gate(PATIENT, capacity=100_000)
    gate.send(100)
    return gate, talk(gate, text("start", 60_000), 5)


def test_a_chat_does_not_wait_behind_an_agent_that_waits_for_a_seat():
    gate, _ = seated()
    agent = gate.send(60_000)
    assert gate.send(500) in gate.started
    assert agent not in gate.started


def test_a_cold_agent_yields_to_conversations_for_some_refill_times_and_no_longer():
    gate, history = seated()
    agent = gate.send(60_000)
    history = talk(gate, history, 40)
    assert agent not in gate.started
    talk(gate, history, 50)
    assert agent in gate.started


def test_conversations_do_not_keep_a_long_queue_past_its_deadlines():
    gate, history = seated()
    first, *_ = [gate.send(60_000, max_wait_seconds=100) for _ in range(80)]
    talk(gate, history, 5)
    assert first in gate.started
