"""What each tenant has been given, and what each class is owed. Nothing else writes these."""

from collections import defaultdict
from collections.abc import Iterable

from kvgate.admission.messages import Priority
from kvgate.admission.ticket import Profile, Ticket

# A waiting class earns this share of what higher classes are given, so that it never starves.
CLASS_FLOOR_SHARE = 0.05


class FairShare:
    def __init__(self) -> None:
        self.service: defaultdict[Profile, float] = defaultdict(float)  # cost divided by weight
        self.floor_credit = [0.0] * len(Priority)
        self._levels = [0.0] * len(Priority)  # of the least served tenant of each class

    def join(self, profile: Profile) -> None:
        """A tenant has work again. Idling has earned it no credit."""
        level = self._levels[profile.policy.priority.rank]
        self.service[profile] = max(self.service[profile], level)

    def change_class(self, profile: Profile) -> None:
        """Service counts only within a class."""
        self.service[profile] = self._levels[profile.policy.priority.rank]

    def charge(self, profile: Profile, cost: float) -> None:
        self.service[profile] += cost / profile.policy.weight

    def started(self, ticket: Ticket, waiting: Iterable[Profile]) -> None:
        rank, cost = ticket.rank, ticket.cost
        others = [(other.policy.priority.rank, self.service[other]) for other in waiting]
        rivals = [service for other_rank, service in others if other_rank == rank]
        least = min(rivals) if rivals else self.service[ticket.profile]
        self._levels[rank] = max(self._levels[rank], least)
        self.charge(ticket.profile, cost)
        self.floor_credit[rank] = max(0.0, self.floor_credit[rank] - cost)
        for lower in {other_rank for other_rank, _ in others if other_rank > rank}:
            self.floor_credit[lower] += CLASS_FLOOR_SHARE * cost
