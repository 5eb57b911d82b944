"""Reads prompts that are text or token ids, and those of the routes that generate nothing."""

from array import array
from typing import Any

import msgspec

from kvgate.api.chat import TEXT_KEYS, read_chat
from kvgate.api.codec import dump_body
from kvgate.api.demand import Demand, Prompt
from kvgate.api.fields import Json, invalid, must_be, objects, optional, take_bool, take_int
from kvgate.api.medium import Medium, check_num_media
from kvgate.api.policy import FieldPolicy

PROMPT_SHAPES = "a string, an array of token ids, or an array of either"

# A query is part of every pair. Only this much of it is counted in all, and usage settles the rest.
_MAX_REPEATED_CHARS = 4 << 20
_SCORE_FIELDS = (
    ("queries", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
    ("text_1", "text_2"),
)


def read_prompts(given: Any, param: str) -> list[Prompt]:
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list) or not given:
        raise must_be(f"{PROMPT_SHAPES}, and not empty", param)
    kinds = set(map(type, given))
    if kinds == {str}:
        return list(given)
    return [pack(ids, param, PROMPT_SHAPES) for ids in (given if kinds == {list} else [given])]


def pack(ids: list[Any], param: str, expected: str) -> bytes:
    try:
        try:
            return array("I", ids).tobytes()
        except TypeError:  # vLLM takes "7" and 7.0 too
            return array("I", msgspec.convert(ids, list[int], strict=False)).tobytes()
    except msgspec.ValidationError:
        raise must_be(expected, param) from None
    except OverflowError:
        raise invalid(f"`{param}` holds a token id that is out of range.", param) from None


def read_truncation(demand: Demand, default_side: str) -> None:
    demand.truncate_tokens = take_int(demand.body, "truncate_prompt_tokens", minimum=-1)
    demand.truncation_keeps_end = (demand.body.get("truncation_side") or default_side) == "left"


def read_conversations(
    body: Json, conversations: Any, policy: FieldPolicy, *, generates: bool
) -> list[Prompt]:
    """Several conversations that share the body's other fields."""
    if not isinstance(conversations, list) or not conversations:
        raise must_be("an array of at least one conversation", "messages")
    if len(conversations) > policy.max_sequences:
        raise invalid(f"One request may have {policy.max_sequences} conversations.", "messages")
    names = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message")
    shared = {name: body.get(name) for name in names}
    return [
        read_chat({**shared, "messages": messages}, policy, generates=generates)
        for messages in conversations
    ]


def read_inputs(demand: Demand, policy: FieldPolicy) -> None:
    """Embeddings, classification and pooling take texts, ids, a conversation or several."""
    body = demand.body
    messages, given = body.get("messages"), body.get("input")
    if messages is not None and given is not None:
        raise invalid("Give either `input` or `messages`, not both.", "input")
    items = given if messages is None else messages
    first = items[0] if isinstance(items, list) and items else None
    is_batch = isinstance(first, list) and any(isinstance(each, dict) for each in first[:1])
    is_chat = is_batch or messages is not None or isinstance(first, dict)
    if is_chat:
        conversations = items if is_batch else [items]
        demand.prompts = read_conversations(body, conversations, policy, generates=False)
    elif given is None and body.get("data") is not None:
        policy.check_field("data")  # a plugin's own input, which may name anything to fetch
        demand.prompts, demand.approximate = [dump_body(body["data"]).decode()], True
    else:
        demand.prompts = read_prompts(given, "input")
    demand.add_special_tokens = take_bool(body, "add_special_tokens", default=not is_chat)
    demand.pads_to_window = body.get("padding") == "max_length"
    read_truncation(demand, default_side="right")


def read_cohere_embed(demand: Demand, policy: FieldPolicy) -> None:
    body = demand.body
    images = []
    for url in optional(body, "images", list) or ():
        if not isinstance(url, str):
            raise must_be("an array of URLs", "images")
        policy.check_media_url(url, "images")  # with no part around it, it looks like any text
        images.append({"content": [{"type": "image_url", "image_url": url}]})
    given = [*(optional(body, "texts", list) or ()), *objects(body.get("inputs"), "inputs")]
    for text, media in _texts([*given, *images], "texts", policy):
        _add_prompt(demand, text, media)
    demand.approximate, demand.truncate_tokens = True, -1  # the model may add a prefix


def read_rerank(demand: Demand, policy: FieldPolicy) -> None:
    _read_pairs(demand, "query", "documents", policy)


def read_score(demand: Demand, policy: FieldPolicy) -> None:
    """vLLM takes four spellings. If a body has several, any of them may be the one that it uses."""
    spellings = [pair for pair in _SCORE_FIELDS if all(name in demand.body for name in pair)]
    for first, second in spellings or _SCORE_FIELDS[:1]:
        _read_pairs(demand, first, second, policy)


def _read_pairs(demand: Demand, first: str, second: str, policy: FieldPolicy) -> None:
    """How a pair becomes a prompt depends on the model, so the count is an estimate."""
    queries = _texts(demand.body.get(first), first, policy)
    documents = _texts(demand.body.get(second), second, policy)
    if len(queries) == 1:
        text, media = queries[0]
        check_num_media(len(media) * len(documents))
        queries = [(text[: _MAX_REPEATED_CHARS // len(documents)], media)] * len(documents)
    if len(queries) != len(documents):
        raise must_be(f"one text, or as many as `{second}` has", first)
    for (asked, asked_media), (text, media) in zip(queries, documents, strict=True):
        _add_prompt(demand, f"{asked} {text}", asked_media + media)
    demand.approximate = demand.add_special_tokens = True
    read_truncation(demand, default_side="right")


def _add_prompt(demand: Demand, text: str, media: list[Medium]) -> None:
    if media:
        demand.media[len(demand.prompts)] = media
    demand.prompts.append(text)


def _texts(given: Any, param: str, policy: FieldPolicy) -> list[tuple[str, list[Medium]]]:
    """Each is a string, or content parts that may hold media."""
    texts: list[tuple[str, list[Medium]]] = []
    for item in given if isinstance(given, list) and given else [given]:
        if isinstance(item, dict) and isinstance(item.get("content"), list):
            message = {"role": "user", "content": item["content"]}
            chat = read_chat({"messages": [message]}, policy, made_from=param)
            texts.append(("\n".join(map(_text_of, chat.messages[0]["content"])), chat.media))
        elif isinstance(item, str):
            texts.append((item, []))
        else:
            raise must_be("a string, an object with `content`, or an array of them", param)
    return texts


def _text_of(part: Json | str) -> str:
    return part if isinstance(part, str) else part.get(TEXT_KEYS[part["type"]]) or ""
