"""A simulated engine's flags."""

import math
from dataclasses import dataclass, field

from kvgate_loadtest.sim.layout import Layout


@dataclass(frozen=True, slots=True)
class EngineConfig:
    num_blocks: int = 4097  # vLLM's count, which includes a null block that holds nothing
    block_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    max_model_len: int = 16384
    speed: float = 1.0
    prompt_cost: float = 1.0  # how many times dearer a prompt is, as on a CPU or an old card
    prefix_caching: bool = True
    layout: Layout = field(default_factory=Layout)
    num_speculative_tokens: int = 0
    long_prefill_token_threshold: int = 0  # 0 for none
    has_second_tier: bool = False  # as CPU memory or LMCache: it keeps every prompt for good

    def __post_init__(self) -> None:
        for name in ("block_size", "max_num_seqs", "max_num_batched_tokens", "speed"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)}")
        for name in ("num_speculative_tokens", "long_prefill_token_threshold"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must be 0 or more")
        if self.max_model_len < 2 or self.max_blocks_per_request >= self.num_blocks:
            raise ValueError(
                f"max_model_len must be from 2 to what the cache's {self.capacity_tokens} tokens"
                f" can hold, not {self.max_model_len}"
            )

    @property
    def capacity_tokens(self) -> int:
        return (self.num_blocks - 1) * self.block_size

    @property
    def max_window_blocks(self) -> int:
        """In one window group, during a prefill. On a GPU, two batches are in flight."""
        num_tokens = self.layout.window - 1 + 2 * self.max_num_batched_tokens
        return math.ceil(min(num_tokens, self.max_model_len) / self.block_size) + 1

    @property
    def max_blocks_per_request(self) -> int:
        full, window, state = self.layout.num_groups
        num_blocks = full * math.ceil(self.max_model_len / self.block_size)
        return num_blocks + window * self.max_window_blocks + state * (1 + self.prefix_caching)

    def cache_labels(self) -> dict[str, str]:
        """Those of vllm:cache_config_info."""
        concurrency = self.num_blocks / self.max_blocks_per_request
        state_block_size = self.block_size if self.prefix_caching else self.max_model_len
        labels = {
            "block_size": self.block_size,
            "cache_dtype": "auto",
            "enable_prefix_caching": self.prefix_caching,
            "kv_cache_max_concurrency": concurrency,
            "kv_cache_size_tokens": int(concurrency * self.max_model_len),
            "mamba_block_size": state_block_size if self.layout.num_state_layers else None,
            "num_gpu_blocks": self.num_blocks,
            "sliding_window": None,
        }
        return {name: str(value) for name, value in labels.items()}
