"""What a run sends: all that is needed to repeat it, and nothing of where it goes.

Fields are named as the flags of `kvgate load` are.
"""

import hashlib
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from kvgate_loadtest.jsonl import InputError
from kvgate_loadtest.results import Objective
from kvgate_loadtest.workloads import WORKLOADS, Conversation, Sizes, build, from_trace
from kvgate_loadtest.workloads.trace import Replay
from kvgate_loadtest.workloads.trace_rows import TimeUnit

Multiplier = Annotated[float, Field(gt=0, le=1000)]
Concurrency = Annotated[int, Field(ge=1, le=16384)]
Tokens = Annotated[int, Field(ge=1, le=10_000_000)]

_HEAD_BYTES = 64 * 2**20


class Lengths(StrEnum):
    """How an answer is made to have its planned length."""

    AUTO = "auto"  # `seed` if the warm-up shows that it works, else `forced`
    SEED = "seed"  # the rig and the simulator stop after `seed` tokens, under a large limit
    FORCED = "forced"  # `max_tokens` with `ignore_eos`
    NATURAL = "natural"  # it is not: the model stops when it likes


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Source(_Model):
    """An input file. Its folder is left out: a record travels."""

    name: str
    sha256: str
    hashed_bytes: int | None = None  # if `sha256` covers only the file's beginning
    traffic_sha256: str | None = None  # of a trace's requests as they were replayed

    @classmethod
    def of(cls, path: Path, *, whole: bool = True) -> Self:
        """A run that reads a few rows of a huge file need not wait for the hash of it all."""
        try:
            if path.is_fifo():
                raise InputError(
                    f"{path}: a pipe cannot be hashed and then read; save it as a file"
                )
            limit = None if whole or path.stat().st_size <= _HEAD_BYTES else _HEAD_BYTES
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while file.tell() != limit and (chunk := file.read(2**20)):
                    digest.update(chunk)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        name = path.name.encode(errors="replace").decode()
        return cls(name=name, sha256=digest.hexdigest(), hashed_bytes=limit)


class _Scaled(_Model):
    load_scale: Multiplier = 1.0
    prompt_scale: Multiplier = 1.0
    answer_scale: Multiplier = 1.0

    def _sizes(self, **more: float) -> Sizes:
        return Sizes(self.load_scale, self.prompt_scale, self.answer_scale, **more)


class Synthetic(_Scaled):
    name: Literal[*WORKLOADS]  # type: ignore[valid-type]
    seed: int = 1
    duration_scale: Multiplier = 1.0
    pause_scale: float = Field(default=1.0, ge=0, le=1000)

    def conversations(self) -> list[Conversation]:
        sizes = self._sizes(duration=self.duration_scale, pause=self.pause_scale)
        if conversations := build(self.name, seed=self.seed, sizes=sizes):
            return conversations
        raise InputError(
            "no request arrives at these sizes: raise --load-scale or --duration-scale"
        )


class Trace(_Scaled):
    name: Literal["trace"]
    source: Source
    rows: PositiveInt | None = None
    # None leaves these two to the file's format. A record has the values that were used, and one
    # that lacks the unit is from a release that read every trace as milliseconds.
    time_unit: TimeUnit | None = "ms"
    block_tokens: Tokens | None = 512
    whole_blocks: bool = False
    max_prompt_tokens: Tokens | None = None

    def replay(self, path: Path) -> Replay:
        return from_trace(
            path,
            max_rows=self.rows,
            sizes=self._sizes(),
            time_unit=self.time_unit,
            block_tokens=self.block_tokens,
            whole_blocks=self.whole_blocks,
            max_prompt_tokens=self.max_prompt_tokens,
        )

    def settled(self, replay: Replay) -> Self:
        """With what the file's format decided."""
        source = self.source.model_copy(update={"traffic_sha256": replay.digest()})
        used = {"time_unit": replay.time_unit, "block_tokens": replay.block_tokens}
        return self.model_copy(update=used | {"source": source})


class Sweep(_Model):
    name: Literal["sweep"]
    prompt_tokens: Tokens = 1000
    answer_tokens: Tokens = 150
    concurrency: Concurrency = 256  # the last step's
    step_seconds: PositiveFloat = 15.0


class Questions(_Model):
    name: Literal["questions"]
    source: Source
    concurrency: Concurrency = 8
    answer_tokens: Tokens = 512  # a limit: these answers end when the model ends them


Workload = Synthetic | Trace | Sweep | Questions


class Plan(_Model):
    workload: Workload = Field(discriminator="name")
    plain: bool = False
    retries: int = Field(default=0, ge=0, le=100)
    priority: bool = False
    lengths: Lengths = Lengths.AUTO
    ttft_seconds: PositiveFloat = Objective().ttft_seconds
    stall_seconds: PositiveFloat = Objective().stall_seconds
    expect: str | None = Field(default=None, pattern=r"\S")
    keep_answers: bool = False

    @classmethod
    def from_flags(cls, name: str, flags: dict[str, Any]) -> Self:
        own = {key: value for key, value in flags.items() if key in cls.model_fields}
        workload = {key: value for key, value in flags.items() if key not in own}
        if name == "trace":
            workload = {"time_unit": None, "block_tokens": None} | workload
        return cls.model_validate(own | {"workload": workload | {"name": name}})

    @property
    def objective(self) -> Objective:
        return Objective(self.ttft_seconds, self.stall_seconds)
