"""The request path's only door to the admission core and the quotas.

It takes plain values, and polls the core by itself after every event.
"""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from kvgate.admission import Admission, Decision, Limit, Pause, Refuse, Request, Slice, Start, Usage
from kvgate.fleet.accounts import NOTHING, Accounts, Ask
from kvgate.fleet.sharing.core import SharedCore
from kvgate.settings import Tenant
from kvgate.tenancy import Grant, Size

_MIN_DELAY_SECONDS = 0.001  # the loop's timers count in milliseconds


class Bookings:
    def __init__(self, admission: Admission, accounts: Accounts, shared: SharedCore | None = None):
        self.admission = admission
        self.accounts = accounts
        self.shared = shared
        self.core = shared or admission  # which is told of requests
        self.listeners: dict[Request, Callable[[Decision], None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def check_room(self, tenant: Tenant, member: str, model: str) -> None:
        self.admission.check_room(tenant.lane, model, member, tenant.member_weight)

    async def take_unqueued(
        self, tenant: Tenant, member: str, most_tokens: int, deadline: float
    ) -> Grant:
        """For a call that is not counted first. With no `most_tokens`, it takes no engine."""
        is_work, seconds = most_tokens > 0, max(deadline - monotonic(), 0)
        size = Size(prompt_tokens=is_work, most_tokens=most_tokens)
        ask = Ask(size, member, int(is_work), seconds, {}, passes_queue=is_work)
        return await self.accounts.reserve(tenant, ask)

    def poll(self, now: float) -> None:
        """Hand out the core's decisions. Call after every event that it is told of."""
        for decision in self.core.poll(now):
            self.listeners[decision.request](decision)
        due = self.core.next_poll_at
        # A timer that has become too early is left alone: a spare poll is cheaper than a new timer.
        if due is not None and due < self._timer_at:
            self.close()
            delay = max(due - now, _MIN_DELAY_SECONDS)
            self._timer = asyncio.get_running_loop().call_later(delay, self._on_timer)
            self._timer_at = due

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at = None, math.inf

    def _on_timer(self) -> None:
        self.close()
        self.poll(monotonic())


class Booking:
    """What one request holds: its quota, its place in the queue, and its room in vLLM."""

    def __init__(self, bookings: Bookings, request: Request, tenant: Tenant, deadline: float):
        self.request = request
        self.waited_seconds = 0.0  # for quota and room, once it has both
        self.held_seconds = 0.0  # the same once it is closed, however it ended, slices included
        self.sliced_usage: Usage | None = None  # what vLLM has computed of it in slices
        self.paused_seconds = 0.0
        self.on_pause: Callable[[], None] | None = None  # the core wants its room back
        self._first_causes: dict[str, float] | None = None  # of its wait before any pause
        self._first_cached_tokens = 0
        self._bookings = bookings
        self._core, self._accounts = bookings.core, bookings.accounts
        self._tenant = tenant
        self._deadline = deadline
        self._began_at = monotonic()
        self._held_since: float | None = self._began_at
        self._grant: Grant | None = None
        self._submitted = self._has_room = False
        self._decision: Start | Slice | Refuse | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def take_quota(self, size: Size) -> None:
        """`size` has what the count has shown, and the core adds its forecasts."""
        request, most = self.request, self.request.num_sequences
        for holder in self._tenant.holders:
            most = min(most, holder.max_concurrent or most)
        size.output_tokens = self._bookings.admission.forecast_output_tokens(request)
        if self._tenant.cached_token_weight < 1:
            size.cached_tokens = self._bookings.admission.forecast_cached_tokens(request)
        ask = Ask(
            size,
            request.member,
            # A list of prompts beyond the limit runs by itself.
            num_sequences=max(request.n, most),
            max_wait_seconds=0 if request.shadow else max(self._deadline - self._began_at, 0),
            held_seconds=request.held_seconds,
            may_be_too_large=len(request.prompts) == 1,
        )
        self._grant = await self._accounts.reserve(self._tenant, ask)

    async def next_step(self) -> Start | Slice:
        """Waits for room the first time, and again after `requeue`."""
        if not self._submitted:
            now = monotonic()
            self.request.max_wait_seconds = max(self._deadline - now, 0)
            self._core.submit(self.request, now)
            self._submitted = True
            self._bookings.listeners[self.request] = self._decided
            self._bookings.poll(now)
        if self._decision is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        decision, self._decision = self._decision, None
        assert decision is not None
        if isinstance(decision, Refuse):
            raise decision.refusal
        now = monotonic()
        if self._has_room:  # since its first slice
            self._stop_waiting(now, Limit.PREFILL)
        elif self.request.num_pauses:
            self._stop_waiting(now)
            self._has_room = True
        else:
            self._stop_waiting(now)
            self.waited_seconds, self._has_room = now - self._began_at, True
            if self._grant is not None and not self.request.shadow:
                await self._accounts.check(self._tenant, self._grant)
        if isinstance(decision, Slice):
            self._held_since = now
        elif not self.request.num_earlier_tokens:
            self._first_cached_tokens = decision.num_cached_tokens
        return decision

    def sliced(self, usage: Usage | None) -> None:
        if usage is not None:  # each slice holds the ones before it
            cached_tokens = (self.sliced_usage or usage).cached_tokens
            self.sliced_usage = Usage(usage.prompt_tokens, 0, cached_tokens)
        now = monotonic()
        self._core.sliced(self.request, now, usage)
        self._bookings.poll(now)

    def advance(self, num_output_tokens: int) -> None:
        """Report a stream's progress, from its first token on."""
        request = self.request
        if self._submitted and not request.num_output_tokens:
            now = monotonic()
            self._core.first_output(request, now)
            self._bookings.poll(now)
        request.num_output_tokens = max(1, num_output_tokens - request.num_earlier_tokens)

    def doubt(self, pool: str) -> bool:
        """It has room on a replica that is set aside. Gives whether another process gave that."""
        if shared := self._bookings.shared:
            shared.doubt(pool)
        return shared is not None and shared.is_following

    def keep_to(self, pools: frozenset[str] | None) -> None:
        """The only engines in which it may be given room from now on. None is for any."""
        self.request.pools = pools

    def requeue(self, *, busy: bool) -> None:
        now, self._has_room, self.sliced_usage = monotonic(), False, None
        self._stop_waiting(now)
        self._held_since = now
        self._core.requeue(self.request, now, busy=busy)
        self._bookings.poll(now)

    def pause(self, answer: bytes) -> None:
        """Gives up its room, and waits to go on from these token ids. Overload cannot refuse it."""
        now, self._has_room, self.sliced_usage = monotonic(), False, None
        self._stop_waiting(now)
        if self._first_causes is None:
            self._first_causes = dict(self.request.held_seconds)
        self._held_since = now
        self._core.paused(self.request, now, answer)
        self._bookings.poll(now)

    def release(self, usage: Usage | None, *, is_computed: bool = False) -> Usage | None:
        """Gives up its place or its room, and gives what it has used. `settle` must follow.

        `usage` is that of a completed answer. `is_computed` says that its prompt certainly was.
        """
        now, request, used = monotonic(), self.request, NOTHING
        self._stop_waiting(now, Limit.PREFILL if self._has_room else None)
        if self._submitted:
            self._submitted, self.on_pause = False, None
            del self._bookings.listeners[request]
            used = self._core.finish(request, now, usage)
            self._bookings.poll(now)
        if self._first_causes is not None:
            request.held_seconds = self._first_causes
        if request.num_earlier_tokens:
            return self._continued(usage)
        if used.prompt_tokens:
            return used
        return Usage(request.num_prompt_tokens, 0, None, True) if is_computed else self.sliced_usage

    def settle(self, usage: Usage | None) -> None:
        request = self.request
        self._accounts.settle(self._tenant, request.member, request.model, self._grant, usage)

    def _continued(self, usage: Usage | None) -> Usage:
        """As if it had never stopped. vLLM tells a hit only at the end, so the first is ours."""
        request, cached_tokens = self.request, self._first_cached_tokens
        if usage is None:
            output_tokens = request.num_earlier_tokens + request.num_output_tokens
            return Usage(request.num_asked_tokens, output_tokens, cached_tokens, is_estimate=True)
        is_estimate = usage.is_estimate or cached_tokens > 0
        return Usage(usage.prompt_tokens, usage.output_tokens, cached_tokens, is_estimate)

    def _stop_waiting(self, now: float, cause: Limit | None = None) -> None:
        if self._held_since is not None and self._first_causes is not None:
            self.paused_seconds, self._held_since = (
                self.paused_seconds + now - self._held_since,
                None,
            )
        elif self._held_since is not None:
            seconds, self._held_since, causes = (
                now - self._held_since,
                None,
                self.request.held_seconds,
            )
            self.held_seconds += seconds
            if cause is not None:
                causes[cause] = causes.get(cause, 0.0) + seconds

    def _decided(self, decision: Decision) -> None:
        if isinstance(decision, Pause):
            if self.on_pause is not None:
                self.on_pause()
            return
        self._decision = decision
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
