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
