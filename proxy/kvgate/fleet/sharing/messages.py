"""What a follower and its decider tell each other. A request is known by its follower's number.

Raise `VERSION` with any change here or to the classes that these hold, unless an older process can
read it. Processes of different versions then keep apart, each with its own decider.
"""

from collections.abc import Callable

from msgspec import Struct

from kvgate.admission import Limit, Request, TenantPolicy, Usage
from kvgate.fleet.sharing.veil import Packed
from kvgate.outcome import Outcome

VERSION = 1


class _Message(Struct, tag=True, array_like=True):
    pass


class Book(_Message):
    number: int
    request: Request  # without its prompts
    prompts: list[Packed]
    policy: TenantPolicy  # for a decider whose settings do not have the tenant yet
    running_in: str | None  # its pool, if it was started before this decider's time


class FirstOutput(_Message):
    number: int


class Sliced(_Message):
    number: int
    usage: Usage | None


class Requeue(_Message):
    number: int
    pools: frozenset[str] | None
    is_busy: bool


class Paused(_Message):
    number: int
    pools: frozenset[str] | None
    answer: Packed


class Finish(_Message):
    number: int
    usage: Usage | None


class Progress(_Message):
    """Of those that have changed: the number, the output tokens, and whether it can pause."""

    requests: list[tuple[int, int, bool]]


class Doubt(_Message):
    """The follower has set this pool's replica aside."""

    pool: str


class Wait(Struct, array_like=True):
    """What the core has noted of a request's wait."""

    predicted_seconds: float
    held_seconds: dict[str, float]
    would_wait_for: Limit


class Started(_Message):
    number: int
    wait: Wait
    pool: str
    num_cached_tokens: int
    max_cached_tokens: int | None


class SendSlice(_Message):
    number: int
    pool: str
    num_tokens: int


class Refused(_Message):
    number: int
    wait: Wait
    outcome: Outcome
    message: str
    retry_after_seconds: float | None


class PleasePause(_Message):
    number: int


Event = Book | FirstOutput | Sliced | Requeue | Paused | Finish | Progress | Doubt
Verdict = Started | SendSlice | Refused | PleasePause
SendEvent = Callable[[Event], None]
