"""A request while it runs."""

from dataclasses import dataclass

from kvgate.admission.engine.forecast import Curve
from kvgate.admission.engine.prefix_tree import Node
from kvgate.admission.ticket import Ticket


@dataclass(eq=False, slots=True)
class Run:
    """A ticket's reservation on one pool."""

    ticket: Ticket
    started_at: float
    leaves: list[Node]
    tail_tokens: list[int]  # of each prompt, the tokens outside the tree
    private_tokens: int = 0  # blocks for those tails and for the answers so far
    most_private_tokens: int = 0  # the same, if the answers ran to their limit
    generated_tokens: float = 0.0  # per sequence
    first_step: float = 0.0  # the pool's step count when it began to decode
    curve: Curve | None = None
