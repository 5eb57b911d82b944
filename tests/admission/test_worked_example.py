"""The figures in the worked example of docs/admission.md are what the core does."""

from pathlib import Path

import pytest

from kvgate.admission import TenantPolicy
from kvgate.outcome import Refusal
from kvgate.settings import load_settings
from tests.admission.gate import Gate, text

PAGE = Path(__file__).parents[2] / "docs" / "admission.md"


def row(start):
    """The other cells of the table row that begins so."""
    lines = PAGE.read_text(encoding="utf-8").splitlines()
    (line,) = (line for line in lines if line.startswith(f"| {start}"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


@pytest.mark.parametrize(
    ("known", "num_seen", "num_shared_tokens", "forced"),
    [
        ("They set `ignore_eos`", 0, 0, True),
        ("Nothing yet", 0, 0, False),
        ("The lengths of 100", 100, 0, False),
        ("That, and the prompts share", 100, 1600, False),
    ],
)
def test_how_much_of_the_burst_starts(known, num_seen, num_shared_tokens, forced):
    gate = Gate(TenantPolicy("t", max_wait_seconds=540, patient=True), capacity=100_000)
    for index in range(num_seen):
        gate.end(gate.send(20, max_tokens=4000), 200 * (1 + index % 5))
    gate.wait(60)
    gate.started.clear()
    for index in range(150):
        prompt = text("shared", num_shared_tokens) + text(index, 2000 - num_shared_tokens)
        gate.send(prompt, max_tokens=4000, forced_output=forced)
    assert len(gate.started) == int(row(known)[0])


@pytest.mark.parametrize("settings", ["{}", "{max_wait_seconds: 20}", "{priority: batch}"])
def test_what_becomes_of_a_minute_at_twice_the_capacity(settings, tmp_path):
    path = tmp_path / "kvgate.yaml"
    path.write_text(f"upstreams: [{{url: 'http://127.0.0.1:8000'}}]\ntenant_defaults: {settings}")
    policy = load_settings(path).resolved_tenants()["default"].policy
    gate, arrived_at, waits, num_refused = Gate(policy, max_num_seqs=1), {}, [], 0
    for tick in range(1300):
        if tick < 600:
            try:
                arrived_at[gate.send(10, tenant="default")] = gate.now
            except Refusal:
                num_refused += 1
        if tick % 2 == 0 and gate.started:
            request, _ = gate.started.popitem()
            waits.append(gate.now - arrived_at[request])
            gate.end(request)
        gate.wait(0.1)
    num_prompt = sum(wait <= 3 for wait in waits)
    seen = [str(len(waits)), str(num_prompt), str(num_refused), f"{max(waits):.0f} s"]
    assert seen == row(f"`{settings}`")
