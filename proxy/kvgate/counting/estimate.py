"""Stand-in token ids, for what no tokenizer can count. Equal prefixes give equal ids."""

from kvgate.admission.messages import TOKEN_BYTES
from kvgate.api import Chat
from kvgate.api.codec import dump_body

# The guess for a medium, until vLLM has charged for one of its kind.
MEDIA_TOKENS = 1024

_FILLER = b"\xff" * TOKEN_BYTES  # in no vocabulary, and in no UTF-8 text


def estimate(prompt: Chat | str, max_tokens: int) -> bytes:
    """The text itself, read as one token for every four bytes: about right for English and code."""
    size = max_tokens * TOKEN_BYTES
    if isinstance(prompt, Chat):
        preamble = {
            key: value for key, value in prompt.options.items() if value not in (True, False)
        }
        text = bytearray()
        for part in (preamble, *prompt.messages):
            if len(text) < size:
                text += dump_body(part)[:size]
    else:
        text = bytearray(prompt[:size].encode())
    del text[size:]
    return bytes(text) + b" " * (-len(text) % TOKEN_BYTES) or _FILLER


def padded(ids: bytes, num_tokens: int) -> bytes:
    """`ids`, filled up to `num_tokens` with ids that match no real prompt."""
    return ids + _FILLER * (num_tokens - len(ids) // TOKEN_BYTES)
