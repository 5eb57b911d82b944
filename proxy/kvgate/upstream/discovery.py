"""What a vLLM server reveals about itself, and where each fact came from."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Any

from kvgate.admission.messages import PoolSpec, Sizing
from kvgate.upstream.client import KeyRefused, UpstreamError, VllmClient
from kvgate.upstream.metrics import Scrape

_DEFAULT_BLOCK_SIZE = 16
_RUST_OWNER = "vllm-frontend-rs"

# The first releases of vLLM that are known to do these things.
REPEATED_IDS_SINCE = (0, 20)  # before, two running requests with one id are an error
MESSAGES_SALT_SINCE = (0, 27)  # before, /v1/messages ignores `cache_salt`


class FrontEnd(StrEnum):
    """vLLM has two HTTP servers for one engine, and they make slightly different prompts."""

    PYTHON = "Python"
    RUST = "Rust"


@dataclass(frozen=True, slots=True)
class Capacity:
    """One engine's KV cache."""

    tokens: int | None
    source: str
    warning: str | None = None
    sizing: Sizing = Sizing.EXACT
    room_per_token: float = 1.0
    state_room: float = 0.0


@dataclass(frozen=True, slots=True)
class Listing:
    """The server's /v1/models."""

    names: tuple[str, ...]  # the base model's served names; replies carry the first
    adapters: tuple[str, ...]
    root: str | None  # a hub id, or a path on the server
    window: int
    protected: bool  # it wants an API key
    front_end: FrontEnd = FrontEnd.PYTHON


@dataclass(frozen=True, slots=True)
class Facts:
    listing: Listing
    version: str | None
    scrape: Scrape  # the page that the layout is read from

    @property
    def model(self) -> str:
        return self.listing.names[0]

    @property
    def ranks(self) -> list[int]:
        return list(self.scrape.readings) or [0]

    @property
    def block_size(self) -> int:
        """With decode context parallelism, a block spans several GPUs and holds more tokens."""
        labels = self.scrape.cache_config
        size = _count(labels, "effective_attention_block_size") or _count(labels, "block_size")
        return size or _DEFAULT_BLOCK_SIZE

    @property
    def prefix_caching(self) -> bool:
        return self.scrape.cache_config.get("enable_prefix_caching") != "False"

    def is_older_than(self, release: tuple[int, ...]) -> bool:
        """False if unknown, as for a build from source, which calls itself 0.1."""
        return (0, 2) <= _release(self.version or "") < release

    def capacity(self, override: int | None = None) -> Capacity:
        if override is not None:
            return Capacity(override, "the kv_cache_tokens setting", sizing=Sizing.STATED)
        labels, size, window = self.scrape.cache_config, self.block_size, self.listing.window
        reported = _count(labels, "kv_cache_size_tokens")
        has_states = _count(labels, "mamba_block_size") is not None
        # Every engine's series repeats the sum over all engines.
        num_blocks = (_count(labels, "num_gpu_blocks") or 0) // len(self.ranks)
        usable = (num_blocks - 1) * size  # vLLM keeps one block back as a placeholder
        if num_blocks == 1:
            return Capacity(None, "/metrics: an encoder model keeps no cache")
        if reported is None:
            if usable <= 0:
                return Capacity(None, "not in /metrics", _UNKNOWN_CAPACITY)
            # These labels say nothing of the layout, and with states their block size is too low.
            # But vLLM does not start unless a request as long as the window fits.
            source = "/metrics, num_gpu_blocks x block_size"
            return Capacity(max(usable, window * has_states), source, sizing=Sizing.LEARNED)
        source = "/metrics, kv_cache_size_tokens"
        if usable <= 0:
            return Capacity(reported, source, sizing=Sizing.LEARNED)
        # The figure is for requests as long as the window. It holds for all lengths only if such a
        # request takes no blocks beyond those of its tokens.
        if abs(reported - num_blocks / math.ceil(window / size) * window) <= 1:
            return Capacity(usable, source)
        per_token, state = reported / usable, 0.0
        if has_states:  # then what it takes beyond them is its states
            beyond = num_blocks * window / reported - math.ceil(window / size)
            state = max(0.0, beyond * size * per_token / (1 + self.prefix_caching))
        return Capacity(reported, source, None, Sizing.LEARNED, per_token, state)

    def pool_spec(
        self, kv_cache_tokens: int | None, max_num_seqs: int | None, fallback_max_num_seqs: int
    ) -> PoolSpec:
        """Each of its engines, for admission."""
        cache = self.capacity(kv_cache_tokens)
        cap = max_num_seqs or (fallback_max_num_seqs if cache.warning else None)
        blocks = self.block_size, cap, self.prefix_caching
        return PoolSpec(cache.tokens, *blocks, cache.sizing, cache.room_per_token, cache.state_room)

    def describe(self, kv_cache_tokens: int | None = None) -> list[tuple[str, str, str]]:
        """Each fact as (name, value, source)."""
        listing, config = self.listing, self.scrape.cache_config
        capacity = self.capacity(kv_cache_tokens)
        tokens = f"{capacity.tokens:,} tokens" if capacity.tokens else "unknown"
        tokens = tokens if capacity.tokens or capacity.warning else "none"
        each = f" in each of {len(self.ranks)} engines" if len(self.ranks) > 1 else ""
        origin = "/metrics" if config else "assumed"
        facts = [
            ("version", self.version or "unknown", "/version"),
            ("front end", listing.front_end.value, "/v1/models"),
            ("model", ", ".join(listing.names), "/v1/models"),
            ("window", f"{listing.window:,} tokens", "/v1/models"),
            ("KV cache", tokens + each, capacity.source),
            ("block size", f"{self.block_size} tokens", origin),
            ("prefix caching", "on" if self.prefix_caching else "off", origin),
        ]
        if capacity.sizing is Sizing.LEARNED:
            facts.append(("room per request", "learned while serving", "/metrics, the usage gauge"))
        if listing.adapters:
            facts.append(("adapters", ", ".join(listing.adapters), "/v1/models"))
        return facts


_UNKNOWN_CAPACITY = (
    "The size of the KV cache is unknown, so only the number of requests is limited. "
    "Start vLLM without --disable-log-stats, or set kv_cache_tokens for this upstream."
)


async def discover(client: VllmClient) -> Facts:
    """Raises `UpstreamError` if the server cannot be used. Broken metrics alone are no reason."""
    listing = await list_models(client)
    try:
        scrape = await client.scrape()
    except UpstreamError:
        scrape = Scrape()
    return Facts(listing, await client.version(), scrape)


async def list_models(client: VllmClient) -> Listing:
    try:
        return _listing(await client.model_cards(None), protected=False)
    except KeyRefused:
        if not client.api_key:
            raise KeyRefused(
                "vLLM wants an API key, and kvgate has none for it. Set api_key for this "
                "upstream, for example `api_key: env:VLLM_API_KEY`"
            ) from None
    try:
        return _listing(await client.model_cards(client.api_key), protected=True)
    except KeyRefused:
        raise KeyRefused("vLLM refused the api_key that is set for this upstream") from None


def _listing(cards: list[dict[str, Any]], *, protected: bool) -> Listing:
    bases = [card for card in cards if not card.get("parent")]
    if not bases:
        raise UpstreamError("/v1/models lists no model")
    root, window = bases[0].get("root"), bases[0].get("max_model_len")
    if not isinstance(window, int) or window < 1:
        raise UpstreamError("/v1/models gives no max_model_len: is this a vLLM server?")
    is_rust = bases[0].get("owned_by") == _RUST_OWNER
    return Listing(
        names=tuple(card["id"] for card in bases),
        adapters=tuple(card["id"] for card in cards if card.get("parent")),
        root=root if isinstance(root, str) else None,
        window=window,
        protected=protected,
        front_end=FrontEnd.RUST if is_rust else FrontEnd.PYTHON,
    )


@cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,6}", version)[:3]))


def _count(labels: Mapping[str, str], name: str) -> int | None:
    """A label's value if it is a positive integer. vLLM writes an unset one as "None"."""
    text = labels.get(name, "")
    return (int(text) or None) if text.isdecimal() else None
