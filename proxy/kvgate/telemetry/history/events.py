"""Changes that an operator would ask about: replicas that come and go, the store, and reloads."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from kvgate.telemetry.status import Status

MAX_EVENTS = 100
MAX_DETAILS = 10
MAX_CHARS = 300


class Tone(StrEnum):
    GOOD = "good"
    PLAIN = "plain"
    WARN = "warn"
    BAD = "bad"


@dataclass(frozen=True, slots=True)
class Event:
    at: float
    tone: Tone
    text: str
    details: list[str]


class Events:
    def __init__(self, now: float) -> None:
        self.latest: deque[Event] = deque(maxlen=MAX_EVENTS)  # the newest first
        self._states: dict[str, str] = {}
        self._lost: set[str] = set()
        self._is_store_down = False
        self.note(now, Tone.PLAIN, "kvgate started.")

    def note(self, now: float, tone: Tone, text: str, details: Sequence[str] = ()) -> None:
        kept = [line[:MAX_CHARS] for line in details[:MAX_DETAILS]]
        if len(details) > MAX_DETAILS:
            kept.append(f"and {len(details) - MAX_DETAILS} more, which the log has")
        self.latest.appendleft(Event(now, tone, text[:MAX_CHARS], kept))

    def sample(self, status: Status, now: float) -> None:
        before = self._states
        self._states = {each.name: "draining" for each in status.draining}
        self._states |= {each.name: each.state for each in status.upstreams}
        self._lost &= self._states.keys()
        for upstream in status.upstreams:
            name, was = upstream.name, before.get(upstream.name)
            if upstream.state == "up" and was != "up":
                verb = "is back" if name in self._lost else "came up"
                self._lost.discard(name)
                self.note(now, Tone.GOOD, f"The replica {name} {verb}.")
            elif upstream.state != "up" and was == "up":
                self._lost.add(name)
                self.note(now, Tone.BAD, f"The replica {name} was lost.", [upstream.problem or ""])
        for each in status.draining:
            if self._states[each.name] == "draining" != before.get(each.name):
                running = [f"{each.num_running} requests were still running on it"]
                self.note(now, Tone.PLAIN, f"The replica {each.name} began to drain.", running)
        for name in before.keys() - self._states.keys():
            self.note(now, Tone.PLAIN, f"The replica {name} was removed, and has no requests left.")
        if (is_down := status.store_up is False) != self._is_store_down:
            self._is_store_down = is_down
            if is_down:
                self.note(now, Tone.BAD, "The shared store stopped answering.")
            else:
                self.note(now, Tone.GOOD, "The shared store came back.")
