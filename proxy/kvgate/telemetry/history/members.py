"""What each member has sent lately. Callers who give no name are one member, named ""."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from kvgate.telemetry.history.tally import HOUR_SECONDS, Tally

MAX_MEMBERS = 5000
MAX_MEMBERS_EACH = 1000
_NUM_CANDIDATES = 8


@dataclass(slots=True)
class Use:
    requests: Tally = field(default_factory=Tally)
    harmed: Tally = field(default_factory=Tally)  # refused, failed, late, stalled or given up
    tokens: Tally = field(default_factory=Tally)

    def add(self, tokens: int, now: float, *, is_harmed: bool) -> None:
        self.requests.add(now)
        if tokens:
            self.tokens.add(now, tokens)
        if is_harmed:
            self.harmed.add(now)

    def last(self, period_seconds: int, now: float) -> dict[str, int]:
        tallies = {"requests": self.requests, "harmed": self.harmed, "tokens": self.tokens}
        return {name: tally.last(period_seconds, now) for name, tally in tallies.items()}


class Members:
    """Anyone can invent names. So of the least recent few, the lightest makes way."""

    def __init__(self) -> None:
        self._by_tenant: dict[str, OrderedDict[str, Use]] = {}  # the least recent first
        self._all: OrderedDict[tuple[str, str], Use] = OrderedDict()

    def of(self, tenant: str) -> Mapping[str, Use]:
        return self._by_tenant.get(tenant, {})

    def seen(self, tenant: str, name: str, now: float) -> Use:
        if (use := self._all.get((tenant, name))) is not None:
            self._all.move_to_end((tenant, name))
            self._by_tenant[tenant].move_to_end(name)
            return use
        if len(self.of(tenant)) >= MAX_MEMBERS_EACH:
            self._drop([(tenant, each) for each in islice(self.of(tenant), _NUM_CANDIDATES)], now)
        elif len(self._all) >= MAX_MEMBERS:
            self._drop(list(islice(self._all, _NUM_CANDIDATES)), now)
        use = self._all[tenant, name] = Use()
        self._by_tenant.setdefault(tenant, OrderedDict())[name] = use
        return use

    def forget(self, tenant: str) -> None:
        for name in self._by_tenant.pop(tenant, ()):
            del self._all[tenant, name]

    def _drop(self, candidates: list[tuple[str, str]], now: float) -> None:
        tenant, name = min(candidates, key=lambda k: self._all[k].tokens.last(HOUR_SECONDS, now))
        del self._all[tenant, name], self._by_tenant[tenant][name]
        for other in candidates:  # they go round again, or the heavy would be the only candidates
            if other in self._all:
                self.seen(*other, now)
