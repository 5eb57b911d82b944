"""A request while it runs."""

import math
from dataclasses import dataclass

from kvgate.admission.engine.forecast import Curve
from kvgate.admission.engine.prefix_tree import Node
from kvgate.admission.ticket import Ticket


@dataclass(eq=False, slots=True)
class Run:
    """A ticket's reservation on one engine."""

    ticket: Ticket
    started_at: float
    leaves: list[Node]
    tail_tokens: list[int]  # of each prompt, the tokens outside the tree
    own_prompt_tokens: float  # per sequence: those that no running request held already
    private_tokens: int = 0  # blocks for those tails and for the answers so far
    private_room: float = 0.0  # what those take, with its windows and states
    most_private_room: float = 0.0  # the same, if the answers ran to their limit
    booked_room: float = 0.0  # the same, with the answers at least at their forecast length
    generated_tokens: float = 0.0  # per sequence
    first_step: float = 0.0  # the engine's step count when it began to decode
    curve: Curve | None = None
    seated_tenant: str | None = None  # its tenant, if it is likely to leave a seat
    is_sliced: bool = False  # its prompt is being fed, and the request itself has not been sent
    known_tokens: int = 0  # of its prompt: cached when it began, or by its slices since
    max_cached_tokens: int | None = None  # what was cached before, once a slice has computed more
    asked_to_pause_at: float = math.inf
