"""A counted request: what admission is asked for, and what each replica is sent."""

from dataclasses import dataclass

from kvgate.admission import TOKEN_BYTES, Request, Usage
from kvgate.api import (
    Api,
    Demand,
    Json,
    OutputLimit,
    Piece,
    check_window,
    slice_body,
    upstream_body,
)
from kvgate.counting import Counted, Counter
from kvgate.fleet.catalog import Target, pools_of
from kvgate.gateway.exchange import Exchange
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import ContextOverflow, Tenant
from kvgate.telemetry.record import Recorder
from kvgate.tenancy import Size
from kvgate.upstream import FrontEnd, Replica
from kvgate.upstream.discovery import MESSAGES_SALT_SINCE, REPEATED_IDS_SINCE

# Admission's work grows with the number of prompts, so a longer list is booked as this many.
_MAX_BOOKED_PROMPTS = 1024


@dataclass(slots=True)
class Job:
    tenant: Tenant
    demand: Demand
    target: Target
    counter: Counter
    counted: Counted
    limit: OutputLimit
    request: Request
    cache_salt: str | None

    @property
    def size(self) -> Size:
        request, least_output = self.request, self.demand.least_output_tokens
        # Where the prompt is an estimate, so is the room that is left for the answer.
        least_output = min(least_output if self.counted.exact else 1, self.limit.max_tokens)
        return Size(
            prompt_tokens=request.num_prompt_tokens,
            least_prompt_tokens=self.counted.least_tokens,
            least_output_tokens=least_output * (request.num_sequences if least_output > 1 else 1),
            most_tokens=self.counted.is_unpriced * self.target.window * len(request.prompts),
        )

    @property
    def may_lift_limit(self) -> bool:
        """Whether we have set a limit without knowing the room, in an API that needs none."""
        is_optional = self.demand.api in (Api.CHAT, Api.CHAT_BATCH, Api.RESPONSES)
        return self.limit.lowered and not self.counted.exact and is_optional

    @property
    def supplies_limit(self) -> bool:
        """Whether our limit stands in for the model's own default, which may be lower."""
        is_default = self.demand.max_tokens is None and self.demand.api is not Api.COMPLETIONS
        return self.limit.lowered and is_default

    @property
    def lowered_max_tokens(self) -> int | None:
        return self.limit.max_tokens if self.limit.lowered else None

    @property
    def num_bytes(self) -> int:
        """The memory that it holds."""
        return TOKEN_BYTES * self.request.num_prompt_tokens + (
            self.demand.num_bytes if self.demand.body else 0
        )

    def lift_limit(self) -> None:
        self.limit = OutputLimit(self.limit.max_tokens, lifted=True)

    def body_for(
        self, replica: Replica, exchange: Exchange, changes: Json | None = None
    ) -> list[Piece]:
        request_id = exchange.id
        if self.demand.api is Api.RESPONSES and exchange.config.keeps_responses:
            request_id += replica.tag  # so that any proxy can tell where the response is stored
        return upstream_body(
            self.demand,
            model=self.target.name,
            limit=self.limit,
            priority=self.tenant.priority.rank,
            request_id=request_id,
            cache_salt=self.cache_salt,
            vllm_adds_prefix=_is_rust(replica),
            changes=changes,
        )

    def headers_for(self, replica: Replica, exchange: Exchange) -> dict[str, str]:
        headers = {}
        if exchange.record.request_id != exchange.id and not _is_older(replica, REPEATED_IDS_SINCE):
            headers["X-Request-Id"] = exchange.record.request_id
        # This API has no such field in its body.
        if self.demand.api.wire.is_anthropic and (priority := self.tenant.priority.rank):
            headers["X-Vllm-Priority"] = str(priority)
        return headers

    def slice_for(self, request_id: str, num_tokens: int, answer_ids: bytes) -> bytes:
        return slice_body(
            memoryview(self.counted.prompts[0] + answer_ids)[: num_tokens * TOKEN_BYTES],
            model=self.target.name,
            priority=self.tenant.priority.rank,
            request_id=f"{request_id}-slice-{num_tokens}",
            cache_salt=self.cache_salt,
        )

    def drop_body(self, exchange: Exchange, *, keeps_options: bool) -> None:
        """An answer can stream for minutes, and by then only the token ids are needed.

        One that may be continued `keeps_options`: all its fields but the prompt.
        """
        if keeps_options:
            self.demand.num_bytes = self.demand.body.keep_without(
                str(self.demand.api.wire.prompt_field)
            )
        else:
            self.demand.body.clear()
        exchange.hold(self.num_bytes)

    def verify(self, usage: Usage | None, recorder: Recorder) -> None:
        """Check our count against vLLM's."""
        if usage and not self.counter.verify(self.demand, self.counted, usage.prompt_tokens):
            recorder.mismatch(self.target.model)


def make_job(
    exchange: Exchange,
    tenant: Tenant,
    demand: Demand,
    target: Target,
    counter: Counter,
    counted: Counted,
    cache_salt: str | None,
) -> Job:
    demand.prompts = []  # the body has the same text, and takes less room
    limit = check_window(
        demand,
        longest_prompt_tokens=counted.longest_tokens,
        exact=counted.exact,
        window=target.window,
        clamp=tenant.on_context_overflow is ContextOverflow.CLAMP,
        max_output_tokens=tenant.max_output_tokens,
        is_partial=counted.is_partial,
    )
    if tenant.cache_salt and demand.api.wire.is_anthropic:
        _check_salt_is_obeyed(target)
    if is_merged := len(counted.prompts) > _MAX_BOOKED_PROMPTS and not demand.api.generates:
        starts = range(_MAX_BOOKED_PROMPTS)
        counted.prompts = [b"".join(counted.prompts[i::_MAX_BOOKED_PROMPTS]) for i in starts]
    may_end_early = demand.forced_output and demand.least_output_tokens < limit.max_tokens
    request = Request(
        tenant=tenant.lane,
        model=target.model,
        prompts=counted.prompts,
        max_tokens=limit.max_tokens,
        n=demand.n,
        stream=demand.stream,
        hides_tokens=demand.hides_tokens,
        forced_output=demand.forced_output,
        cache_namespace=_cache_namespace(target.adapter, cache_salt),
        reads_cache=demand.reads_cache,
        shadow=exchange.record.shadow,
        pools=_pools(demand, target),
        member=exchange.record.member or "",
        member_weight=tenant.member_weight,
        exact_ids=counted.exact and not is_merged,
        is_estimate=is_merged or not counted.exact or may_end_early,
        is_retry=exchange.http.headers.get("x-stainless-retry-count", "0") != "0",
    )
    return Job(tenant, demand, target, counter, counted, limit, request, cache_salt)


def _pools(demand: Demand, target: Target) -> frozenset[str] | None:
    """A stored response can be continued only where it is stored."""
    if isinstance(previous := demand.body.get("previous_response_id"), str):
        holders = [each for each in target.replicas if each.up and previous.endswith(each.tag)]
        return pools_of(holders) or target.pools
    return target.pools


def _check_salt_is_obeyed(target: Target) -> None:
    if any(_is_older(replica, MESSAGES_SALT_SINCE) for replica in target.replicas):
        raise Refusal(
            Outcome.FIELD_NOT_ALLOWED,
            "Your prompts are to have a private cache, and this release of vLLM cannot give one on "
            "/v1/messages. Use /v1/chat/completions, or ask the operator to upgrade vLLM.",
            param="cache_salt",
        )


def _is_rust(replica: Replica) -> bool:
    return replica.facts is not None and replica.facts.listing.front_end is FrontEnd.RUST


def _is_older(replica: Replica, release: tuple[int, ...]) -> bool:
    return replica.facts is not None and replica.facts.is_older_than(release)


def _cache_namespace(*parts: str | None) -> str:
    return repr(parts) if any(parts) else ""
