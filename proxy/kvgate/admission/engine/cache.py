"""How full one engine's cache is: the ledger, held to what vLLM's metrics show."""

from itertools import chain

from kvgate.admission.engine.correction import Correction, Extremes
from kvgate.admission.engine.footprint import Footprint, FootprintFit, Sample
from kvgate.admission.engine.interval import Interval
from kvgate.admission.engine.ledger import Ledger
from kvgate.admission.engine.margin import Margin
from kvgate.admission.engine.prefill import Prefill
from kvgate.admission.messages import PoolSpec, Reading, Sizing

FIRST_SAMPLES = 20  # of the gauge, which are wanted soon
# The sequences in the gauge that are not ours, or ours that are not in it, may be of any size.
UNKNOWN_SEQUENCE_SPREAD = 3.0


class Cache:
    def __init__(self, spec: PoolSpec, prefill: Prefill) -> None:
        self.ledger = Ledger(spec)
        self.correction = Correction()
        self.margin = Margin()
        self._prefill = prefill
        self._recent = Extremes()
        self.resize(spec)

    @property
    def usable_tokens(self) -> float:
        """How many tokens of its usual requests it holds."""
        return self.capacity / self._room_per_token

    @property
    def refill_seconds(self) -> float:
        """The time to prefill the whole cache: this engine's natural unit of time."""
        return self.usable_tokens / self._prefill.tokens_per_second

    @property
    def wants_samples(self) -> bool:
        return bool(self._fit and self._fit.num_samples < FIRST_SAMPLES and self.ledger.runs)

    def resize(self, spec: PoolSpec) -> None:
        """Room is measured against the capacity, so what was fitted is dropped with it."""
        self.capacity = spec.capacity_tokens or 0
        self._sizing = spec.sizing
        self._room_per_token = spec.room_per_token
        self._fit = FootprintFit(spec) if spec.sizing is Sizing.LEARNED and self.capacity else None
        self.ledger.change_footprint(self._fit.footprint if self._fit else Footprint())

    def error_room(self, now: float) -> float:
        error = self.correction.error_room(self.ledger.room, now)
        return max(0.0, error) if self._sizing is Sizing.STATED else error

    def next_prompt_share(self) -> float:
        """What vLLM needs free to begin our next prompt: all of it, in the window layers too."""
        run = next(iter(self._prefill.pending), None)
        if run is None or not self.capacity:
            return 0.0
        return run.own_prompt_tokens * self.ledger.footprint.per_prefill_token / self.capacity

    def settle(self, now: float) -> float:
        """Call after each change. Evicts what vLLM would have, and gives the room that is taken."""
        self.note_extremes()
        taken = self.ledger.room + self.error_room(now) + self.correction.foreign_room(now)
        # Missed hits show that less is kept than it seems. Unless the mirror forgets some
        # conversations for that, they keep their seats and go on pushing each other out.
        idle_room = self.capacity * (1 - self.margin.share) - taken
        self.ledger.tree.evict(int(idle_room / self.ledger.footprint.per_token))
        return taken

    def note_extremes(self) -> None:
        recent, ledger, prefill = self._recent, self.ledger, self._prefill
        sequences = prefill.num_pending_sequences + prefill.num_sliced
        tokens = prefill.num_pending_tokens
        unsure = ledger.footprint.room(tokens + sequences * ledger.tree.block_size, sequences)
        recent.most_room = max(recent.most_room, ledger.room)
        recent.least_room = min(recent.least_room, ledger.room - unsure)
        recent.most_sequences = max(recent.most_sequences, ledger.num_sequences)
        recent.most_pending_sequences = max(recent.most_pending_sequences, sequences)
        recent.most_pending_tokens = max(recent.most_pending_tokens, tokens)

    def observe(self, interval: Interval, now: float) -> None:
        if self._fit and (sample := self._sample(interval.reading)):
            self._learn(self._fit, sample)
        if self.capacity:
            pending = sum(run.ticket.num_cached_tokens for run in self._prefill.pending)
            self.margin.observe(interval, pending, self.usable_tokens, self.refill_seconds)
        self.correction.observe(interval, now, self.capacity, self._recent)
        self._recent = Extremes()

    def _sample(self, reading: Reading) -> Sample | None:
        """Pairs the gauge with those of our requests that it covers."""
        if not (reading.kv_usage and reading.num_running) or self._prefill.num_sliced:
            return None
        ledger, pending = self.ledger, self._prefill.pending
        decoding = [run for run in ledger.runs.values() if run not in pending]
        num_sequences, num_tokens, requests = 0, ledger.num_tokens, []
        for run in chain(decoding, pending):  # vLLM begins them in this order
            if num_sequences >= reading.num_running and run in pending:
                num_tokens -= round(run.own_prompt_tokens * run.ticket.request.num_sequences)
            else:
                num_sequences += run.ticket.request.num_sequences
                requests.append(ledger.tails(run, run.generated_tokens))
        if not requests:
            return None
        each = reading.kv_usage * self.capacity / reading.num_running
        unknown = abs(reading.num_running - num_sequences) * UNKNOWN_SEQUENCE_SPREAD * each
        # A prompt in prefill holds only part of its blocks, but more than its window.
        in_prefill = self._recent.most_pending_tokens * ledger.footprint.per_prefill_token
        return Sample(each * num_sequences, unknown + in_prefill / 2, max(0, num_tokens), requests)

    def _learn(self, fit: FootprintFit, sample: Sample) -> None:
        ledger = self.ledger
        fit.add(sample)
        if fit.footprint is not ledger.footprint and (before := ledger.room):
            ledger.change_footprint(fit.footprint)
            self._recent.most_room *= ledger.room / before
            self._recent.least_room *= ledger.room / before
        if ledger.num_tokens:
            self._room_per_token += (ledger.room / ledger.num_tokens - self._room_per_token) / 4
