"""What the admission core is told, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from kvgate.outcome import Refusal

TOKEN_BYTES = 4


class Priority(StrEnum):
    INTERACTIVE = "interactive"
    STANDARD = "standard"
    BATCH = "batch"

    @cached_property
    def rank(self) -> int:
        """Lower runs first, as in vLLM's `priority` field."""
        return list(Priority).index(self)


@dataclass(frozen=True, slots=True)
class TenantPolicy:
    name: str
    priority: Priority = Priority.STANDARD
    weight: float = 1.0
    max_wait_seconds: float = 20.0
    standing_wait_seconds: float = 2.5
    max_concurrent: int | None = None  # sequences, over all models
    max_kv_share: float | None = None  # of one model's capacity
    patient: bool = False  # past the standing wait, its requests are passed rather than refused
    max_token_gap_seconds: float | None = None  # None for its class's default; 0 for no promise
    min_share: float = 0.0  # of one model's service while it waits, whatever the classes

    @property
    def is_protected(self) -> bool:
        """Whether the gap between its streams' tokens is protected."""
        if self.max_token_gap_seconds is None:
            return self.priority is Priority.INTERACTIVE
        return self.max_token_gap_seconds > 0


@dataclass(frozen=True, slots=True)
class QueueLimits:
    """Bounds on one model's queue."""

    max_requests: int = 10_000


class Sizing(StrEnum):
    """How far a cache's size in tokens can be trusted."""

    EXACT = "exact"  # every token takes the same room
    LEARNED = "learned"  # it is only a scale: what a request takes is fitted to vLLM's gauge
    STATED = "stated"  # by the operator, and kept to even where the gauge shows more room


@dataclass(frozen=True, slots=True)
class PoolSpec:
    """One engine's KV cache."""

    capacity_tokens: int | None  # None if it is unknown, or the model keeps no cache
    block_size: int = 16
    max_num_seqs: int | None = None  # None to learn it
    prefix_caching: bool = True
    sizing: Sizing = Sizing.EXACT
    # First guesses for `LEARNED`, in tokens of the capacity.
    room_per_token: float = 1.0
    state_room: float = 0.0  # for each sequence


@dataclass(frozen=True, slots=True)
class Reading:
    """One engine's metrics at one scrape. None means that the series was missing."""

    kv_usage: float | None = None  # 0..1
    num_running: int | None = None
    num_waiting: int | None = None
    preemptions_total: float | None = None
    generation_tokens_total: float | None = None
    prompt_tokens_total: float | None = None
    num_deferred: int | None = None  # of those waiting: for a LoRA slot or the like, not for room
    prefix_hits_total: float | None = None  # tokens
    first_tokens_total: float | None = None
    gap_seconds_total: float | None = None  # between each sequence's outputs, summed over all
    late_first_tokens_total: float | None = None  # those that took over 5 s
    cached_tokens_total: float | None = None  # of `prompt_tokens_total`, from any cache


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    output_tokens: int  # over all sequences
    cached_tokens: int | None = None
    is_estimate: bool = False  # some figure of it is kvgate's own, since vLLM gave none


class Limit(StrEnum):
    """What keeps the next request waiting."""

    NOTHING = "nothing"
    KV_CACHE = "kv_cache"
    PREFILL = "prefill"
    PACE = "pace"
    SEQUENCES = "sequences"
    CONVERSATIONS = "conversations"
    TENANT = "tenant"
    NO_REPLICA = "no_replica"


@dataclass(eq=False, slots=True)
class Request:
    """One client request. It has one sequence for each prompt and each of its `n` choices."""

    tenant: str  # or its flex lane: see `lanes`
    model: str  # the queue: a base model, also for its adapters and aliases
    prompts: Sequence[bytes]  # token ids, packed as by array("I")
    max_tokens: int  # per sequence, after the window check; 0 for embeddings
    n: int = 1
    stream: bool = False
    hides_tokens: bool = False  # its stream's events show only some of its progress
    forced_output: bool = False  # the answer will run to `max_tokens`
    cache_namespace: str = ""  # adapter and `cache_salt`: prefixes match only within one
    reads_cache: bool = True
    max_wait_seconds: float | None = None  # the client's own bound, if it gave one
    shadow: bool = False  # start at once, and report what would have happened
    pools: frozenset[str] | None = None  # the only ones that can serve it; None for any
    exact_ids: bool = False  # its prompts are exactly what vLLM will see
    is_estimate: bool = False  # its prompts or its forced output may be shorter than they seem
    is_retry: bool = False  # its client says that it has sent it before
    member: str = ""  # who inside the tenant
    member_weight: float = 1.0

    # The core fills these in. The rest of its wait was spent behind other requests.
    predicted_wait_seconds: float = 0.0
    held_seconds: dict[str, float] = field(default_factory=dict)  # by `Limit`
    would_wait_for: Limit = Limit.NOTHING  # what would have held a shadow request
    # Once it has been paused, its prompt ends with its answer so far, and `max_tokens` is the rest.
    num_earlier_tokens: int = 0
    num_pauses: int = 0

    # The relay sets these as a stream's tokens arrive: a call for each would cost too much.
    num_output_tokens: int = 0  # since its last `Start`
    can_pause: bool = False
    num_sequences: int = field(init=False)
    num_prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.count_tokens()

    def count_tokens(self) -> None:
        self.num_sequences = len(self.prompts) * self.n
        self.num_prompt_tokens = sum(map(len, self.prompts)) // TOKEN_BYTES

    @property
    def num_asked_tokens(self) -> int:
        """Of the client's own prompt."""
        return self.num_prompt_tokens - self.num_earlier_tokens

    def pause(self, answer: bytes) -> None:
        """`answer` is all of it so far, packed as the prompt is."""
        prompt = self.prompts[0][: self.num_asked_tokens * TOKEN_BYTES] + answer
        more = len(answer) // TOKEN_BYTES - self.num_earlier_tokens
        self.prompts = [prompt, *self.prompts[1:]]
        self.num_prompt_tokens += more
        self.num_earlier_tokens += more
        self.max_tokens = max(self.max_tokens - more, min(self.max_tokens, 1))
        self.num_pauses += 1
        self.num_output_tokens, self.can_pause = 0, False

    @property
    def is_sliceable(self) -> bool:
        """Whether parts of its prompt can go ahead of it, for it to find in the cache."""
        generates = len(self.prompts) == 1 and self.max_tokens > 0
        return generates and self.exact_ids and self.reads_cache and not self.shadow


@dataclass(frozen=True, slots=True)
class Start:
    """Send the request to this pool now. Its room is reserved until it is finished."""

    request: Request
    pool: str
    num_cached_tokens: int  # predicted
    # After slices: what was cached before them. vLLM will report the slices as cached too.
    max_cached_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Slice:
    """Have this pool compute the start of the request's prompt, and then report it as `sliced`.

    The request's room is reserved already. Another `Slice` follows, or its `Start`.
    """

    request: Request
    pool: str
    num_tokens: int  # from the prompt's first


@dataclass(frozen=True, slots=True)
class Refuse:
    """The request has left the queue, and holds nothing."""

    request: Request
    refusal: Refusal


@dataclass(frozen=True, slots=True)
class Pause:
    """Stop this answer as soon as it can be continued, and then report it as `paused`."""

    request: Request


Decision = Start | Slice | Refuse | Pause


@dataclass(frozen=True, slots=True)
class EngineStatus:
    name: str
    available: bool
    capacity_tokens: int | None
    reserved_tokens: int  # held by our running requests, by the ledger
    observed_tokens: int | None  # in use at the last scrape
    foreign_tokens: int  # the part of that which is not ours
    num_running: int  # sequences
    max_num_seqs: int | None  # given or learned
    prefill_tokens_per_second: float
    seconds_per_output_token: float
    token_gap_seconds: float | None = None  # what its protected streams are held to, if any run
    token_gap_unreachable: bool = False  # a tenant asks for less than the engine can give now


@dataclass(frozen=True, slots=True)
class TenantStatus:
    name: str
    num_waiting: int  # requests
    num_running: int  # requests
    num_paused: int = 0  # of those waiting


@dataclass(frozen=True, slots=True)
class ModelStatus:
    name: str
    limit: Limit
    waiting_tokens: int  # prompt tokens in the queue
    predicted_wait_seconds: dict[Priority, float]
    engines: list[EngineStatus]
    tenants: list[TenantStatus]  # those with requests
