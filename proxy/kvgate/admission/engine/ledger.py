"""The room that our running requests hold on one engine, now and at their peak."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Mapping

from kvgate.admission.engine.footprint import Footprint
from kvgate.admission.engine.forecast import Forecast, Peak, Shape, draw_curves
from kvgate.admission.engine.prefix_tree import Match, PrefixTree
from kvgate.admission.engine.run import Run
from kvgate.admission.lengths import AnswerLengths
from kvgate.admission.messages import TOKEN_BYTES, PoolSpec, Request
from kvgate.admission.ticket import Ticket

# A waiting list of prompts is judged by a few of them, or every decision would pay for its length.
SAMPLED_PROMPTS = 4
# Tenants' answer lengths are brought up to date in turns, this many at each redraw.
UPDATES_PER_REDRAW = 4


class Ledger:
    """Whole prompt blocks are in the tree, and count once. The rest is private to a request."""

    def __init__(self, spec: PoolSpec) -> None:
        self.tree = PrefixTree(spec.block_size)
        self.footprint = Footprint()
        self.runs: dict[Request, Run] = {}
        self.num_sequences = 0
        self._block_size = spec.block_size
        self._prefix_caching = spec.prefix_caching
        self._private_tokens = 0
        self._private_room = 0.0
        self._most_private_room = 0.0
        self._booked_room: defaultdict[str, float] = defaultdict(float)  # by tenant
        self._seated_tenants: Counter[str] = Counter()
        self._forecast = Forecast()
        self._undrawn: dict[Run, None] = {}
        self._stale_lengths: OrderedDict[AnswerLengths, None] = OrderedDict()

    @property
    def num_tokens(self) -> int:
        return self.tree.held_tokens + self._private_tokens

    @property
    def room(self) -> float:
        return self.footprint.per_token * self.tree.held_tokens + self._private_room

    def match(self, request: Request, *, exact: bool = False) -> Match:
        if not self._shares(request):
            return Match()
        namespace, prompts = request.cache_namespace, request.prompts
        if len(prompts) == 1:
            return self.tree.match(namespace, prompts[0])
        sample = prompts[:: 1 if exact else math.ceil(len(prompts) / SAMPLED_PROMPTS)]
        matches = [self.tree.match(namespace, prompt) for prompt in sample]
        scale = request.num_prompt_tokens * TOKEN_BYTES / max(1, sum(map(len, sample)))
        counts = ((m.cached_tokens, m.held_tokens, m.popular_tokens) for m in matches)
        cached, held, popular = (int(scale * sum(each)) for each in zip(*counts, strict=True))
        return Match(cached, held, popular, matches[0].nodes)

    def new_room(self, ticket: Ticket, match: Match, answer_tokens: int = 0) -> float:
        """What a request takes as it starts, or once each of its answers is this long."""
        request, size = ticket.request, self._block_size
        own_tokens = self._own_prompt_tokens(request, match.held_tokens) + answer_tokens
        in_blocks = (int(own_tokens) // size + 1) * size
        room = self.footprint.room(in_blocks) + self.footprint.saved_state * bool(answer_tokens)
        return request.num_sequences * room

    def worst_case_room(self, ticket: Ticket, match: Match) -> float:
        held = self.footprint.per_token * self.tree.held_tokens + self._most_private_room
        return held + self.new_room(ticket, match, ticket.request.max_tokens)

    def peak(self, ticket: Ticket, match: Match, kept: Mapping[str, float], capacity: int) -> Peak:
        self._draw()
        request, room = ticket.request, self.new_room(ticket, match)
        own_tokens = self._own_prompt_tokens(request, match.held_tokens)
        shape = self._shape(request, 0.0, room, own_tokens)
        [curve] = draw_curves([ticket.profile.lengths], [shape], self.footprint)
        peak = self._forecast.peak(self.room + room, curve, kept, capacity)
        # Each turn leaves the last one's windows and states in the cache, where they are of no use
        # and yet push out the conversations that have paused longest.
        tails = self._private_room - self.footprint.per_token * self._private_tokens
        return Peak(peak.running, peak.with_seats + max(kept.values(), default=0) * tails)

    def freed_room(self, run: Run) -> float:
        """If one of its sequences ended now. With several, the prompt stays for the last."""
        own = sum(map(self.tree.exclusive_tokens, run.leaves)) if run.ticket.request.n == 1 else 0
        return run.private_room + self.footprint.per_token * own

    def seated_tenants(self) -> Collection[str]:
        """Those whose running requests are likely to leave seats."""
        return self._seated_tenants

    def tenant_room(self, tenant: str) -> float:
        """What a tenant holds, with each answer at its forecast length or beyond."""
        shared = self.footprint.per_token * self.tree.held_by_tenant[tenant]
        return shared + self._booked_room.get(tenant, 0.0)

    def tails(self, run: Run, generated_tokens: float) -> tuple[int, float, bool]:
        """What its windows and states depend on: sequences, their own tokens, a block crossed."""
        request, size = run.ticket.request, self._block_size
        in_blocks = math.ceil((run.own_prompt_tokens + generated_tokens) / size) * size
        return request.num_sequences, in_blocks, generated_tokens > self._to_block_end(request)

    def open(self, ticket: Ticket, now: float) -> Run:
        request, leaves, held_before = ticket.request, [], self.tree.held_tokens
        tails = [len(prompt) // TOKEN_BYTES for prompt in request.prompts]
        if self._shares(request):
            namespace = request.cache_namespace
            leaves = [self.tree.acquire(namespace, p, request.tenant) for p in request.prompts]
            tails = [num_tokens % self._block_size for num_tokens in tails]
        shared = request.num_prompt_tokens - sum(tails) - (self.tree.held_tokens - held_before)
        run = Run(ticket, now, leaves, tails, self._own_prompt_tokens(request, shared))
        self.runs[request], self._undrawn[run] = run, None
        self.num_sequences += request.num_sequences
        self._resize(run, limits=True)
        self._note_seat(run)
        return run

    def advance(self, run: Run, generated_tokens: float) -> None:
        request, lengths = run.ticket.request, run.ticket.profile.lengths
        generated_tokens = min(generated_tokens, request.max_tokens)
        if generated_tokens != run.generated_tokens:
            if not request.forced_output:
                earlier = request.num_earlier_tokens
                lengths.advanced(earlier + run.generated_tokens, earlier + generated_tokens)
                self._stale_lengths[lengths] = None
            run.generated_tokens = generated_tokens
            self._resize(run)

    def close(self, run: Run, *, computed: bool) -> float:
        """Gives the room that stays cached for this request alone."""
        request, size, per_token = run.ticket.request, self._block_size, self.footprint.per_token
        del self.runs[request]
        self._undrawn.pop(run, None)
        if run.curve is not None:
            self._forecast.add([run.curve], [run.seated_tenant], -1)
        self._book(run, -1)
        if run.seated_tenant is not None:
            self._seated_tenants[request.tenant] -= 1
            if not self._seated_tenants[request.tenant]:
                del self._seated_tenants[request.tenant]
        self.num_sequences -= request.num_sequences
        if not self.runs:  # rounding errors end here
            self._private_room = self._most_private_room = 0.0
            self._booked_room.clear()
        # Its windows and states stay cached too, and push older prefixes out sooner.
        tail_tokens = (run.private_room / per_token - run.private_tokens) / len(request.prompts)
        idle_tokens = 0
        for leaf, tail in zip(run.leaves, run.tail_tokens, strict=False):
            blocks = int(tail + run.generated_tokens) // size * request.n + round(
                tail_tokens / size
            )
            unseen = blocks * size if computed else 0
            idle_tokens += self.tree.release(leaf, request.tenant, unseen, computed=computed)
        return per_token * (idle_tokens + tail_tokens)  # as in `peak`, they count twice

    def change_footprint(self, footprint: Footprint) -> None:
        self.footprint = footprint
        for run in self.runs.values():
            self._resize(run, limits=True)
        self.redraw()

    def redraw(self) -> None:
        """Drop the forecast, after progress. It is drawn again only if a decision needs it."""
        self._forecast = Forecast()
        self._undrawn = dict.fromkeys(self.runs.values())
        self._seated_tenants.clear()
        for run in self._undrawn:
            run.curve = None
            self._note_seat(run)
        for _ in range(min(UPDATES_PER_REDRAW, len(self._stale_lengths))):
            self._stale_lengths.popitem(last=False)[0].update()

    def _note_seat(self, run: Run) -> None:
        tenant = run.ticket.request.tenant
        run.seated_tenant = tenant if run.ticket.profile.returns.seat_chance else None
        if run.seated_tenant is not None:
            self._seated_tenants[tenant] += 1

    def _draw(self) -> None:
        if not (runs := list(self._undrawn)):
            return
        self._undrawn.clear()
        shapes = [
            self._shape(
                r.ticket.request, r.generated_tokens, self.freed_room(r), r.own_prompt_tokens
            )
            for r in runs
        ]
        curves = draw_curves([run.ticket.profile.lengths for run in runs], shapes, self.footprint)
        for run, curve in zip(runs, curves, strict=True):
            run.curve = curve
        self._forecast.add(curves, [run.seated_tenant for run in runs])

    def _shape(self, request: Request, generated: float, freed: float, own_prompt: float) -> Shape:
        limit, forced, count = request.max_tokens, request.forced_output, request.num_sequences
        to_block_end = self._to_block_end(request) - generated
        own, earlier = own_prompt + generated, request.num_earlier_tokens
        return Shape(earlier + generated, earlier + limit, forced, count, freed, own, to_block_end)

    def _shares(self, request: Request) -> bool:
        return self._prefix_caching and request.reads_cache

    def _own_prompt_tokens(self, request: Request, shared_tokens: int) -> float:
        sharers = request.num_sequences if self._shares(request) else len(request.prompts)
        return (request.num_prompt_tokens - shared_tokens) / sharers

    def _to_block_end(self, request: Request) -> int:
        return self._block_size - len(request.prompts[0]) // TOKEN_BYTES % self._block_size

    def _resize(self, run: Run, *, limits: bool = False) -> None:
        self._book(run, -1)
        run.private_tokens, run.private_room = self._private(run, run.generated_tokens)
        if limits:
            ticket = run.ticket
            forecast = ticket.num_output_tokens / ticket.request.num_sequences
            run.most_private_room = self._private(run, ticket.request.max_tokens)[1]
            if ticket.profile.policy.max_kv_share:
                run.booked_room = self._private(run, forecast)[1]
        run.booked_room = max(run.booked_room, run.private_room)
        self._book(run, 1)

    def _book(self, run: Run, sign: int) -> None:
        self._private_tokens += sign * run.private_tokens
        self._private_room += sign * run.private_room
        self._most_private_room += sign * run.most_private_room
        self._booked_room[run.ticket.request.tenant] += sign * run.booked_room

    def _private(self, run: Run, generated_tokens: float) -> tuple[int, float]:
        """Its tokens outside the tree, and their room with its windows and states."""
        size, num_blocks, footprint = self._block_size, 0, self.footprint
        for tail in run.tail_tokens:
            num_blocks += math.ceil((tail + generated_tokens) / size)
        num_tokens = num_blocks * size * run.ticket.request.n
        room = footprint.per_token * num_tokens
        if footprint.per_window_token or footprint.state or footprint.saved_state:
            count, *lengths = self.tails(run, generated_tokens)
            room += count * float(footprint.tail(*lengths))
        return num_tokens, room
