"""The ways in which one attempt can fail before the client has been sent anything."""

from kvgate.outcome import Outcome, Refusal


class Bounce(Refusal):
    """The replica gave no answer, so another may be tried."""

    maybe_stale = False  # the fault may lie with a kept connection
    was_dropped = False  # the connection closed, as it does when the server is killed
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
