"""One admitted request's calls to replicas, from its first start to its answer's end."""

import asyncio
from functools import partial

from aiohttp import web

from kvgate.admission import Slice, Start
from kvgate.api import StreamReader
from kvgate.api.answer import Diverged
from kvgate.api.continuation import Mobility, mobility_of
from kvgate.fleet.booking import Booking
from kvgate.fleet.catalog import pools_of
from kvgate.fleet.replicas import Fleet, Pool
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.failures import Bounce, Busy, Cause, Leave, LimitTooHigh, Tries
from kvgate.gateway.follower import Follower
from kvgate.gateway.incoming import forwarded_headers
from kvgate.gateway.job import Job
from kvgate.gateway.relay import Relay
from kvgate.gateway.replies import Replies
from kvgate.gateway.slices import send_slice
from kvgate.outcome import Outcome, Refusal
from kvgate.upstream import RANK_HEADER, Replica, UpstreamError

# A continuation that has to repeat a few sampled tokens does so within a few tries. Each stops at
# its first wrong token, and finds its prompt in the cache.
MAX_DIVERGENCES = 8
_DISAGREEMENT_SECONDS = 0.25  # between two tries of a replica that only the decider takes for up
_LOST = "vLLM failed in the middle of the answer, and it could not be continued. Retry the request."


class Journey:
    def __init__(
        self, fleet: Fleet, replies: Replies, exchange: Exchange, job: Job, booking: Booking
    ) -> None:
        self._fleet, self._replies = fleet, replies
        self._exchange, self._job, self._booking = exchange, job, booking
        self._tries = Tries()
        self._first_pools = job.request.pools
        self._mobility: Mobility | None = None  # looked into only where a replica can resume
        self._follower: Follower | None = None
        self._num_divergences = 0

    @property
    def _has_tokens(self) -> bool:
        """Whether there is an answer to go on from."""
        return self._follower is not None and self._follower.answer.can_go_on

    @property
    def _answer_ids(self) -> bytes:
        return self._follower.answer.ids.tobytes() if self._follower and self._has_tokens else b""

    async def run(self) -> web.StreamResponse:
        exchange, job, booking = self._exchange, self._job, self._booking
        while True:
            step = await booking.next_step()
            waited_seconds = exchange.caller.waited_seconds + booking.waited_seconds
            exchange.record.queue_ms = round(waited_seconds * 1000, 1)
            pool = self._fleet.pools.get(step.pool)
            if pool is None or not pool.replica.takes_requests:  # since the room was given
                await self._avoid(step.pool)
                continue
            replica, headers = pool.replica, forwarded_headers(exchange)
            if (rank := replica.pin(pool.engine)) is not None:
                headers[RANK_HEADER] = str(rank)
            exchange.record.engine = pool.engine.rank
            if isinstance(step, Slice):
                body = job.slice_for(exchange.id, step.num_tokens, self._answer_ids)
                exchange.record.slices += 1
                booking.sliced(await send_slice(exchange, replica, pool.engine, body, headers))
                continue
            try:
                return await self._send(pool, step, headers)
            except Busy:
                booking.requeue(busy=True)
            except Leave as leave:
                exchange.record.pauses += leave.cause is Cause.ROOM
                exchange.record.moves += leave.cause is Cause.DRAIN
                self._pause()
            except Diverged:
                self._num_divergences += 1
                if self._num_divergences > MAX_DIVERGENCES:
                    raise Refusal(Outcome.UPSTREAM_ERROR, _LOST) from None
                self._pause()
            except UpstreamError:
                await self._failed(pool, Bounce(Outcome.UPSTREAM_ERROR, _LOST))
            except Bounce as bounce:
                await self._failed(pool, bounce)

    async def _send(self, pool: Pool, start: Start, headers: dict[str, str]) -> web.StreamResponse:
        exchange, job = self._exchange, self._job
        headers |= job.headers_for(pool.replica, exchange)
        if self._has_tokens and not pool.resuming.is_able and exchange.has_begun:
            raise Busy if pool.resuming.may_be_able else Diverged  # or it has lost its flag
        if not (self._has_tokens and pool.resuming.is_able):
            self._begin(pool, start)
            if job.supplies_limit and (default := await pool.replica.default_max_tokens()):
                job.limit.max_tokens = min(job.limit.max_tokens, default)
        follower = self._follower
        changes = await follower.changes(start, pool) if follower else None
        while True:
            if not pool.replica.takes_requests:
                raise Busy
            exchange.record.lowered_max_tokens = job.lowered_max_tokens
            relay = Relay(exchange, self._replies, pool.replica, pool.engine)
            relay.may_lift_limit, relay.follower = job.may_lift_limit, follower
            relay.on_open = self._opened
            relay.may_leave = self._may_leave
            reader = (
                follower.reader if follower else StreamReader(job.demand, start.max_cached_tokens)
            )
            try:
                return await relay.run(
                    job.body_for(pool.replica, exchange, changes), headers, reader
                )
            except LimitTooHigh:
                job.lift_limit()

    async def _avoid(self, pool: str) -> None:
        """A decider in another process may not know yet what this one has found."""
        if self._booking.doubt(pool):
            choices = self._able() if self._has_tokens else self._replicas()
            allowed = pools_of(each for each in choices if each.takes_requests)
            if allowed := allowed & (self._first_pools or allowed):
                self._booking.keep_to(allowed)
            else:
                await asyncio.sleep(_DISAGREEMENT_SECONDS)
        self._booking.requeue(busy=False)

    def _begin(self, pool: Pool, start: Start) -> None:
        """The answer starts from its first token."""
        exchange, job, booking = self._exchange, self._job, self._booking
        exchange.max_cached_tokens, exchange.output = start.max_cached_tokens, None
        self._follower = None
        if pool.resuming.is_able and job.tenant.resume:
            self._mobility = self._mobility or mobility_of(job.demand, job.request.num_sequences)
            if self._mobility is Mobility.CONTINUES:
                self._follower = Follower(exchange, job, booking, start, pool)
                booking.on_pause = partial(self._follower.wish_to_stop, Cause.ROOM)

    def _opened(self) -> None:
        follower, memory = self._follower, self._exchange.memory
        self._job.drop_body(self._exchange, keeps_options=follower is not None)
        if follower is not None and memory is not None:  # vLLM has sent the prompt's ids already
            memory.resize(memory.num_bytes + follower.answer.num_bytes)

    def _may_leave(self) -> bool:
        """A stream that has shown nothing yet loses nothing, whatever it asks for."""
        job = self._job
        is_movable = job.demand.stream or self._mobility not in (None, Mobility.FIXED)
        others = self._able() if self._follower else self._replicas()
        return job.tenant.resume and is_movable and any(each.takes_requests for each in others)

    async def _failed(self, pool: Pool, bounce: Bounce) -> None:
        if self._has_tokens or (bounce.was_dropped and self._mobility is Mobility.RESTARTS):
            await pool.replica.examine(pool.engine)
            self._tries.cut(pool.replica, bounce)
            self._exchange.record.moves += 1
            self._pause()
        else:
            self._booking.keep_to(
                pools_of(self._tries.next(pool.replica, bounce, self._replicas()))
            )
            self._booking.requeue(busy=False)

    def _pause(self) -> None:
        booking = self._booking
        if not self._has_tokens:
            booking.pause(b"")
            return
        able, replicas = self._able(), self._replicas()
        # A plain answer can start again on any replica, if it must.
        is_bound = self._exchange.has_begun or any(each.takes_requests for each in able)
        if is_bound and not able:
            raise Refusal(Outcome.UPSTREAM_ERROR, _LOST)
        booking.keep_to(pools_of(able) if is_bound and able != replicas else self._first_pools)
        booking.pause(self._answer_ids)

    def _replicas(self) -> list[Replica]:
        return self._fleet.catalog.replicas_of(self._job.target)

    def _able(self) -> list[Replica]:
        """Those that could continue an answer when they were last up, or are being probed."""
        resuming = self._fleet.resuming
        return [
            each for each in self._replicas() if each in resuming and resuming[each].may_be_able
        ]
