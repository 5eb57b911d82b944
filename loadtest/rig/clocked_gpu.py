"""A vLLM platform plugin whose forward pass is a sleep.

Everything else is vLLM's own: HTTP server, chat templates, scheduler, block pool, prefix cache,
preemption and metrics. This file runs in the environment that `serve` installs, not in kvgate's,
so vLLM's objects are typed as Any.
"""

# mypy: disable-error-code="import-not-found"

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from stand_in_model import Answer, StandInModel
from vllm.platforms.interface import Platform, PlatformEnum

from kvgate_loadtest.sim.cost import OVERLAP_SECONDS, step_seconds
from kvgate_loadtest.sim.layout import parse_layout

LAYOUT = parse_layout(os.environ.get("RIG_LAYOUT", "dense"))


def register() -> str:
    return "clocked_gpu.ClockedPlatform"


class ClockedPlatform(Platform):  # type: ignore[misc]
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "clocked"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return 440 << 30

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = "clocked_gpu.ClockedWorker"
        # Keep the worker in its engine's process: with data parallelism it would get its own.
        vllm_config.parallel_config.distributed_executor_backend = "uni"
        vllm_config.scheduler_config.async_scheduling = False
        if LAYOUT.num_state_layers:
            cache, window = vllm_config.cache_config, vllm_config.model_config.max_model_len
            cache.mamba_block_size = cache.block_size if cache.enable_prefix_caching else window


@dataclass
class Sequence:
    answer: Answer
    num_tokens: int  # prompt and answer so far


class ClockedWorker:
    """vLLM's modules are imported late: it loads this file while they are still being set up."""

    def __init__(self, vllm_config: Any, **_: Any) -> None:
        from transformers import AutoTokenizer

        if not LAYOUT.is_dense:  # on a GPU two batches are in flight, and a window must hold both
            type(vllm_config).max_in_flight_tokens = property(
                lambda config: 2 * config.scheduler_config.max_num_batched_tokens
            )
        tokenizer: Any = AutoTokenizer.from_pretrained(vllm_config.model_config.tokenizer)
        self._config = vllm_config
        self._model = StandInModel(tokenizer)
        self._prompt_cost = float(os.environ.get("RIG_PROMPT_COST", "1"))
        self._speed = float(os.environ.get("RIG_SPEED", "1"))
        self._sequences: dict[str, Sequence] = {}
        self._step_end = 0.0

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        from vllm.v1.core import single_type_kv_cache_manager as managers
        from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

        cache = self._config.cache_config
        spec = AttentionSpec(
            block_size=cache.block_size, num_kv_heads=1, head_size=64, dtype=torch.half
        )
        layers = [managers.FullAttentionManager.layer_config(spec)] * LAYOUT.num_full_layers
        if LAYOUT.num_window_layers:
            window = managers.SlidingWindowManager.layer_config(spec, sliding_window=LAYOUT.window)
            layers += [window] * LAYOUT.num_window_layers
        if LAYOUT.num_state_layers:
            state_spec = MambaSpec(
                shapes=((spec.page_size_bytes // 2,),),
                dtypes=(torch.half,),
                block_size=cache.mamba_block_size,
                page_size_padded=spec.page_size_bytes,
            )
            state = managers.MambaManager.layer_config(
                state_spec, enable_prefix_caching=cache.enable_prefix_caching
            )
            layers += [state] * LAYOUT.num_state_layers
        return {f"layers.{index}.attn": layer for index, layer in enumerate(layers)}

    def get_kv_cache_spec(self) -> dict[str, Any]:
        """What vLLM 0.20 asks for in place of the above."""
        from vllm.v1.kv_cache_interface import FullAttentionSpec

        size = self._config.cache_config.block_size
        spec = FullAttentionSpec(block_size=size, num_kv_heads=1, head_size=64, dtype=torch.half)
        return {"layers.0.attn": spec}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        return 40 << 30  # --num-gpu-blocks-override sets the real size

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def compile_or_warm_up_model(self) -> Any:
        from vllm.v1.worker.worker_base import CompilationTimes

        return CompilationTimes(*[0.0] * len(CompilationTimes._fields))

    def execute_model(self, step: Any) -> Any:
        from vllm.v1.outputs import ModelRunnerOutput

        now = time.monotonic()
        computed = self._follow(step)
        chunks = {id_: (computed[id_], new) for id_, new in step.num_scheduled_tokens.items()}
        sampled = [self._sample(self._sequences[id_], sum(chunk)) for id_, chunk in chunks.items()]
        if chunks:
            start = self._step_end if now - self._step_end < OVERLAP_SECONDS else now
            self._step_end = start + step_seconds(chunks.values(), self._prompt_cost) / self._speed
            time.sleep(max(0.0, self._step_end - time.monotonic()))
        fields = {"req_ids": list(chunks), "sampled_token_ids": sampled}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # older releases
            return ModelRunnerOutput(
                req_id_to_index={id_: i for i, id_ in enumerate(chunks)}, **fields
            )
        return ModelRunnerOutput(**fields)

    def _follow(self, step: Any) -> dict[str, int]:
        """Note who came and went, and give the tokens already computed for each sequence."""
        for finished in step.finished_req_ids:
            self._sequences.pop(finished, None)
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:  # a preempted request comes back as a new one
            answer = self._model.answer(new.prompt_token_ids, new.sampling_params)
            num_tokens = len(new.prefill_token_ids or new.prompt_token_ids)
            self._sequences[new.req_id] = Sequence(answer, num_tokens)
            computed[new.req_id] = new.num_computed_tokens
        return computed

    def _sample(self, sequence: Sequence, num_computed_tokens: int) -> list[int]:
        if num_computed_tokens < sequence.num_tokens:
            return []  # still in chunked prefill
        sequence.num_tokens += 1
        return [sequence.answer.token_at(sequence.num_tokens - 1)]

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Every other worker call (load weights, warm up, free memory) has nothing to do."""
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None
