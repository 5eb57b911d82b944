"""Loads a model's tokenizer, and finds out for which requests it counts as vLLM does.

A counter works from the start, through /tokenize, and takes up the tokenizer once that has loaded.
Opening one waits for the tokenizer only while that promises to be quick: a hub behind a firewall
never answers, and the libraries take a minute to give up on it.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from kvgate.api import Chat, Trait
from kvgate.counting.counter import Counter
from kvgate.counting.local import LocalTokenizer, fetch_tokenizer, load_tokenizer
from kvgate.counting.probes import TEXT_PROBE, chat_probes
from kvgate.counting.remote import RemoteTokenize, RemoteTokenizer
from kvgate.counting.template import TemplateRejection
from kvgate.counting.trust import Trust
from kvgate.outcome import Refusal
from kvgate.upstream import FrontEnd

log = logging.getLogger(__name__)

T = TypeVar("T")

HUB_SECONDS = 2.0
# With its files at hand a tokenizer takes a few seconds of CPU time, and longer on a busy machine.
LOAD_SECONDS = 30.0


async def open_counter(
    *,
    model: str,
    tokenizer: str | None,
    chat_template: Path | None,
    window: int,
    remote: RemoteTokenize,
    front_end: FrontEnd = FrontEnd.PYTHON,
) -> "LoadingCounter":
    """Never fails: without a tokenizer that agrees with vLLM, it counts through /tokenize."""
    counter = LoadingCounter(window, RemoteTokenizer(model, remote))
    if tokenizer is not None:
        try:
            await counter.load(tokenizer, chat_template, front_end)
        except asyncio.CancelledError:
            counter.close()
            raise
    return counter


class LoadingCounter(Counter):
    """It stays one object across the switch, so that it keeps what replies have taught it."""

    def __init__(self, window: int, remote: RemoteTokenizer) -> None:
        super().__init__(window, remote, None, Trust())
        self._loading: asyncio.Task[None] | None = None
        self._do_without("no tokenizer is known")

    @property
    def is_loading(self) -> bool:
        return self._loading is not None and not self._loading.done()

    async def load(self, name: str, chat_template: Path | None, front_end: FrontEnd) -> None:
        """Returns when the tokenizer has loaded or failed to, or has proved slow."""
        self._do_without(f"tokenizer {name} is still loading, as the hub has not sent it yet")
        fetching = _in_thread(lambda: fetch_tokenizer(name))
        self._loading = asyncio.create_task(self._load(fetching, name, chat_template, front_end))
        await asyncio.wait([fetching], timeout=HUB_SECONDS)
        if fetching.done():
            await self.wait(LOAD_SECONDS)
        if self.is_loading:
            self._loading.add_done_callback(self._report)

    async def wait(self, seconds: float) -> None:
        """For the loading to end, which goes on if it takes longer."""
        if self._loading is not None:
            await asyncio.wait([self._loading], timeout=seconds)

    def close(self) -> None:
        if self._loading is not None:
            self._loading.cancel()
        super().close()

    async def _load(
        self,
        fetching: "asyncio.Future[None]",
        name: str,
        chat_template: Path | None,
        front_end: FrontEnd,
    ) -> None:
        try:
            await fetching
            self._do_without(f"tokenizer {name} is still loading")
            ours = await _in_thread(lambda: load_tokenizer(name, chat_template, front_end))
            probes = _probes(ours)
            answers = await asyncio.gather(*(_ask(self._remote, prompt) for _, prompt in probes))
            # Nothing is awaited from here on, so no request is counted by an untested tokenizer.
            self._local = ours
            self._usual = frozenset({Trait.TEXT if ours.template is None else Trait.CHAT})
            self._local_trust.reinstate()
            _compare(ours, probes, answers, self._local_trust)
        except Exception as error:  # the hub, the files and Jinja each raise their own kinds
            cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
            self._do_without(f"tokenizer {name} did not load: {cause}")

    def _do_without(self, reason: str) -> None:
        self._local_trust.reinstate()
        self._local_trust.rule_out(Trait.CHAT, reason)
        self._local_trust.rule_out(Trait.TEXT, reason)

    def _report(self, loading: "asyncio.Task[None]") -> None:
        if not loading.cancelled():
            log.info("%s counting: %s", self._remote.model, self.source)


def _in_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    # Not an executor: a download that hangs must not keep the process from exiting.
    threading.Thread(target=run, name="load-tokenizer", daemon=True).start()
    return asyncio.wrap_future(result)


def _probes(ours: LocalTokenizer) -> list[tuple[Trait, Chat | str]]:
    return [(Trait.TEXT, TEXT_PROBE), *(chat_probes() if ours.template else ())]


def _compare(
    ours: LocalTokenizer,
    probes: list[tuple[Trait, Chat | str]],
    answers: list[bytes | Refusal],
    trust: Trust,
) -> None:
    if ours.template is None:
        trust.rule_out(Trait.CHAT, "the tokenizer has no chat template")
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
