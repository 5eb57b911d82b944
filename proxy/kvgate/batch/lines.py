"""One line of the input: `custom_id` and `body`, and perhaps `method` and `url`."""

import codecs
import json
from dataclasses import dataclass

import msgspec
import xxhash
from msgspec import Raw

from kvgate.api import API_OF_PATH, Api, Body, Json
from kvgate.outcome import Refusal

CustomId = str | int

# What decides a request's cached prefix in any of the APIs, in the order that it has in a prompt.
_PROMPT_FIELDS = (
    *("model", "cache_salt", "tools", "system", "instructions", "query", "documents"),
    *("messages", "prompt", "input", "texts"),
)
# A row holds one whole answer.
_STREAM_FIELDS = ("stream", "stream_options")
# The route of a line with no `url` is that of the first row whose fields its body has.
_ROUTE_OF_FIELDS = (
    ({"messages", "system"}, Api.MESSAGES),
    ({"messages"}, Api.CHAT),
    ({"input"}, Api.RESPONSES),
    ({"prompt"}, Api.COMPLETIONS),
    ({"query", "documents"}, Api.RERANK),
    ({"queries"}, Api.SCORE),
    ({"text_1"}, Api.SCORE),
    ({"texts"}, Api.COHERE_EMBED),
)
_FIELDS = msgspec.json.Decoder(dict[str, Raw])


class BadLine(Exception):
    """A line that cannot be sent. Its fields are those of its error row."""

    def __init__(
        self, code: str, message: str, param: str | None = None, custom_id: CustomId | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.param, self.custom_id = code, param, custom_id


@dataclass(frozen=True, slots=True)
class Line:
    custom_id: CustomId
    path: str
    values: Json  # of the body
    text: Raw  # the body as it was written
    other_path: str | None = None  # to use if the model turns out not to serve `path`

    def body(self) -> bytes:
        fields = _FIELDS.decode(self.text)
        return msgspec.json.encode({name: fields[name] for name in self.values})

    def digest(self) -> int:
        """The same however the JSON is spaced, escaped or ordered. Stored rows depend on it."""
        text = json.dumps([self.custom_id, self.path, self.values], sort_keys=True)
        return xxhash.xxh3_128_intdigest(text.encode())

    def prompt(self) -> bytes:
        """Text that starts alike for two lines as far as their prompts do."""
        values = [self.values[name] for name in _PROMPT_FIELDS if name in self.values]
        return msgspec.json.encode(values, order="sorted")


def content_of(raw: bytes) -> bytes:
    """Any line may start with a byte order mark, since files get joined."""
    return raw.removeprefix(codecs.BOM_UTF8).strip()


def parse_line(raw: bytes) -> Line:
    try:
        texts = _FIELDS.decode(content_of(raw))
    except (ValueError, RecursionError) as error:
        message = f"Each line must be one JSON object, in UTF-8. {error}."
        raise BadLine("invalid_json_line", message) from None
    fields, custom_id = Body(texts), None  # it decodes them as the proxy would, within its bounds
    try:
        custom_id = _custom_id(fields.get("custom_id"))
        line = {name: fields[name] for name in fields}
    except Refusal as refusal:
        raise BadLine("invalid_json_line", refusal.message, None, custom_id) from None
    if str(line.get("method") or "POST").upper() != "POST":
        raise BadLine("invalid_method", "`method` must be POST.", "method", custom_id)
    if not isinstance(body := line.get("body"), dict):
        raise BadLine("invalid_body", "`body` must be a JSON object.", "body", custom_id)
    for name in _STREAM_FIELDS:
        body.pop(name, None)
    url = line.get("url")
    path, other_path = (_path(url, custom_id), None) if url else _paths_for(body, custom_id)
    return Line(custom_id, path, body, texts["body"], other_path)


def _custom_id(value: object) -> CustomId:
    if (isinstance(value, str) and value) or type(value) is int:
        return value
    message = "`custom_id` must be given, as a string that no other line has."
    raise BadLine("invalid_custom_id", message, "custom_id")


def _paths_for(body: Json, custom_id: CustomId) -> tuple[str, str | None]:
    api = next((api for fields, api in _ROUTE_OF_FIELDS if fields <= body.keys()), None)
    if api is None:
        message = "Give a `url`, or a `body` with `messages`, `prompt` or `input`."
        raise BadLine("invalid_url", message, "url", custom_id)
    if api is Api.RESPONSES:
        # Items can only be answered. Text can also be embedded, and a model does one or the other.
        items = body["input"]
        if not (isinstance(items, list) and items and isinstance(items[0], dict)):
            return Api.EMBEDDINGS.value, api.value
    return api.value, None


def _path(url: object, custom_id: CustomId) -> str:
    """Only kvgate's own routes will do, so that no line can send the key anywhere else."""
    if isinstance(url, str):
        path = "/" + url.strip().removeprefix("/").removesuffix("/")
        for known in (path, f"/v1{path}"):
            if known in API_OF_PATH:
                return known
    message = (
        "`url` must be one of kvgate's routes, with no host: /v1/chat/completions, "
        "/v1/completions, /v1/responses or /v1/embeddings, for example."
    )
    raise BadLine("invalid_url", message, "url", custom_id)
