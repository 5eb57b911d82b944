"""The model's own tokenizer and template, loaded into the proxy."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

from kvgate.api import Chat
from kvgate.counting.encoder import Encoder
from kvgate.counting.probes import AWKWARD_TEXTS, chat_probes
from kvgate.counting.template import ChatTemplate, TemplateRejection


@dataclass(frozen=True, slots=True)
class LocalTokenizer:
    name: str
    encoder: Encoder
    template: ChatTemplate | None

    def encode(
        self,
        prompt: Chat | str,
        add_special_tokens: bool,
        quickly: bool,
        max_tokens: float = math.inf,
    ) -> bytes:
        if isinstance(prompt, Chat):
            if self.template is None:
                raise LookupError("the tokenizer has no chat template")
            prompt = self.template.render(prompt)
        return self.encoder.encode(
            prompt, add_special_tokens=add_special_tokens, quickly=quickly, max_tokens=max_tokens
        )


def load_tokenizer(name: str, chat_template: Path | None) -> LocalTokenizer:
    """Slow, and may download. `name` is a hub id or a folder."""
    if os.path.isabs(name) and not os.path.isdir(name):
        raise FileNotFoundError("there is no such folder on this machine")
    source = chat_template.read_text(encoding="utf-8") if chat_template else None

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns that torch is missing
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from transformers import AutoTokenizer

    # Not the raw tokenizer.json: for some models the tokenizer's class overrides it.
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise TypeError(f"{type(tokenizer).__name__} is not a tokenizers-backed tokenizer")

    template = ChatTemplate(tokenizer, source) if source or tokenizer.chat_template else None
    chats = []
    if template is not None:
        for _, chat in chat_probes():
            with contextlib.suppress(TemplateRejection):
                chats.append(template.render(chat))
    return LocalTokenizer(name, Encoder(backend, AWKWARD_TEXTS, chats), template)
