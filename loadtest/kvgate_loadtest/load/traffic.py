"""The ways to send: on a schedule, from a trace, in rising steps, or from a list of questions."""

import asyncio
import itertools
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvgate_loadtest.jsonl import InputError, read_rows
from kvgate_loadtest.load import sweep
from kvgate_loadtest.load.client import DEFAULT_RETRY_SECONDS, Ask, Client
from kvgate_loadtest.load.plan import Plan, Questions, Sweep, Synthetic, Trace
from kvgate_loadtest.load.record import Step
from kvgate_loadtest.results import Objective, Status
from kvgate_loadtest.words import filler
from kvgate_loadtest.workloads import Conversation, Shape, Span, Turn, shape_of
from kvgate_loadtest.workloads.model import USUAL_MAX_TOKENS
from kvgate_loadtest.workloads.trace import Replay

_TENANT = "chat"
_CHARACTERS_PER_TOKEN = 4


class Traffic(ABC):
    def __init__(self) -> None:
        self.tenants = [_TENANT]
        self.shape: Shape | None = None
        self.num_requests: int | None = None  # if known in advance; retries come on top
        self.steps: list[Step] = []
        self.notes: list[str] = []  # how its file was read

    @abstractmethod
    async def play(self, client: Client) -> None: ...


def traffic_of(plan: Plan, source: Path | None) -> tuple[Plan, Traffic]:
    """Reads and checks `source` first, so that nothing is sent for a bad file.

    The plan comes back with what it had left to the file.
    """
    match plan.workload, source:
        case Synthetic() as synthetic, _:
            return plan, Scheduled(synthetic.conversations())
        case Sweep() as steps, _:
            return plan, Stepped(steps, plan.objective)
        case Trace() as trace, Path() as path:
            replay = trace.replay(path)
            return plan.model_copy(update={"workload": trace.settled(replay)}), Replayed(replay)
        case Questions() as questions, Path() as path:
            return plan, Listed(questions, path)
    raise InputError(f"`{plan.workload.name}` needs a file")


class _Conversing(Traffic):
    def __init__(self) -> None:
        super().__init__()
        self._salt = secrets.token_hex(8)  # new text on every run, so that no cache carries over

    async def _converse(self, client: Client, index: int, conversation: Conversation) -> None:
        system = conversation.system
        messages = [self._message("system", [system])] if system else []
        size = system.num_tokens if system else 0
        for number, turn in enumerate(conversation.turns):
            messages = [*messages, self._message("user", turn.spans)]
            size += sum(span.num_tokens for span in turn.spans)
            ask = Ask(
                conversation.tenant,
                messages,
                size,
                turn.num_output_tokens,
                turn.max_tokens,
                conversation.patience_seconds,
                conversation=index,
                turn=number,
                user=conversation.user,
                label=conversation.label,
            )
            answer = await client.ask(ask)
            if answer.entry.status is not Status.OK or number == len(conversation.turns) - 1:
                return
            messages = [*messages, {"role": "assistant", "content": answer.text}]
            size += answer.entry.output_tokens
            await asyncio.sleep(turn.pause_seconds)

    def _message(self, role: str, spans: Sequence[Span]) -> dict[str, Any]:
        texts = (filler(f"{self._salt}/{span.id}", span.num_tokens) for span in spans)
        return {"role": role, "content": "".join(texts)}


class Scheduled(_Conversing):
    """Each conversation starts at its time or, in a closed loop, when a worker is free."""

    def __init__(self, conversations: list[Conversation]) -> None:
        super().__init__()
        self._conversations = conversations
        self.tenants = sorted({conversation.tenant for conversation in conversations})
        self.shape = shape_of(conversations)
        self.num_requests = sum(len(conversation.turns) for conversation in conversations)

    async def play(self, client: Client) -> None:
        numbered = dict(enumerate(self._conversations))
        starts = [(c.start_seconds, i) for i, c in numbered.items() if c.start_seconds is not None]
        jobs = iter([index for index, each in numbered.items() if each.start_seconds is None])

        async def work(first: int) -> None:
            for index in itertools.chain([first], jobs if numbered[first].closed_loop else ()):
                await self._converse(client, index, numbered[index])

        async with asyncio.TaskGroup() as group:
            for start_seconds, index in sorted(starts):
                await asyncio.sleep(start_seconds - client.now())
                group.create_task(work(index))


class Replayed(_Conversing):
    """Each row of a trace is sent at its time."""

    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self._replay = replay
        self._order = replay.by_time()  # sorted now, before the run's clock starts
        self.shape = replay.shape()
        self.num_requests = len(replay)
        self.notes = replay.notes

    async def play(self, client: Client) -> None:
        async with asyncio.TaskGroup() as group:
            for index in self._order:
                await asyncio.sleep(self._replay.starts[index] - client.now())
                group.create_task(self._converse(client, index, self._replay.conversation(index)))


class Stepped(Traffic):
    """Ever more clients send requests of one size, each as soon as its last one has ended."""

    def __init__(self, options: Sweep, objective: Objective) -> None:
        super().__init__()
        self._options = options
        self._objective = objective
        self._numbers = itertools.count()
        turn = Turn((Span(0, options.prompt_tokens),), options.answer_tokens, None)
        self.shape = shape_of([Conversation(_TENANT, 0, (turn,))])

    async def play(self, client: Client) -> None:
        for concurrency in sweep.levels(self._options.concurrency):
            first = len(client.ledger)
            await _keep_busy(client, concurrency, self._asks(client, concurrency))
            self.steps.append(sweep.measure(concurrency, client.ledger[first:], self._objective))
            if sweep.is_past_the_knee(self.steps) or not self.steps[-1].summary.ok:
                return

    def _asks(self, client: Client, concurrency: int) -> Iterator[Ask]:
        """One for each client at least, and more until the step's time is up."""
        size, length = self._options.prompt_tokens, self._options.answer_tokens
        ends_at = client.now() + self._options.step_seconds
        for count in itertools.count():
            if count >= concurrency and client.now() >= ends_at:
                return
            yield Ask(
                _TENANT,
                [{"role": "user", "content": filler(secrets.token_hex(8), size)}],
                size,
                length,
                max(length, USUAL_MAX_TOKENS),
                conversation=next(self._numbers),
                concurrency=concurrency,
            )


class Listed(Traffic):
    """The user's own prompts, with the text that each answer should hold."""

    def __init__(self, options: Questions, path: Path) -> None:
        super().__init__()
        self._concurrency = options.concurrency
        self._asks = [
            Ask(
                _TENANT,
                [{"role": "user", "content": prompt}],
                len(prompt) // _CHARACTERS_PER_TOKEN,
                None,
                options.answer_tokens,
                expect=expect,
                conversation=index,
            )
            for index, (prompt, expect) in enumerate(read_rows(path, _parse_question))
        ]
        if not self._asks:
            raise InputError(f"{path}: the file has no questions")
        self.num_requests = len(self._asks)

    async def play(self, client: Client) -> None:
        await _keep_busy(client, self._concurrency, iter(self._asks))


def _parse_question(row: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
    # A misspelt `expect` would otherwise pass every answer.
    if unknown := row.keys() - {"prompt", "expect", "id"}:
        raise ValueError(f"unknown key {min(unknown)!r:.40}: use `prompt`, `expect` and `id`")
    prompt, expect = row.get("prompt"), row.get("expect")
    parts = expect if isinstance(expect, list) else [] if expect is None else [expect]
    if not isinstance(prompt, str) or not prompt.strip():
        raise ValueError("`prompt` must be text, and not empty")
    if not all(isinstance(part, str) and part.strip() for part in parts):
        raise ValueError("`expect` must be text in quotes or a list of such, and not empty")
    try:
        "".join([prompt, *parts]).encode()
    except UnicodeEncodeError:
        raise ValueError("the text holds half of a \\u surrogate pair") from None
    return prompt, tuple(parts)


async def _keep_busy(client: Client, concurrency: int, asks: Iterator[Ask]) -> None:
    async def work() -> None:
        for ask in asks:
            entry = (await client.ask(ask)).entry
            if entry.status in (Status.REFUSED, Status.FAILED):  # or this would spin
                await asyncio.sleep(DEFAULT_RETRY_SECONDS)

    async with asyncio.TaskGroup() as group:
        for _ in range(concurrency):
            group.create_task(work())
