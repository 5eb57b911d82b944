"""The body that vLLM gets: the client's, with the few fields that are ours to set."""

import numpy as np
import orjson

from kvgate.api.codec import Body, Piece
from kvgate.api.demand import Demand
from kvgate.api.fields import Json
from kvgate.api.routes import Api
from kvgate.api.window import OutputLimit

_MIN_THINKING_BUDGET = 1024


def upstream_body(
    demand: Demand,
    *,
    model: str,
    limit: OutputLimit | None,
    priority: int | None,
    request_id: str,
    cache_salt: str | None,
    vllm_adds_prefix: bool = False,
    changes: Json | None = None,
) -> list[Piece]:
    api = demand.api
    body = Body({**demand.body, "model": model})
    body.pop("priority", None)
    body.pop("request_id", None)
    if not api.uses_engine:
        return body.pieces()

    # The Python front end's Responses API shows this id to the client as it is.
    needs_prefix = api is Api.RESPONSES and not vllm_adds_prefix
    body["request_id"] = f"resp_{request_id}" if needs_prefix else request_id
    if priority is not None:
        body["priority"] = priority
    if cache_salt is not None:
        body["cache_salt"] = cache_salt
    if limit is not None and limit.lifted:
        body |= dict.fromkeys(api.wire.limit_fields)
    elif limit is not None and limit.lowered:
        _lower_limit(api, body, limit.max_tokens)
    if api.streams:
        ask_for_tokens(demand, body)
    body.update(changes or {})
    return body.pieces()


def ask_for_tokens(demand: Demand, body: Body) -> None:
    """Has a stream report its usage at its end, and its tokens as they come, if its API can.

    Ids are asked for wherever they can be had. For running usage, some of vLLM's reasoning parsers
    read the whole answer again at every token, and it says nothing while a parser holds text back.
    """
    if not demand.stream or demand.api.wire.delta_mark is not None:
        return
    options = {**(body.get("stream_options") or {}), "include_usage": True}
    if not demand.wants_usage:
        options.pop("continuous_usage_stats", None)  # asking for usage would switch it on
    if demand.offers_ids:
        body["return_token_ids"] = True
    else:
        options["continuous_usage_stats"] = True
    body["stream_options"] = options


def slice_body(
    token_ids: memoryview,
    *,
    model: str,
    priority: int,
    request_id: str,
    cache_salt: str | None,
) -> bytes:
    """A one-token completion that leaves these ids in the cache that the request will read."""
    body = {
        "model": model,
        "prompt": np.frombuffer(token_ids, np.uint32),
        "max_tokens": 1,
        "request_id": request_id,
        "priority": priority,
        "cache_salt": cache_salt,
    }
    given = {name: value for name, value in body.items() if value is not None}
    return orjson.dumps(given, option=orjson.OPT_SERIALIZE_NUMPY)


def _lower_limit(api: Api, body: Json, max_tokens: int) -> None:
    """Lower the limit, and with it the fields that vLLM requires to stay below it."""
    names = api.wire.limit_fields
    for name in [name for name in names if name in body] or names[-1:]:
        body[name] = max_tokens
    if isinstance(least := body.get("min_tokens"), int) and least > max_tokens:
        body["min_tokens"] = max_tokens

    thinking = body.get("thinking") if api is Api.MESSAGES else None
    budget = thinking.get("budget_tokens") if thinking else None
    if thinking and isinstance(budget, int) and budget >= max_tokens:
        body["thinking"] = thinking = {**thinking, "budget_tokens": max_tokens - 1}
        if max_tokens <= _MIN_THINKING_BUDGET:
            # No valid budget is left. This type gives the same prompt, and needs none.
            thinking["type"] = "adaptive"
            del thinking["budget_tokens"]
