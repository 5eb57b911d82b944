"""The hardware and the vLLM flags that a plan is made for."""

import re
import shlex
from dataclasses import dataclass

from kvgate.sizing.config import PlanError

GIB = 1 << 30
DEFAULT_UTILIZATION = 0.92
DEFAULT_OVERHEAD_GIB = 2.0
DEFAULT_BATCHED_TOKENS = 2048
DTYPE_BYTES = {"auto": 2, "half": 2, "float16": 2, "bfloat16": 2, "float": 4, "float32": 4}
KV_DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
QUANTIZATIONS = ("fp8", "awq", "gptq")

# GiB as the driver reports them, which for most cards is less than the name says.
GPUS = {
    "T4": 15.0,
    "L4": 22.4,
    "A10": 22.4,
    "A10G": 22.4,
    "RTX-3090": 24.0,
    "RTX-4090": 23.9,
    "RTX-5090": 31.8,
    "A40": 44.9,
    "L40": 44.9,
    "L40S": 44.9,
    "A100-40GB": 40.0,
    "A100-80GB": 80.0,
    "H100": 79.6,
    "H100-NVL": 93.5,
    "H200": 140.4,
    "B200": 179.0,
    "MI300X": 191.9,
}
_SAME_CARD = {"A100": "A100-80GB", "H100-80GB": "H100", "H100-SXM": "H100", "H100-PCIe": "H100"}
_MAX_GIB = 100_000
_MAX_COUNT = 1 << 31
_URL = "http://127.0.0.1:8000"


@dataclass(frozen=True, slots=True)
class Deployment:
    """None and "auto" leave the choice to vLLM."""

    gpu_memory_gib: float
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    gpu_memory_utilization: float = DEFAULT_UTILIZATION
    overhead_gib: float = DEFAULT_OVERHEAD_GIB  # on each GPU
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None

    def __post_init__(self) -> None:
        # Written so that NaN fails each test.
        if not 0 < self.gpu_memory_gib <= _MAX_GIB:
            raise PlanError(f"--gpu-memory must be GiB for one card, over 0 and up to {_MAX_GIB:,}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise PlanError("--gpu-memory-utilization must be a fraction, over 0 and at most 1")
        if not 0 <= self.overhead_gib <= _MAX_GIB:
            raise PlanError(f"--overhead must be GiB for one card, from 0 to {_MAX_GIB:,}")
        for flag, value in self._counts().items():
            if value is not None and not 1 <= value <= _MAX_COUNT:
                raise PlanError(f"{flag} must be from 1 to {_MAX_COUNT:,}")
        _choose("--dtype", self.dtype, *DTYPE_BYTES)
        _choose("--kv-cache-dtype", self.kv_cache_dtype, "auto", *KV_DTYPE_BYTES)
        if self.quantization is not None:
            _choose("--quantization", self.quantization, *QUANTIZATIONS)

    @property
    def num_gpus(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def vllm_command(self, model: str) -> str:
        words = ["vllm", "serve", model, "--host", "127.0.0.1"]
        for flag, value in {
            "--gpu-memory-utilization": self.gpu_memory_utilization,
            **self._counts(),
            "--dtype": self.dtype,
            "--kv-cache-dtype": self.kv_cache_dtype,
            "--quantization": self.quantization,
        }.items():
            if value not in (None, "auto") and not (flag.endswith("-size") and value == 1):
                words += [flag, str(value)]
        return shlex.join(words)

    def kvgate_command(self) -> str:
        if self.max_num_seqs is None:
            return f"kvgate serve --upstream {_URL}"
        # vLLM does not reveal its sequence cap, so kvgate has to be told.
        upstreams = f'[{{"url": "{_URL}", "max_num_seqs": {self.max_num_seqs}}}]'
        return f"env KVGATE_UPSTREAMS={shlex.quote(upstreams)} kvgate serve"

    def _counts(self) -> dict[str, int | None]:
        return {
            "--max-model-len": self.max_model_len,
            "--tensor-parallel-size": self.tensor_parallel_size,
            "--pipeline-parallel-size": self.pipeline_parallel_size,
            "--max-num-seqs": self.max_num_seqs,
            "--max-num-batched-tokens": self.max_num_batched_tokens,
        }


def card_memory_gib(gpu: str | None, gpu_memory_gib: float | None) -> float:
    if gpu is not None and gpu_memory_gib is not None:
        raise PlanError("give --gpu or --gpu-memory, not both")
    if gpu_memory_gib is not None:
        return gpu_memory_gib
    if gpu is None:
        raise PlanError("give the card's memory as --gpu-memory GIB, or its name as --gpu NAME")
    for name in (*GPUS, *_SAME_CARD):
        if _plain(name) == _plain(gpu):
            return GPUS[_SAME_CARD.get(name, name)]
    raise PlanError(f"unknown GPU {gpu!r}: give --gpu-memory, or one of {', '.join(GPUS)}")


def parse_length(text: str | None) -> int | None:
    """As vLLM reads it: 8k is 8,000 and 8K is 8,192."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,12})([kKmM]?)", text)
    if not match:
        raise PlanError(f"--max-model-len must be a number of tokens, such as 8192, not {text!r}")
    return int(match[1]) * {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}[match[2]]


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|amd|[\W_]", "", name.lower())


def _choose(flag: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise PlanError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
