import sys

import pytest

from kvgate_loadtest.soak.cluster import store_program
from kvgate_loadtest.soak.run import soak
from kvgate_loadtest.soak.traffic import Leave


@pytest.mark.skipif(sys.platform != "linux", reason="the soak needs Linux")
@pytest.mark.skipif(not store_program(), reason="no redis-server or valkey-server is installed")
@pytest.mark.timeout(300)
async def test_nothing_is_lost_while_everything_fails():
    report = await soak(1_000, seed=1)

    assert report.problems == []
    assert sum(len(evidence.seen) for evidence in report.proxies) == 1_000
    assert len(report.faults) == 12
    assert set(report.departures) == set(Leave)
