"""The causes for which a request is held, as the request log and the spans name them."""

from collections.abc import Mapping

from kvgate.admission import Limit

READING = "reading"  # its body, or waiting for the memory to hold it
CPU = "cpu"
COUNTING = "counting"
CAP = "cap"
OTHERS_AHEAD = "others_ahead"

_LEAST_MS = 1.0  # a shorter time explains nothing


def cause_name(cause: str) -> str:
    return CAP if cause == Limit.TENANT else str(cause)


def add_held(held_ms: dict[str, float], cause: str, seconds: float) -> None:
    if seconds * 1000 >= _LEAST_MS:
        held_ms[cause] = round(held_ms.get(cause, 0.0) + seconds * 1000, 1)


def add_booked(held_ms: dict[str, float], causes: Mapping[str, float], seconds: float) -> None:
    """Of its whole wait for quota and room, what has no other cause was spent behind others."""
    for cause, each in causes.items():
        add_held(held_ms, cause_name(cause), each)
    add_held(held_ms, OTHERS_AHEAD, seconds - sum(causes.values()))
