"""The admission core of a process that may decide, or may follow another."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from kvgate.admission import (
    Admission,
    Decision,
    Pause,
    Refuse,
    Request,
    Slice,
    Start,
    TenantPolicy,
    TenantStatus,
    Usage,
)
from kvgate.admission.lanes import tenant_of
from kvgate.fleet.sharing import messages as say
from kvgate.fleet.sharing.veil import packed, veiled, veiled_name
from kvgate.outcome import Refusal

# The time that it takes to notice a lost decider was not spent in a queue that moved.
MIN_WAIT_AFTER_CHANGE_SECONDS = 2.0


@dataclass(eq=False, slots=True)
class _Entry:
    number: int
    policy: TenantPolicy
    deadline: float
    is_own: bool  # this host's, and not that of a guest from another
    pool: str | None = None  # while it runs
    told: tuple[int, bool] = (0, False)  # its progress, as the decider has it


class SharedCore:
    """Takes the same events as `Admission`, which it keeps informed in either state."""

    def __init__(self, admission: Admission, secret: Callable[[], str]) -> None:
        self._admission, self._secret = admission, secret
        self._entries: dict[Request, _Entry] = {}
        self._by_number: dict[int, Request] = {}
        self._numbers = count()
        self._send: say.SendEvent | None = None  # to the decider, while it follows one
        self._decisions: list[Decision] = []

    @property
    def is_following(self) -> bool:
        return self._send is not None

    @property
    def next_poll_at(self) -> float | None:
        return self._admission.next_poll_at

    def submit(self, request: Request, now: float) -> None:
        secret = self._secret()
        request.prompts = [veiled(prompt, secret) for prompt in request.prompts]
        request.cache_namespace = veiled_name(request.cache_namespace, secret)
        self.book(request, now, self._admission.policy_of(request.tenant), None, is_own=True)

    def book(
        self, request: Request, now: float, policy: TenantPolicy, pool: str | None, *, is_own: bool
    ) -> None:
        """For a request that is veiled already. With a `pool`, it runs there. Raises `Refusal`."""
        asked = request.max_wait_seconds
        seconds = policy.max_wait_seconds if asked is None else asked
        entry = _Entry(next(self._numbers), policy, now + seconds, is_own, pool)
        if pool is not None:
            self._admission.adopt(Start(request, pool, 0), now, policy, is_underway=True)
        elif self._send is None:
            self._admission.submit(request, now, policy)
        self._entries[request], self._by_number[entry.number] = entry, request
        if self._send is not None:
            self._send(_booking(request, entry))

    def first_output(self, request: Request, now: float) -> None:
        self._admission.first_output(request, now)
        if self._send is not None:
            self._send(say.FirstOutput(self._entries[request].number))

    def sliced(self, request: Request, now: float, usage: Usage | None) -> None:
        """A new decider takes it for waiting, and may have refused it while its slice was out."""
        if self._send is None:
            self._admission.sliced(request, now, usage)
        elif entry := self._entries.get(request):
            self._send(say.Sliced(entry.number, usage))

    def requeue(self, request: Request, now: float, *, busy: bool) -> None:
        if request not in self._entries:  # as in `sliced`
            return
        entry = self._stopped(request)
        if self._decides(request):
            self._admission.requeue(request, now, busy=busy)
        else:
            self._admission.finish(request, now)
            request.num_output_tokens = 0
            self._wait_again(request, say.Requeue(entry.number, request.pools, busy), now)

    def paused(self, request: Request, now: float, answer: bytes) -> None:
        entry, answer = self._stopped(request), veiled(answer, self._secret())
        if self._decides(request):
            self._admission.paused(request, now, answer)
        else:
            self._admission.finish(request, now)
            request.pause(answer)
            self._wait_again(request, say.Paused(entry.number, request.pools, packed(answer)), now)

    def finish(self, request: Request, now: float, usage: Usage | None = None) -> Usage:
        if entry := self._entries.pop(request, None):
            del self._by_number[entry.number]
            if self._send is not None:
                self._send(say.Finish(entry.number, usage))
        self._decisions = [each for each in self._decisions if each.request is not request]
        charge = self._admission.finish(request, now, usage)
        return charge if charge.prompt_tokens else usage or charge

    def poll(self, now: float) -> list[Decision]:
        decisions, self._decisions = self._decisions, []
        own = self._admission.poll(now)
        if self._send is None:  # else it has only a part of the picture
            for decision in own:
                if isinstance(decision, Start):
                    self._entries[decision.request].pool = decision.pool
                elif isinstance(decision, Refuse):
                    self._forget(decision.request)
            decisions += own
        return decisions

    def follow(self, send: say.SendEvent, now: float) -> None:
        """From now on another process decides. It is told what runs, and then what waits."""
        self._send = send
        for request, entry in sorted(self._entries.items(), key=lambda item: not item[1].pool):
            if entry.pool is None:
                self._admission.finish(request, now)
                _renew_wait(request, entry, now)
            entry.told = request.num_output_tokens, request.can_pause
            send(_booking(request, entry))

    def unfollow(self, now: float) -> None:
        """From now on it decides."""
        was_following, self._send = self._send is not None, None
        for request, entry in list(self._entries.items()) if was_following else ():
            if entry.pool is None:
                self._submit_again(request, now)

    def receive(self, verdict: say.Verdict, now: float) -> None:
        """Poll afterwards."""
        if (request := self._by_number.get(verdict.number)) is None:
            return  # it has ended meanwhile
        if isinstance(verdict, say.Started | say.Refused):
            wait = verdict.wait
            request.predicted_wait_seconds = wait.predicted_seconds
            request.held_seconds.update(wait.held_seconds)
            request.would_wait_for = wait.would_wait_for
        match verdict:
            case say.Started(pool=pool):
                entry = self._entries[request]
                start = Start(request, pool, verdict.num_cached_tokens, verdict.max_cached_tokens)
                entry.pool = pool
                self._admission.finish(request, now)  # a change of decider can start it twice
                self._admission.adopt(start, now, entry.policy, is_underway=False)
                self._decisions.append(start)
            case say.SendSlice():
                self._decisions.append(Slice(request, verdict.pool, verdict.num_tokens))
            case say.Refused(retry_after_seconds=seconds):
                self._forget(request)
                refusal = Refusal(verdict.outcome, verdict.message, retry_after_seconds=seconds)
                self._decisions.append(Refuse(request, refusal))
            case say.PleasePause():
                self._decisions.append(Pause(request))

    def tell_progress(self) -> None:
        """Call often. It is also what shows a decider that this process is alive."""
        if self._send is None:
            return
        changed = []
        for request, entry in self._entries.items():
            if (progress := (request.num_output_tokens, request.can_pause)) != entry.told:
                entry.told = progress
                changed.append((entry.number, *progress))
        self._send(say.Progress(changed))

    def doubt(self, pool: str) -> None:
        if self._send is not None:
            self._send(say.Doubt(pool))

    def own_tenants(self, model: str) -> list[TenantStatus]:
        """This host's part of the whole, so that the hosts' figures can be summed."""
        waiting, running, paused = Counter[str](), Counter[str](), Counter[str]()
        for request, entry in self._entries.items():
            if entry.is_own and request.model == model:
                (running if entry.pool else waiting)[name := tenant_of(request.tenant)] += 1
                paused[name] += not entry.pool and request.num_pauses > 0
        return [TenantStatus(n, waiting[n], running[n], paused[n]) for n in waiting | running]

    def _decides(self, request: Request) -> bool:
        """A request that runs on an engine unknown here is in no core of ours."""
        return self._send is None and self._admission.has(request)

    def _wait_again(self, request: Request, event: say.Event, now: float) -> None:
        if self._send is None:
            self._submit_again(request, now)
        else:
            self._send(event)

    def _submit_again(self, request: Request, now: float) -> None:
        _renew_wait(request, entry := self._entries[request], now)
        try:
            self._admission.submit(request, now, entry.policy)
        except Refusal as refusal:
            self._forget(request)
            self._decisions.append(Refuse(request, refusal))

    def _stopped(self, request: Request) -> _Entry:
        entry = self._entries[request]
        entry.pool, entry.told = None, (0, False)
        return entry

    def _forget(self, request: Request) -> None:
        del self._by_number[self._entries.pop(request).number]


def _renew_wait(request: Request, entry: _Entry, now: float) -> None:
    request.max_wait_seconds = max(entry.deadline - now, MIN_WAIT_AFTER_CHANGE_SECONDS)


def _booking(request: Request, entry: _Entry) -> say.Book:
    bare = copy.copy(request)
    bare.prompts, bare.held_seconds = [], dict(request.held_seconds)
    return say.Book(entry.number, bare, [*map(packed, request.prompts)], entry.policy, entry.pool)
