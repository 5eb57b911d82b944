"""Puts ids for each medium where it stands in a prompt, which is where vLLM hashes it."""

from dataclasses import dataclass

from kvgate.admission.messages import TOKEN_BYTES
from kvgate.api import Api, Body, Chat, Demand, FieldPolicy, Trait
from kvgate.api.chat import read_chat
from kvgate.api.medium import STAND_IN, Medium

# The top bit of each id, which is set in no vocabulary.
_NO_TOKEN = 0x8000_0000_8000_0000
_PART = {"type": "text", "text": STAND_IN}


@dataclass(frozen=True, slots=True)
class Places:
    """How one model's stand-ins are found again. The default suits ids that are an estimate."""

    stand_in: bytes = STAND_IN.encode()
    # For a template that takes no content parts, vLLM moves a message's media to its front.
    media_go_first: bool = True

    @classmethod
    def of(cls, probed: list[bytes]) -> "Places":
        """From the ids of the prompts of `probe()`."""
        in_parts, joined, alone = probed
        # The outer tokens may merge with the text around them.
        return cls(alone[TOKEN_BYTES:-TOKEN_BYTES] or alone, media_go_first=in_parts == joined)

    def arrange(self, demand: Demand) -> None:
        """Before the prompts are tokenized."""
        for index in demand.media if self.media_go_first else ():
            if isinstance(chat := demand.prompts[index], Chat):
                for message in chat.messages:
                    if isinstance(parts := message.get("content"), list):
                        parts.sort(key=lambda part: part != _PART)

    def fill(self, ids: bytes, media: list[Medium], num_tokens: list[int]) -> tuple[bytes, int]:
        """The prompt with its media, and how many of its tokens are text."""
        texts = ids.split(self.stand_in)
        if len(texts) != len(media) + 1:
            # Some cannot be found. With the media first, no prefix seems shared that is not.
            texts = [b""] * len(media) + [b"".join(texts)]
        pieces = [texts[0]]
        for medium, count, text in zip(media, num_tokens, texts[1:], strict=True):
            pair = (medium.key | _NO_TOKEN).to_bytes(2 * TOKEN_BYTES, "little")
            pieces += (pair * (count // 2 + 1))[: count * TOKEN_BYTES], text
        return b"".join(pieces), sum(map(len, texts)) // TOKEN_BYTES


def probe() -> Demand:
    """A message in parts, the same message as vLLM would join it, and a stand-in."""
    contents = ([{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}], "One\nTwo")
    chats = [
        read_chat({"messages": [{"role": "user", "content": content}]}, FieldPolicy())
        for content in contents
    ]
    traits = frozenset({Trait.CHAT, Trait.PARTS})
    return Demand(Api.CHAT, Body({}), 0, prompts=[*chats, STAND_IN], traits=traits)
