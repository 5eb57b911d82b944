"""The metrics page with awkward names."""

from datetime import UTC, datetime

from prometheus_client.parser import text_string_to_metric_families

from kvgate.outcome import Outcome
from kvgate.telemetry import Metrics, Record
from kvgate.telemetry.status import Status, Totals
from kvgate.upstream import parse_metrics

STATUS = Status(
    True, None, 0, 0, 0, 0, [], None, False, None, 0, Totals({}, {}, None, None), [], [], []
)


def served(metrics, tenant, queue_ms):
    record = Record(datetime.now(UTC), "id")
    record.tenant, record.model, record.outcome, record.queue_ms = tenant, "m", Outcome.OK, queue_ms
    metrics.add(record)


def test_a_name_stays_text_and_buckets_are_cumulative():
    metrics, name = Metrics(lambda: STATUS, dict), 'a"} 1\nb\\n'
    for queue_ms in (5, 30, 10**6):
        served(metrics, name, queue_ms)
    families = text_string_to_metric_families("".join(metrics.pieces()))
    samples = [s for family in families for s in family.samples if "tenant" in s.labels]
    assert {sample.labels["tenant"] for sample in samples} == {name}
    values = {(s.name.removeprefix("kvgate_"), s.labels.get("le")): s.value for s in samples}
    assert values["requests_total", None] == values["queue_wait_seconds_count", None] == 3
    buckets = [values["queue_wait_seconds_bucket", le] for le in ("0.005", "0.05", "600.0", "+Inf")]
    assert buckets == [1, 2, 2, 3]


def test_late_first_tokens_come_from_one_bucket_of_vllms_histogram():
    name = "vllm:time_to_first_token_seconds"
    buckets = {"0.5": 10, "5.0": 70, "7.5": 80, "15.0": 90, "+Inf": 100}
    lines = [
        f'{name}_bucket{{engine="0",le="{le}",model_name="m"}} {n}' for le, n in buckets.items()
    ]
    count = f'{name}_count{{engine="0",model_name="m"}} 100'
    for page, late in (([*lines, count], 30), ([count], None)):
        assert parse_metrics("\n".join(page).encode()).readings[0].late_first_tokens_total == late
