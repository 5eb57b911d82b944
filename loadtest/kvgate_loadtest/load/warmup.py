"""Unrecorded requests before a run. They wake the server, and prove the keys and the lengths."""

import asyncio
import secrets
from collections.abc import Sequence

import aiohttp

from kvgate_loadtest.load.client import Ask, Client
from kvgate_loadtest.load.plan import Lengths, Plan, Questions
from kvgate_loadtest.load.record import Entry
from kvgate_loadtest.load.target import EndpointError, Target
from kvgate_loadtest.results import Status
from kvgate_loadtest.words import filler

_PROMPT_TOKENS = 128
# Three lengths, so that no real model is likely to meet them all by chance.
_ANSWER_TOKENS = (5, 11, 18)
_MAX_TOKENS = 32
_PATIENCE_SECONDS = 120
_RETRIES = 3


async def warm_up(
    http: aiohttp.ClientSession, target: Target, plan: Plan, tenants: Sequence[str]
) -> Plan:
    """Gives the plan with its way of setting lengths settled."""
    modes = [Lengths.SEED, Lengths.FORCED] if plan.lengths is Lengths.AUTO else [plan.lengths]
    if isinstance(plan.workload, Questions):
        modes = [Lengths.NATURAL]
    for mode in modes:
        settled = plan.model_copy(update={"lengths": mode})
        client = Client(http, target, settled.model_copy(update={"retries": _RETRIES}))
        asks = [_ask(tenant, length) for tenant in tenants for length in _ANSWER_TOKENS]
        entries = [answer.entry for answer in await asyncio.gather(*map(client.ask, asks))]
        if failed := [e for e in entries if e.status not in (Status.OK, Status.CUT_SHORT)]:
            raise EndpointError(_explain(failed[0], mode))
        if all(entry.status is Status.OK for entry in entries):
            return settled
    raise EndpointError(
        f"the endpoint does not keep to answer lengths that are set as `{modes[-1]}`. "
        "Use --lengths natural to leave them to the model."
    )


def _ask(tenant: str, num_output_tokens: int) -> Ask:
    messages = [{"role": "user", "content": filler(secrets.token_hex(8), _PROMPT_TOKENS)}]
    return Ask(tenant, messages, _PROMPT_TOKENS, num_output_tokens, _MAX_TOKENS, _PATIENCE_SECONDS)


def _explain(entry: Entry, mode: Lengths) -> str:
    status = f"HTTP {entry.http_status}: " if entry.http_status else ""
    message = f"a warm-up request of the tenant `{entry.tenant}` failed: {status}{entry.error}"
    if entry.http_status in (401, 403):
        return f"{message}\nGive its key with --key {entry.tenant}=KEY, or one for all with --key."
    if entry.http_status in (400, 422) and mode is not Lengths.NATURAL:
        return f"{message}\nIf it refuses `seed` or `ignore_eos`, use --lengths natural."
    return message
