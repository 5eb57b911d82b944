"""The requests that wait for one account's quota."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kvgate.admission.fair_tree import Place
from kvgate.tenancy.account import Account, Claim, Shortage
from kvgate.turns import Turns


@dataclass(slots=True)
class _Backlog:
    """What one member has waiting, or all of them."""

    weight: float = 0.0
    num_requests: int = 0
    least_tokens: int = 0


class QuotaLine:
    """One request at a time is at the head, so small ones cannot starve a large one.

    Members share the head by weight, and each member's requests go in order of arrival.
    """

    def __init__(self, account: Account) -> None:
        self.account = account
        self.num_users = 0  # requests that refer to it: while they are read, wait or run
        self.shortage = Shortage.TOKENS  # what the head last lacked
        self._all = _Backlog()
        self._of_member: dict[str, _Backlog] = {}

    # Most lines never have a waiter, and these two would be most of their memory.
    @cached_property
    def head(self) -> Turns:
        return Turns(1)

    @cached_property
    def changed(self) -> asyncio.Event:
        return asyncio.Event()

    def leave(self) -> None:
        self.num_users -= 1

    def note_change(self) -> None:
        if self._all.num_requests:
            self.changed.set()

    @property
    def num_requests(self) -> int:
        return self._all.num_requests

    def holds_up(self, claim: Claim) -> bool:
        """A request that takes none of what the head lacks, such as a count, need not wait."""
        return self._all.num_requests > 0 and claim.takes(self.shortage)

    @contextlib.contextmanager
    def joined(self, place: Place, least_tokens: int) -> Iterator[None]:
        if (own := self._of_member.get(place.member)) is None:
            own = self._of_member[place.member] = _Backlog(place.member_weight)
            self._all.weight += own.weight
        for backlog in own, self._all:
            backlog.num_requests += 1
            backlog.least_tokens += least_tokens
        try:
            yield
        finally:
            for backlog in own, self._all:
                backlog.num_requests -= 1
                backlog.least_tokens -= least_tokens
            if not own.num_requests:
                self._all.weight -= self._of_member.pop(place.member).weight

    def least_waits(self, place: Place, least_tokens: int, now: float) -> dict[Shortage, float]:
        """A newcomer's wait for each quota, if every running request were refunded in full.

        By the time that its member has had its own, each other one has had as much for its weight.
        """
        account, own = self.account, self._of_member.get(place.member, _Backlog())
        scale = self._all.weight / place.member_weight
        num_ahead = min(self._all.num_requests, (own.num_requests + 1) * scale)
        ahead = min(self._all.least_tokens, (own.least_tokens + least_tokens) * scale)
        ahead -= account.unsettled_tokens
        return {
            Shortage.REQUESTS: account.requests.seconds_until(1, now, ahead=num_ahead),
            Shortage.TOKENS: account.tokens.seconds_until(least_tokens, now, ahead=ahead),
        }
