"""How each tenant's requests have ended, who is in trouble, and in which order to show them.

A request has one *kind*: its outcome, with the clients that gave up set apart from those that left
mid-answer. A late or stalled one is counted under that name too. A tenant is in *trouble* while a
kind other than `ok` makes up a notable share of its requests of the last minute.
"""

import heapq
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from kvgate.outcome import Outcome
from kvgate.telemetry.harm import Harm
from kvgate.telemetry.history.members import Members, Use
from kvgate.telemetry.history.tally import (
    HOUR_SECONDS,
    MINUTE_SECONDS,
    SLOT_SECONDS,
    Tally,
    start_of,
)
from kvgate.telemetry.record import Record
from kvgate.telemetry.status import Status
from kvgate.telemetry.waits import Quantiles, Waiter, wait_of

NOBODY = ""  # those refused before their tenant was known
REQUESTS = "requests"  # among the counts of kinds: all of them
LASTING_SECONDS = 60.0  # a trouble or a wait counts as going on for this long after it last showed
FADE_SECONDS = 300.0  # of harm, in the order of tenants
NOTABLE_SHARE = 0.01
# People stop answers all the time, and a busy engine has the odd slow request.
_NOTABLE_SHARES: dict[str, float] = {**dict.fromkeys(Harm, 0.05), Outcome.CLIENT_CLOSED: 0.25}
MIN_COUNT = 3  # where one or two say nothing: clients that leave, and callers with no tenant


def kind_of(record: Record, harms: list[Harm]) -> str:
    assert record.outcome is not None
    return Harm.GAVE_UP if Harm.GAVE_UP in harms else record.outcome


@dataclass(frozen=True, slots=True)
class Troubles:
    """One tenant's, with counts over one period."""

    name: str
    last_at: dict[str, float]  # by kind
    counts: dict[str, int]
    period_seconds: int
    enforced_at: float | None  # if its trial ended within the period, the counts begin here


@dataclass(slots=True)
class _Counts:
    use: Use = field(default_factory=Use)
    kinds: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    waits: dict[float, Quantiles] = field(default_factory=dict)  # the last minute's, by slot

    def add(self, record: Record, kinds: set[str], now: float, *, is_harmed: bool) -> None:
        self.use.add(record.prompt_tokens + record.output_tokens, now, is_harmed=is_harmed)
        for kind in kinds:
            self.kinds[kind].add(now)
        if record.pauses or record.moves:
            for name in ("pauses", "moves", "recomputed_tokens"):
                self.kinds[name].add(now, getattr(record, name))
        if (seconds := wait_of(record)) is not None:
            if (slot := now - now % SLOT_SECONDS) not in self.waits:
                self.waits = self.recent_waits(now) | {slot: Quantiles()}
            self.waits[slot].add(seconds)

    def recent_waits(self, now: float) -> dict[float, Quantiles]:
        since = start_of(MINUTE_SECONDS, now)
        return {at: waits for at, waits in self.waits.items() if at >= since}

    def last(self, period_seconds: int, now: float) -> dict[str, int]:
        tallies = ((REQUESTS, self.use.requests), *self.kinds.items())
        return {kind: n for kind, tally in tallies if (n := tally.last(period_seconds, now))}


@dataclass(slots=True)
class _Tenant(_Counts):
    seen_at: float = 0.0
    troubles: dict[str, float] = field(default_factory=dict)  # when each kind last showed
    troubled_at: float = -math.inf
    harm: float = 0.0  # a count that fades, as of then
    # The logarithm of that, plus the time: it keeps its order among tenants as they all fade.
    standing: float = -math.inf
    enforced_at: float = -math.inf
    since_enforced: Counter[str] | None = None


class Tenants:
    """In its queries, a name of None stands for all requests together."""

    def __init__(self) -> None:
        self.members = Members()
        self._all = _Counts()
        self._tenants: OrderedDict[str, _Tenant] = OrderedDict()  # the least recent first
        self._troubled: dict[str, _Tenant] = {}
        self._waited_at: dict[str, float] = {}  # in the order in which they began to wait
        self._running: set[str] = set()

    @property
    def num_troubled(self) -> int:
        return len(self._troubled) - (NOBODY in self._troubled)

    def add(self, record: Record, kind: str, harms: list[Harm], now: float) -> None:
        name, kinds = record.tenant or NOBODY, {kind, *harms}
        tenant = self._tenants.get(name) or self._tenants.setdefault(name, _Tenant())
        self._tenants.move_to_end(name)
        tenant.seen_at = now
        is_harmed = bool(harms) or kind not in (Outcome.OK, Outcome.CLIENT_CLOSED)
        for counts in tenant, self._all:
            counts.add(record, kinds, now, is_harmed=is_harmed)
        use = self.members.seen(name, record.member or "", now)
        use.add(record.prompt_tokens + record.output_tokens, now, is_harmed=is_harmed)
        if tenant.since_enforced is not None:
            if record.shadow:
                return  # it was let in during the trial, so its fate is the trial's
            tenant.since_enforced.update((REQUESTS, *kinds))
        for each in kinds - {Outcome.OK}:
            if self._is_notable(name, each, now):
                self._troubled[name] = tenant
                _note_trouble(tenant, each, now)

    def switched(self, name: str, now: float, *, is_enforced: bool) -> None:
        """Its mode has changed. What went wrong in the old one is not held against the new."""
        if tenant := self._tenants.get(name):
            tenant.enforced_at = now if is_enforced else -math.inf
            tenant.since_enforced = Counter() if is_enforced else None
            tenant.troubles.clear()
            self._troubled.pop(name, None)

    def sample(self, status: Status, now: float) -> None:
        self._running = {t.name for model in status.models for t in model.admission.tenants}
        lately = {name: at for name, at in self._waited_at.items() if now - at < LASTING_SECONDS}
        self._waited_at = lately | dict.fromkeys((each.tenant for each in status.held), now)
        since = start_of(HOUR_SECONDS, now)
        for name in [n for n, t in self._troubled.items() if t.troubled_at < since]:
            del self._troubled[name]
        while self._tenants and now - next(iter(self._tenants.values())).seen_at > HOUR_SECONDS:
            self.members.forget(self._tenants.popitem(last=False)[0])

    def counts(self, name: str | None, period_seconds: int, now: float) -> dict[str, int]:
        return self._counts(name).last(period_seconds, now)

    def use(self, name: str, period_seconds: int, now: float) -> dict[str, int]:
        return self._counts(name).use.last(period_seconds, now)

    def waits(self, name: str | None, waiters: Iterable[Waiter], now: float) -> Quantiles:
        """Of the requests that ended in the last minute, and of these, which still wait."""
        ended = self._counts(name).recent_waits(now).values()
        return Quantiles((waiter.seconds for waiter in waiters), *ended)

    def troubles(self, name: str, period_seconds: int, now: float) -> Troubles | None:
        """Over this period, or over the hour if the last of them was before it."""
        if (tenant := self._troubled.get(name)) is None:
            return None
        if tenant.troubled_at < start_of(period_seconds, now):
            period_seconds = HOUR_SECONDS
        since = start_of(period_seconds, now)
        last_at = {kind: at for kind, at in tenant.troubles.items() if at >= since}
        if tenant.since_enforced is not None and tenant.enforced_at >= since:
            counts = dict(tenant.since_enforced)
            return Troubles(name, last_at, counts, period_seconds, tenant.enforced_at)
        return Troubles(name, last_at, tenant.last(period_seconds, now), period_seconds, None)

    def current_troubles(self, now: float) -> Iterator[tuple[str, Collection[str]]]:
        """Each tenant that has had trouble in the last minute, with its kinds."""
        since = start_of(MINUTE_SECONDS, now)
        for name, tenant in self._troubled.items():
            if tenant.troubled_at >= since:
                yield name, [kind for kind, at in tenant.troubles.items() if at >= since]

    def worst(self, names: Collection[str], count: int, now: float) -> list[str]:
        """Of those with trouble in the hour: the most harmed, and first if it goes on."""
        ranked = (
            (now - tenant.troubled_at > LASTING_SECONDS, -tenant.standing, name)
            for name, tenant in self._troubled.items()
            if name in names
        )
        return [name for *_, name in heapq.nsmallest(count, ranked)]

    def in_order(self, names: Collection[str], count: int, now: float) -> Iterator[str]:
        """After the troubled come those that have waited lately, the active, and the idle.

        A name may come twice. The last two groups keep the order of `names`.
        """
        yield from self.worst(names, count, now)
        yield from (name for name in self._waited_at if name in names)
        yield from (name for name in names if name in self._tenants or name in self._running)
        yield from names

    def _counts(self, name: str | None) -> _Counts:
        return self._all if name is None else self._tenants.get(name, _NOTHING)

    def _is_notable(self, name: str, kind: str, now: float) -> bool:
        count = self._tenants[name].kinds[kind].last(MINUTE_SECONDS, now)
        if count < MIN_COUNT and (name == NOBODY or kind in (Outcome.CLIENT_CLOSED, Harm.GAVE_UP)):
            return False
        requests = self._counts(name or None).use.requests.last(MINUTE_SECONDS, now)
        return count >= _NOTABLE_SHARES.get(kind, NOTABLE_SHARE) * requests


_NOTHING = _Counts()


def _note_trouble(tenant: _Tenant, kind: str, now: float) -> None:
    tenant.troubles[kind] = now
    tenant.harm = 1 + tenant.harm * math.exp((tenant.troubled_at - now) / FADE_SECONDS)
    tenant.troubled_at = now
    # It moves only when its harm has doubled, so that two tenants in like trouble hold still.
    if (standing := math.log(tenant.harm) + now / FADE_SECONDS) >= tenant.standing + math.log(2):
        tenant.standing = standing
