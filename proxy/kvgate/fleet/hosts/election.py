"""Which of the proxies on one store decides, and the sessions between it and the others.

The holder of the store's lease decides. The lease need not be exact: two deciders for a moment are
only as good as two proxies that know nothing of each other. So nothing here waits for agreement.
A session ends at a gap in its letters or at a silence, and its follower decides for itself until it
has a new one.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import count
from time import monotonic
from typing import Any

from kvgate.fleet.booking import Bookings
from kvgate.fleet.guest import Guest
from kvgate.fleet.hosts.mail import (
    CALL_SECONDS,
    Goodbye,
    Join,
    Letter,
    Mail,
    Message,
    News,
    Welcome,
)
from kvgate.fleet.replicas import Fleet
from kvgate.fleet.sharing.core import SharedCore
from kvgate.fleet.sharing.messages import VERSION, Event, Verdict
from kvgate.settings import StoreSettings
from kvgate.tenancy.store import KEY_VERSION, connect
from kvgate.timeouts import awake_timeout

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.1  # as often as the core looks at answers' progress
RENEW_SECONDS = 0.25
SILENCE_SECONDS = 1.0
# Longer than a silence, so that followers have left a lost decider before another is chosen.
LEASE_SECONDS = 1.5


@dataclass(eq=False, slots=True)
class _Session:
    name: str
    peer: str
    heard_at: float
    num_read: int = 0
    numbers: Iterator[int] = field(default_factory=count)
    guest: Guest | None = None  # on the decider's side


class Election:
    def __init__(
        self, settings: StoreSettings, core: SharedCore, bookings: Bookings, fleet: Fleet
    ) -> None:
        self.is_candidate = True  # until it shuts down
        self.on_news: Callable[[News], None] = lambda _: None
        self.own = secrets.token_hex(8)
        self._core, self._bookings, self._fleet = core, bookings, fleet
        self._prefix = f"{settings.key_prefix}:{KEY_VERSION}"
        self._redis = connect(settings)
        self._lease = self._redis.register_script(
            files(__package__).joinpath("lease.lua").read_text()
        )
        self._mail = Mail(self._redis, self._prefix, self.own, lambda: bookings.accounts.secret)
        self._holder = ""
        self._following: _Session | None = None
        self._guests: dict[str, _Session] = {}
        self._has_store = True
        self._renew_now = asyncio.Event()

    @property
    def role(self) -> str:
        return "follower" if self._following else "decider" if self._holder == self.own else "alone"

    @property
    def has_company(self) -> bool:
        return bool(self._following or self._guests)

    def work(self) -> list[Coroutine[Any, Any, None]]:
        """For a task each, since the store's client may drop a cancellation."""
        return [self._mail.send(), self._mail.receive(self._read), self._beat(), self._keep_lease()]

    async def close(self) -> None:
        """Call once its work has ended."""
        self.is_candidate = False
        if self._has_store:
            await self._renew()
            self._take_holder("")
            await self._mail.flush()
        await self._redis.aclose()

    def tell(self, content: bytes) -> None:
        """To every other host."""
        for session in [self._following] if self._following else self._guests.values():
            self._say(session, News(self.own, content))

    async def _keep_lease(self) -> None:
        while True:
            await self._renew()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RENEW_SECONDS):
                    await self._renew_now.wait()

    async def _renew(self) -> None:
        """One that could serve nothing must not decide for those that can."""
        self._renew_now.clear()
        if not self._bookings.accounts.secret:
            return
        key = f"{self._prefix}:decider:{VERSION}:{self._fleet.group}"
        wants = self.is_candidate and self._fleet.problem is None
        try:
            async with awake_timeout(CALL_SECONDS):
                holder = await self._lease([], [key, self.own, round(1000 * LEASE_SECONDS) * wants])
        except Exception:  # whatever answers at that address. The quotas' store has said why
            self._has_store = False
            self._take_holder("")
            with contextlib.suppress(Exception):  # after a failover, the name leads elsewhere
                await self._redis.connection_pool.disconnect()
            return
        self._has_store = True
        self._take_holder(holder.decode(errors="replace"))
        if self._holder not in ("", self.own) and self._following is None:
            self._mail.add(self._holder, "", Join(), int)

    def _take_holder(self, holder: str) -> None:
        if holder == self._holder:
            return
        if holder == self.own:
            log.info("This proxy decides for all that share its store and its upstreams.")
        self._holder = holder
        for session in [*self._guests.values(), *filter(None, [self._following])]:
            self._end(session)

    async def _beat(self) -> None:
        while True:
            due = monotonic() + BEAT_SECONDS
            await asyncio.sleep(BEAT_SECONDS)
            now = monotonic()
            for session in [*self._guests.values(), *filter(None, [self._following])]:
                session.heard_at += max(0.0, now - due)  # our pause is nobody's silence
                if now - session.heard_at > SILENCE_SECONDS:
                    self._end(session)
                elif session.guest:
                    self._say(session, Welcome())
            self._core.tell_progress()

    def _read(self, letters: list[Letter]) -> None:
        now = monotonic()
        for letter in letters:
            if session := self._session_of(letter, now):
                session.heard_at, session.num_read = now, session.num_read + 1
                try:
                    for message in letter.messages:
                        self._take(session, message, now)
                except Exception:  # a new session starts from what its follower has
                    log.exception("A message from another proxy could not be taken.")
                    self._end(session)
        self._bookings.poll(now)

    def _session_of(self, letter: Letter, now: float) -> _Session | None:
        """The decider names each session, so no letter of an earlier one can be played again."""
        if not letter.session:
            if self._holder == self.own:
                self._welcome(letter.sender, now)
            return None
        session = self._guests.get(letter.session) or self._following
        if session is None and letter.sender == self._holder and letter.number == 0:
            session = self._following = _Session(letter.session, letter.sender, now)
            log.info("Another proxy decides, and this one books through it.")
            self._core.follow(lambda event: self._say(session, event), now)
        if session is None or session.name != letter.session:
            return None
        if letter.number != session.num_read:
            self._end(session)
            return None
        if session.guest and not session.num_read:  # all that it has is about to be booked anew
            for earlier in [each for each in self._guests.values() if each.peer == session.peer]:
                if earlier is not session:
                    self._end(earlier)
        return session

    def _welcome(self, peer: str, now: float) -> None:
        session = _Session(secrets.token_hex(8), peer, now)
        self._guests[session.name] = session
        session.guest = Guest(
            *(self._core, self._bookings, self._fleet),
            lambda verdict: self._say(session, verdict),
            is_worker=False,
        )
        self._say(session, Welcome())

    def _take(self, session: _Session, message: Message, now: float) -> None:
        if isinstance(message, Goodbye):
            self._end(session)
            self._renew_now.set()
        elif isinstance(message, News):
            self.on_news(message)
            for other in self._guests.values():
                if other.peer != session.peer:
                    self._say(other, message)
        elif session.guest and isinstance(message, Event):
            session.guest.take(message, now)
        elif session is self._following and isinstance(message, Verdict):
            self._core.receive(message, now)

    def _end(self, session: _Session) -> None:
        now = monotonic()
        self._say(session, Goodbye())
        if session is self._following:
            log.info("This proxy has lost the one that decided, and decides for itself meanwhile.")
            self._following = None
            self._core.unfollow(now)
        elif guest := session.guest:
            del self._guests[session.name]
            session.guest = None
            guest.leave(now)
        self._bookings.poll(now)

    def _say(self, session: _Session, message: Message) -> None:
        self._mail.add(session.peer, session.name, message, session.numbers.__next__)
