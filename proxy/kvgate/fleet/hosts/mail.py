"""Carries letters between proxies through the store, so that they need not reach each other.

Each proxy has a list as its inbox. Lists need no rights beyond those for kvgate's other keys, as
channels would. A letter may be lost, and is never sent twice; its reader sees the gap in the
numbers. Each is signed with the deployment's secret.
"""

import asyncio
import hmac
import logging
from collections.abc import Callable

import msgspec
from redis.asyncio import Redis

from kvgate.fleet.sharing.messages import VERSION, Event, Verdict
from kvgate.timeouts import awake_timeout

log = logging.getLogger(__name__)

CALL_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_KEEP_MS = 10_000  # an inbox that nobody reads
_MAX_LETTERS = 256  # for one read
_SIGNATURE_BYTES = 16


class Join(msgspec.Struct, tag=True, array_like=True):
    """Asks the decider for a session."""


class Welcome(msgspec.Struct, tag=True, array_like=True):
    """Opens a session, and then shows that its decider is alive."""


class Goodbye(msgspec.Struct, tag=True, array_like=True):
    """Ends a session sooner than a silence would."""


class News(msgspec.Struct, tag=True, array_like=True):
    """For the status pages of all the other hosts. The decider passes it on."""

    host: str
    content: bytes


Message = Event | Verdict | Join | Welcome | Goodbye | News


class Letter(msgspec.Struct, array_like=True):
    sender: str
    session: str
    number: int  # in its session and direction
    messages: list[Message]


_DECODER = msgspec.msgpack.Decoder(Letter)


class Mail:
    def __init__(self, redis: Redis, prefix: str, own: str, secret: Callable[[], str]) -> None:
        self._redis, self._prefix, self._own, self._secret = redis, prefix, own, secret
        self._unsent: list[tuple[str, Letter]] = []
        self._open: dict[str, Letter] = {}  # by session: those that can still take more
        self._wake = asyncio.Event()

    def add(self, to: str, session: str, message: Message, number: Callable[[], int]) -> None:
        """What is added while a call is under way goes together in the next."""
        if (letter := self._open.get(session)) is None:
            letter = self._open[session] = Letter(self._own, session, number(), [])
            self._unsent.append((to, letter))
            self._wake.set()
        letter.messages.append(message)

    async def send(self) -> None:
        while True:
            await self._wake.wait()
            await self.flush()

    async def flush(self) -> None:
        self._wake.clear()
        letters, self._unsent, self._open = self._unsent, [], {}
        pipeline = self._redis.pipeline(transaction=False)
        for to, letter in letters:
            try:
                data = msgspec.msgpack.encode(letter)
            except (ValueError, OverflowError) as error:
                log.error("A message to another proxy cannot be written: %s", error)
                continue
            pipeline.rpush(self._inbox(to), self._signature(to, data) + data)
            pipeline.pexpire(self._inbox(to), _KEEP_MS)
        try:
            async with awake_timeout(CALL_SECONDS):
                await pipeline.execute()
        except Exception:  # whatever answers at that address. The election says that it is down
            await asyncio.sleep(_RETRY_SECONDS)

    async def receive(self, deliver: Callable[[list[Letter]], None]) -> None:
        inbox = self._inbox(self._own)
        while True:
            pipeline = self._redis.pipeline(transaction=False)
            pipeline.blpop([inbox], CALL_SECONDS)
            pipeline.lpop(inbox, _MAX_LETTERS)
            try:
                async with awake_timeout(2 * CALL_SECONDS):
                    first, rest = await pipeline.execute()
            except Exception:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if letters := [*filter(None, map(self._read, [*(first or ())[1:], *(rest or ())]))]:
                deliver(letters)

    def _read(self, signed: bytes) -> Letter | None:
        signature, data = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(self._own, data)):
            log.warning("A message in the store is not signed by a proxy of this deployment.")
            return None
        try:
            return _DECODER.decode(data)
        except ValueError as error:
            log.error("A message from another proxy cannot be read: %s", error)
            return None

    def _signature(self, to: str, data: bytes) -> bytes:
        key = f"mail {VERSION} {to} {self._secret()}".encode()
        return hmac.digest(key, data, "sha256")[:_SIGNATURE_BYTES]

    def _inbox(self, proxy: str) -> str:
        return f"{self._prefix}:inbox:{proxy}"
