"""Clients, an optional gate and replicas, joined as the server joins them."""

import math
import random
import re
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np

from kvgate.admission import (
    TOKEN_BYTES,
    Admission,
    Pause,
    PoolSpec,
    Priority,
    QueueLimits,
    Reading,
    Request,
    Slice,
    Start,
    TenantPolicy,
    Usage,
)
from kvgate.outcome import Refusal
from kvgate.settings.model import Limits
from kvgate.settings.tenants import DEFAULT_TENANT, ContextOverflow, Mode, TenantSettings
from kvgate.upstream import Facts, Scrape
from kvgate.upstream.discovery import Listing
from kvgate.upstream.replica import TICK_SECONDS
from kvgate_loadtest.harness.clock import Clock
from kvgate_loadtest.harness.replica import Replica
from kvgate_loadtest.results import Result, Status
from kvgate_loadtest.sim.engine import EngineConfig, Output, output_tokens
from kvgate_loadtest.workloads import Conversation, Span

# Who the workloads' tenants are, and how long each will wait.
TENANTS = (
    TenantPolicy("chat", Priority.INTERACTIVE, max_wait_seconds=4),
    TenantPolicy("rag", Priority.INTERACTIVE, max_wait_seconds=4),
    TenantPolicy("agents", max_wait_seconds=300, standing_wait_seconds=300),
    TenantPolicy("batch", Priority.BATCH, max_wait_seconds=540, standing_wait_seconds=540),
)
# What `--upstream` alone gives. Every caller is then this one tenant.
NO_SETTINGS = (
    TenantSettings()
    .resolve(DEFAULT_TENANT, on_context_overflow=ContextOverflow.REJECT, mode=Mode.ENFORCE)
    .policy,
)

TOKENIZE_SECONDS_PER_TOKEN = 3e-6  # vLLM's own, before its scheduler sees a request
READ_ID_SECONDS = 0.5e-6  # the same, for a prompt that comes as token ids
MAX_RETRY_HINT_SECONDS = 120
READ_TIMEOUT_SHARE = 0.9  # of an announced time-out, as the server takes it

# A chat template's tokens, in about the usual numbers.
_DEFAULT_SYSTEM, _USER, _ASSISTANT = b"syst" * 21, b"user" * 4, b"asst" * 5
_ANSWERS = re.compile(_ASSISTANT + b".*?" + _USER, re.DOTALL)


@dataclass(frozen=True, slots=True)
class Setup:
    engine: EngineConfig = field(default_factory=EngineConfig)
    num_replicas: int = 1
    other_replicas: Sequence[EngineConfig] = ()  # unlike those
    tenants: Sequence[TenantPolicy] | None = TENANTS  # None for no proxy: replicas take turns
    limits: QueueLimits = field(default_factory=QueueLimits)
    stream: bool = True
    retries: int = 0
    timeout_seconds: float = math.inf  # an SDK's, which it announces, and retries after
    drops_thinking_every: int = 0  # turns. The template then leaves the answers so far out
    count_error: float = 0.0  # kvgate's, as a share: it can only estimate prompts with media
    metrics: bool = True
    exact_ids: bool = True  # kvgate knows each prompt's tokens, so it can send slices
    resumes: bool = True  # the replicas continue an answer from its token ids
    reports_hits: bool = True  # in a slice's usage, as with --enable-prompt-tokens-details
    old_labels: bool = False  # describe the cache as vLLM 0.20 does
    network_seconds: float = 0.005  # a round trip
    frontend_seconds: float = 0.002  # on average, between vLLM's HTTP server and its scheduler


@dataclass(frozen=True, slots=True)
class Report:
    results: list[Result]
    preemptions: int
    prompt_tokens_by_replica: list[int]
    conversation_seconds: list[float]  # from the first turn of each to its end
    pauses: int = 0


@dataclass(eq=False, slots=True)
class _Attempt:
    conversation: Conversation
    turn: int
    retries_left: int
    prompt: bytes
    request: Request
    result: Result
    replica: Replica | None = None
    last_token_at: float | None = None
    max_cached: int = sys.maxsize  # what slices computed is no hit
    is_leaving: bool = False  # it stops at its next token


def simulate(conversations: Sequence[Conversation], setup: Setup | None = None) -> Report:
    return _Simulation(setup or Setup()).run(conversations)


@lru_cache(maxsize=1 << 16)
def _block_tokens(span: Span) -> bytes:
    return random.Random(span.id).randbytes(TOKEN_BYTES * span.num_tokens)


def _tokens(span: Span) -> bytes:
    """Recorded prompts repeat thousands of small spans, and seeding is slow."""
    return (_block_tokens if span.num_tokens <= 64 else _block_tokens.__wrapped__)(span)


def _as_counted(prompt: bytes, error: float) -> bytes:
    """Longer or shorter by this share, such that equal prefixes stay equal."""
    if not error:
        return prompt
    tokens = np.frombuffer(prompt, np.uint32)
    return bytes(tokens[np.arange(0, len(tokens) - 0.5, 1 / (1 + error)).astype(int)].data)


def _without_answers(history: bytes) -> bytes:
    return _ANSWERS.sub(_ASSISTANT + _USER, history + _USER).removesuffix(_USER)


def _pool_spec(setup: Setup, config: EngineConfig) -> PoolSpec:
    """What the server would discover from this engine's labels."""
    labels = config.cache_labels()
    if setup.old_labels:
        del labels["kv_cache_size_tokens"], labels["kv_cache_max_concurrency"]
        if config.layout.num_state_layers:  # the engine enlarges its blocks, and does not tell
            labels["block_size"] = "16"
    listing = Listing(("model",), (), None, config.max_model_len, protected=False)
    facts = Facts(listing, None, Scrape({0: Reading()}, labels))
    return facts.pool_spec(None, None, Limits().fallback_max_num_seqs)


class _Simulation:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._clock = Clock()
        configs = [*[setup.engine] * setup.num_replicas, *setup.other_replicas]
        self._replicas = {
            str(number): Replica(config, self._clock, self._deliver)
            for number, config in enumerate(configs)
        }
        tenants = setup.tenants
        self._gate = None if tenants is None else Admission(setup.limits, tenants=tenants)
        self._attempts: dict[object, _Attempt] = {}
        self._results: list[Result] = []
        self._num_conversations = self._num_pauses = 0
        self._began_at: dict[int, float] = {}  # by the id of each conversation
        self._durations: list[float] = []
        self._jobs: deque[Conversation] = deque()  # that wait for a worker
        self._poll_at: float | None = None
        self._jitter = random.Random(0)

    def run(self, conversations: Sequence[Conversation]) -> Report:
        if self._gate:
            for name, replica in self._replicas.items():
                self._gate.set_pool("model", name, _pool_spec(self._setup, replica.engine.config))
                if self._setup.metrics:
                    self._scrape(self._gate, name)
        self._num_conversations = len(conversations)
        for each in conversations:
            if each.start_seconds is None:
                self._jobs.append(each)
            else:
                self._begin(each, each.start_seconds)
        self._clock.run_until(lambda: not self._num_conversations)
        stats = [replica.engine.stats() for replica in self._replicas.values()]
        preemptions = sum(each.preemptions_total for each in stats)
        prompt_tokens = [each.prompt_tokens_total for each in stats]
        return Report(self._results, preemptions, prompt_tokens, self._durations, self._num_pauses)

    def _begin(self, conversation: Conversation, seconds: float) -> None:
        self._began_at[id(conversation)] = self._clock.now + seconds
        system = _tokens(conversation.system) if conversation.system else _DEFAULT_SYSTEM
        self._clock.after(seconds, partial(self._begin_turn, conversation, 0, system))

    def _begin_turn(self, conversation: Conversation, turn: int, history: bytes) -> None:
        message = b"".join(map(_tokens, conversation.turns[turn].spans))
        history *= conversation.turns[turn].resends_history
        if (every := self._setup.drops_thinking_every) and not turn % every:
            history = _without_answers(history)
        self._send(conversation, turn, history + _USER + message + _ASSISTANT, self._setup.retries)

    def _send(self, conversation: Conversation, turn: int, prompt: bytes, retries: int) -> None:
        now, size = self._clock.now, len(prompt) // TOKEN_BYTES
        room = self._setup.engine.max_model_len - size
        limit = min(conversation.turns[turn].max_tokens or room, room)
        tenant = DEFAULT_TENANT if self._setup.tenants == NO_SETTINGS else conversation.tenant
        setup = self._setup
        counted = _as_counted(prompt, setup.count_error)
        request = Request(tenant, "model", [counted], limit, stream=setup.stream)
        request.exact_ids = setup.exact_ids and not setup.count_error
        request.is_estimate, request.member = bool(setup.count_error), conversation.user or ""
        request.is_retry = retries < setup.retries
        if conversation.patience_seconds >= setup.timeout_seconds:
            request.max_wait_seconds = READ_TIMEOUT_SHARE * setup.timeout_seconds
        result = Result(
            conversation.label or conversation.tenant, now, size=size, prompt_tokens=size
        )
        attempt = _Attempt(conversation, turn, retries, prompt, request, result)
        self._attempts[request] = attempt
        self._results.append(result)
        patience_seconds = min(conversation.patience_seconds, setup.timeout_seconds)
        self._clock.after(patience_seconds, partial(self._lose_patience, request))
        if room <= 0:
            self._end(attempt, Status.FAILED)
        elif self._gate is None:
            self._forward(attempt, str(len(self._results) % len(self._replicas)))
        else:
            try:
                self._gate.submit(request, now)
            except Refusal as refusal:
                self._fail(attempt, Status.REFUSED, refusal.retry_after_seconds)
            self._poll()

    def _forward(self, attempt: _Attempt, pool: str) -> None:
        def arrive() -> None:
            if attempt.request in self._attempts:
                attempt.replica = self._replicas[pool]
                length = attempt.conversation.turns[attempt.turn].num_output_tokens
                request, earlier = attempt.request, attempt.request.num_earlier_tokens
                prompt = attempt.prompt + output_tokens(earlier)
                attempt.replica.add(request, prompt, min(length - earlier, request.max_tokens))

        seconds = self._setup.network_seconds + TOKENIZE_SECONDS_PER_TOKEN * attempt.result.size
        seconds += self._setup.frontend_seconds * self._jitter.uniform(0, 2)
        self._clock.after(seconds, arrive)

    def _forward_slice(self, piece: Slice) -> None:
        def arrive() -> None:
            prefix = piece.request.prompts[0][: piece.num_tokens * TOKEN_BYTES]
            self._replicas[piece.pool].add(piece, prefix, 1)

        seconds = self._setup.network_seconds + READ_ID_SECONDS * piece.num_tokens
        self._clock.after(seconds + self._setup.frontend_seconds, arrive)

    def _deliver(self, outputs: list[Output]) -> None:
        now, stream, eventful = self._clock.now, self._setup.stream, False
        leaving: dict[Request, int] = {}
        for output in outputs:
            if self._gate and isinstance(piece := output.request_id, Slice):
                cached = output.num_cached_tokens if self._setup.reports_hits else None
                usage = Usage(piece.num_tokens, 1, cached)
                self._gate.sliced(piece.request, now, usage)
                eventful = True
                continue
            attempt = self._attempts[output.request_id]
            if stream or output.finished:
                self._see_token(attempt, now)
            request = attempt.request
            num_tokens = request.num_earlier_tokens + output.num_output_tokens
            if not request.num_pauses:
                attempt.result.cached_tokens = min(output.num_cached_tokens, attempt.max_cached)
            # The server has vLLM stream a plain answer too, if it could continue it.
            request.can_pause = self._setup.resumes and not self._setup.count_error
            if stream or request.can_pause:
                if self._gate and not request.num_output_tokens:
                    self._gate.first_output(request, now)
                    eventful = True
                request.num_output_tokens += 1
            if output.finished:
                attempt.result.output_tokens = num_tokens
                self._end(attempt, Status.OK)
                eventful = True
            elif attempt.is_leaving:
                leaving[request] = num_tokens
        for request, num_tokens in leaving.items():
            attempt = self._attempts[request]
            if self._gate and attempt.replica:
                attempt.replica.abort(request)
                attempt.replica, attempt.is_leaving, eventful = None, False, True
                self._gate.paused(request, now, output_tokens(num_tokens))
                self._num_pauses += 1
        if eventful:
            self._poll()

    def _see_token(self, attempt: _Attempt, now: float) -> None:
        if attempt.last_token_at is None:
            attempt.result.ttft = now - attempt.result.sent
        else:
            attempt.result.stall = max(attempt.result.stall, now - attempt.last_token_at)
        attempt.last_token_at = now

    def _lose_patience(self, request: Request) -> None:
        attempt = self._attempts.get(request)
        if attempt and attempt.last_token_at is None:
            if attempt.replica:
                attempt.replica.abort(request)
            if attempt.conversation.patience_seconds < self._setup.timeout_seconds:
                attempt.retries_left = 0  # its caller has left
            self._fail(attempt, Status.GAVE_UP, None)
            self._poll()

    def _fail(self, attempt: _Attempt, status: Status, hint_seconds: float | None) -> None:
        """The SDKs follow a hint of up to two minutes. Without one, they back off from 0.5 s."""
        attempt.result.retried = attempt.retries_left > 0
        self._end(attempt, status)
        if attempt.retries_left:
            again = (attempt.conversation, attempt.turn, attempt.prompt)
            seconds = hint_seconds or 0
            if not 0 < seconds <= MAX_RETRY_HINT_SECONDS:
                backoff = min(8, 0.5 * 2 ** (self._setup.retries - attempt.retries_left))
                seconds = backoff * self._jitter.uniform(0.75, 1)
            self._clock.after(seconds, partial(self._send, *again, attempt.retries_left - 1))

    def _end(self, attempt: _Attempt, status: Status) -> None:
        request, result, turns = attempt.request, attempt.result, attempt.conversation.turns
        del self._attempts[request]
        result.status, result.ended = status, self._clock.now
        if self._gate:
            usage = Usage(result.size, result.output_tokens) if status is Status.OK else None
            self._gate.finish(request, self._clock.now, usage)
        if status is Status.OK and attempt.turn + 1 < len(turns):
            history = attempt.prompt + output_tokens(result.output_tokens)
            begin = partial(self._begin_turn, attempt.conversation, attempt.turn + 1, history)
            self._clock.after(turns[attempt.turn].pause_seconds, begin)
        elif not result.retried:
            self._num_conversations -= 1
            self._durations.append(result.ended - self._began_at[id(attempt.conversation)])
            if attempt.conversation.closed_loop and self._jobs:
                self._begin(self._jobs.popleft(), self._setup.network_seconds)

    def _poll(self) -> None:
        if self._gate is None:
            return
        for decision in self._gate.poll(self._clock.now):
            attempt = self._attempts[decision.request]
            if isinstance(decision, Start):
                if decision.max_cached_tokens is not None:
                    attempt.max_cached = decision.max_cached_tokens
                self._forward(attempt, decision.pool)
            elif isinstance(decision, Pause):
                attempt.is_leaving = True
            elif isinstance(decision, Slice):
                self._forward_slice(decision)
            else:
                self._fail(attempt, Status.REFUSED, decision.refusal.retry_after_seconds)
        self._poll_at = at = self._gate.next_poll_at
        if at is not None:
            self._clock.after(at - self._clock.now, partial(self._wake, at))

    def _wake(self, at: float) -> None:
        if at == self._poll_at:
            self._poll()

    def _scrape(self, gate: Admission, name: str) -> None:
        reading = self._replicas[name].reading()
        gate.observe(name, reading, self._clock.now)
        self._poll()
        self._await_scrape(gate, name, 0)

    def _await_scrape(self, gate: Admission, name: str, num_ticks: int) -> None:
        """As in the server, the interval is asked for again at each tick."""
        if num_ticks * TICK_SECONDS >= gate.scrape_interval_seconds(name):
            self._scrape(gate, name)
        else:
            self._clock.after(TICK_SECONDS, partial(self._await_scrape, gate, name, num_ticks + 1))
