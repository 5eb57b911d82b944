"""A tenant's or a member's quota state in this proxy. Pure: `now` is an argument.

Without a store this is the whole truth. With one it mirrors the store, so that the proxy can carry
on from the last known levels if the store goes away, and can restore them if it comes back empty.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from kvgate.settings import Holder


class Shortage(StrEnum):
    REQUESTS = "requests"
    TOKENS = "tokens"
    SEQUENCES = "sequences"


@dataclass(slots=True)
class Claim:
    """What one request takes from one account's limits."""

    tokens: int
    num_sequences: int
    arrived_at: float
    waits_for_quota: bool
    passes_queue: bool = False  # so admission does not know of it

    def takes(self, kind: Shortage) -> bool:
        amounts = {Shortage.TOKENS: self.tokens, Shortage.SEQUENCES: self.num_sequences}
        return amounts.get(kind, 1) > 0


@dataclass(slots=True)
class Bucket:
    """One minute's allowance, refilled evenly.

    It counts what is used, not what is left, so a new limit forgives nothing. Use above the limit
    is a debt.
    """

    per_minute: int | None = None
    unsent: float = 0.0  # the change that the store has not been told of
    _used: float = 0.0
    _at: float = 0.0

    def used(self, now: float) -> float:
        # A caller may have read the clock just before the last change.
        used = self._used - max(0.0, now - self._at) * (self.per_minute or 0) / 60
        return used if used > 0 else 0.0

    def set_used(self, used: float, now: float) -> None:
        self._used, self._at = used if used > 0 else 0.0, now

    def set_limit(self, per_minute: int | None, now: float) -> None:
        self.set_used(self.used(now), now)
        self.per_minute = per_minute

    def add(self, amount: float, now: float) -> None:
        if self.per_minute:
            self.set_used(self.used(now) + amount, now)
            self.unsent += amount

    def seconds_until(self, amount: float, now: float, *, ahead: float = 0.0) -> float:
        """Until `amount` fits, if `ahead` is taken first."""
        if not self.per_minute or not amount:
            return 0.0
        # A reload can shrink the limit below what a waiting request asks for.
        excess = self.used(now) + ahead + min(amount, self.per_minute) - self.per_minute
        return excess * 60 / self.per_minute if excess > 1e-6 else 0.0


@dataclass(eq=False, slots=True)
class Account:
    name: str
    is_member: bool = False
    is_listed: bool = True  # in the settings, so there are few
    requests: Bucket = field(default_factory=Bucket)
    tokens: Bucket = field(default_factory=Bucket)
    max_concurrent: int | None = None
    num_sequences: int = 0  # granted here and not yet settled
    num_unqueued: int = 0  # of those
    unsettled_tokens: int = 0

    @property
    def limited(self) -> bool:
        return bool(self.requests.per_minute or self.tokens.per_minute or self.max_concurrent)

    def set_limits(self, holder: Holder, now: float) -> None:
        self.requests.set_limit(holder.requests_per_minute, now)
        self.tokens.set_limit(holder.tokens_per_minute, now)
        self.max_concurrent = holder.max_concurrent

    def try_take(self, claim: Claim, now: float) -> Shortage | None:
        """Takes all of the claim or none.

        In one proxy, admission limits a tenant's concurrency, as long as it sees all that runs.
        """
        if self.requests.seconds_until(1, now):
            return Shortage.REQUESTS
        if self.tokens.seconds_until(claim.tokens, now):
            return Shortage.TOKENS
        if self.max_concurrent and (self.is_member or claim.passes_queue or self.num_unqueued):
            wanted = min(claim.num_sequences, self.max_concurrent)
            if wanted and self.num_sequences + wanted > self.max_concurrent:
                return Shortage.SEQUENCES
        self.requests.add(1, now)
        self.tokens.add(claim.tokens, now)
        self.hold(claim)
        return None

    def hold(self, claim: Claim) -> None:
        self.num_sequences += claim.num_sequences
        self.num_unqueued += claim.passes_queue
        self.unsettled_tokens += claim.tokens

    def settle(self, claim: Claim, charged_tokens: float, now: float) -> None:
        self.tokens.add(charged_tokens - claim.tokens, now)
        self.num_sequences -= claim.num_sequences
        self.num_unqueued -= claim.passes_queue
        self.unsettled_tokens -= claim.tokens

    def seconds_until(self, claim: Claim, now: float) -> float:
        return max(
            self.requests.seconds_until(1, now), self.tokens.seconds_until(claim.tokens, now)
        )

    def idle(self, now: float) -> bool:
        return not (self.num_sequences or self.requests.used(now) or self.tokens.used(now))
