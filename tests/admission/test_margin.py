"""The margin grows for hits that vLLM has missed, and not for those that it reports late."""

import pytest

from kvgate.admission import Reading
from kvgate.admission.engine.interval import Interval
from kvgate.admission.engine.margin import Margin


@pytest.mark.parametrize(
    ("hit_totals", "share"), [((5000, 5000), 0), ((0, 5000), 0), ((0, 0), pytest.approx(0.1))]
)
def test_a_hit_may_show_one_scrape_after_its_first_token(hit_totals, share):
    margin, last = Margin(), Reading(prefix_hits_total=0)
    margin.expect(5000)
    for total in hit_totals:
        reading = Reading(prefix_hits_total=total)
        margin.observe(Interval.between(last, reading, 0.2), 0, 100_000, 10)
        last = reading
    assert margin.share == share
