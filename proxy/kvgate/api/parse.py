"""From a request body to its demand."""

from array import array
from collections.abc import Callable
from typing import Any

from kvgate.api.chat import read_chat
from kvgate.api.codec import load_body
from kvgate.api.demand import LIMIT_FIELDS, Api, Chat, Demand, Prompt, Trait
from kvgate.api.fields import invalid, must_be, optional, required, take_bool, take_int
from kvgate.api.messages import read_messages
from kvgate.api.policy import FieldPolicy
from kvgate.api.responses import read_responses

# A `min_tokens` up to this only guards against an empty answer, and says little of its length.
_SMALL_MIN_TOKENS = 16
_PROMPT_SHAPES = "a string, an array of token ids, or an array of either"


def parse_request(api: Api, raw: bytes, policy: FieldPolicy) -> Demand:
    body = load_body(raw)
    demand = Demand(api, body, len(raw), model=optional(body, "model", str) or None)
    demand.approximate = policy.check_body(body)
    _READERS[api](demand, policy)
    if not api.uses_engine:
        return demand

    if api is not Api.EMBEDDINGS:
        _read_output(demand)
    demand.cache_salt = optional(body, "cache_salt", str)
    if demand.cache_salt == "":
        raise must_be("a string that is not empty", "cache_salt")
    num_sequences = len(demand.prompts) * demand.n
    if num_sequences > policy.max_sequences:
        raise invalid(
            f"The request needs {num_sequences} sequences (prompts times `n`), and one request "
            f"may have {policy.max_sequences}. Split it up.",
            "n" if demand.n > 1 else None,
        )
    _gather_traits(demand)
    return demand


def _read_chat(demand: Demand, policy: FieldPolicy) -> None:
    body = demand.body
    demand.prompts = [read_chat(body, policy)]
    demand.add_special_tokens = take_bool(body, "add_special_tokens")
    _read_sampling(demand, echo_scores_prompt=body.get("top_logprobs", 0) is not None)


def _read_completions(demand: Demand, policy: FieldPolicy) -> None:
    body = demand.body
    if body.get("prompt") not in (None, ""):
        demand.prompts = _read_prompts(body["prompt"], "prompt")
    elif "prompt_embeds" in body:
        demand.prompts = [str(body["prompt_embeds"])]
    else:
        raise must_be(f"{_PROMPT_SHAPES}, and not empty", "prompt")
    if suffix := optional(body, "suffix", str):
        demand.approximate = True
        if isinstance(first := demand.prompts[0], str):
            demand.prompts[0] = first + suffix
    demand.add_special_tokens = take_bool(body, "add_special_tokens", default=True)
    _read_sampling(demand, echo_scores_prompt=body.get("logprobs") is not None)


def _read_embeddings(demand: Demand, policy: FieldPolicy) -> None:
    body = demand.body
    is_chat = body.get("messages") is not None
    if not is_chat:
        demand.prompts = _read_prompts(body.get("input"), "input")
    elif body.get("input") is None:
        demand.prompts = [read_chat(body, policy, generates=False)]
    else:
        raise invalid("Give either `input` or `messages`, not both.", "input")
    demand.add_special_tokens = take_bool(body, "add_special_tokens", default=not is_chat)
    demand.pads_to_window = body.get("padding") == "max_length"
    _read_truncation(demand, default_side="right")


def _read_responses(demand: Demand, policy: FieldPolicy) -> None:
    demand.prompts = [read_responses(demand.body, policy)]
    # Unlike chat, this API adds the tokenizer's special tokens on top of the template's.
    demand.add_special_tokens = True
    if demand.body.get("truncation", "disabled") != "disabled":
        demand.truncate_tokens = -1


def _read_messages(demand: Demand, policy: FieldPolicy) -> None:
    demand.prompts = [read_messages(demand.body, policy)]
    if demand.body.get("max_tokens") is None:
        raise invalid("`max_tokens` is required.", "max_tokens")


def _check_count_tokens(demand: Demand, policy: FieldPolicy) -> None:
    read_messages(demand.body, policy)


def _check_tokenize(demand: Demand, policy: FieldPolicy) -> None:
    if demand.body.get("messages") is None:
        required(demand.body, "prompt", str)
    else:
        read_chat(demand.body, policy)


def _check_detokenize(demand: Demand, policy: FieldPolicy) -> None:
    _pack(required(demand.body, "tokens", list), "tokens", "an array of token ids")


_READERS: dict[Api, Callable[[Demand, FieldPolicy], None]] = {
    Api.CHAT: _read_chat,
    Api.COMPLETIONS: _read_completions,
    Api.EMBEDDINGS: _read_embeddings,
    Api.RESPONSES: _read_responses,
    Api.MESSAGES: _read_messages,
    Api.COUNT_TOKENS: _check_count_tokens,
    Api.TOKENIZE: _check_tokenize,
    Api.DETOKENIZE: _check_detokenize,
}


def _read_prompts(given: Any, param: str) -> list[Prompt]:
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list) or not given:
        raise must_be(f"{_PROMPT_SHAPES}, and not empty", param)
    kinds = set(map(type, given))
    if kinds == {str}:
        return list(given)
    return [_pack(ids, param, _PROMPT_SHAPES) for ids in (given if kinds == {list} else [given])]


def _pack(ids: list[Any], param: str, expected: str) -> bytes:
    try:
        return array("I", ids).tobytes()
    except TypeError:
        raise must_be(expected, param) from None
    except OverflowError:
        raise invalid(f"`{param}` holds a token id that is out of range.", param) from None


def _read_sampling(demand: Demand, *, echo_scores_prompt: bool) -> None:
    """The fields that only chat and text completions have."""
    body = demand.body
    # A beam search is `n` wide. Old engines run `best_of` sequences and return `n` of them.
    demand.n = max(take_int(body, "n", minimum=1) or 1, take_int(body, "best_of", minimum=1) or 1)
    scores_prompt = take_bool(body, "echo") and echo_scores_prompt
    demand.reads_cache = not scores_prompt and body.get("prompt_logprobs") is None
    if options := optional(body, "stream_options", dict):
        demand.wants_usage = take_bool(options, "include_usage")
    _read_truncation(demand, default_side="left")


def _read_truncation(demand: Demand, default_side: str) -> None:
    demand.truncate_tokens = take_int(demand.body, "truncate_prompt_tokens", minimum=-1)
    demand.truncation_keeps_end = (demand.body.get("truncation_side") or default_side) == "left"


def _read_output(demand: Demand) -> None:
    body = demand.body
    demand.stream = take_bool(body, "stream")
    only_echoes = demand.api is Api.COMPLETIONS and body.get("echo", False)
    for name in LIMIT_FIELDS[demand.api]:
        if demand.max_tokens is None:
            demand.max_tokens = take_int(body, name, minimum=0 if only_echoes else 1)
        elif name in body:
            body[name] = demand.max_tokens
    if demand.max_tokens == 0:
        demand.max_tokens = 1  # the engine still samples one token

    min_tokens = take_int(body, "min_tokens", minimum=0) or 0
    if demand.max_tokens is not None and min_tokens > demand.max_tokens:
        raise must_be(f"at most the output limit, {demand.max_tokens}", "min_tokens")
    demand.forced_output = (
        take_bool(body, "ignore_eos")
        or min_tokens > _SMALL_MIN_TOKENS
        or min_tokens == demand.max_tokens
        or bool(body.get("logit_bias") or body.get("allowed_token_ids"))
    )


def _gather_traits(demand: Demand) -> None:
    first = demand.prompts[0]
    if isinstance(first, Chat):
        demand.approximate |= first.approximate
        traits = set(first.traits)
    else:
        traits = {Trait.TEXT if isinstance(first, str) else Trait.TOKEN_IDS}
    if demand.api is Api.EMBEDDINGS:
        traits.add(Trait.EMBEDDINGS)
    if demand.truncate_tokens is not None:
        traits.add(Trait.TRUNCATION)
    demand.traits = frozenset(traits)
