"""What a workload is made of."""

import math
from dataclasses import asdict, dataclass

# Most real clients ask for far more output than they get.
USUAL_MAX_TOKENS = 4096
CHAT_PATIENCE_SECONDS = 20.0
BATCH_PATIENCE_SECONDS = 600.0


@dataclass(frozen=True, slots=True)
class Span:
    """A piece of prompt. Equal ids mean equal text."""

    id: int
    num_tokens: int


@dataclass(frozen=True, slots=True)
class Turn:
    spans: tuple[Span, ...]  # the new user message
    num_output_tokens: int
    max_tokens: int | None
    pause_seconds: float = 0  # after this turn's answer, before the next turn
    resends_history: bool = True  # if not, the spans are the whole prompt


@dataclass(frozen=True, slots=True)
class Conversation:
    """Each turn resends the history. The first turn that is not served ends the conversation."""

    tenant: str
    start_seconds: float | None  # None to wait for a worker of the closed loop
    turns: tuple[Turn, ...]
    system: Span | None = None
    patience_seconds: float = BATCH_PATIENCE_SECONDS  # the client leaves if no token has come
    closed_loop: bool = False  # when it ends, its worker takes the next one that waits
    user: str | None = None  # OpenAI's `user` field
    label: str | None = None  # under which its results are reported, if not its tenant's name


@dataclass(frozen=True, slots=True)
class Sizes:
    """Multipliers on a workload's own figures."""

    load: float = 1.0  # arrival rates, and counts of requests, documents and agents
    prompt: float = 1.0
    answer: float = 1.0
    duration: float = 1.0  # the periods over which requests arrive
    pause: float = 1.0  # between an agent's turns

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not (0 < value < math.inf or (name == "pause" and value == 0)):
                raise ValueError(f"the {name} multiplier must be a number above 0, not {value}")

    @property
    def max_tokens(self) -> int:
        return round(USUAL_MAX_TOKENS * max(1, self.answer))


UNSCALED = Sizes()
