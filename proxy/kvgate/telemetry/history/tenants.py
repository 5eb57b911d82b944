"""How each tenant's requests have ended, who is in trouble, and in which order to show them.

A request has one *kind*: its outcome, with the clients that gave up set apart from those that left
mid-answer. A late or stalled one is counted under that name too. A tenant is in *trouble* while a
kind other than `ok` makes up a notable share of its latest requests.
"""

import heapq
import math
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain

from kvgate.outcome import Outcome
from kvgate.telemetry.harm import Harm
from kvgate.telemetry.history.tally import HOUR_SECONDS, Tally
from kvgate.telemetry.record import Record
from kvgate.telemetry.status import Status

NOBODY = ""  # those refused before their tenant was known
LASTING_SECONDS = 60.0  # a trouble or a wait counts as going on for this long after it last showed
FADE_SECONDS = 300.0  # of harm, in the order of tenants
MAX_MEMBERS = 5000
MAX_MEMBERS_EACH = 50
NOTABLE_SHARE = 0.01
# People stop answers all the time, and a busy engine has the odd slow request.
_NOTABLE_SHARES: dict[str, float] = {**dict.fromkeys(Harm, 0.05), Outcome.CLIENT_CLOSED: 0.25}
MIN_CLIENTS_LEFT = 3


def kind_of(record: Record, harms: list[Harm]) -> str:
    assert record.outcome is not None
    return Harm.GAVE_UP if Harm.GAVE_UP in harms else record.outcome


@dataclass(frozen=True, slots=True)
class Trouble:
    kind: str
    count: int
    num_requests: int  # of its tenant, in the same minutes
    last_at: float


@dataclass(frozen=True, slots=True)
class MemberView:
    name: str
    num_requests: int
    num_harmed: int  # refused, failed, late, stalled or given up
    last_at: float


@dataclass(slots=True)
class _Member:
    last_at: float = 0.0
    requests: Tally = field(default_factory=Tally)
    harmed: Tally = field(default_factory=Tally)


@dataclass(slots=True)
class _Tenant:
    seen_at: float = 0.0
    requests: Tally = field(default_factory=Tally)
    kinds: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    troubles: dict[str, tuple[float, float]] = field(default_factory=dict)  # first and last times
    members: dict[str, _Member] = field(default_factory=dict)  # the least recent first
    troubled_at: float = -math.inf
    harm: float = 0.0  # a count that fades, as of then
    # The logarithm of that, plus the time: it keeps its order among tenants as they all fade.
    standing: float = -math.inf


class Tenants:
    def __init__(self) -> None:
        self._tenants: OrderedDict[str, _Tenant] = OrderedDict()  # the least recent first
        self._troubled: dict[str, _Tenant] = {}
        self._members: OrderedDict[tuple[str, str], None] = OrderedDict()
        self._waited_at: dict[str, float] = {}  # in the order in which they began to wait
        self._running: set[str] = set()

    @property
    def num_troubled(self) -> int:
        return len(self._troubled)

    def add(self, record: Record, kind: str, harms: list[Harm], now: float) -> None:
        name = record.tenant or NOBODY
        tenant = self._tenants.get(name) or self._tenants.setdefault(name, _Tenant())
        self._tenants.move_to_end(name)
        tenant.seen_at = now
        tenant.requests.add(now)
        for each in {kind, *harms}:
            tenant.kinds[each].add(now)
            if each != Outcome.OK and name != NOBODY and _is_notable(tenant, each, now):
                self._troubled[name] = tenant
                _note_trouble(tenant, each, now)
        if member := record.member:
            is_harmed = bool(harms) or kind not in (Outcome.OK, Outcome.CLIENT_CLOSED)
            self._add_to_member(name, member, now, is_harmed=is_harmed)

    def sample(self, status: Status, now: float) -> None:
        active = [tenant for model in status.models for tenant in model.admission.tenants]
        self._running = {tenant.name for tenant in active}
        waiting = chain(
            (tenant.name for tenant in active if tenant.num_waiting),
            (wait.tenant for wait in status.quota_waits),
        )
        lately = {name: at for name, at in self._waited_at.items() if now - at < LASTING_SECONDS}
        self._waited_at = lately | dict.fromkeys(waiting, now)
        for name in [n for n, t in self._troubled.items() if now - t.troubled_at > HOUR_SECONDS]:
            del self._troubled[name]
        while self._tenants and now - next(iter(self._tenants.values())).seen_at > HOUR_SECONDS:
            name, tenant = self._tenants.popitem(last=False)
            for member in tenant.members:
                del self._members[name, member]

    def counts(self, name: str, since: float, now: float) -> dict[str, int]:
        kinds = tenant.kinds.items() if (tenant := self._tenants.get(name)) else ()
        return {kind: count for kind, tally in kinds if (count := tally.between(since, now))}

    def troubles(self, name: str, now: float) -> list[Trouble]:
        """The latest of each kind within the hour, in the order in which the kinds first showed."""
        if (tenant := self._troubled.get(name)) is None:
            return []
        troubles = []
        for kind, (began_at, last_at) in tenant.troubles.items():
            if now - last_at <= HOUR_SECONDS:
                end = now if now - last_at <= LASTING_SECONDS else last_at
                period = max(began_at, now - HOUR_SECONDS), end
                counts = tenant.kinds[kind].between(*period), tenant.requests.between(*period)
                troubles.append(Trouble(kind, *counts, last_at))
        return troubles

    def members(self, name: str, since: float, now: float) -> list[MemberView]:
        members = tenant.members.items() if (tenant := self._tenants.get(name)) else ()
        views = (
            MemberView(n, m.requests.between(since, now), m.harmed.between(since, now), m.last_at)
            for n, m in members
        )
        return sorted((view for view in views if view.num_requests), key=lambda view: view.name)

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

    def _add_to_member(self, tenant: str, name: str, now: float, *, is_harmed: bool) -> None:
        """Anyone can invent names, so the least recent ones make way."""
        members = self._tenants[tenant].members
        member = members[name] = members.pop(name) if name in members else _Member()
        member.last_at = now
        member.requests.add(now)
        if is_harmed:
            member.harmed.add(now)
        self._members[tenant, name] = None
        self._members.move_to_end((tenant, name))
        if len(members) > MAX_MEMBERS_EACH:
            self._drop_member(tenant, next(iter(members)))
        elif len(self._members) > MAX_MEMBERS:
            self._drop_member(*next(iter(self._members)))

    def _drop_member(self, tenant: str, name: str) -> None:
        del self._members[tenant, name], self._tenants[tenant].members[name]


def _is_notable(tenant: _Tenant, kind: str, now: float) -> bool:
    count = tenant.kinds[kind].between(now - 60, now)
    if kind in (Outcome.CLIENT_CLOSED, Harm.GAVE_UP) and count < MIN_CLIENTS_LEFT:
        return False
    return count >= _NOTABLE_SHARES.get(kind, NOTABLE_SHARE) * tenant.requests.between(
        now - 60, now
    )


def _note_trouble(tenant: _Tenant, kind: str, now: float) -> None:
    began_at, last_at = tenant.troubles.get(kind, (now, -math.inf))
    if now - last_at > LASTING_SECONDS:
        began_at = now - 60 if tenant.kinds[kind].between(now - 60, now - 60) else now
    tenant.troubles[kind] = began_at, now
    tenant.harm = 1 + tenant.harm * math.exp((tenant.troubled_at - now) / FADE_SECONDS)
    tenant.troubled_at = now
    # It moves only when its harm has doubled, so that two tenants in like trouble hold still.
    if (standing := math.log(tenant.harm) + now / FADE_SECONDS) >= tenant.standing + math.log(2):
        tenant.standing = standing
