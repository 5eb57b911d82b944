"""The prefix hits that vLLM loses during a shadow trial."""

from kvgate.reporting import reuse
from tests.admission.gate import Gate, text


def test_a_trial_sets_the_prompts_that_repeat_beside_the_hits_that_vllm_found():
    gate = Gate(capacity=4096)
    gate.decode(1, 0.02)
    for name in "abcabc":  # each has been evicted when it comes again
        gate.end(gate.send(text(name, 3200) + text(gate.now, 8), shadow=True))
        gate.decode(1, 0.02, hits=16)
    assert (gate.report.repeated_tokens, gate.report.found_tokens) == (3 * 3200, 6 * 16)


def test_a_gap_in_vllms_count_is_not_taken_for_lost_hits():
    gate = Gate(capacity=65536)
    gate.decode(1, 0.02)
    for _ in range(2):
        gate.end(gate.send(text("a", 3200) + text(gate.now, 8), shadow=True))
    gate.decode(1, 30)
    assert gate.report.repeated_tokens == gate.report.found_tokens >= 3200


def test_a_trial_remembers_a_bounded_number_of_prompts():
    gate = Gate(capacity=1024)
    gate.decode(1, 0.02)
    num_kept = reuse.MEMORY_CACHES * 1024 // reuse.MIN_REQUEST_TOKENS
    for number in [*range(2 * num_kept), 2 * num_kept - 1, 0]:
        gate.end(gate.send(text(number, 17), shadow=True))
    assert gate.report.repeated_tokens == 16


def test_prompts_are_remembered_only_during_a_trial():
    gate = Gate()
    gate.decode(1, 0.02)
    gate.end(gate.send(text("a", 320), shadow=True))
    gate.decode(1, reuse.IDLE_SECONDS + 1)
    for _ in range(2):
        gate.end(gate.send(text("a", 320)))
        gate.decode(1, 0.02, hits=16)
    gate.end(gate.send(text("a", 320), shadow=True))
    assert (gate.report.repeated_tokens, gate.report.found_tokens) == (0, 0)
