"""One model's engines, and the few of them that a decision looks at.

Matching a prompt and forecasting a cache are the dear parts of a decision. In a large fleet they
are done only for the least full engines, and for those that lately ran the start of the prompt.
"""

from collections import OrderedDict
from itertools import islice

import xxhash

from kvgate.admission.engine.speeds import slow_in_general
from kvgate.admission.engine.state import EngineState
from kvgate.admission.messages import TOKEN_BYTES
from kvgate.admission.ticket import Ticket

SMALL_FLEET = 8  # up to this many engines, all are looked at
NUM_LEAST_FULL = 4
NUM_BY_PREFIX = 4
# A prompt is remembered at lengths this far apart, down to an eighth of its own.
_PREFIX_BYTES = [TOKEN_BYTES * round(2 ** (step / 4)) for step in range(16, 100)]
NUM_PREFIXES = 12
PREFIXES_PER_ENGINE = 4096


class Engines:
    def __init__(self) -> None:
        self.by_name: dict[str, EngineState] = {}
        self.available: list[EngineState] = []
        self.capacity = 0  # of all of them
        self._ran_prefix: OrderedDict[int, tuple[str, ...]] = OrderedDict()  # the latest first

    @property
    def is_large(self) -> bool:
        return len(self.available) > SMALL_FLEET

    def refresh(self) -> None:
        """Call when an engine has come, gone or changed."""
        self.available = [engine for engine in self.by_name.values() if engine.available]
        self.capacity = sum(engine.capacity for engine in self.by_name.values())

    def least_full(self, allowed: frozenset[str] | None, now: float) -> list[EngineState]:
        engines = self.available
        if allowed is not None:
            engines = [engine for engine in engines if engine.name in allowed]
        if not self.is_large:
            return engines
        # Fullness is not the only limit, so those that have just held a request give way.
        ready = [engine for engine in engines if engine.full_until <= now]
        slow = slow_in_general(ready)
        by_fullness = sorted(
            ready or engines, key=lambda e: (e in slow, e.fullness, e.last_started_at)
        )
        return by_fullness[: NUM_LEAST_FULL if ready else 1]

    def with_prefix(self, ticket: Ticket) -> list[EngineState]:
        if not self.is_large:
            return []
        allowed = ticket.request.pools
        names = (name for key in _hashes(ticket) for name in self._ran_prefix.get(key, ()))
        known = (self.by_name.get(n) for n in dict.fromkeys(names) if not allowed or n in allowed)
        return list(islice((e for e in known if e and e.available), NUM_BY_PREFIX))

    def started(self, ticket: Ticket, engine: EngineState) -> None:
        if not self.is_large:
            return
        for key in _hashes(ticket):
            others = [name for name in self._ran_prefix.pop(key, ()) if name != engine.name]
            self._ran_prefix[key] = (engine.name, *others[: NUM_BY_PREFIX - 1])
        while len(self._ran_prefix) > PREFIXES_PER_ENGINE * len(self.by_name):
            self._ran_prefix.popitem(last=False)


def _hashes(ticket: Ticket) -> list[int]:
    """Of the prompt's prefixes, the longest first."""
    if ticket.prefix_hashes is None:
        prompt = memoryview(ticket.request.prompts[0])
        seed = xxhash.xxh3_64_intdigest(ticket.request.cache_namespace.encode(errors="replace"))
        sizes = [size for size in _PREFIX_BYTES if size <= len(prompt)][: -NUM_PREFIXES - 1 : -1]
        ticket.prefix_hashes = [xxhash.xxh3_64_intdigest(prompt[:size], seed) for size in sizes]
    return ticket.prefix_hashes
