"""The record of a run, as it is saved. It holds no key and no prompt."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from kvgate_loadtest.jsonl import InputError
from kvgate_loadtest.load.plan import Plan
from kvgate_loadtest.results import Result, Status, Summary
from kvgate_loadtest.workloads import Shape

FORMAT: Final = "kvgate-load"
VERSION: Final = (
    1  # raised when a field changes its meaning or goes; new fields need no new version
)


@dataclass(slots=True)
class Entry(Result):
    """One line of the ledger."""

    conversation: int = 0  # its place in the workload, or in the file of questions
    turn: int = 0
    attempt: int = 0
    concurrency: int | None = None  # in a sweep: the step
    http_status: int | None = None
    outcome: str | None = None  # kvgate's, if it is in the path
    error: str | None = None
    retry_after: float | None = None
    correct: bool | None = None  # None if no text was expected
    answer: str | None = None  # kept if asked for, or if it is wrong

    @property
    def is_fault(self) -> bool:
        """Overload explains a refusal or a wait, but none of these."""
        return self.status in (Status.FAILED, Status.CUT_SHORT) or self.correct is False


class _Model(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Given(_Model):
    """What no server reveals, in the user's words."""

    label: str | None = None
    revision: str | None = None
    precision: str | None = None
    gpus: str | None = None


class Replica(_Model):
    """One vLLM server, from its /version and /metrics. None is unknown."""

    url: str
    version: str | None
    num_engines: int
    kv_cache_tokens: int | None  # for each engine, as vLLM reports it
    max_concurrency: float | None  # requests of a full window that fit in it
    num_gpu_blocks: int | None  # over all engines
    block_size: int | None
    cache_dtype: str | None
    prefix_caching: bool | None


class Endpoint(_Model):
    url: str
    model: str
    root: str | None = None  # where the weights come from
    window: int | None = None
    replicas: list[Replica] = []


class Sample(_Model):
    """All replicas at one moment."""

    seconds: float
    kv_usage: float | None  # the mean over engines
    num_running: int | None
    num_waiting: int | None
    preemptions: int | None  # since the run began


class Step(_Model):
    """One level of a sweep."""

    concurrency: Annotated[int, Field(ge=1)]
    output_tokens_per_second: float
    summary: Summary


class Record(_Model):
    format: Literal["kvgate-load"] = FORMAT
    version: Literal[1] = VERSION
    kvgate_version: str
    python_version: str
    started_at: AwareDatetime
    interrupted: bool
    given: Given
    plan: Plan
    endpoint: Endpoint
    shape: Shape | None  # unknown for questions
    notes: list[str] = []  # how a trace was read
    max_lag_seconds: float  # how far the load tester itself fell behind
    preemptions: int | None
    summary: Summary
    tenants: dict[str, Summary]
    steps: list[Step] = []
    knee: int | None = None
    samples: list[Sample]
    requests: list[Entry]

    def save(self, path: Path) -> None:
        """The head is indented for people, and each sample and request has a line of its own."""
        fields = []
        for name, value in self.model_dump(mode="json").items():
            if name in ("samples", "requests") and value:
                text = "[\n" + ",\n".join(f"  {json.dumps(row)}" for row in value) + "\n]"
            else:
                text = json.dumps(value, indent=2)
            fields.append(f'"{name}": {text}')
        path.write_text("{\n" + ",\n".join(fields) + "\n}\n", encoding="utf-8")


def read_record(path: Path) -> Record:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: not JSON in UTF-8") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(f"{path}: not a record of `kvgate load`")
    if (version := data.get("version")) != VERSION:
        raise InputError(
            f"{path}: the record has version {version!r:.20}, and this kvgate reads {VERSION}"
        )
    try:
        return Record.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
