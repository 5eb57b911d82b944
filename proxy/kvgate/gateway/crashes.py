"""Remembers requests that were inside an engine when it crashed.

Clients retry a failure. Without this, one bad request would take down a replica with each try.
"""

from collections import OrderedDict

from kvgate.outcome import Outcome, Refusal

REMEMBER_SECONDS = 300.0
_MAX_REMEMBERED = 10_000
_PROOF = 2  # crashes. Others' requests share a first one, and must be free to retry


class Crashes:
    def __init__(self) -> None:
        # By a body's digest: how many crashes, and when they are forgotten.
        self._suspects: OrderedDict[int, tuple[int, float]] = OrderedDict()

    def check(self, digest: int, now: float) -> None:
        if self._suspects and self._count(digest, now) >= _PROOF:
            message = "This same request has crashed vLLM, so kvgate will not send it for now."
            raise Refusal(Outcome.UPSTREAM_ERROR, message, is_final=True)

    def note(self, digest: int, now: float, *, was_alone: bool) -> bool:
        """Gives whether the request is now taken for the cause."""
        count = self._count(digest, now) + (_PROOF if was_alone else 1)
        self._suspects.pop(digest, None)
        self._suspects[digest] = count, now + REMEMBER_SECONDS
        if len(self._suspects) > _MAX_REMEMBERED:
            self._suspects.popitem(last=False)
        return count >= _PROOF

    def _count(self, digest: int, now: float) -> int:
        count, until = self._suspects.get(digest, (0, now))
        return count if now < until else 0
