"""Counts one model's requests: locally, else through vLLM's /tokenize, else by estimate."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import cast

from kvgate.admission.messages import TOKEN_BYTES
from kvgate.api import Chat, Demand, Trait
from kvgate.api.medium import Medium
from kvgate.counting.encoder import QUICK_CHARS, TooLong
from kvgate.counting.estimate import estimate, padded
from kvgate.counting.lane import BUSY, Lane
from kvgate.counting.local import LocalTokenizer
from kvgate.counting.media_places import Places, probe
from kvgate.counting.media_prices import MediaPrices
from kvgate.counting.remote import TIMEOUT_SECONDS, RemoteTokenizer
from kvgate.counting.size import longest_of_oversized
from kvgate.counting.template import TemplateRejection
from kvgate.counting.trust import Trust, describe
from kvgate.outcome import Outcome, Refusal
from kvgate.turns import GRACE_SECONDS, Caller, Turns

log = logging.getLogger(__name__)

# A small prompt, or a conversation of which little is new, is counted on the loop: that takes
# under a millisecond, and the hop to a thread would add a third to it.
_INLINE_CONVERSATION_BYTES = 256 << 10
_INLINE_ITEMS = 128  # messages or prompts
# Larger bodies have a lane of their own, so that ordinary requests never wait behind one.
LARGE_BYTES = 256 << 10
_INLINE_INTRICACY = 20_000
_NUM_SMALL_AT_ONCE = 16
_MAX_REMOTE_PROMPTS = 256  # each takes a call
# Counting stops at twice the window, or here. So a prompt that nearly fits is told its true size.
_MIN_STOP_TOKENS = 1 << 16
# Filling for media and padding costs us memory and the client none. This bounds it in one request.
_MAX_FILLED_TOKENS = 4 << 20
# What is left of a stand-in, with the separators around it, is at most this long.
_STAND_IN_TOKENS = 16
_TEXT_ESTIMATE_ERROR = 0.25


@dataclass(slots=True)
class Counted:
    prompts: list[bytes]  # token ids, packed as by array("I")
    exact: bool
    # What each way of counting made of the request, to be checked against vLLM's usage.
    local_tokens: int | None = None
    remote_tokens: int | None = None
    is_partial: bool = False  # counting stopped at a prompt that is far too long
    # It holds a medium of a kind and size whose cost vLLM has not shown yet, so the truth could be
    # many times our figure.
    is_unpriced: bool = False
    # Where there are media: the tokens of the rest, and how many of those are surely there.
    text_tokens: int | None = None
    is_text_exact: bool = False
    sure_text_tokens: int = 0

    @property
    def least_tokens(self) -> int:
        """The prompt tokens that are certain. vLLM's count is never below this."""
        return self.num_tokens if self.exact else self.sure_text_tokens

    @property
    def num_tokens(self) -> int:
        return _num_tokens(self.prompts)

    @property
    def longest_tokens(self) -> int:
        return max(map(len, self.prompts), default=0) // TOKEN_BYTES


class Counter:
    def __init__(
        self, window: int, remote: RemoteTokenizer, local: LocalTokenizer | None, trust: Trust
    ) -> None:
        """`trust` is in `local`. It must rule out whatever `local` cannot count."""
        # Hold one of these while a small body is parsed and counted, which takes memory.
        self.places = Turns(_NUM_SMALL_AT_ONCE, BUSY)
        self._window = window
        self._remote = remote
        self._local = local
        self._local_trust = trust
        self._remote_trust = Trust()
        self._media_prices = MediaPrices()
        self._media_places: Places | None = None
        self._small_lane = Lane(_NUM_SMALL_AT_ONCE)
        self._large_lane = Lane(num_remote_calls=1)
        has_chat = local is None or local.template is not None
        self._usual = frozenset({Trait.CHAT if has_chat else Trait.TEXT})

    @property
    def local(self) -> bool:
        """Whether ordinary requests are counted here."""
        return self._local_trust.believes(self._usual)

    @property
    def source(self) -> str:
        if self._local is None or not self.local:
            source = f"vLLM's /tokenize: {self._local_trust.objection(self._usual)}"
        else:
            source = f"local tokenizer {self._local.name}"
            if paths := self._local.encoder.fast_paths:
                source += f" ({', '.join(paths)})"
            if kinds := self._local_trust.exceptions():
                source += f"; /tokenize for {', '.join(kinds)}"
        if kinds := self._remote_trust.exceptions():
            source += f"; inexact for {', '.join(kinds)}"
        return source

    def count_at_once(self, demand: Demand) -> Counted | None:
        """None if it would take long."""
        if not demand.media:
            return self._count_text_at_once(demand)
        if (places := self._media_places) is None:
            return None
        places.arrange(demand)
        text = self._count_text_at_once(demand)
        return text and self._with_media(demand, text, places)

    async def count(self, demand: Demand, caller: Caller | None = None) -> Counted:
        return self.count_at_once(demand) or await self.count_in_turn(demand, caller or Caller())

    async def count_in_turn(self, demand: Demand, caller: Caller) -> Counted:
        if not demand.media:
            return await self._count_text(demand, caller)
        if self._media_places is None:
            probed = await self._count_text(probe(), caller)
            if probed.local_tokens or probed.remote_tokens:
                self._media_places = Places.of(probed.prompts)
        places = self._media_places or Places()
        places.arrange(demand)
        return self._with_media(demand, await self._count_text(demand, caller), places)

    def _count_text_at_once(self, demand: Demand) -> Counted | None:
        if not demand.prompts:
            return Counted([], exact=True)
        trusted = self._local_trust.believes(demand.traits)
        if Trait.TOKEN_IDS in demand.traits:
            ids = self._fit(demand, cast(list[bytes], demand.prompts))
            return self._result(demand, ids, trusted, local=ids)
        if trusted and self._is_quick(demand):
            # Whatever goes wrong here is tried again, and dealt with, by `count`.
            with contextlib.suppress(Exception):
                ids = self._encode_locally(demand, quickly=True)
                return self._result(demand, ids, exact=True, local=ids)
        return None

    async def _count_text(self, demand: Demand, caller: Caller) -> Counted:
        lane = self._large_lane if demand.num_bytes > LARGE_BYTES else self._small_lane
        trusted = self._local_trust.believes(demand.traits)
        # On a busy loop, the hop to a thread takes longer than the call to vLLM.
        is_only_remote = self._local is None and lane is self._small_lane
        if is_only_remote and longest_of_oversized(demand) is None:
            local = None
        else:
            local = await lane.run(lambda: self._try_locally(demand, trusted), caller)
        if isinstance(local, Counted):
            return local
        if local is not None and trusted:
            return self._result(demand, local, exact=True, local=local)

        remote = await self._try_remotely(lane, demand, caller)
        if remote is not None:
            first = demand.prompts[0]
            # What vLLM does with these depends on a template that we may not have.
            is_guess = isinstance(first, Chat) and (
                first.may_merge_system or first.thinking_disabled
            )
            exact = not is_guess and self._remote_trust.believes(demand.traits)
            return self._result(demand, remote, exact, local, None if is_guess else remote)
        if local is not None:
            return self._result(demand, local, exact=False, local=local)
        # A count that has come this far is not refused for the time that vLLM took.
        return await lane.run(lambda: self._estimated(demand), Caller(caller.place))

    def verify(self, demand: Demand, counted: Counted, usage_prompt_tokens: int) -> bool:
        """Learn from vLLM's own count. False if it shows that an exact count of ours was wrong."""
        if counted.text_tokens is not None:
            self._learn_prices(demand, counted, counted.text_tokens, usage_prompt_tokens)
        for trust, name, ours in (
            (self._local_trust, "the local count", counted.local_tokens),
            (self._remote_trust, "/tokenize", counted.remote_tokens),
        ):
            if ours == usage_prompt_tokens:
                trust.confirm(demand.traits)
            elif ours is not None:
                reason = f"{name} gave {ours} tokens where vLLM used {usage_prompt_tokens}"
                if trust.doubt(demand.traits, reason):
                    kind = describe(demand.traits)
                    log.warning("%s: %s. Not trusting it for %s.", self._remote.model, reason, kind)
        return not counted.exact or counted.num_tokens == usage_prompt_tokens

    def close(self) -> None:
        self._small_lane.close()
        self._large_lane.close()

    def _is_quick(self, demand: Demand) -> bool:
        first = demand.prompts[0]
        num_items = len(first.messages if isinstance(first, Chat) else demand.prompts)
        is_conversation = isinstance(first, Chat) and num_items > 2
        max_bytes = _INLINE_CONVERSATION_BYTES if is_conversation else QUICK_CHARS
        is_small = demand.num_bytes <= max_bytes and num_items <= _INLINE_ITEMS
        is_small &= demand.body.intricacy <= _INLINE_INTRICACY
        return is_small and self._local is not None and self._local.encoder.is_fast

    def _try_locally(self, demand: Demand, trusted: bool) -> Counted | list[bytes] | None:
        """Gives a `Counted` if there is no more to be learned by asking vLLM."""
        longest = longest_of_oversized(demand)
        is_sure = trusted and not demand.approximate and not demand.media
        try:
            if longest is not None:
                if self._local is not None and trusted:
                    self._local.encode(longest, False, False, self._stop_tokens)
            # A doubted local count is still made: it can regain trust, and it beats an estimate.
            elif self._local_trust.may_recover(demand.traits):
                return self._encode_locally(demand, quickly=False)
        except TooLong as found:
            if is_sure and demand.truncate_tokens is None:
                return Counted([padded(b"", found.num_tokens)], exact=True, is_partial=True)
            return self._estimated(demand)
        except TemplateRejection as rejection:
            if is_sure:
                message = f"The model's chat template rejects the request: {str(rejection)[:300]}"
                param = demand.api.wire.prompt_field
                raise Refusal(Outcome.INVALID_REQUEST, message, param=param) from None
        except Exception as error:  # the type only: its text may quote the prompt
            log.debug("Could not count a request locally: %s", type(error).__name__)
        return None if longest is None else self._estimated(demand)

    @property
    def _stop_tokens(self) -> int:
        return max(2 * self._window, _MIN_STOP_TOKENS)

    def _estimated(self, demand: Demand) -> Counted:
        ids = self._fit(demand, [estimate(text, self._window) for text in _texts(demand)])
        return self._result(demand, ids, exact=False)

    def _encode_locally(self, demand: Demand, *, quickly: bool) -> list[bytes]:
        assert self._local is not None
        encode, special = self._local.encode, demand.add_special_tokens
        return self._fit(
            demand, [encode(text, special, quickly, self._stop_tokens) for text in _texts(demand)]
        )

    async def _try_remotely(self, lane: Lane, demand: Demand, caller: Caller) -> list[bytes] | None:
        """None if vLLM is away or objects. An objection is for the real request to fetch."""
        if len(demand.prompts) > _MAX_REMOTE_PROMPTS:
            return None
        prompts = []
        try:
            # Half of the wait is left for the queue, with an estimate.
            seconds = max(caller.seconds_left / 2, GRACE_SECONDS)
            async with asyncio.timeout(min(TIMEOUT_SECONDS, seconds)):
                for text in _texts(demand):
                    async with lane.remote_calls:
                        prompts.append(await self._remote.encode(text, demand.add_special_tokens))
        except (Refusal, TimeoutError):
            return None
        return self._fit(demand, prompts)

    def _with_media(self, demand: Demand, text: Counted, places: Places) -> Counted:
        media = _media(demand)
        prices = self._media_prices.quote(demand.media_namespace, media)
        if not text.exact and not any(places.stand_in in ids for ids in text.prompts):
            places = Places()
        prompts, text_tokens, most_filled = [], 0, self._most_filled(demand)
        quoted = (price.tokens for price in prices)
        for index, ids in enumerate(text.prompts):
            own = demand.media.get(index, [])
            sizes = list(islice(quoted, len(own)))
            if (total := sum(sizes)) > most_filled:
                sizes = [size * most_filled // total for size in sizes]
            ids, num_tokens = places.fill(ids, own, sizes) if own else (ids, _num_tokens([ids]))
            prompts.append(ids)
            text_tokens += num_tokens
        counted = self._result(demand, self._fit(demand, prompts), exact=False)
        counted.is_unpriced = not all(price.is_shown for price in prices)
        counted.text_tokens = text_tokens
        if text.exact:
            sure = max(0, text_tokens - _STAND_IN_TOKENS * len(media))
            counted.sure_text_tokens = min(sure, counted.num_tokens)
        counted.is_text_exact = text.exact
        return counted

    def _learn_prices(self, demand: Demand, counted: Counted, text: int, charged: int) -> None:
        # A prompt that was cut or padded to a length does not show what its media cost.
        kept = demand.truncate_tokens
        was_cut = kept is not None and charged >= len(counted.prompts) * (
            self._room(demand) - 1 if kept < 0 else kept
        )
        if not was_cut and not demand.pads_to_window:
            doubt = 0 if counted.is_text_exact else int(text * _TEXT_ESTIMATE_ERROR)
            self._media_prices.learn(demand.media_namespace, _media(demand), charged - text, doubt)

    def _most_filled(self, demand: Demand) -> int:
        return min(self._window, _MAX_FILLED_TOKENS // len(demand.prompts))

    def _fit(self, demand: Demand, prompts: Iterable[bytes]) -> list[bytes]:
        """Truncate and pad as the request asks."""
        if demand.truncate_tokens is not None:
            kept = self._room(demand) if demand.truncate_tokens < 0 else demand.truncate_tokens
            prompts = [self._truncated(demand, ids, kept * TOKEN_BYTES) for ids in prompts]
        if demand.pads_to_window:
            most_filled = self._most_filled(demand)
            demand.approximate |= most_filled < self._window
            prompts = [padded(ids, most_filled) for ids in prompts]
        return list(prompts)

    def _truncated(self, demand: Demand, ids: bytes, size: int) -> bytes:
        """Unless a side is named, vLLM has the tokenizer cut, which spares a BOS and the like."""
        head = tail = b""
        is_text = Trait.TOKEN_IDS not in demand.traits and demand.add_special_tokens
        if self._local and is_text and not demand.body.get("truncation_side"):
            head, tail = self._local.encoder.prefix, self._local.encoder.suffix
        if len(ids) <= size or size < len(head + tail):
            head = tail = b""
        text, size = ids[len(head) : len(ids) - len(tail)], size - len(head + tail)
        kept = text[max(0, len(text) - size) :] if demand.truncation_keeps_end else text[:size]
        return head + kept + tail

    def _room(self, demand: Demand) -> int:
        """The longest prompt that vLLM takes."""
        return self._window - demand.api.generates

    def _result(
        self,
        demand: Demand,
        prompts: list[bytes],
        exact: bool,
        local: list[bytes] | None = None,
        remote: list[bytes] | None = None,
    ) -> Counted:
        if demand.approximate:
            exact, local, remote = False, None, None
        if not exact:
            # Anything longer is either overestimated or about to be refused by vLLM.
            size = self._room(demand) * TOKEN_BYTES
            prompts = [padded(ids[:size], 1) for ids in prompts]
        elif not all(prompts):
            param = demand.api.wire.prompt_field
            raise Refusal(Outcome.INVALID_REQUEST, "A prompt must not be empty.", param=param)
        local_tokens = None if local is None else _num_tokens(local)
        return Counted(
            prompts, exact, local_tokens, None if remote is None else _num_tokens(remote)
        )


def _media(demand: Demand) -> list[Medium]:
    return [medium for media in demand.media.values() for medium in media]


def _texts(demand: Demand) -> list[Chat | str]:
    return cast(list[Chat | str], demand.prompts)


def _num_tokens(prompts: list[bytes]) -> int:
    return sum(map(len, prompts)) // TOKEN_BYTES
