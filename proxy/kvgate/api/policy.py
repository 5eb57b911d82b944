"""Fields that defeat a count or reach past the tenant's own request."""

import posixpath
import re
from dataclasses import dataclass
from urllib.parse import unquote

from kvgate.api.fields import Json
from kvgate.outcome import Outcome, Refusal

# Each with whether it changes the prompt, where the operator allows it.
_GUARDED_FIELDS = {
    "kv_transfer_params": True,
    "ec_transfer_params": False,
    "vllm_xargs": False,
    "chat_template": True,
    "mm_processor_kwargs": False,
    "media_io_kwargs": False,
    "background": False,
    "previous_response_id": True,
}
EMBEDS_SUFFIX = "_embeds"

# Arguments of transformers' apply_chat_template, as opposed to variables of the template.
_STEERING_KWARGS = frozenset(
    {
        "chat_template",
        "conversation",
        "max_length",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "sanitize_control_tokens",
        "tokenize",
        "tokenizer_kwargs",
        "truncation",
    }
)

# Stricter than any URL parser, so that vLLM's cannot find another host in what passes.
_PLAIN_HOST = re.compile(r"https?://([a-z0-9._-]+)(?::[0-9]+)?(?:[/?#]|\Z)", re.I | re.A)
# vLLM reads a host as the start of a relative path, so there may be none. Parsers disagree about
# backslashes, control characters and a second leading slash.
_PLAIN_PATH = re.compile(r"file:(?://)?(/(?!/)[^?#\\\x00-\x1f]{0,12288})(?:[?#]|\Z)", re.I | re.A)


@dataclass(frozen=True, slots=True)
class FieldPolicy:
    allowed_fields: frozenset[str] = frozenset()
    allowed_media_domains: frozenset[str] = frozenset()
    allowed_media_paths: frozenset[str] = frozenset()
    max_sequences: int = 1024

    def check_body(self, body: Json) -> bool:
        """Refuse guarded fields, and drop the empty ones. True if the prompt is now unknown."""
        changes_prompt = False
        for name in [key for key in body if key in _GUARDED_FIELDS or key.endswith(EMBEDS_SUFFIX)]:
            if body[name]:
                self.check_field(name)
                changes_prompt |= _GUARDED_FIELDS.get(name, True)
            else:
                del body[name]
        kwargs = body.get("chat_template_kwargs")
        if isinstance(kwargs, dict) and not _STEERING_KWARGS.isdisjoint(kwargs):
            self.template_variables(kwargs)
            body["chat_template_kwargs"] = kwargs
        return changes_prompt

    def template_variables(self, kwargs: Json) -> Json:
        """`chat_template_kwargs` less the keys that steer rendering, which are guarded too."""
        for name in sorted(_STEERING_KWARGS.intersection(kwargs)):
            if kwargs[name] is None or kwargs[name] is False:
                del kwargs[name]
            else:
                self.check_field(name, within="chat_template_kwargs.")
        return {name: value for name, value in kwargs.items() if name not in _STEERING_KWARGS}

    def check_field(self, name: str, within: str = "") -> None:
        param = within + name
        if name not in self.allowed_fields and param not in self.allowed_fields:
            param = param[:80]
            message = f"`{param}` is not allowed here. Remove it, or ask the operator to list it"
            raise Refusal(Outcome.FIELD_NOT_ALLOWED, f"{message} in allowed_fields.", param=param)

    def check_media_url(self, url: str, param: str) -> None:
        scheme = url[:5].lower()
        if scheme == "data:":
            return
        if scheme == "file:":
            if self._allows_file(url):
                return
            message = (
                f"`{param}` names a file that is not under a folder in allowed_media_paths. Write "
                "it as file:///folder/name, send the media as a data: URL, or ask the operator to "
                "list the folder."
            )
        else:
            match = _PLAIN_HOST.match(url)
            if match and match[1].lower() in map(str.lower, self.allowed_media_domains):
                return
            message = (
                f"`{param}` holds a URL that the server would have to fetch. Send the media as a "
                "data: URL, or ask the operator to list its host in allowed_media_domains."
            )
        raise Refusal(Outcome.FIELD_NOT_ALLOWED, message, param=param)

    def _allows_file(self, url: str) -> bool:
        """Like vLLM, this undoes percent escapes once, and only then follows dot segments."""
        if not (match := _PLAIN_PATH.match(url)):
            return False
        path = posixpath.normpath(unquote(match[1]))
        folders = (folder.rstrip("/") + "/" for folder in self.allowed_media_paths)
        return "\0" not in path and path.startswith(tuple(folders))
