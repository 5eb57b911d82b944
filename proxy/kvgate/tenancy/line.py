"""The requests that wait for one account's quota."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from kvgate.tenancy.account import Account, Shortage
from kvgate.turns import Turns


class Line:
    """One request at a time is at the head, so small ones cannot starve a large one.

    Members take turns there, and each member's requests go in order of arrival.
    """

    def __init__(self, account: Account) -> None:
        self.account = account
        self.head = Turns(1, "")
        self.changed = asyncio.Event()
        self.shortage = Shortage.TOKENS  # what the head last lacked
        self.num_requests = 0
        self._least_tokens = 0
        self._num_by_member: Counter[str] = Counter()

    @contextlib.contextmanager
    def joined(self, member: str, least_tokens: int) -> Iterator[None]:
        self.num_requests += 1
        self._least_tokens += least_tokens
        self._num_by_member[member] += 1
        try:
            yield
        finally:
            self.num_requests -= 1
            self._least_tokens -= least_tokens
            self._num_by_member[member] -= 1
            if not self._num_by_member[member]:
                del self._num_by_member[member]

    def least_waits(self, member: str, least_tokens: int, now: float) -> dict[Shortage, float]:
        """A newcomer's wait for each quota, if every running request were refunded in full."""
        account, num_turns = self.account, self._num_by_member[member] + 1
        num_ahead = min(self.num_requests, num_turns * len(self._num_by_member))
        ahead = (
            self._least_tokens * num_ahead / max(1, self.num_requests) - account.unsettled_tokens
        )
        return {
            Shortage.REQUESTS: account.requests.seconds_until(1, now, ahead=num_ahead),
            Shortage.TOKENS: account.tokens.seconds_until(least_tokens, now, ahead=ahead),
        }
