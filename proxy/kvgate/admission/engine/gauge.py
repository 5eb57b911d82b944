"""Pairs a reading of vLLM's usage gauge with what our requests held then, to fit the footprint."""

from itertools import chain

from kvgate.admission.engine.correction import Extremes
from kvgate.admission.engine.footprint import Sample
from kvgate.admission.engine.ledger import Ledger
from kvgate.admission.engine.speed import PrefillClock
from kvgate.admission.messages import Reading

# The sequences in the gauge that are not ours, or ours that are not in it, may be of any size.
UNKNOWN_SEQUENCE_SPREAD = 3.0


def sample_of(
    reading: Reading, capacity: int, ledger: Ledger, prefill: PrefillClock, recent: Extremes
) -> Sample | None:
    if not (reading.kv_usage and reading.num_running):
        return None
    decoding = [run for run in ledger.runs.values() if run not in prefill.pending]
    num_sequences, num_tokens, requests = 0, ledger.num_tokens, []
    for run in chain(decoding, prefill.pending):  # vLLM begins them in this order
        if num_sequences >= reading.num_running and run in prefill.pending:
            num_tokens -= round(run.own_prompt_tokens * run.ticket.request.num_sequences)
        else:
            num_sequences += run.ticket.request.num_sequences
            requests.append(ledger.tails(run, run.generated_tokens))
    if not requests:
        return None
    each = reading.kv_usage * capacity / reading.num_running
    unknown = abs(reading.num_running - num_sequences) * UNKNOWN_SEQUENCE_SPREAD * each
    # A prompt in prefill holds only part of its blocks, but more than its window.
    footprint = ledger.footprint
    in_prefill = recent.most_pending_tokens * (footprint.per_token + footprint.per_window_token)
    return Sample(each * num_sequences, unknown + in_prefill / 2, max(0, num_tokens), requests)
