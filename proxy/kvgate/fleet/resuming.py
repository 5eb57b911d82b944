"""Whether one replica can continue an answer, as it has shown itself.

Two things must hold. It must take token ids in place of a chat's messages: without its flag, vLLM
ignores them and answers from the start. And its parsers must work out from those ids where in the
answer they are. That differs by parser, and between reasoning and what follows it. So the first
answer to reach each phase is *rehearsed*: continued for a few tokens, beside the real one.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence

from kvgate.api import Api, Json
from kvgate.api.continuation import STAND_IN_MESSAGES
from kvgate.api.usage import load_object
from kvgate.upstream import UpstreamError, VllmClient

log = logging.getLogger(__name__)

FLAG = "--enable-prompt-token-ids"
LACKS_FLAG = f"it ignores a chat's token ids. That takes vLLM's Python front end, with {FLAG}"
NO_CHAT = "it does not answer chats"
UNPROBED = "it has not answered the probe yet"
_PROBE_IDS = [100, 101, 102]  # within any vocabulary
# A rehearsal may miss by chance, where the model chooses to end its reasoning just there.
_MAX_MISSES = 3


class Resuming:
    def __init__(self, client: VllmClient, name: str, model: str) -> None:
        self.problem: str | None = UNPROBED
        self.samples: dict[Api, Json] = {}  # of its plain replies
        self.rehearsed: set[Hashable] = set()
        self._client, self._name, self._model = client, name, model
        self._rehearsals: dict[Hashable, asyncio.Future[None]] = {}
        self._misses: Counter[Hashable] = Counter()

    @property
    def is_able(self) -> bool:
        return self.problem is None

    @property
    def may_be_able(self) -> bool:
        return self.problem in (None, UNPROBED)

    async def probe(self, seconds: float | None) -> None:
        """Raises `UpstreamError` if that has shown nothing."""
        ids = {"kv_transfer_params": {"prompt_token_ids": _PROBE_IDS}, "return_token_ids": True}
        chat = await self._sample(Api.CHAT, {"messages": STAND_IN_MESSAGES, **ids}, seconds)
        if chat.get("prompt_token_ids") != _PROBE_IDS:
            self.problem = LACKS_FLAG if chat else NO_CHAT
            return
        text = await self._sample(Api.COMPLETIONS, {"prompt": _PROBE_IDS}, seconds)
        status, _ = await self._client.post("/detokenize", self._tokens(_PROBE_IDS))
        self.samples = {Api.CHAT: chat, Api.COMPLETIONS: text}
        self.problem = None if text and status == 200 else "it lacks /detokenize or completions"

    async def raw_text(self, ids: Sequence[int]) -> str:
        """Raises `UpstreamError`."""
        status, reply = await self._client.post("/detokenize", self._tokens(ids))
        if status != 200 or not isinstance(text := load_object(reply).get("prompt"), str):
            raise UpstreamError(f"/detokenize answered {status}")
        return text

    def rehearse(
        self, phase: Hashable, attempt: Callable[[], Awaitable[bool | None]]
    ) -> asyncio.Future[None]:
        """One at a time for each phase. `attempt` gives whether it joined, or None if unsure."""
        if phase not in self._rehearsals:
            self._rehearsals[phase] = asyncio.ensure_future(self._judge(phase, attempt()))
        return self._rehearsals[phase]

    def close(self) -> None:
        for rehearsal in self._rehearsals.values():
            rehearsal.cancel()

    async def _judge(self, phase: Hashable, attempt: Awaitable[bool | None]) -> None:
        try:
            has_joined = await attempt
        finally:
            del self._rehearsals[phase]
        if has_joined:
            self.rehearsed.add(phase)
        elif has_joined is False:
            self._misses[phase] += 1
            if self._misses[phase] >= _MAX_MISSES:
                self.give_up("its reasoning or tool parser cannot start in the middle of an answer")

    def give_up(self, problem: str) -> None:
        if self.is_able:
            log.warning("%s will not pause or move answers: %s.", self._name, problem)
        self.problem = problem

    async def _sample(self, api: Api, fields: Json, seconds: float | None) -> Json:
        body = {"model": self._model, "max_tokens": 1, **fields}
        status, data = await self._client.post(api, body, seconds=seconds)
        if status in (401, 429) or status > 501:
            raise UpstreamError(f"{api} answered {status}")
        reply = load_object(data)
        return reply if status == 200 and reply.keys() >= {"object", "choices", "usage"} else {}

    def _tokens(self, ids: Sequence[int]) -> Json:
        return {"model": self._model, "tokens": list(ids)}
