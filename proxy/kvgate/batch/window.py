"""How many requests to keep in flight: those that can run, and a short queue behind them.

kvgate decides what starts, so a few too many only wait there, while too few leave the engine idle.
Each reply says how long its request waited. One that did not wait adds a place, which doubles the
window with each round of answers. One that waited far too long takes a place away.
"""

MIN_REQUESTS = 4
MAX_REQUESTS = 2048
MAX_BYTES = 64 << 20

# Nothing is learned until answers come, which can take minutes. So the first window is about what
# one GPU runs at once.
FIRST_REQUESTS = 128
FIRST_BYTES = 1 << 20

# The wait to aim for is this share of the time that the request ran, plus the slack.
WAIT_SHARE = 0.5
SLACK_SECONDS = 0.25
MAX_WAIT_SECONDS = 60.0
# A request may be waiting for another to compute their shared prefix, with room to spare on other
# replicas. So it is also allowed the time that a slow engine would take over its prompt.
PREFILL_BYTES_PER_SECOND = 10_000

# Refusals show a limit that waits do not, such as a quota. Growth is slower for a while after one.
CAUTION_SECONDS = 5.0
CAUTIOUS_GROWTH = 0.1


class Window:
    def __init__(self, mean_bytes: float, max_requests: int = MAX_REQUESTS) -> None:
        self.num_requests = 0
        self._num_bytes = 0
        self._max_requests = max_requests
        self._first = self._bounded(min(FIRST_REQUESTS, FIRST_BYTES / mean_bytes))
        self.limit = self._first
        self._cautious_until = 0.0

    def has_room(self, num_bytes: int) -> bool:
        fits = self.num_requests < int(self.limit) and self._num_bytes + num_bytes <= MAX_BYTES
        return fits or not self.num_requests

    def enter(self, num_bytes: int) -> None:
        self.num_requests += 1
        self._num_bytes += num_bytes

    def leave(self, num_bytes: int) -> None:
        self.num_requests -= 1
        self._num_bytes -= num_bytes

    def answered(self, num_bytes: int, waited: float, seconds: float, now: float) -> None:
        """A request took `seconds` in all, and `waited` of them in kvgate."""
        aim = WAIT_SHARE * max(seconds - waited, 0) + SLACK_SECONDS
        aim = min(aim + num_bytes / PREFILL_BYTES_PER_SECOND, MAX_WAIT_SECONDS)
        step = (aim - waited) / (aim + waited)
        if step > 0 and self.limit > 2 * self.num_requests + MIN_REQUESTS:
            return  # the places that it has are not in use
        if step > 0 and now < self._cautious_until:
            step *= CAUTIOUS_GROWTH
        self.limit = self._bounded(self.limit + step)

    def refused(self, retry_at: float) -> None:
        self.limit = self._bounded(self.limit - 1)
        self._cautious_until = max(self._cautious_until, retry_at + CAUTION_SECONDS)

    def reopen(self) -> None:
        """The server is back. Its refusals while it was down said nothing about its size."""
        self.limit, self._cautious_until = max(self.limit, self._first), 0.0

    def _bounded(self, limit: float) -> float:
        return min(max(limit, MIN_REQUESTS), self._max_requests)
