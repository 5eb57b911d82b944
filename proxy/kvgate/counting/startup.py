"""Loads a model's tokenizer, and finds out for which requests it counts as vLLM does."""

import asyncio
import threading
from concurrent.futures import Future
from pathlib import Path

from kvgate.api import Chat, Trait
from kvgate.counting.counter import Counter
from kvgate.counting.local import LocalTokenizer, load_tokenizer
from kvgate.counting.probes import TEXT_PROBE, chat_probes
from kvgate.counting.remote import RemoteTokenize, RemoteTokenizer
from kvgate.counting.template import TemplateRejection
from kvgate.counting.trust import Trust
from kvgate.outcome import Refusal

LOAD_SECONDS = 45.0


async def open_counter(
    *,
    model: str,
    tokenizer: str | None,
    chat_template: Path | None,
    window: int,
    remote: RemoteTokenize,
) -> Counter:
    """Never fails: without a tokenizer that agrees with vLLM, it counts through /tokenize."""
    theirs = RemoteTokenizer(model, remote)
    trust = Trust()
    ours = None
    problem = "no tokenizer is known"
    if tokenizer is not None:
        try:
            ours = await _load(tokenizer, chat_template)
        except TimeoutError:
            problem = f"tokenizer {tokenizer} did not load within {LOAD_SECONDS:g} s"
        except Exception as error:  # the hub, the files and Jinja each raise their own kinds
            cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
            problem = f"tokenizer {tokenizer} did not load: {cause}"
    if ours is None:
        trust.rule_out(Trait.CHAT, problem)
        trust.rule_out(Trait.TEXT, problem)
    else:
        await _compare(ours, theirs, trust)
    return Counter(window, theirs, ours, trust)


async def _load(name: str, chat_template: Path | None) -> LocalTokenizer:
    loaded: Future[LocalTokenizer] = Future()
    loaded.set_running_or_notify_cancel()

    def load() -> None:
        try:
            loaded.set_result(load_tokenizer(name, chat_template))
        except Exception as error:
            loaded.set_exception(error)

    # Not an executor: a download that hangs must not keep the process from exiting.
    threading.Thread(target=load, name="load-tokenizer", daemon=True).start()
    async with asyncio.timeout(LOAD_SECONDS):
        return await asyncio.wrap_future(loaded)


async def _compare(ours: LocalTokenizer, theirs: RemoteTokenizer, trust: Trust) -> None:
    probes: list[tuple[Trait, Chat | str]] = [(Trait.TEXT, TEXT_PROBE)]
    if ours.template is None:
        trust.rule_out(Trait.CHAT, "the tokenizer has no chat template")
    else:
        probes += chat_probes()
    answers = await asyncio.gather(*(_ask(theirs, prompt) for _, prompt in probes))
    is_served = any(isinstance(answer, bytes) for answer in answers)

    for (trait, prompt), answer in zip(probes, answers, strict=True):
        try:
            ids = ours.encode(prompt, isinstance(prompt, str), quickly=False)
        except TemplateRejection:
            ids = None
        if isinstance(answer, bytes):
            if ids != answer:
                setting = "tokenizer" if trait is Trait.TEXT else "chat_template"
                reason = (
                    f"the local count of {trait} differs from vLLM's (set the model's {setting})"
                )
                trust.rule_out(trait, reason)
        elif not (is_served and ids is None and answer.outcome.status() == 400):
            # Nothing is shown either way, so trust is left to be earned in service.
            trust.doubt(frozenset({trait}), "the local tokenizer could not be compared with it")


async def _ask(theirs: RemoteTokenizer, prompt: Chat | str) -> bytes | Refusal:
    try:
        return await theirs.encode(prompt, add_special_tokens=isinstance(prompt, str))
    except Refusal as refusal:
        return refusal
