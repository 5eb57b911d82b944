"""From a request body to its demand."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvgate.api import prompts
from kvgate.api.chat import read_chat
from kvgate.api.codec import dump_body, load_body
from kvgate.api.demand import Chat, Demand, Trait
from kvgate.api.fields import as_object, invalid, must_be, optional, required, take_bool, take_int
from kvgate.api.media import guard_media
from kvgate.api.medium import measure
from kvgate.api.messages import read_messages
from kvgate.api.policy import FieldPolicy
from kvgate.api.responses import read_responses
from kvgate.api.routes import Api
from kvgate.outcome import Refusal

MAX_INPUTS = 65_536  # to embed, classify or score in one request
# A `min_tokens` up to this only guards against an empty answer, and says little of its length.
_SMALL_MIN_TOKENS = 16
_RARE_OUTPUT_FIELDS = (
    "stream_interval",
    "include_reasoning",
    "ignore_eos",
    "min_tokens",
    "logit_bias",
    "allowed_token_ids",
)
_OTHER_ENDINGS = ("stop", "stop_token_ids", "response_format", "structured_outputs", "tools")


def parse_request(
    api: Api, raw: bytes, policy: FieldPolicy, media_namespace: str | None = None
) -> Demand:
    """The ids of its media are made private to `media_namespace`, if there is one."""
    body = load_body(raw)
    demand = Demand(api, body, len(raw), model=optional(body, "model", str) or None)
    demand.approximate = policy.check_body(body)
    _READERS[api](demand, policy)
    if api.uses_engine:
        _read_engine_fields(demand, policy)
    guard_media(body, policy, media_namespace)
    if demand.media:
        _measure_media(demand, media_namespace)
    body.forget_decoded()
    return demand


def _read_engine_fields(demand: Demand, policy: FieldPolicy) -> None:
    body = demand.body
    if demand.api.generates:
        _read_output(demand)
    demand.user = read_user(demand)
    demand.is_flex = body.get("service_tier") == "flex"
    demand.cache_salt = optional(body, "cache_salt", str)
    if demand.cache_salt == "":
        raise must_be("a string that is not empty", "cache_salt")
    num_sequences = len(demand.prompts) * demand.n
    most = policy.max_sequences if demand.api.generates else max(policy.max_sequences, MAX_INPUTS)
    if num_sequences > most:
        raise invalid(
            f"The request needs {num_sequences} sequences (prompts times `n`), and one request "
            f"may have {most}. Split it up.",
            "n" if demand.n > 1 else None,
        )
    _gather_traits(demand)


def _measure_media(demand: Demand, namespace: str | None) -> None:
    options = [demand.body.get(name) for name in ("mm_processor_kwargs", "media_io_kwargs")]
    media = [medium for each in demand.media.values() for medium in each]
    measure(media, dump_body(options) if any(options) else b"")
    demand.media_namespace = namespace


def read_user(demand: Demand) -> str | None:
    body = demand.body
    try:
        if demand.api.wire.is_anthropic:
            user = as_object(body.get("metadata")).get("user_id")
        else:
            user = body.get("user") or body.get("safety_identifier")
    except Refusal:  # whether such a value is a fault is for vLLM to say
        return None
    return user if isinstance(user, str) else None


def _read_chat(demand: Demand, policy: FieldPolicy) -> None:
    body = demand.body
    if demand.api is Api.CHAT_BATCH:
        conversations = body.get("messages")
        demand.prompts = prompts.read_conversations(body, conversations, policy, generates=True)
    else:
        demand.prompts = [read_chat(body, policy)]
    demand.add_special_tokens = take_bool(body, "add_special_tokens")
    _read_sampling(demand, echo_scores_prompt=body.get("top_logprobs", 0) is not None)


def _read_completions(demand: Demand, policy: FieldPolicy) -> None:
    body = demand.body
    if body.get("prompt") not in (None, ""):
        demand.prompts = prompts.read_prompts(body["prompt"], "prompt")
    elif "prompt_embeds" in body:
        demand.prompts = [str(body["prompt_embeds"])]
    else:
        raise must_be(f"{prompts.PROMPT_SHAPES}, and not empty", "prompt")
    if suffix := optional(body, "suffix", str):
        demand.approximate = True
        if isinstance(first := demand.prompts[0], str):
            demand.prompts[0] = first + suffix
    demand.add_special_tokens = take_bool(body, "add_special_tokens", default=True)
    _read_sampling(demand, echo_scores_prompt=body.get("logprobs") is not None)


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
    prompts.pack(required(demand.body, "tokens", list), "tokens", "an array of token ids")


_READERS: dict[Api, Callable[[Demand, FieldPolicy], None]] = {
    Api.CHAT: _read_chat,
    Api.COMPLETIONS: _read_completions,
    Api.CHAT_BATCH: _read_chat,
    Api.EMBEDDINGS: prompts.read_inputs,
    Api.CLASSIFY: prompts.read_inputs,
    Api.POOLING: prompts.read_inputs,
    Api.COHERE_EMBED: prompts.read_cohere_embed,
    Api.RERANK: prompts.read_rerank,
    Api.SCORE: prompts.read_score,
    Api.RESPONSES: _read_responses,
    Api.MESSAGES: _read_messages,
    Api.COUNT_TOKENS: _check_count_tokens,
    Api.TOKENIZE: _check_tokenize,
    Api.DETOKENIZE: _check_detokenize,
}


def _read_sampling(demand: Demand, *, echo_scores_prompt: bool) -> None:
    """The fields that only chat and text completions have."""
    body = demand.body
    demand.n = take_int(body, "n", minimum=1) or 1  # also the width of a beam search
    scores_prompt = take_bool(body, "echo") and echo_scores_prompt
    demand.reads_cache = not scores_prompt and body.get("prompt_logprobs") is None
    read_stream_options(demand)
    prompts.read_truncation(demand, default_side="left")


def read_stream_options(demand: Demand) -> None:
    """What the client itself has asked a stream to report."""
    body = demand.body
    if options := optional(body, "stream_options", dict):
        demand.wants_usage = take_bool(options, "include_usage")
        with _left_to_vllm():
            is_running = take_bool(options, "continuous_usage_stats")
            demand.wants_running_usage = is_running and demand.wants_usage
    demand.wants_ids = take_bool(body, "return_token_ids")
    # With ids, vLLM echoes no text. Where reasoning is hidden, it gives none.
    demand.offers_ids = not take_bool(body, "echo")
    if "include_reasoning" in body:
        with _left_to_vllm():
            demand.offers_ids &= take_bool(body, "include_reasoning", default=True)


@contextmanager
def _left_to_vllm(applies: bool = True) -> Iterator[None]:
    """For a field that some APIs or releases ignore. A value that we cannot read does nothing."""
    try:
        yield
    except Refusal:
        if not applies:
            raise


def _read_output(demand: Demand) -> None:
    body, min_tokens = demand.body, 0
    demand.stream = take_bool(body, "stream")
    if not body.keys().isdisjoint(_RARE_OUTPUT_FIELDS):
        min_tokens = _read_rare_output_fields(demand)
    only_echoes = demand.api is Api.COMPLETIONS and body.get("echo", False)
    for name in demand.api.wire.limit_fields:
        if demand.max_tokens is None:
            demand.max_tokens = take_int(body, name, minimum=0 if only_echoes else 1)
        elif name in body:
            body[name] = demand.max_tokens
    if demand.max_tokens == 0:
        demand.max_tokens = 1  # the engine still samples one token

    if demand.max_tokens is not None and min_tokens > demand.max_tokens:
        raise must_be(f"at most the output limit, {demand.max_tokens}", "min_tokens")
    if demand.api.wire.delta_mark is None:
        demand.least_output_tokens = max(demand.least_output_tokens, min_tokens)
    demand.forced_output |= min_tokens > _SMALL_MIN_TOKENS or min_tokens == demand.max_tokens


def _read_rare_output_fields(demand: Demand) -> int:
    """Gives `min_tokens`. Only chat and text completions have all of these."""
    body, may_ignore = demand.body, demand.api.wire.delta_mark is not None
    with _left_to_vllm():
        if not may_ignore:
            demand.hides_tokens = (take_int(body, "stream_interval", minimum=1) or 1) > 1
    with _left_to_vllm():
        demand.hides_tokens |= not take_bool(body, "include_reasoning", default=True)
    with _left_to_vllm(may_ignore):
        demand.forced_output = take_bool(body, "ignore_eos")
    if demand.forced_output and not (may_ignore or any(map(body.get, _OTHER_ENDINGS))):
        demand.least_output_tokens = sys.maxsize
    demand.forced_output |= bool(body.get("logit_bias") or body.get("allowed_token_ids"))
    with _left_to_vllm(may_ignore):
        return take_int(body, "min_tokens", minimum=0) or 0
    return 0


def _gather_traits(demand: Demand) -> None:
    first = demand.prompts[0]
    if isinstance(first, Chat):
        chats = [prompt for prompt in demand.prompts if isinstance(prompt, Chat)]
        demand.approximate |= any(chat.approximate for chat in chats)
        demand.media = {index: chat.media for index, chat in enumerate(chats) if chat.media}
        traits = {trait for chat in chats for trait in chat.traits}
    else:
        traits = {Trait.TEXT if isinstance(first, str) else Trait.TOKEN_IDS}
    if not demand.api.generates:
        traits.add(Trait.EMBEDDINGS)
    if demand.truncate_tokens is not None:
        traits.add(Trait.TRUNCATION)
    demand.traits = frozenset(traits)
