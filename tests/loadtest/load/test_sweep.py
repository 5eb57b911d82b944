import pytest

from kvgate_loadtest.load import sweep
from kvgate_loadtest.load.record import Entry, Step
from kvgate_loadtest.results import Objective, Status, summarise


def steps(*rates):
    return [
        Step(concurrency=2**index, output_tokens_per_second=rate, summary=summarise([]))
        for index, rate in enumerate(rates)
    ]


def test_levels_double_and_end_at_the_highest():
    assert [sweep.levels(n) for n in (1, 8, 12)] == [[1], [1, 2, 4, 8], [1, 2, 4, 8, 12]]


@pytest.mark.parametrize(
    ("rates", "knee", "is_past"),
    [
        ((50, 100, 200), None, False),
        ((50, 100, 190, 200), 4, False),
        ((50, 100, 190, 200, 205), 4, True),
        ((50, 100, 200, 120, 0), 4, True),
        ((0, 0, 0), None, False),
        ((), None, False),
    ],
)
def test_the_knee_is_where_throughput_stops_rising(rates, knee, is_past):
    assert (sweep.knee(steps(*rates)), sweep.is_past_the_knee(steps(*rates))) == (knee, is_past)


def test_a_steps_throughput_counts_served_output_over_its_own_time():
    entries = [
        Entry("chat", 10, Status.OK, ended=14, output_tokens=100),
        Entry("chat", 11, Status.CUT_SHORT, ended=15, output_tokens=50),
    ]
    assert sweep.measure(2, entries, Objective()).output_tokens_per_second == 20
