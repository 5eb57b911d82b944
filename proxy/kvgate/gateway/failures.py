"""The ways in which one attempt can end, such that another may follow."""

from enum import Enum, auto

from kvgate.outcome import Outcome, Refusal
from kvgate.upstream import Replica

_MAX_FAILURES = 3


class Cause(Enum):
    ROOM = auto()  # the core wants it for another request
    DRAIN = auto()


class Leave(Exception):
    """kvgate has stopped the call itself, at a place from which it can go on."""

    def __init__(self, cause: Cause) -> None:
        super().__init__()
        self.cause = cause


class Bounce(Refusal):
    """The replica gave no answer, or one that can be continued, so another may be tried."""

    maybe_stale = False  # the fault may lie with a kept connection
    was_dropped = False  # the connection closed, or the engine died in the middle of the answer
    was_alone = False  # no other request shared the engine with it


class Busy(Bounce):
    def __init__(self) -> None:
        super().__init__(Outcome.QUEUE_FULL, "vLLM is busy. Retry shortly.")


class Crash(Refusal):
    """The engine died with this request inside. It may be the cause, so it is not sent again."""

    def __init__(self, message: str, *, was_alone: bool) -> None:
        super().__init__(Outcome.UPSTREAM_ERROR, message)
        self.was_alone = was_alone


class LimitTooHigh(Exception):
    """An older vLLM refused the output limit that we set, where a newer one would lower it."""


class Tries:
    """The failures of one request. Those of a replica that is then set aside are not its own."""

    def __init__(self) -> None:
        self._failed: list[Replica] = []
        self._dropped: set[Replica] = set()
        self._num_cuts = 0

    def next(self, replica: Replica, bounce: Bounce, replicas: list[Replica]) -> list[Replica]:
        """Those that are worth another try, now or once they are back. Raises if none is up."""
        if replica.up:
            self._failed.append(replica)
        if bounce.was_dropped:
            self._dropped.add(replica)
        if len(self._dropped) > 1:  # one may be bad luck
            raise Crash(bounce.message, was_alone=bounce.was_alone)
        choices = [each for each in replicas if each not in self._failed]
        if (
            not any(each.up for each in choices)
            and bounce.maybe_stale
            and self._failed == [replica]
        ):
            choices.append(replica)
        if not any(each.up for each in choices) or len(self._failed) >= _MAX_FAILURES:
            raise bounce
        return choices

    def cut(self, replica: Replica, bounce: Bounce) -> None:
        """For an answer that has begun, which may wait for the same replica. Raises to end it."""
        if replica.up:
            self._failed.append(replica)
        elif bounce.was_dropped or bounce.outcome is Outcome.UPSTREAM_TIMEOUT:
            self._num_cuts += 1
        if self._num_cuts + len(self._dropped) > 1:
            raise Crash(bounce.message, was_alone=bounce.was_alone)
        if len(self._failed) >= _MAX_FAILURES:
            raise bounce
