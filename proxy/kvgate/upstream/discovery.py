"""What a vLLM server reveals about itself, and where each fact came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvgate.upstream.client import KeyRefused, UpstreamError, VllmClient
from kvgate.upstream.metrics import Scrape

_DEFAULT_BLOCK_SIZE = 16
# vLLM rounds its token figure through the window, so the two never agree exactly.
_AGREEMENT = 0.02


@dataclass(frozen=True, slots=True)
class Capacity:
    """One engine's KV cache."""

    tokens: int | None
    source: str
    warning: str | None = None


@dataclass(frozen=True, slots=True)
class Listing:
    """The server's /v1/models."""

    names: tuple[str, ...]  # the base model's served names; replies carry the first
    adapters: tuple[str, ...]
    root: str | None  # a hub id, or a path on the server
    window: int
    protected: bool  # it wants an API key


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
        return _count(self.scrape.cache_config, "block_size") or _DEFAULT_BLOCK_SIZE

    @property
    def prefix_caching(self) -> bool:
        return self.scrape.cache_config.get("enable_prefix_caching") != "False"

    @property
    def takes_priority(self) -> bool:
        """The old V0 engine fails a request that has a priority, so it takes proof of V1."""
        return self.scrape.labels_engines

    def capacity(self, override: int | None = None) -> Capacity:
        if override is not None:
            return Capacity(override, "the kv_cache_tokens setting")
        reported = _count(self.scrape.cache_config, "kv_cache_size_tokens")
        # Every engine's series repeats the sum over all engines.
        num_blocks = (_count(self.scrape.cache_config, "num_gpu_blocks") or 0) // len(self.ranks)
        in_blocks = num_blocks * self.block_size
        # V1 keeps one block back as a placeholder.
        usable = in_blocks - self.block_size if self.scrape.labels_engines else in_blocks
        if reported is None:
            if usable > 0:
                return Capacity(usable, "/metrics, num_gpu_blocks x block_size")
            return Capacity(None, "not in /metrics", _UNKNOWN_CAPACITY)
        source = "/metrics, kv_cache_size_tokens"
        if usable <= 0:
            return Capacity(reported, source)
        if abs(reported - in_blocks) <= _AGREEMENT * in_blocks:
            return Capacity(min(reported, usable), source)
        return Capacity(reported, source, _HYBRID.format(in_blocks=in_blocks, reported=reported))

    def describe(self, kv_cache_tokens: int | None = None) -> list[tuple[str, str, str]]:
        """Each fact as (name, value, source)."""
        listing, config = self.listing, self.scrape.cache_config
        capacity = self.capacity(kv_cache_tokens)
        tokens = f"{capacity.tokens:,} tokens" if capacity.tokens else "unknown"
        each = f" in each of {len(self.ranks)} engines" if len(self.ranks) > 1 else ""
        origin = "/metrics" if config else "assumed"
        facts = [
            ("version", self.version or "unknown", "/version"),
            ("model", ", ".join(listing.names), "/v1/models"),
            ("window", f"{listing.window:,} tokens", "/v1/models"),
            ("KV cache", tokens + each, capacity.source),
            ("block size", f"{self.block_size} tokens", origin),
            ("prefix caching", "on" if self.prefix_caching else "off", origin),
        ]
        if listing.adapters:
            facts.append(("adapters", ", ".join(listing.adapters), "/v1/models"))
        return facts


_UNKNOWN_CAPACITY = (
    "The size of the KV cache is unknown, so only the number of requests is limited. "
    "Start vLLM without --disable-log-stats, or set kv_cache_tokens for this upstream."
)
_HYBRID = (
    "Blocks x block size is {in_blocks:,} tokens, but vLLM reports {reported:,}, as hybrid and "
    "sliding-window models do. The reported figure is used. It can overstate the room for short "
    "requests: set kv_cache_tokens for this upstream if vLLM preempts."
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
    return Listing(
        names=tuple(card["id"] for card in bases),
        adapters=tuple(card["id"] for card in cards if card.get("parent")),
        root=root if isinstance(root, str) else None,
        window=window,
        protected=protected,
    )


def _count(labels: Mapping[str, str], name: str) -> int | None:
    """A label's value if it is a positive integer. vLLM writes an unset one as "None"."""
    text = labels.get(name, "")
    return (int(text) or None) if text.isdecimal() else None
