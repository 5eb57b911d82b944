"""What a stream has generated so far, for the ledger and for the bill of one that is stopped."""

import re

import orjson

from kvgate.admission.messages import Usage
from kvgate.api.routes import Api

_BYTES_PER_TOKEN = 4  # about right for English and code
_MAX_TEXT_BYTES = (
    256 << 10
)  # of a longer answer, this much is counted and the rest is in proportion
# The keys under which events carry generated text.
_STRING = rb'"(?:%b)": ?"([^"\\]*(?:\\.[^"\\]*)*)"'
_CHAT_KEYS = rb"content|reasoning(?:_content)?|arguments"
_OTHER_KEYS = rb"delta|text|thinking|partial_json"
_TEXT = {
    Api.CHAT: re.compile(_STRING % _CHAT_KEYS),
    None: re.compile(_STRING % (_CHAT_KEYS + b"|" + _OTHER_KEYS)),
}
_OTHER_TEXT = re.compile(_STRING % _OTHER_KEYS)


class Output:
    """vLLM tells us the tokens, by their ids or as running usage. Failing that, the text is kept.

    The number of events says little: one may carry half a character, or a whole tool call.
    """

    def __init__(self, api: Api | None) -> None:
        self.has_begun = False  # the prompt has been computed
        self.num_events = 0  # that carried a token or more
        self.num_told_tokens = 0
        self.cached_tokens: int | None = None
        self._prompt_tokens: dict[int, int] = {}  # by the prompt's place in the request
        self._running_tokens: dict[int, int] = {}  # by choice
        self._texts_in = _TEXT.get(api, _OTHER_TEXT).findall
        self._text = bytearray()  # as inside a JSON string
        self._num_text_bytes = 0

    @property
    def num_tokens(self) -> int:
        """A guess, unless vLLM has told."""
        guess = self.num_events and max(self.num_events, self._num_text_bytes // _BYTES_PER_TOKEN)
        return self.num_told_tokens or guess

    @property
    def prompt_tokens(self) -> int | None:
        """Of the prompts that have been computed, if vLLM has told."""
        return sum(self._prompt_tokens.values()) or None

    @property
    def text(self) -> str:
        try:
            return str(orjson.loads(b'"%b"' % bytes(self._text)))
        except orjson.JSONDecodeError:
            return ""

    def tokens_given(self, num_text_tokens: int) -> int:
        """The answer's length, given that of `text`."""
        share = len(self._text) / self._num_text_bytes if self._text else 1
        return max(self.num_events, round(num_text_tokens / share))

    def add_prompt(self, index: int, num_tokens: int) -> None:
        self._prompt_tokens[index] = num_tokens

    def add_running_usage(self, choice: int, prompt_index: int, usage: Usage) -> None:
        self.add_prompt(prompt_index, usage.prompt_tokens)
        self._running_tokens[choice] = usage.output_tokens
        self.num_told_tokens = max(self.num_told_tokens, sum(self._running_tokens.values()))
        if usage.cached_tokens is not None:
            self.cached_tokens = usage.cached_tokens

    def add_text(self, events: bytes) -> bool:
        """False if they have none."""
        text = b"".join(self._texts_in(events))
        self._num_text_bytes += len(text)
        if self._num_text_bytes <= _MAX_TEXT_BYTES:
            self._text += text
        return bool(text)
