"""The model's own tokenizer and template, loaded into the proxy."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvgate.api import Chat
from kvgate.counting.encoder import Encoder
from kvgate.counting.probes import AWKWARD_TEXTS, chat_probes
from kvgate.counting.template import ChatTemplate, TemplateRejection
from kvgate.upstream import FrontEnd

_FILE = "tokenizer.json"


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


def fetch_tokenizer(name: str) -> None:
    """Downloads the tokenizer's one large file, which shows how quickly the hub answers.

    It does not import transformers, since that alone takes seconds.
    """
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Not every tokenizer has this file, and `load_tokenizer` names any real fault.
    with contextlib.suppress(Exception):
        _path_of_file(name)


def load_tokenizer(name: str, chat_template: Path | None, front_end: FrontEnd) -> LocalTokenizer:
    """Slow, and may download. `name` is a hub id or a folder."""
    if os.path.isabs(name) and not os.path.isdir(name):
        raise FileNotFoundError("there is no such folder on this machine")
    source = chat_template.read_text(encoding="utf-8") if chat_template else None

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns that torch is missing
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    backend = _backend(name, tokenizer, front_end)
    has_template = source or tokenizer.chat_template
    template = ChatTemplate(tokenizer, source, front_end) if has_template else None
    chats = []
    if template is not None:
        for _, chat in chat_probes():
            with contextlib.suppress(TemplateRejection):
                chats.append(template.render(chat))
    return LocalTokenizer(name, Encoder(backend, AWKWARD_TEXTS, chats), template)


def _backend(name: str, tokenizer: Any, front_end: FrontEnd) -> Any:
    """For some models transformers overrides the file, which the Rust front end takes as it is."""
    from tokenizers import Tokenizer

    if front_end is FrontEnd.RUST:
        return Tokenizer.from_file(_path_of_file(name))
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise TypeError(f"{type(tokenizer).__name__} is not a tokenizers-backed tokenizer")
    return backend


def _path_of_file(name: str) -> str:
    if os.path.isabs(name) or os.path.isdir(name):
        return os.path.join(name, _FILE)
    from huggingface_hub import hf_hub_download

    return hf_hub_download(name, _FILE)
