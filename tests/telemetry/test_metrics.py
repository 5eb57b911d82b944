"""The metrics page with many tenants, and with awkward names."""

import asyncio
from datetime import UTC, datetime

from prometheus_client.parser import text_string_to_metric_families

from kvgate.outcome import Outcome
from kvgate.telemetry import Metrics, Record
from kvgate.telemetry.status import Status, Totals

STATUS = Status(True, None, 0, 0, 0, 0, [], None, 0, Totals({}, {}, None, None), [], [], [])


def served(metrics, tenant, queue_ms):
    record = Record(datetime.now(UTC), "id")
    record.tenant, record.model, record.outcome, record.queue_ms = tenant, "m", Outcome.OK, queue_ms
    metrics.add(record)


async def test_a_name_stays_text_and_buckets_are_cumulative():
    metrics, name = Metrics(lambda: STATUS, list), 'a"} 1\nb\\n'
    for queue_ms in (5, 30, 10**6):
        served(metrics, name, queue_ms)
    families = text_string_to_metric_families((await metrics.render()).decode())
    samples = [s for family in families for s in family.samples if "tenant" in s.labels]
    assert {sample.labels["tenant"] for sample in samples} == {name}
    values = {(s.name.removeprefix("kvgate_"), s.labels.get("le")): s.value for s in samples}
    assert values["requests_total", None] == values["queue_wait_seconds_count", None] == 3
    buckets = [values["queue_wait_seconds_bucket", le] for le in ("0.005", "0.05", "600.0", "+Inf")]
    assert buckets == [1, 2, 2, 3]


async def test_other_work_goes_on_while_a_page_of_many_tenants_is_written():
    metrics = Metrics(lambda: STATUS, list)
    for number in range(2000):
        served(metrics, f"t{number}", 1)
    page, turns = asyncio.create_task(metrics.render()), 0
    while not page.done():
        served(metrics, f"new{turns}", 1)
        turns += 1
        await asyncio.sleep(0)
    assert turns > 40
    assert page.result().count(b"kvgate_requests_total{") >= 2000
