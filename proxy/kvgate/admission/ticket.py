"""The core's own record of a request, while it waits and while it runs."""

from dataclasses import dataclass, field

from kvgate.admission.conversations import Returns, Seat
from kvgate.admission.fair_tree import Place, Turn
from kvgate.admission.lengths import AnswerLengths
from kvgate.admission.messages import Request, TenantPolicy

# What a generated token costs in fairness, beside one uncached prompt token.
OUTPUT_TOKEN_COST = 2
# A queue's work is measured with a fixed answer length. The forecast moves as it learns, and a
# rate measured in one unit would mispredict a backlog counted in another.
NOMINAL_ANSWER_TOKENS = 512


@dataclass(eq=False, slots=True)
class Profile:
    """One tenant on one model: its policy, and what its traffic has shown."""

    policy: TenantPolicy
    lengths: AnswerLengths = field(default_factory=AnswerLengths)
    returns: Returns = field(default_factory=Returns)

    def place(self, member: str = "", member_weight: float = 1.0) -> Place:
        policy = self.policy
        rank = policy.priority.rank
        return Place(rank, policy.name, policy.weight, policy.min_share, member, member_weight)

    def forecast_output_tokens(self, request: Request) -> int:
        limit = request.max_tokens
        if request.forced_output:
            return limit * request.num_sequences
        return (
            self.lengths.typical_tokens(limit, request.num_earlier_tokens) * request.num_sequences
        )


@dataclass(eq=False, slots=True)
class Ticket:
    request: Request
    profile: Profile
    number: int
    arrived_at: float
    deadline: float
    num_prompt_tokens: int
    num_output_tokens: int  # forecast, over all sequences
    num_cached_tokens: int = 0  # on the best engine, when last looked up
    queued_work: int = 0  # as entered in its queue's backlog
    pools: frozenset[str] | None = None  # as its request named them when it was queued
    turn: "Turn[Ticket] | None" = None  # while it runs
    seat: Seat | None = None  # kept for it since its conversation's last turn
    awaits_home_since: float | None = None  # its home is the one engine with its prefix
    prefix_hashes: list[int] | None = None  # computed only for a large fleet
    is_over_cap: bool = False  # it arrived beyond its tenant's `max_concurrent`
    is_stranded: bool = False  # it is paused, and had no engine at its last deadline

    @property
    def is_paused(self) -> bool:
        """Or has been. Its caller was promised an answer, so overload no longer refuses it."""
        return self.request.num_pauses > 0

    @property
    def rank(self) -> int:
        return self.profile.policy.priority.rank

    @property
    def num_uncached_tokens(self) -> int:
        return self.num_prompt_tokens - self.num_cached_tokens

    @property
    def place(self) -> Place:
        return self.profile.place(self.request.member, self.request.member_weight)

    @property
    def work(self) -> int:
        """What it adds to a queue."""
        request = self.request
        limit = request.max_tokens
        answer = limit if request.forced_output else min(limit, NOMINAL_ANSWER_TOKENS)
        return self.num_uncached_tokens + OUTPUT_TOKEN_COST * answer * request.num_sequences
