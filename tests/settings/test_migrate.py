"""A key that a released format had keeps the effect that it had."""

import pytest


@pytest.mark.parametrize(
    ("text", "mebibytes", "advice"),
    [
        ("queue: {max_bytes: 1GiB}", 2048, "with limits.max_memory_bytes: 2147483648"),
        ("queue: {max_bytes: 64MiB}", 256, "no effect"),
        ("queue: {max_bytes: }", 256, "no effect"),
        ("queue: {max_bytes: null}", 256, "no effect"),
        ("queue: {max_bytes: 1GiB}\nlimits: {max_memory_bytes: 300MiB}", 300, "no effect"),
        ("queue: {max_bytes: 200MiB}\nlimits: {max_body_bytes: 100MiB}", 800, "no effect"),
    ],
)
def test_the_queues_bytes_feed_the_memory_budget(load, caplog, text, mebibytes, advice):
    assert load(text).max_memory_bytes == mebibytes << 20
    assert advice in caplog.text


def test_the_variable_does_too_and_other_keys_stay(load, monkeypatch):
    monkeypatch.setenv("KVGATE_QUEUE__MAX_BYTES", "1GiB")
    settings = load("queue: {max_requests: 7}\nlimits: {max_sequences: 3}")
    assert settings.max_memory_bytes == 2 << 30
    assert (settings.queue.max_requests, settings.limits.max_sequences) == (7, 3)


def test_a_bad_value_is_still_named(refusal):
    assert "queue.max_bytes: must be a size" in refusal("queue: {max_bytes: lotsb}")
