"""Another process's requests, in this process's core."""

from collections.abc import Callable
from functools import partial

from kvgate.admission import Decision, Refuse, Request, Slice, Start
from kvgate.fleet.booking import Bookings
from kvgate.fleet.replicas import Fleet
from kvgate.fleet.sharing import messages as say
from kvgate.fleet.sharing.core import SharedCore
from kvgate.fleet.sharing.veil import unpacked
from kvgate.outcome import Refusal


class Guest:
    def __init__(
        self,
        core: SharedCore,
        bookings: Bookings,
        fleet: Fleet,
        send: Callable[[say.Verdict], None],
        *,
        is_worker: bool,
    ) -> None:
        self._core, self._bookings, self._fleet = core, bookings, fleet
        self._send, self._is_worker = send, is_worker
        self._requests: dict[int, Request] = {}

    def take(self, event: say.Event, now: float) -> None:
        """Poll afterwards. An event may be late, since its request may have been refused."""
        core = self._core
        if isinstance(event, say.Book):
            self._book(event, now)
        elif isinstance(event, say.Progress):
            for number, num_output_tokens, can_pause in event.requests:
                if each := self._requests.get(number):
                    each.num_output_tokens, each.can_pause = num_output_tokens, can_pause
        elif isinstance(event, say.Doubt):
            self._fleet.doubt(event.pool)
            core.doubt(event.pool)
        elif request := self._requests.get(event.number):
            match event:
                case say.FirstOutput():
                    core.first_output(request, now)
                    request.num_output_tokens = request.num_output_tokens or 1
                case say.Sliced():
                    core.sliced(request, now, event.usage)
                case say.Requeue():
                    request.pools = event.pools
                    core.requeue(request, now, busy=event.is_busy)
                case say.Paused():
                    request.pools = event.pools
                    core.paused(request, now, unpacked(event.answer))
                case say.Finish():
                    core.finish(self._forget(event.number), now, event.usage)

    def leave(self, now: float) -> None:
        """If its requests run on, they are now other traffic, which vLLM's gauge shows."""
        for number in list(self._requests):
            self._bookings.admission.disown(self._requests[number], now)
            self._core.finish(self._forget(number), now)

    def _book(self, book: say.Book, now: float) -> None:
        request = book.request
        request.prompts = [*map(unpacked, book.prompts)]
        request.count_tokens()
        self._requests[book.number] = request
        self._bookings.listeners[request] = partial(self._decided, book.number)
        try:
            self._core.book(request, now, book.policy, book.running_in, is_own=self._is_worker)
        except Refusal as refusal:
            self._decided(book.number, Refuse(request, refusal))

    def _decided(self, number: int, decision: Decision) -> None:
        request = decision.request
        wait = say.Wait(
            request.predicted_wait_seconds, dict(request.held_seconds), request.would_wait_for
        )
        if isinstance(decision, Start):
            hits = decision.num_cached_tokens, decision.max_cached_tokens
            self._send(say.Started(number, wait, decision.pool, *hits))
        elif isinstance(decision, Slice):
            self._send(say.SendSlice(number, decision.pool, decision.num_tokens))
        elif isinstance(decision, Refuse):
            self._forget(number)
            why = decision.refusal
            self._send(say.Refused(number, wait, why.outcome, why.message, why.retry_after_seconds))
        else:
            self._send(say.PleasePause(number))

    def _forget(self, number: int) -> Request:
        request = self._requests.pop(number)
        del self._bookings.listeners[request]
        return request
