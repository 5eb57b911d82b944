"""Turns off each mechanism of the policy in turn. One that no run is worse without should go."""

import math
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

from kvgate.admission.engine.forecast import Peak
from kvgate_loadtest.harness.measure import measure_all, number, verdict
from kvgate_loadtest.harness.studies import Options, Rows


@dataclass(frozen=True, slots=True)
class Switch:
    target: str  # under `kvgate.admission`
    replacement: object
    runs: tuple[str, ...]  # of the yardstick, where it should matter most


def _gives(value: object) -> object:
    return lambda *_, **__: value


SWITCHES = {
    "Forecast of answers' growth": Switch(
        "engine.forecast.Forecast.peak",
        lambda _, held, *__: Peak(held, held),
        ("reasoning",),
    ),
    "Allowance for long answers": Switch(
        "engine.forecast.SAFETY_SIGMAS", 0, ("reasoning", "bare shifting")
    ),
    "Gauge error": Switch(
        "engine.correction.Correction.error_room",
        _gives(0),
        ("media -15% reasoning", "media +15% documents"),
    ),
    "Margin": Switch(
        "engine.margin.MAX_SHARE", 0, ("gptoss agents", "qwen3next agents", "gemma3 agents")
    ),
    "Budget of time": Switch(
        "engine.budget.Budget.booked_until", _gives(0), ("paced neighbour", "slow prompts light")
    ),
    "One prompt to a step": Switch(
        "engine.state.EngineState._is_half_full", False, ("overload", "closed")
    ),
    "vLLM's queue in the budget": Switch(
        "engine.budget.Budget.raise_to",
        _gives(None),
        ("slow prompts light", "slow prompts, no metrics"),
    ),
    "First tokens in the budget": Switch(
        "engine.budget.Budget.lower_to", _gives(None), ("second tier", "far closed", "light")
    ),
    "Learning from silence": Switch(
        "engine.step_cost.StepCost.learn_unfinished", _gives(None), ("slow prompts light",)
    ),
    "Catching up with the pace": Switch(
        "engine.pace.CATCH_UP_SECONDS", math.inf, ("paced overload", "paced 70b overload")
    ),
    "Slices": Switch("engine.slices.Slicer.pays", _gives(False), ("long_prompts",)),
    "Larger slices after a hit": Switch("engine.slices.FOUND_TIME_SHARE", 0, ("second tier",)),
    "Waiting for a prefix": Switch(
        "engine.compute.Compute.awaits_prefix",
        _gives(False),
        ("documents", "two replicas documents"),
    ),
    "Speeds of replicas": Switch("engine.speeds.SLOW_RATIO", math.inf, ("a slow second",)),
    "Interactive room": Switch(
        "queue.interactive_room.InteractiveRoom.share", _gives(0), ("neighbour", "platform")
    ),
    "Prefix order": Switch(
        "queue.tenant_queue.TenantQueue.most_cached", _gives(()), ("documents",)
    ),
    "Lead for a prefix": Switch("selection.CREDIT_SHARE", 0, ("named documents",)),
    "Seats": Switch("conversations.Returns.hold_seconds", _gives(0), ("agents",)),
    "Promotion": Switch(
        "queue.tenant_queue.TenantQueue.promoted_at", _gives(math.inf), ("hurried agents",)
    ),
    "Small requests pass": Switch(
        "selection.Blocker.lets_pass",
        lambda _, ticket: ticket.seat is not None,
        ("bare platform", "long_prompts"),
    ),
    "Waiting for a replica with the prefix": Switch(
        "selection.HOME_WAIT_RECOMPUTES", 0, ("two replicas agents", "two replicas documents")
    ),
    "Pausing for room": Switch("pausing.to_make_room", _gives(None), ("surge", "latecomers")),
    "Pausing before a preemption": Switch(
        "pausing.before_preemption", _gives([]), ("surge", "latecomers", "platform")
    ),
    "Fitting beside lower classes": Switch(
        "engine.pausable.Pausable.room_below", _gives(0), ("surge", "platform")
    ),
    "Early refusal": Switch(
        "queue.wait_estimate.WaitEstimate.allowed_seconds", _gives(None), ("overload",)
    ),
    "Passing late requests": Switch(
        "queue.patience.Patience.can_pay", _gives(False), ("bare overload",)
    ),
    "Hang-ups as excess": Switch("queue.patience.HANG_UP_EXCESS", 1, ("bare mild overload",)),
}


def _turned_off(name: str) -> AbstractContextManager[object]:
    return patch(f"kvgate.admission.{SWITCHES[name].target}", SWITCHES[name].replacement)


def ablation(options: Options) -> Rows:
    """Each mechanism turned off, on the runs that need it. --only chooses mechanisms by name."""
    chosen = {n: each for n, each in SWITCHES.items() if re.search(options.only or "", n)}
    usual = measure_all([*{run: None for each in chosen.values() for run in each.runs}], options)
    yield "Turned off", "What is then worse", "What is then better"
    for name, switch in chosen.items():
        changes: dict[int, list[str]] = {-1: [], 0: [], 1: []}
        for run, figures in measure_all(
            [*switch.runs], options, partial(_turned_off, name)
        ).items():
            for figure, after in figures.items():
                before = usual[run][figure]
                text = f"{run}: {figure} {number(after)}, for {number(before)}"
                changes[verdict(figure, before, after)].append(text)
        yield name, "; ".join(changes[-1]) or "NOTHING", "; ".join(changes[1])
