"""Sends chat requests, times their answers, and enters every attempt in the ledger."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson
from aiohttp.http import HttpProcessingError

from kvgate_loadtest.load.plan import Lengths, Plan
from kvgate_loadtest.load.record import Entry
from kvgate_loadtest.load.target import TENANT_PRIORITY, Target
from kvgate_loadtest.results import Status
from kvgate_loadtest.workloads.model import BATCH_PATIENCE_SECONDS

DEFAULT_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 120
_REFUSALS = (408, 429, 503)
_MAX_ERROR_CHARACTERS = 300
_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Ask:
    tenant: str
    messages: list[Json]
    size: int  # the prompt's tokens, as planned
    num_output_tokens: int | None  # None leaves it to the model
    max_tokens: int | None
    patience_seconds: float = BATCH_PATIENCE_SECONDS
    expect: tuple[str, ...] = ()
    conversation: int = 0
    turn: int = 0
    concurrency: int | None = None
    user: str | None = None
    label: str | None = None  # for the ledger, in place of the tenant


@dataclass(frozen=True, slots=True)
class Answer:
    entry: Entry
    text: str
    may_retry: bool = False


class _ServerError(Exception):
    def __init__(self, body: bytes, code: object, *, is_final: bool = False) -> None:
        super().__init__(_message_of(body))
        self.is_final = is_final
        self.refused = code in _REFUSALS


class Client:
    def __init__(self, http: aiohttp.ClientSession, target: Target, plan: Plan) -> None:
        self._http = http
        self._target = target
        self._plan = plan
        self.ledger: list[Entry] = []
        self._started_at = time.monotonic()

    def now(self) -> float:
        """Seconds since this client was made."""
        return time.monotonic() - self._started_at

    async def ask(self, ask: Ask) -> Answer:
        """The last attempt. A refusal is tried again after its hint, as often as the plan says."""
        body = orjson.dumps(self._body(ask))
        answer = await self._attempt(ask, body, 0)
        for attempt in range(1, self._plan.retries + 1):
            if not answer.may_retry:
                break
            await asyncio.sleep(answer.entry.retry_after or DEFAULT_RETRY_SECONDS)
            answer.entry.retried = True
            answer = await self._attempt(ask, body, attempt)
        return answer

    def _length_of(self, ask: Ask) -> int | None:
        return None if self._plan.lengths is Lengths.NATURAL else ask.num_output_tokens

    def _body(self, ask: Ask) -> Json:
        body: Json = {"model": self._target.model, "messages": ask.messages}
        if ask.max_tokens:
            body["max_tokens"] = ask.max_tokens
        if ask.user:
            body["user"] = ask.user
        if length := self._length_of(ask):
            by_seed = self._plan.lengths is Lengths.SEED
            body |= {"seed": length} if by_seed else {"max_tokens": length, "ignore_eos": True}
        if not self._plan.plain:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self._plan.priority:
            body["priority"] = TENANT_PRIORITY[ask.tenant]
        return body

    async def _attempt(self, ask: Ask, body: bytes, attempt: int) -> Answer:
        entry = Entry(ask.label or ask.tenant, round(self.now(), 4), size=ask.size, attempt=attempt)
        entry.conversation, entry.turn = ask.conversation, ask.turn
        entry.concurrency = ask.concurrency
        self.ledger.append(entry)
        pieces: list[str] = []
        may_retry = False
        try:
            async with asyncio.timeout(ask.patience_seconds) as patience:
                await self._exchange(ask.tenant, body, entry, pieces, patience)
        except _ServerError as error:
            self._fail(entry, Status.REFUSED if error.refused else Status.FAILED, str(error))
            may_retry = error.refused and not error.is_final
        except (aiohttp.ClientError, HttpProcessingError) as error:
            self._fail(entry, Status.FAILED, f"{type(error).__name__}: {error}")
        except TimeoutError:
            self._fail(entry, Status.GAVE_UP, f"no token within {ask.patience_seconds:g} s")
        except (ValueError, LookupError, TypeError, AttributeError):
            self._fail(entry, Status.FAILED, "the reply is not an OpenAI chat completion")
        except asyncio.CancelledError:
            self._fail(entry, Status.GAVE_UP, "the run was interrupted")
            raise
        else:
            self._judge(ask, entry, "".join(pieces))
        finally:
            entry.ended = round(self.now(), 4)
        return Answer(entry, "".join(pieces), may_retry)

    async def _exchange(
        self, tenant: str, body: bytes, entry: Entry, pieces: list[str], patience: asyncio.Timeout
    ) -> None:
        url = f"{self._target.url}/v1/chat/completions"
        headers = self._target.headers(tenant) | {"Content-Type": "application/json"}
        if self._plan.retries:  # as the OpenAI and Anthropic SDKs do
            headers["x-stainless-retry-count"] = str(entry.attempt)
        async with self._http.post(url, data=body, headers=headers, allow_redirects=False) as reply:
            entry.http_status = reply.status
            entry.outcome = _printable(reply.headers.get("x-kvgate-outcome", "")) or None
            if reply.status != 200:
                entry.retry_after = _retry_seconds(reply.headers)
                is_final = reply.headers.get("x-should-retry") == "false"  # the SDKs obey it
                error = await reply.read() or b"HTTP %d" % reply.status
                raise _ServerError(error, reply.status, is_final=is_final)
            if self._plan.plain:
                whole = orjson.loads(await reply.read())
                pieces.append(_text_of(whole["choices"][0]["message"]))
                usage = whole.get("usage")
            else:
                usage = await self._read_stream(reply.content, entry, pieces, patience)
        if entry.ttft is None:
            entry.ttft = round(self.now() - entry.sent, 4)
        if not usage:
            raise _ServerError(b"the reply gives no token usage", None)
        entry.prompt_tokens = int(usage["prompt_tokens"])
        entry.output_tokens = int(usage["completion_tokens"])
        details = usage.get("prompt_tokens_details") or {}
        entry.cached_tokens = int(details.get("cached_tokens") or 0)

    async def _read_stream(
        self,
        lines: aiohttp.StreamReader,
        entry: Entry,
        pieces: list[str],
        patience: asyncio.Timeout,
    ) -> Json | None:
        """Gives the usage."""
        usage, last_token_at = None, None
        async for line in lines:
            if not line.startswith(b"data:"):
                continue
            if (data := line[5:].strip()) == b"[DONE]":
                return usage
            event, now = orjson.loads(data), self.now()
            if error := event.get("error"):
                is_first = last_token_at is None and isinstance(error, dict)
                raise _ServerError(data, error.get("code") if is_first else None)
            usage = event.get("usage") or usage
            delta = event["choices"][0].get("delta") if event.get("choices") else None
            if not delta or not any(map(delta.get, _OUTPUT_FIELDS)):
                continue
            if last_token_at is None:
                entry.ttft = round(now - entry.sent, 4)
                patience.reschedule(None)
            elif now - last_token_at > entry.stall:
                entry.stall = round(now - last_token_at, 4)
            pieces.append(_text_of(delta))
            last_token_at = now
        raise _ServerError(b"the stream ended without [DONE]", None)

    def _judge(self, ask: Ask, entry: Entry, text: str) -> None:
        entry.status = Status.OK
        if (length := self._length_of(ask)) and length != entry.output_tokens:
            self._fail(entry, Status.CUT_SHORT, "the answer is not of the planned length")
        if expected := (*ask.expect, *filter(None, [self._plan.expect])):
            missing = [part for part in expected if _folded(part) not in _folded(text)]
            entry.correct = not missing
            if missing and not entry.error:
                entry.error = f"the answer lacks: {missing[0]}"[:_MAX_ERROR_CHARACTERS]
        if self._plan.keep_answers or entry.correct is False:
            entry.answer = text

    def _fail(self, entry: Entry, status: Status, message: str) -> None:
        entry.status = status
        entry.error = _printable(self._target.without_keys(message)[:_MAX_ERROR_CHARACTERS])


def _text_of(message: Json) -> str:
    if not isinstance(text := message.get("content") or "", str):
        raise TypeError
    return text


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _message_of(body: bytes) -> str:
    with contextlib.suppress(orjson.JSONDecodeError):
        match orjson.loads(body):
            case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)}:
                return text
    return body.decode(errors="replace")


def _retry_seconds(headers: Mapping[str, str]) -> float | None:
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) / units_per_second) > 0:
                return min(seconds, _MAX_RETRY_SECONDS)
    return None
