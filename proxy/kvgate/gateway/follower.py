"""Follows one answer across its replicas: when it may stop, and what it goes on from.

`api/answer.py` explains points, and `fleet/resuming.py` rehearsals.
"""

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from functools import partial

from msgspec import Raw

from kvgate.admission import Start
from kvgate.api import Api, Json, StreamReader
from kvgate.api.answer import Answer, Diverged, Earlier, Point
from kvgate.api.continuation import as_stream, going_on, joined_ids
from kvgate.api.joint import TAIL_TOKENS, Opening, holds_nothing_back, num_markers
from kvgate.api.plain import plain_reply
from kvgate.fleet.booking import Booking
from kvgate.fleet.replicas import Pool
from kvgate.fleet.resuming import LACKS_FLAG, Resuming
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.failures import Cause
from kvgate.gateway.identity import key_for
from kvgate.gateway.job import Job
from kvgate.outcome import Refusal
from kvgate.upstream import RANK_HEADER, UpstreamError

_REHEARSAL_TOKENS = 4
_REHEARSAL_POINTS = 4  # of one phase in a row, so that the first is known to have more after it
_CONTEXT_TOKENS = 4  # before a joint, since a token's text depends on whether it is the first


class Follower:
    def __init__(
        self, exchange: Exchange, job: Job, booking: Booking, start: Start, pool: Pool
    ) -> None:
        demand = job.demand
        self.answer = Answer(is_shown=demand.stream, shows_ids=demand.wants_ids)
        self.reader = StreamReader(demand, start.max_cached_tokens, self.answer)
        self.wish: Cause | None = None  # why it is to stop at its next point
        self.is_continuing = False
        self.unsent: list[bytes] = []  # its first events, until the client's stream is open
        self._exchange, self._job, self._booking, self._pool = exchange, job, booking, pool
        self._first_cached_tokens = start.num_cached_tokens
        self._expected_hit_tokens = 0
        self._has_tools = "tools" in demand.body
        self._rehearsed_phase: Hashable = None
        self._next_rehearsal_tokens = 0

    @property
    def _resuming(self) -> Resuming:
        return self._pool.resuming

    def wish_to_stop(self, cause: Cause) -> None:
        self.wish = cause

    def note_progress(self) -> bool:
        """Call after each event. Gives whether it may be time to stop."""
        tip = self.answer.tip
        can_stop = tip is not None and (tip.phase == self._rehearsed_phase or self._is_ready(tip))
        self._booking.request.can_pause = can_stop
        return can_stop and self.wish is not None and tip is not None and self._is_at(tip)

    async def can_stop_here(self) -> bool:
        """The stream must stand still meanwhile."""
        answer, tip = self.answer, self.answer.tip
        if tip is None or not self.note_progress():
            return False
        try:
            if not await self._is_clean(tip):
                return False
            self._exchange.hold(self._job.num_bytes + answer.num_bytes)
        except (UpstreamError, Refusal):  # it stays, for lack of a check or of memory
            self.wish = None
            return False
        answer.checked = tip
        return True

    async def changes(self, start: Start, pool: Pool) -> Json:
        """To the client's body, for the next call. Raises `UpstreamError`."""
        answer, demand = self.answer, self._job.demand
        self._pool, self._rehearsed_phase, self.wish = pool, None, None
        self._next_rehearsal_tokens, self.is_continuing = 0, bool(answer.prompt_ids)
        if not self.is_continuing:
            return as_stream(demand)
        limit = await self._max_tokens()
        point = await self._last_point(limit)
        counts = point.num_tokens, await self._num_reasoning_tokens(point)
        answer.go_back(point, Earlier(*counts, self._first_cached_tokens, pool.spec.block_size))
        self.reader.go_on()
        self._expected_hit_tokens = start.num_cached_tokens
        return going_on(demand, self._ids_to(point), point.num_tokens, limit - point.num_tokens)

    async def check_joint(self, opening: Opening) -> None:
        """Raises `Diverged` or `UpstreamError`."""
        answer, point = self.answer, self.answer.checked
        if opening.prompt_ids != self._ids_to(point):
            self._resuming.give_up(LACKS_FLAG)
            raise Diverged
        computed = answer.num_prompt_tokens + point.num_tokens - self._expected_hit_tokens
        self._exchange.record.recomputed_tokens += max(0, computed)
        if point.kind and opening.part:
            answer.bridge(opening.gap_after(point, await self._raw_after(point, opening.ids)))

    def finish(self) -> None:
        if (found_tokens := self.answer.found_tokens) is not None:
            record = self._exchange.record
            more = self._expected_hit_tokens - found_tokens
            record.recomputed_tokens = max(0, record.recomputed_tokens + more)

    def plain_reply(self, ending: bytes) -> bytes:
        demand = self._job.demand
        sample = self._resuming.samples[demand.api]
        return plain_reply(self.answer, ending, sample, shows_ids=demand.wants_ids)

    def _is_at(self, point: Point) -> bool:
        """And not at its limit, where its ending may be a separate event."""
        return len(self.answer.ids) == point.num_tokens < self._job.limit.max_tokens

    def _ids_to(self, point: Point) -> bytes:
        return joined_ids(self.answer.prompt_ids, self.answer.ids[: point.num_tokens])

    def _key(self, point: Point) -> Hashable:
        return self._job.demand.api, self._has_tools, point.phase

    def _is_ready(self, tip: Point) -> bool:
        """Whether this phase has been rehearsed here. If not, it may start that."""
        if not (tip.kind and self._resuming.is_able):
            return False
        if self._key(tip) in self._resuming.rehearsed:
            self._rehearsed_phase = tip.phase
            return True
        if tip.num_tokens >= self._next_rehearsal_tokens:
            alike = [each for each in self.answer.points if each.phase == tip.phase]
            if len(alike) >= _REHEARSAL_POINTS:
                # Ever more seldom, so that a replica that does not answer gets few.
                self._next_rehearsal_tokens = 2 * tip.num_tokens
                self._rehearse(alike[-_REHEARSAL_POINTS], is_telling=True)
        return False

    async def _last_point(self, limit: int) -> Point:
        """The latest that this replica can go on from. At worst that is the answer's start."""
        answer, tried = self.answer, set[Hashable]()
        later = (p for p in answer.points if p.num_tokens > answer.checked.num_tokens)
        points = [each for each in (answer.checked, *later) if each.num_tokens < limit]
        for point in reversed(points):
            if not point.kind or (point is not answer.checked and not await self._is_clean(point)):
                continue
            key = self._key(point)
            if key not in self._resuming.rehearsed | tried:
                tried.add(key)
                first = next(each for each in points if each.phase == point.phase)
                await asyncio.wait([self._rehearse(first, is_telling=first is not point)])
            if key in self._resuming.rehearsed:
                return point
        return Point()

    async def _is_clean(self, point: Point) -> bool:
        tail = self.answer.ids[max(0, point.num_tokens - TAIL_TOKENS) : point.num_tokens]
        return holds_nothing_back(self.answer, point, await self._resuming.raw_text(tail))

    async def _raw_after(self, point: Point, ids: list[int]) -> str:
        context = self.answer.ids[max(0, point.num_tokens - _CONTEXT_TOKENS) : point.num_tokens]
        texts = map(self._resuming.raw_text, (context, [*context, *ids]))
        before, whole = await asyncio.gather(*texts)
        return whole[len(before) :]

    async def _num_reasoning_tokens(self, point: Point) -> int:
        """vLLM counts them only at an answer's end. A marker may share an event with some."""
        num_tokens = point.num_reasoning_tokens
        edges = {self.answer.first_reasoning, point.last_reasoning} if num_tokens else ()
        for edge in edges:
            if edge and edge.end - edge.begin > 1:
                ids = self.answer.ids[edge.begin : edge.end]
                raw = await asyncio.gather(*(self._resuming.raw_text([each]) for each in ids))
                num_tokens -= num_markers(edge, raw)
        return num_tokens

    async def _max_tokens(self) -> int:
        """Of the whole answer. vLLM would apply its own limits to each part anew."""
        job, replica = self._job, self._pool.replica
        room = job.target.window - self.answer.num_prompt_tokens
        is_ours = job.limit.lowered or job.demand.api is Api.COMPLETIONS
        asked = job.limit.max_tokens if is_ours else job.demand.max_tokens
        limit, default = min(asked or room, room), await replica.default_max_tokens()
        if default is None or default >= limit:
            return limit
        if asked is None:
            return default
        return await replica.client.default_max_tokens(job.target.model, limit) or limit

    def _rehearse(self, point: Point, *, is_telling: bool) -> asyncio.Future[None]:
        """It `is_telling` if the real answer went on with the same kind of text."""
        return self._resuming.rehearse(self._key(point), partial(self._try, point, is_telling))

    def _try(self, point: Point, is_telling: bool) -> "asyncio.Future[bool | None]":
        exchange, job, pool, ids = self._exchange, self._job, self._pool, self._ids_to(point)
        changes = going_on(job.demand, ids, point.num_tokens, _REHEARSAL_TOKENS)
        changes |= {"request_id": f"{exchange.id}-rehearsal", "priority": 0}
        body = Raw(b"".join(job.body_for(pool.replica, exchange, changes)))
        rank = pool.replica.pin(pool.engine)
        post = partial(
            pool.replica.client.post,
            *(job.demand.api, body),
            key=key_for(exchange, pool.replica),
            headers={} if rank is None else {RANK_HEADER: str(rank)},
            seconds=exchange.config.settings.timeouts.stall_seconds,
        )

        async def attempt() -> bool | None:
            with suppress(UpstreamError):
                status, events = await post()
                (opening := Opening()).feed(events)
                if status == 200 and not opening.has_failed:
                    has_joined = opening.prompt_ids == ids and opening.part is point.kind
                    return has_joined or (False if is_telling else None)
            return None

        return asyncio.ensure_future(attempt())
