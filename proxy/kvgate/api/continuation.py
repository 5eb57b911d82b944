"""Which requests can be continued from their token ids, and what vLLM is sent for that."""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Raw

from kvgate.api.demand import Demand
from kvgate.api.fields import Json, as_object
from kvgate.api.routes import Api
from kvgate.outcome import Refusal

# A plain answer is streamed from vLLM in events of this many tokens, which spares its server.
PLAIN_INTERVAL_TOKENS = 8
# vLLM wants messages, and ignores them where it takes ids. Real ones could make it refuse the ids.
STAND_IN_MESSAGES = [{"role": "user", "content": "."}]

# Fields whose effect depends on the prompt and the answer's tokens alone, or that have none. Any
# other may keep state that a cut would lose, as these do: `stop` holds text back, penalties and
# `bad_words` look at the output only, and a grammar or a thinking budget has a position.
_STATELESS = frozenset(
    """
    add_generation_prompt add_special_tokens allowed_token_ids cache_salt chat_template
    chat_template_kwargs continue_final_message documents ignore_eos include_reasoning
    include_stop_str_in_output length_penalty logit_bias max_completion_tokens max_tokens messages
    metadata min_p min_tokens model n parallel_tool_calls priority prompt prompt_cache_key
    prompt_cache_retention reasoning_effort repetition_penalty request_id response_format
    return_token_ids safety_identifier seed service_tier session_id skip_special_tokens
    spaces_between_special_tokens stop_token_ids store stream stream_interval stream_options
    temperature tool_choice tools top_k top_p user verbosity
    """.split()  # noqa: SIM905
)


class Mobility(Enum):
    FIXED = auto()  # it ends where it began
    RESTARTS = auto()  # it could go on, but only vLLM's plain reply has its tool calls as asked for
    CONTINUES = auto()


def mobility_of(demand: Demand, num_sequences: int) -> Mobility:
    body = demand.body
    if demand.api not in (Api.CHAT, Api.COMPLETIONS) or num_sequences > 1 or demand.media:
        return Mobility.FIXED
    try:
        # To completions, `logprobs: 0` asks for them.
        others = (body[name] for name in body.keys() - _STATELESS)
        has_state = any(others) or not demand.reads_cache or type(body.get("logprobs")) is int
        has_state |= as_object(body.get("response_format")).get("type", "text") != "text"
        has_state |= body.get("tool_choice") not in (None, "auto", "none")
        has_calls = "tools" in body and not demand.stream and bool(body["tools"])
        is_invalid = not demand.stream and bool(body.get("stream_options"))
    except Refusal:  # whether such a value is a fault is for vLLM to say
        return Mobility.FIXED
    finally:
        body.forget_decoded()
    if has_state or is_invalid or not demand.offers_ids:
        return Mobility.FIXED
    return Mobility.RESTARTS if has_calls else Mobility.CONTINUES


def as_stream(demand: Demand) -> Json:
    """The changes to a body with which vLLM tells an answer's tokens as they come."""
    if demand.stream:
        return {}
    return {
        "stream": True,
        "stream_interval": PLAIN_INTERVAL_TOKENS,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,
    }


def joined_ids(prompt_ids: bytes, answer_ids: Sequence[int]) -> bytes:
    return prompt_ids + "".join(map(",{}".format, answer_ids)).encode()


def going_on(demand: Demand, ids: bytes, num_earlier_tokens: int, max_tokens: int) -> Json:
    """The changes to a body that continue it from `ids`, for `max_tokens` more at most."""
    prompt = Raw(b"[%b]" % ids)
    changes: Json = {"prompt": prompt}
    if demand.api is Api.CHAT:
        changes = {
            "messages": STAND_IN_MESSAGES,
            "kv_transfer_params": {"prompt_token_ids": prompt},
        }
    changes |= dict.fromkeys(demand.api.wire.limit_fields, max_tokens)
    if isinstance(least := demand.body.get("min_tokens"), int):
        changes["min_tokens"] = min(max(0, least - num_earlier_tokens), max_tokens)
    return changes | as_stream(demand)
