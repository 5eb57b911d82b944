"""The blocks that our running requests hold on one engine, now and at their peak."""

import math
from collections import defaultdict
from collections.abc import Mapping

from kvgate.admission.engine.forecast import Forecast, Peak, Shape, draw_curves
from kvgate.admission.engine.prefix_tree import Match, PrefixTree
from kvgate.admission.engine.run import Run
from kvgate.admission.messages import TOKEN_BYTES, PoolSpec, Request
from kvgate.admission.ticket import Profile, Ticket


class Ledger:
    """Whole prompt blocks are in the tree, and count once. The rest is private to a request."""

    def __init__(self, spec: PoolSpec) -> None:
        self.tree = PrefixTree(spec.block_size)
        self.runs: dict[Request, Run] = {}
        self.num_sequences = 0
        self._block_size = spec.block_size
        self._prefix_caching = spec.prefix_caching
        self._private_tokens = 0
        self._most_private_tokens = 0  # if every answer ran to its limit
        self._forecast = Forecast()
        self._undrawn: dict[Run, None] = {}

    @property
    def reserved_tokens(self) -> int:
        return self.tree.held_tokens + self._private_tokens

    def match(self, request: Request) -> Match:
        if not self._shares(request):
            return Match()
        first = self.tree.match(request.cache_namespace, request.prompts[0])
        for prompt in request.prompts[1:]:
            other = self.tree.match(request.cache_namespace, prompt)
            first.cached_tokens += other.cached_tokens
            first.held_tokens += other.held_tokens
            first.popular_tokens += other.popular_tokens
        return first

    def new_tokens(self, ticket: Ticket, match: Match) -> int:
        """The room that a request takes as it starts."""
        request = ticket.request
        copies = 1 if self._shares(request) else request.n
        part_blocks = request.num_sequences * self._block_size
        return ticket.num_prompt_tokens * copies - match.held_tokens + part_blocks

    def worst_case_tokens(self, ticket: Ticket, match: Match) -> int:
        answers = ticket.request.num_sequences * ticket.request.max_tokens
        newcomer = self.new_tokens(ticket, match) + answers
        return self.tree.held_tokens + self._most_private_tokens + newcomer

    def peak_tokens(self, ticket: Ticket, match: Match, kept: Mapping[str, float]) -> Peak:
        self._draw()
        shape = _shape(ticket.request, 0.0, self.new_tokens(ticket, match))
        [curve] = draw_curves(ticket.profile.lengths, [shape])
        return self._forecast.peak_tokens(self.reserved_tokens, curve, kept)

    def tenant_tokens(self, tenant: str) -> int:
        """What a tenant holds, with each answer at its forecast length or beyond."""
        return self.tree.held_by_tenant[tenant] + sum(
            max(run.private_tokens, sum(run.tail_tokens) + run.ticket.num_output_tokens)
            for request, run in self.runs.items()
            if request.tenant == tenant
        )

    def open(self, ticket: Ticket, now: float) -> Run:
        request, leaves = ticket.request, []
        tails = [len(prompt) // TOKEN_BYTES for prompt in request.prompts]
        if self._shares(request):
            namespace = request.cache_namespace
            leaves = [self.tree.acquire(namespace, p, request.tenant) for p in request.prompts]
            tails = [num_tokens % self._block_size for num_tokens in tails]
        run = self.runs[request] = Run(ticket, now, leaves, tails)
        self._resize(run)
        self._undrawn[run] = None
        run.most_private_tokens = self._private(run, request.max_tokens)
        self._most_private_tokens += run.most_private_tokens
        self.num_sequences += request.num_sequences
        return run

    def advance(self, run: Run, generated_tokens: float) -> None:
        request = run.ticket.request
        generated_tokens = min(generated_tokens, request.max_tokens)
        if generated_tokens != run.generated_tokens:
            if not request.forced_output:
                run.ticket.profile.lengths.advanced(run.generated_tokens, generated_tokens)
            run.generated_tokens = generated_tokens
            self._resize(run)

    def close(self, run: Run) -> int:
        """Gives the number of tokens that stay cached for this request alone."""
        request = run.ticket.request
        del self.runs[request]
        self._undrawn.pop(run, None)
        if run.curve is not None:
            self._forecast.remove(request.tenant, run.curve)
        self._private_tokens -= run.private_tokens
        self._most_private_tokens -= run.most_private_tokens
        self.num_sequences -= request.num_sequences
        idle_tokens = 0
        for leaf, tail in zip(run.leaves, run.tail_tokens, strict=False):
            full_blocks = int(tail + run.generated_tokens) // self._block_size * request.n
            idle_tokens += self.tree.release(leaf, request.tenant, full_blocks * self._block_size)
        return idle_tokens

    def redraw(self) -> None:
        """Drop the forecast, after progress. It is drawn again only if a decision needs it."""
        self._forecast = Forecast()
        self._undrawn = dict.fromkeys(self.runs.values())
        for run in self._undrawn:
            run.curve = None
        for profile in {run.ticket.profile for run in self._undrawn}:
            profile.lengths.update()

    def _draw(self) -> None:
        by_profile: defaultdict[Profile, list[Run]] = defaultdict(list)
        for run in self._undrawn:
            by_profile[run.ticket.profile].append(run)
        self._undrawn.clear()
        for profile, runs in by_profile.items():
            curves = draw_curves(profile.lengths, [self._shape(run) for run in runs])
            for run, curve in zip(runs, curves, strict=True):
                run.curve = curve
            self._forecast.add(profile.policy.name, curves)

    def _shape(self, run: Run) -> Shape:
        request, freed = run.ticket.request, run.private_tokens
        if request.n == 1:  # else the prompt stays until the last choice ends
            freed += sum(map(self.tree.exclusive_tokens, run.leaves))
        return _shape(request, run.generated_tokens, freed)

    def _shares(self, request: Request) -> bool:
        return self._prefix_caching and request.reads_cache

    def _resize(self, run: Run) -> None:
        private_tokens = self._private(run, run.generated_tokens)
        self._private_tokens += private_tokens - run.private_tokens
        run.private_tokens = private_tokens

    def _private(self, run: Run, generated_tokens: float) -> int:
        size, num_blocks = self._block_size, 0
        for tail in run.tail_tokens:
            num_blocks += math.ceil((tail + generated_tokens) / size)
        return num_blocks * size * run.ticket.request.n


def _shape(request: Request, generated_tokens: float, freed_tokens: int) -> Shape:
    limit, forced = request.max_tokens, request.forced_output
    return generated_tokens, limit, request.num_sequences, freed_tokens, forced
