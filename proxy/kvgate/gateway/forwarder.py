"""Sends a request to a replica, and to another if that one fails before answering."""

from collections.abc import Iterable

from aiohttp import web

from kvgate.admission import Slice
from kvgate.api import StreamReader
from kvgate.fleet.booking import Booking
from kvgate.fleet.catalog import pools_of
from kvgate.fleet.replicas import Fleet
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.incoming import forwarded_headers
from kvgate.gateway.prepare import Job
from kvgate.gateway.relay import Bounce, Busy, Relay
from kvgate.gateway.replies import Replies
from kvgate.gateway.slices import send_slice
from kvgate.upstream import RANK_HEADER, Replica

# A request that crashes its replica must not go on to crash them all.
_MAX_FAILURES = 3


class Forwarder:
    def __init__(self, fleet: Fleet, replies: Replies) -> None:
        self._fleet = fleet
        self._replies = replies

    async def when_admitted(
        self, exchange: Exchange, job: Job, booking: Booking
    ) -> web.StreamResponse:
        failed: list[Replica] = []
        while True:
            step = await booking.next_step()
            exchange.record.queue_ms = round(booking.waited_seconds * 1000, 1)
            pool = self._fleet.pools.get(step.pool)
            if pool is None:  # removed since the decision
                booking.requeue(busy=False)
                continue
            replica, headers = pool.replica, forwarded_headers(exchange)
            if (rank := replica.pin(pool.engine)) is not None:
                headers[RANK_HEADER] = str(rank)
            exchange.record.engine = pool.engine.rank
            if isinstance(step, Slice):
                body = job.slice_for(replica, exchange.record.request_id, step.num_tokens)
                booking.sliced(await send_slice(exchange, replica, body, headers))
                continue
            body = job.body_for(replica, exchange.record.request_id)
            relay = Relay(exchange, self._replies, replica, pool.engine)
            try:
                return await relay.run(
                    body, headers, StreamReader(job.demand, step.max_cached_tokens)
                )
            except Busy:
                booking.requeue(busy=True)
            except Bounce as bounce:
                failed.append(replica)
                target = self._fleet.catalog.targets.get(job.target.name, job.target)
                job.request.pools = pools_of(_next_tries(target.replicas, failed, bounce))
                booking.requeue(busy=False)

    async def at_once(
        self,
        exchange: Exchange,
        replicas: list[Replica],
        body: bytes,
        headers: dict[str, str],
        reader: StreamReader,
    ) -> web.StreamResponse:
        """Past the queue, to the least busy of `replicas`."""
        failed: list[Replica] = []
        choices = replicas
        while True:
            replica = least_busy(choices)
            relay = Relay(exchange, self._replies, replica, replica.engines[0])
            try:
                return await relay.run(body, headers, reader)
            except Bounce as bounce:
                failed.append(replica)
                choices = _next_tries(replicas, failed, bounce)


def least_busy(replicas: Iterable[Replica]) -> Replica:
    return min(replicas, key=lambda replica: (not replica.up, replica.num_calls))


def _next_tries(replicas: list[Replica], failed: list[Replica], bounce: Bounce) -> list[Replica]:
    """The replicas that are worth another try. Raises `bounce` if there are none."""
    choices = [replica for replica in replicas if replica.up and replica not in failed]
    if not choices and bounce.maybe_stale and len(failed) == 1:
        choices = [replica for replica in failed if replica.up]
    if not choices or len(failed) >= _MAX_FAILURES:
        raise bounce
    return choices
