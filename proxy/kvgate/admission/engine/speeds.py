"""Keeps requests off engines that are much slower than their fellows, while those can keep up.

An engine that is passed over shows nothing of its speed, so it is tried again now and then.
"""

from collections.abc import Collection

from kvgate.admission.engine.prefix_tree import Match
from kvgate.admission.engine.state import TRIAL_REQUESTS, EngineState
from kvgate.admission.ticket import Ticket

# What is learned of equal engines differs by less than this, and the least full of them is best.
SLOW_RATIO = 1.5
# A request that has waited this long for the fast engines shows that they are not enough.
MAX_WAIT_SECONDS = 1.0


def fast_enough(
    ticket: Ticket, matches: dict[EngineState, Match], now: float
) -> dict[EngineState, Match]:
    """Without the engines that would be slower when empty than another is as it stands.

    A request waits for the others as long as it would lose on such an engine, up to a bound.
    """
    answer_tokens = ticket.num_output_tokens / ticket.request.num_sequences
    empty, loaded = {}, []
    for engine in _measured(matches):
        cost = engine.compute.cost
        prefill = cost.prompt_seconds(ticket, matches[engine].cached_tokens)
        empty[engine] = prefill + answer_tokens * cost.idle_step_seconds
        loaded.append(prefill + answer_tokens * engine.seconds_per_token)
    best, waited = min(loaded, default=0.0), now - ticket.arrived_at
    slow = {
        engine
        for engine, seconds in empty.items()
        if seconds > SLOW_RATIO * best and waited < min(seconds - best, MAX_WAIT_SECONDS)
    }
    return {engine: match for engine, match in matches.items() if engine not in slow}


def slow_in_general(engines: Collection[EngineState]) -> set[EngineState]:
    """For a large fleet, where only a few engines are weighed for each request."""
    measured = _measured(engines)
    best = min((engine.seconds_per_token for engine in measured), default=0.0)
    return {each for each in measured if each.compute.cost.idle_step_seconds > SLOW_RATIO * best}


def _measured(engines: Collection[EngineState]) -> list[EngineState]:
    """Those whose speed is known, and that are not due for a trial."""
    newest = max((engine.last_ticket_number for engine in engines), default=0)
    oldest = newest - TRIAL_REQUESTS * len(engines)
    return [e for e in engines if e.compute.cost.num_samples and e.last_ticket_number > oldest]
