"""One budget for the memory that requests hold, of which nobody can take all.

A request that holds memory may keep it for minutes, so order alone would not help a newcomer. Room
is left for it beforehand: a caller may hold only as much as it leaves free. One alone gets half,
and two get a third each. What a caller holds is the mean of its member's and its tenant's, so a
member that has its fill leaves room for colleagues, and a tenant gets two thirds at most.

A body that does not fit stays unread, in its client's hands, and waits in the line. Its member's
later requests wait behind it. Once the member holds next to nothing, so that its own requests will
free no more, the tenant's wait too, and once the tenant holds next to nothing, everybody's. So
room is saved up for a large request, and one that has its fill holds up nobody else.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from kvgate.outcome import Outcome, Refusal
from kvgate.turns import Caller, Line, Stops, Waiter

SMALL_BYTES = 1 << 20
# Larger amounts leave this share free, and small ones may use it past the line. So a few slow
# uploads cannot hold up every chat.
KEPT_FOR_SMALL = 1 / 16
# Each class that has tenants is left this share by those below it: by default, room for a body of
# 9 MB. What the class holds is part of it, or a busy one could shut the others out.
KEPT_FOR_CLASS = 1 / 6
# Each request holds a connection too. A caller may have this many for each one that it leaves.
REQUESTS_PER_FREE = 4
_SLACK_BYTES = 8 << 10  # a short prompt grows by its template
_FULL = "Your requests hold all the memory that kvgate has for them. Send fewer at once."


@dataclass(slots=True)
class _Use:
    """Of a member, a tenant, a class, or everybody."""

    num_requests: int = 0
    num_bytes: int = 0
    passed_bytes: int = 0  # of those, held by requests that went past the line
    unread_bytes: int = 0  # beside those, what its waiting requests' connections have buffered
    parts: dict[str, "_Use"] = field(default_factory=dict)  # the tenants, or a tenant's members

    @property
    def is_light(self) -> bool:
        return self.num_bytes - self.passed_bytes <= SMALL_BYTES


@dataclass(eq=False, slots=True)
class _Body(Waiter):
    holding: "Holding"
    unread_bytes: int


class Memory:
    def __init__(self, max_bytes: int, max_requests: int) -> None:
        self.max_bytes, self.max_requests = max_bytes, max_requests
        self.ranks: set[int] = set()  # of the classes that have tenants
        self._all = _Use()
        self._classes: defaultdict[int, _Use] = defaultdict(_Use)
        self.line: Line[_Body] = Line("kvgate is short of memory for request bodies")

    @property
    def num_bytes(self) -> int:
        return self._all.num_bytes + self._all.unread_bytes

    @property
    def num_requests(self) -> int:
        return self._all.num_requests

    def open(self, caller: Caller, head_bytes: int) -> "Holding":
        """`close` must follow."""
        place, everybody = caller.place, self._all
        if (tenant := everybody.parts.get(place.tenant)) is None:
            tenant = everybody.parts[place.tenant] = _Use()
        if (member := tenant.parts.get(place.member)) is None:
            member = tenant.parts[place.member] = _Use()
        holding = Holding(self, caller, (member, tenant, self._classes[place.rank], everybody))
        num_own = (member.num_requests + tenant.num_requests) / 2
        num_allowed = max(1, REQUESTS_PER_FREE * (self.max_requests - everybody.num_requests))
        for use in holding.uses:
            use.num_requests += 1
        if num_own >= num_allowed:
            self.close(holding)
            message = "You have more requests open than kvgate has connections for. Send fewer."
            raise Refusal(Outcome.QUEUE_FULL, message)
        if head_bytes:
            if not self.fits(holding, head_bytes):
                self.close(holding)
                raise Refusal(Outcome.QUEUE_FULL, _FULL)
            holding.resize(head_bytes)
        return holding

    def close(self, holding: "Holding") -> None:
        holding.resize(0)
        member, tenant, _, everybody = holding.uses
        for use in holding.uses:
            use.num_requests -= 1
        if not member.num_requests:
            del tenant.parts[holding.caller.place.member]
        if not tenant.num_requests:
            del everybody.parts[holding.caller.place.tenant]

    def fits(self, holding: "Holding", more_bytes: int) -> bool:
        member, tenant, _, _ = holding.uses
        own_bytes = 0 if tenant.is_light else (member.num_bytes + tenant.num_bytes) // 2
        return self._has_room(holding, own_bytes, more_bytes)

    async def wait(self, holding: "Holding", more_bytes: int, unread_bytes: int) -> None:
        self.line.join(body := _Body(holding.caller, more_bytes, holding, 0))
        if self.line.oldest_of_member(holding.caller.place) is body:
            self.wake()
        if body.is_admitted:
            return
        if self._may_pass(holding, more_bytes):
            self.line.leave(body)
            holding.pass_line(more_bytes)
            return
        self._make_room_to_wait(body, unread_bytes)
        try:
            await self.line.wait(body)
        except BaseException:
            self._set_unread(body, 0)
            self.wake()
            raise

    def wake(self) -> None:
        while not self.line.is_empty and (body := self.line.admit_next(self._obstacle)):
            self._set_unread(body, 0)
            body.holding.resize(body.holding.num_bytes + int(body.cost))

    def _has_room(self, holding: "Holding", own_bytes: int, more_bytes: int) -> bool:
        kept_bytes = KEPT_FOR_SMALL * self.max_bytes if more_bytes > SMALL_BYTES else 0.0
        if own_bytes:  # else any body within the limit fits, and a newcomer always does
            kept_bytes += own_bytes + more_bytes
            for rank in self.ranks:
                if rank < holding.caller.place.rank:
                    used_bytes = self._classes[rank].num_bytes
                    kept_bytes += max(0, KEPT_FOR_CLASS * self.max_bytes - used_bytes)
        return self.max_bytes - self.num_bytes - more_bytes >= kept_bytes

    def _obstacle(self, body: _Body) -> Stops | None:
        member, tenant, _, everybody = body.holding.uses
        # With nothing held, nothing would ever be freed: only those who wait are in the way.
        if self.fits(body.holding, int(body.cost)) or not everybody.num_bytes:
            return None
        most_bytes = (1 - KEPT_FOR_SMALL) * self.max_bytes - everybody.unread_bytes
        if not member.is_light or body.cost > most_bytes:  # then stopping others would not help
            return Stops.MEMBER
        return Stops.EVERYBODY if tenant.is_light else Stops.TENANT

    def _may_pass(self, holding: "Holding", more_bytes: int) -> bool:
        passed_bytes = self._all.passed_bytes + more_bytes
        is_small = more_bytes <= SMALL_BYTES and passed_bytes <= KEPT_FOR_SMALL * self.max_bytes
        return is_small and self.fits(holding, more_bytes)

    def _make_room_to_wait(self, body: _Body, unread_bytes: int) -> None:
        """In a full line its member's oldest are refused to make room, even if that is itself.

        Those are the likeliest to have hung up. A close does not reach us before the rest of the
        body does, so a caller with much left to send leaves without a sign.
        """
        member, tenant, _, _ = body.holding.uses
        own_bytes = (member.unread_bytes + tenant.unread_bytes) // 2
        wanted_bytes = 0 if self._has_room(body.holding, own_bytes, unread_bytes) else unread_bytes
        while wanted_bytes > 0 and (oldest := self.line.oldest_of_member(body.caller.place)):
            wanted_bytes -= oldest.unread_bytes
            self._set_unread(oldest, 0)
            self.line.leave(oldest, Refusal(Outcome.QUEUE_FULL, _FULL))
        if wanted_bytes <= 0:
            self._set_unread(body, unread_bytes)

    def _set_unread(self, body: _Body, num_bytes: int) -> None:
        for use in body.holding.uses:
            use.unread_bytes += num_bytes - body.unread_bytes
        body.unread_bytes = num_bytes


class Holding:
    """What one request holds."""

    __slots__ = ("_has_passed", "_memory", "caller", "num_bytes", "uses")

    def __init__(self, memory: Memory, caller: Caller, uses: tuple[_Use, _Use, _Use, _Use]) -> None:
        self.caller, self.uses = caller, uses
        self.num_bytes = 0
        self._memory = memory
        self._has_passed = False

    def try_grow(self, more_bytes: int) -> bool:
        if self._has_passed:
            self._set_passed(False)
        if can_grow := self._memory.line.is_empty and self._memory.fits(self, more_bytes):
            self.resize(self.num_bytes + more_bytes)
        return can_grow

    async def grow(self, more_bytes: int, unread_bytes: int) -> None:
        """Waits, once `try_grow` has failed. `unread_bytes` is what it holds meanwhile."""
        await self._memory.wait(self, more_bytes, unread_bytes)

    def pass_line(self, more_bytes: int) -> None:
        self._set_passed(True)
        self.resize(self.num_bytes + more_bytes)

    def insist(self, num_bytes: int) -> None:
        """For a request that has turned out larger than it reserved. It cannot wait for more."""
        if (more_bytes := num_bytes - self.num_bytes) > _SLACK_BYTES:
            self._set_passed(False)
            if not self._memory.fits(self, more_bytes):
                raise Refusal(Outcome.QUEUE_FULL, _FULL)
        self.resize(num_bytes)

    def resize(self, num_bytes: int) -> None:
        """For memory that is spent already, or given back."""
        if change := num_bytes - self.num_bytes:
            self.num_bytes = num_bytes
            for use in self.uses:
                use.num_bytes += change
                if self._has_passed:
                    use.passed_bytes += change
            if change < 0 and not self._memory.line.is_empty:
                self._memory.wake()

    def _set_passed(self, has_passed: bool) -> None:
        for use in self.uses:
            use.passed_bytes += (has_passed - self._has_passed) * self.num_bytes
        self._has_passed = has_passed
