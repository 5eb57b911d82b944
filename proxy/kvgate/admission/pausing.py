"""Which answers give up their room, and when.

vLLM never stops an answer for a request that waits. kvgate can: an answer is only its tokens, so
it can be continued later, at the cost of computing its context again. An answer gives way to a
higher class, and within its class to a tenant that holds less for its weight.

Since lower classes give way, a request need only fit beside them as it starts. If the cache then
runs out, `before_preemption` pauses them, where vLLM would stop whoever came last.

Like a selection, these functions only read.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from kvgate.admission.engine.run import Run
from kvgate.admission.engine.state import EngineState
from kvgate.admission.messages import Limit, Priority
from kvgate.admission.selection import Selection, Shortage

# Paused answers are kept in kvgate's memory. All of a model's may fill its caches this many times.
MAX_PAUSED_CACHES = 2.0
# From one scrape to the next, and then until an answer has stopped.
REACTION_SECONDS = 0.5
SPARE_SHARE = 0.04  # of a cache: the next requests will soon use this much

Plan = tuple[EngineState, list[Run]]


def to_make_room(selection: Selection) -> Plan | None:
    """For the first request that a pass has found short of room, and that has a claim to some."""
    if selection.waiting.num_paused_tokens > MAX_PAUSED_CACHES * selection.engines.capacity:
        return None
    shortages, now = selection.shortages, selection.now
    if any(engine.pausable.is_room_coming(now) for engine in shortages):
        return None
    plans = [(e, runs) for e, each in shortages.items() if (runs := _enough(selection, e, each))]
    if not plans:
        return None
    first = shortages[plans[0][0]].ticket
    engine, runs = min((p for p in plans if shortages[p[0]].ticket is first), key=_seconds)
    # Room may come by itself. To wait as long as the pause would cost is at worst twice too dear.
    return (engine, runs) if now - first.arrived_at >= _seconds((engine, runs)) else None


def before_preemption(engine: EngineState, now: float) -> list[Run]:
    """vLLM would stop whoever came last, and start nobody until that one has its room back.

    Among equals that is as good as a pause, and may yet be avoided. But batch work always gives
    way, since anything that comes next outranks it.
    """
    ledger, pausable = engine.ledger, engine.pausable
    if not engine.capacity or engine.fullness < 0.5 or pausable.is_room_coming(now):
        return []
    top = min([Priority.STANDARD.rank, *(run.ticket.rank for run in ledger.runs.values())])
    is_protecting = engine.compute.pace.num_streams > 0
    offers = [
        each for each in pausable.of_others(None) if is_protecting or each[0].ticket.rank > top
    ]
    if not offers:
        return []
    growth = ledger.num_sequences * REACTION_SECONDS / engine.seconds_per_token
    needed = ledger.footprint.per_prefill_token * growth - (1 - engine.fullness) * engine.capacity
    needed += engine.seats.room_up_to(max(run.ticket.rank for run, _ in offers) - 1)
    chosen = []
    for run, room in _cheapest_first(offers, engine, needed):
        if needed > 0:
            chosen.append(run)
            needed -= room
    return chosen


def _enough(selection: Selection, engine: EngineState, shortage: Shortage) -> list[Run]:
    """None are paused unless that lets the request start."""
    ticket, queues = shortage.ticket, selection.waiting.queues
    request, policy = ticket.request, ticket.profile.policy
    offers = [
        o for o in engine.pausable.of_others(request.tenant) if o[0].ticket.rank >= ticket.rank
    ]
    if not offers:
        return []
    match, engines = selection.look_up(ticket).matches[engine], selection.engines.available
    holding: Callable[[str], float]
    if shortage.limit is Limit.SEQUENCES:
        offers = [(run, 1.0) for run, _ in sorted(offers, key=_least_tokens)]
        needed = engine.missing_slots(ticket, shortage.kept)
        wanted, whole = float(request.num_sequences), sum(e.ledger.num_sequences for e in engines)
        holding = lambda name: queues[name].num_running  # noqa: E731
    else:
        needed = engine.missing_room(ticket, match, shortage.kept, selection.now)
        offers = _cheapest_first(offers, engine, needed)
        wanted, whole = engine.ledger.new_room(ticket, match), selection.engines.capacity
        holding = lambda name: sum(e.ledger.tenant_room(name) for e in engines)  # noqa: E731

    # No tenant is left with less than the one that it gives way to, so they cannot trade places.
    claim = (holding(request.tenant) + wanted) / policy.weight
    chosen, given = [], Counter[str]()
    for run, amount in offers:
        if needed <= 0:
            break
        theirs = run.ticket.profile.policy
        left = holding(theirs.name) - given[theirs.name] - amount
        is_fair = run.ticket.rank > ticket.rank or left / theirs.weight >= claim
        if is_fair and (not theirs.min_share or left >= theirs.min_share * whole):
            chosen.append(run)
            given[theirs.name] += round(amount)
            needed -= amount
    return chosen if needed <= 0 else []


def _cheapest_first(
    offers: Iterable[tuple[Run, float]], engine: EngineState, needed_room: float
) -> list[tuple[Run, float]]:
    """The lowest class, and there the longest context that is not much more than is needed.

    Each token that is freed is one to compute again, so only freeing too much costs more. Short of
    that, long contexts make for fewer pauses, and are nearer to their end when they return.
    """
    most = max(0.0, needed_room) + SPARE_SHARE * engine.capacity

    def order(offer: tuple[Run, float]) -> tuple[int, float]:
        run, room = offer
        return -run.ticket.rank, room if room > most else -room

    return sorted(offers, key=order)


def _least_tokens(offer: tuple[Run, float]) -> tuple[int, float]:
    return -offer[0].ticket.rank, _own_tokens(offer[0])


def _own_tokens(run: Run) -> float:
    return run.own_prompt_tokens + run.generated_tokens


def _seconds(plan: Plan) -> float:
    engine, runs = plan
    return sum(map(_own_tokens, runs)) / engine.prefill.tokens_per_second
