"""How many chunks one proxy carries, and what it does when requests outrun its CPU.

The clients are bare protocols, which cost less than the proxy that they load.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from statistics import quantiles

from kvgate_loadtest.bench.upstream import SENT_AT
from kvgate_loadtest.processes import HOST, until
from kvgate_loadtest.strain.stage import Stage, head

NUM_STREAMS = 2000
_MEASURE_SECONDS = 5.0
_FLOOD_SECONDS = 15.0
_TICK_SECONDS = 0.01
_MAX_CONNECTIONS = 12_000
_NUM_BODIES = 3000


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_data: Callable[["_Connection", bytes], None]) -> None:
        self._on_data = on_data

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._on_data(self, data)


async def _connect(stage: Stage, on_data: Callable[[_Connection, bytes], None]) -> _Connection:
    loop, port = asyncio.get_running_loop(), stage.proxy.port
    return (await loop.create_connection(lambda: _Connection(on_data), HOST, port))[1]


async def carry_streams(stage: Stage) -> list[str]:
    """Each stream is offered 10 to 50 tokens a second."""
    flowing: set[_Connection] = set()
    reads: list[bytes] = []
    lags: list[float] = []

    def on_data(connection: _Connection, data: bytes) -> None:
        flowing.add(connection)
        reads.append(data)
        if not len(reads) % 100 and (sent_at := SENT_AT.search(data)):
            lags.append(time.monotonic() - float(sent_at[1]))

    async def all_flow() -> bool:
        return len(flowing) == NUM_STREAMS

    stage.mock.step_seconds = 0.1
    for _ in range(NUM_STREAMS):
        body = stage.chats.unseen(20, num_output_tokens=10_000).body
        (await _connect(stage, on_data)).transport.write(head("costly", len(body)) + body)
    await until(all_flow, 60, "the streams to start")
    rows = [
        "| Offered a second | Carried | In each read | Proxy's CPU | Lag p95 |",
        "|---" * 5 + "|",
    ]
    for rate in (10, 20, 30, 40, 50):
        stage.mock.step_seconds = 1 / rate
        await asyncio.sleep(1)
        reads.clear()
        lags.clear()
        began, cpu_before = time.monotonic(), stage.proxy.child.cpu_seconds()
        await asyncio.sleep(_MEASURE_SECONDS)
        seconds, cpu = time.monotonic() - began, stage.proxy.child.cpu_seconds() - cpu_before
        num_chunks = sum(data.count(b"data:") for data in reads)
        rates = f"{NUM_STREAMS * rate:,} | {num_chunks / seconds:,.0f}"
        load = f"{num_chunks / len(reads):.2f} | {cpu / seconds:.0%}"
        rows.append(f"| {rates} | {load} | {1000 * quantiles(lags, n=20)[-1]:.0f} ms |")
    for connection in flowing:
        connection.transport.abort()
    return rows


class _Flood:
    """One tenant's requests, each on a free connection or else a new one."""

    def __init__(self, stage: Stage, tenant: str, bodies: list[bytes], *, reuses: bool) -> None:
        self.ends: list[tuple[str, float]] = []  # each status, and the time to it
        self.num_open = 0
        self._stage, self._reuses = stage, reuses
        self._requests = [head(tenant, len(body)) + body for body in bodies]
        self._num_sent = 0
        self._sent_at: dict[_Connection, float] = {}
        self._free: list[_Connection] = []
        self._connecting: set[asyncio.Task[None]] = set()

    async def at_rate(self, per_second: float, seconds: float) -> None:
        began, first = time.monotonic(), self._num_sent
        while (elapsed := time.monotonic() - began) < seconds:
            while (
                self._num_sent - first < per_second * elapsed and self.num_open < _MAX_CONNECTIONS
            ):
                self.send()
            await asyncio.sleep(_TICK_SECONDS)

    def send(self) -> None:
        self._num_sent += 1
        self.num_open += 1
        request = self._requests[self._num_sent % len(self._requests)]
        while self._free:
            if not (connection := self._free.pop()).transport.is_closing():
                self._sent_at[connection] = time.monotonic()
                connection.transport.write(request)
                return
        self._connecting.add(task := asyncio.create_task(self._open(request, time.monotonic())))
        task.add_done_callback(self._connecting.discard)

    async def _open(self, request: bytes, now: float) -> None:
        connection = await _connect(self._stage, self._on_data)
        self._sent_at[connection] = now
        connection.transport.write(request)

    def _on_data(self, connection: _Connection, data: bytes) -> None:
        if (sent_at := self._sent_at.pop(connection, None)) is not None:
            status = data[9:12].decode() + " for CPU" * (b"short of CPU" in data)
            self.ends.append((status, time.monotonic() - sent_at))
        if data.endswith((b"0\r\n\r\n", b"}}")):
            self.num_open -= 1
            if self._reuses:
                self._free.append(connection)
            else:
                connection.transport.close()


async def outrun_cpu(stage: Stage, tenant: str) -> list[str]:
    """Floods as `tenant`, beside 20 interactive requests a second on new connections."""
    bodies = [stage.chats.unseen(4000).body for _ in range(_NUM_BODIES // 10)]
    flood, child = _Flood(stage, tenant, bodies, reuses=True), stage.proxy.child
    chats = _Flood(stage, "chat", bodies, reuses=False)
    for _ in range(2):  # the first round warms up
        cpu_before, flood.ends = child.cpu_seconds(), []
        while len(flood.ends) < _NUM_BODIES:
            while flood.num_open < 32:
                flood.send()
            await asyncio.sleep(0.001)
    capacity = len(flood.ends) / (child.cpu_seconds() - cpu_before)
    flood.ends = []
    await asyncio.gather(
        flood.at_rate(2 * capacity, _FLOOD_SECONDS), chats.at_rate(20, _FLOOD_SECONDS)
    )

    async def have_ended() -> bool:
        return not (flood.num_open or chats.num_open)

    await until(have_ended, 60, "the last replies")
    offered = f"{len(flood.ends) / _FLOOD_SECONDS / capacity:.1f}x {capacity:,.0f} a second"
    return [f"| `{tenant}` at {offered} | {_describe(flood.ends)} | {_describe(chats.ends)} |"]


def _describe(ends: list[tuple[str, float]]) -> str:
    statuses = sorted(Counter(status for status, _ in ends).items())
    counts = ", ".join(f"{count:,} x {status}" for status, count in statuses)
    return f"{counts}; slowest {max(seconds for _, seconds in ends):.1f} s"
