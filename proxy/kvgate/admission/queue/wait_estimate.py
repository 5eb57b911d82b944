"""How long a newcomer would wait in one tenant's queue, and how long it may."""

import math

from kvgate.admission.messages import TenantPolicy

MIN_MEMORY_SECONDS = 2.0
# Predictions scatter, so shedding aims a little under the standing wait.
STANDING_AIM = 0.88
# A rate is believed once the queue has been in use for this share of the memory.
EVIDENCE_SHARE = 0.25
# A queue stands if it is over the standing wait, and no shorter after this share of that wait.
STANDING_INTERVAL_SHARE = 0.2
# A patient caller has nowhere else to go, and a prediction over minutes can be far out. So it is
# refused at once only if the wait looks this many times too long.
PATIENT_DOUBT = 2.0


class WaitEstimate:
    """The rate at which a queue is served while it is not empty.

    Measuring it, rather than modelling it, takes in priorities, weights and every limit at once.
    """

    def __init__(self) -> None:
        self.backlog_work = 0
        self.standing = False
        self._num_waiting = 0
        self._served_work = 0.0
        self._busy_seconds = 0.0
        self._memory_seconds = MIN_MEMORY_SECONDS
        self._at = -math.inf
        self._over: tuple[float, int] | None = None  # since when, and the backlog then

    def entered(self, work: int, now: float) -> None:
        self._age(now)
        self.backlog_work += work
        self._num_waiting += 1

    def left(self, work: int, now: float, *, served: bool) -> None:
        self._age(now)
        self.backlog_work -= work
        self._num_waiting -= 1
        if served:
            self._served_work += work
        if not self._num_waiting:
            self.standing, self._over = False, None

    def wait_seconds(self, now: float, num_ahead: float | None = None) -> float:
        """For a newcomer, by default behind the whole queue."""
        if not self.backlog_work:
            return 0.0
        self._age(now)
        typical = self.backlog_work / self._num_waiting
        ahead = self.backlog_work if num_ahead is None else num_ahead * typical
        # One more request may be about to start, which keeps a stalled queue's wait finite.
        return (ahead + typical) * self._busy_seconds / (self._served_work + typical)

    def allowed_seconds(self, policy: TenantPolicy, max_seconds: float, now: float) -> float | None:
        """The longest predicted wait with which a newcomer is let in; None if it is too soon.

        `max_seconds` is the newcomer's own bound. A rate is measured over about as long as the
        tenant waits, so that one long prefill does not look like a stalled engine.
        """
        lasting = policy.max_wait_seconds if policy.patient else policy.standing_wait_seconds
        target = STANDING_AIM * lasting
        self._memory_seconds = max(MIN_MEMORY_SECONDS, min(target, policy.max_wait_seconds))
        wait = self.wait_seconds(now)
        evidence_seconds = max(MIN_MEMORY_SECONDS, min(self._memory_seconds, max_seconds))
        if self._busy_seconds < EVIDENCE_SHARE * evidence_seconds:
            return None
        if policy.patient:
            return PATIENT_DOUBT * max_seconds
        if wait <= target:
            self._over = None
        elif self._over is None:
            self._over = (now, self.backlog_work)
        elif now - self._over[0] >= STANDING_INTERVAL_SHARE * target:
            # A burst that is draining may use the whole deadline.
            self.standing |= self.backlog_work >= self._over[1]
            self._over = (now, self.backlog_work)
        return min(target, max_seconds) if self.standing else max_seconds

    def _age(self, now: float) -> None:
        kept = math.exp((self._at - now) / self._memory_seconds)
        self._served_work *= kept
        self._busy_seconds *= kept
        if self._num_waiting:
            self._busy_seconds += (1 - kept) * self._memory_seconds
        self._at = now
