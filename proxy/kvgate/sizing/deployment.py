"""The hardware and the vLLM flags that a plan is made for."""

import re
import shlex
from dataclasses import dataclass

from kvgate.sizing.config import PlanError

GIB = 1 << 30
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
    gpu_memory_utilization: float | None = None
    overhead_gib: float | None = None  # on each GPU
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    gpu: str | None = None  # a key of GPUS

    def __post_init__(self) -> None:
        # Written so that NaN fails each test.
        if not 0 < self.gpu_memory_gib <= _MAX_GIB:
            raise PlanError(f"--gpu-memory must be GiB for one card, over 0 and up to {_MAX_GIB:,}")
        if not 0 < self.memory_fraction <= 1:
            raise PlanError("--gpu-memory-utilization must be a fraction, over 0 and at most 1")
        if not 0 <= (self.overhead_gib or 0) <= _MAX_GIB:
            raise PlanError(f"--overhead must be GiB for one card, from 0 to {_MAX_GIB:,}")
        for flag, value in self._counts().items():
            if value is not None and not 1 <= value <= _MAX_COUNT:
                raise PlanError(f"{flag} must be from 1 to {_MAX_COUNT:,}")
        if self.batch_sequences > self.batch_tokens:
            raise PlanError(
                f"--max-num-seqs is more than --max-num-batched-tokens ({self.batch_tokens:,}), "
                "and vLLM would refuse it"
            )
        _choose("--dtype", self.dtype, *DTYPE_BYTES)
        _choose("--kv-cache-dtype", self.kv_cache_dtype, "auto", *KV_DTYPE_BYTES)
        if self.quantization is not None:
            _choose("--quantization", self.quantization, *QUANTIZATIONS)

    @property
    def num_gpus(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def memory_fraction(self) -> float:
        """By default vLLM measures what it needs, and gives the cache the rest of the card."""
        return 1.0 if self.gpu_memory_utilization is None else self.gpu_memory_utilization

    @property
    def batch_tokens(self) -> int:
        num_tokens, num_sequences = self._batch_defaults()
        most = (self.max_num_seqs or num_sequences) * (self.max_model_len or num_tokens)
        return self.max_num_batched_tokens or min(num_tokens, most)

    @property
    def batch_sequences(self) -> int:
        return self.max_num_seqs or min(self._batch_defaults()[1], self.batch_tokens)

    @property
    def in_flight_tokens(self) -> int:
        """Each pipeline stage works on a batch, and one more is scheduled ahead."""
        return (self.pipeline_parallel_size + 1) * self.batch_tokens

    def _batch_defaults(self) -> tuple[int, int]:
        """`vllm serve` chooses its batches' tokens and sequences by the card."""
        if self.gpu_memory_gib >= 160:
            return 16_384, 1024
        if self.gpu_memory_gib >= 70 and self.gpu != "A100-80GB":
            return 8192, 1024
        return 2048, 256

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


def find_card(gpu: str | None, gpu_memory_gib: float | None) -> tuple[str | None, float]:
    """Its key in GPUS if it was named, and its memory."""
    if gpu is not None and gpu_memory_gib is not None:
        raise PlanError("give --gpu or --gpu-memory, not both")
    if gpu_memory_gib is not None:
        return None, gpu_memory_gib
    if gpu is None:
        raise PlanError("give the card's memory as --gpu-memory GIB, or its name as --gpu NAME")
    for name in (*GPUS, *_SAME_CARD):
        if _plain(name) == _plain(gpu):
            card = _SAME_CARD.get(name, name)
            return card, GPUS[card]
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
