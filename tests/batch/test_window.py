import heapq
import random
from collections import deque

import pytest

from kvgate.batch.window import FIRST_REQUESTS, MAX_BYTES, MIN_REQUESTS, Window

SIZE = 1000


def serve(window, num_slots, seconds, num_requests):
    """A queue before so many slots. Gives the in-flight counts of the second half."""
    draw, now, waiting, running, counts = random.Random(1), 0.0, deque(), [], []
    for _ in range(num_requests):
        while window.has_room(SIZE):
            window.enter(SIZE)
            waiting.append(now)
        while waiting and len(running) < num_slots:
            ends_at = now + seconds * draw.lognormvariate(0, 0.7)
            heapq.heappush(running, (ends_at, waiting.popleft(), now))
        counts.append(window.num_requests)
        now, sent_at, started_at = heapq.heappop(running)
        window.answered(SIZE, started_at - sent_at, now - sent_at, now)
        window.leave(SIZE)
    return counts[num_requests // 2 :]


@pytest.mark.parametrize("num_slots", [8, 100, 700])
@pytest.mark.parametrize("seconds", [2, 100])
def test_the_window_settles_a_little_above_what_can_run(num_slots, seconds):
    counts = serve(Window(SIZE), num_slots, seconds, 8000)
    assert sum(min(count, num_slots) for count in counts) >= 0.99 * num_slots * len(counts)
    assert sum(counts) <= 2 * num_slots * len(counts)


def test_large_bodies_are_bounded_by_bytes_and_one_always_fits():
    window = Window(MAX_BYTES)
    assert window.limit == MIN_REQUESTS
    assert window.has_room(2 * MAX_BYTES)
    window.enter(MAX_BYTES - 10)
    assert (window.has_room(10), window.has_room(11)) == (True, False)


def test_a_window_that_is_not_in_use_does_not_grow():
    window = Window(SIZE)
    window.enter(SIZE)
    window.answered(SIZE, 0, 1, 1)
    assert window.limit == FIRST_REQUESTS


@pytest.mark.parametrize(("num_bytes", "grows"), [(100_000, True), (SIZE, False)])
def test_waiting_for_a_long_shared_prefix_is_no_sign_of_a_full_engine(num_bytes, grows):
    window = Window(num_bytes)
    before = window.num_requests = window.limit
    window.answered(num_bytes, 3, 3.5, 4)
    assert (window.limit > before) is grows


def test_refusals_shrink_it_and_slow_its_growth_until_an_outage_ends():
    window = Window(SIZE)
    window.num_requests = FIRST_REQUESTS
    for _ in range(100):
        window.refused(retry_at=10)
    window.answered(SIZE, 0, 1, now=11)
    assert window.limit == pytest.approx(28.1)
    window.answered(SIZE, 0, 1, now=20)
    assert window.limit == pytest.approx(29.1)
    window.reopen()
    assert window.limit == FIRST_REQUESTS
