"""What `kvgate load` does with its arguments. Every fault in them is an `InputError`."""

import asyncio
import os
import signal
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvgate_loadtest.jsonl import InputError
from kvgate_loadtest.load import runner
from kvgate_loadtest.load.plan import Lengths, Plan, Questions, Source, Trace
from kvgate_loadtest.load.record import Given, Record, read_record
from kvgate_loadtest.load.target import Target, parse_keys, parse_url
from kvgate_loadtest.load.traffic import Traffic, traffic_of
from kvgate_loadtest.report import page
from kvgate_loadtest.report.terminal import TerminalDisplay, print_comparison
from kvgate_loadtest.report.verdict import Runs, judge
from kvgate_loadtest.workloads import WORKLOADS

_KINDS = (*WORKLOADS, "sweep", "trace", "questions", "repeat", "compare")

Flags = dict[str, Any]  # those that were given, by their parameters' names


@dataclass(frozen=True, slots=True)
class Job:
    plan: Plan
    traffic: Traffic
    target: Target
    given: Given
    out: Path

    async def run(self) -> Record:
        """SIGINT and SIGTERM end the run early. What it has measured by then is kept."""
        with TerminalDisplay() as display:
            running = asyncio.create_task(
                runner.run(self.plan, self.traffic, self.target, self.given, display)
            )
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, running.cancel)
            return await running


def prepare(kind: str, files: list[Path], flags: Flags) -> Job:
    """Reads and checks all that a run needs, before anything is sent."""
    if kind not in _KINDS:
        raise InputError(f"no workload is named {kind!r}. Choose from: {', '.join(_KINDS)}")
    if "url" not in flags:
        raise InputError("say where to send the requests, as in --url http://127.0.0.1:8080")
    flags = dict(flags)
    for name, value in flags.items():
        if isinstance(value, str) and value != value.encode(errors="replace").decode():
            raise InputError(f"{_flag(name)} is not valid UTF-8")
    target = Target(
        url=parse_url("--url", flags.pop("url")),
        vllm_urls=tuple({parse_url("--vllm", url): None for url in flags.pop("vllm", [])}),
        model=flags.pop("model", None),
        keys=parse_keys(flags.pop("key", [])),
    )
    given = Given(**{name: flags.pop(name, None) for name in Given.model_fields})
    out = flags.pop("out", None)
    plan, source = _repeat(files, flags) if kind == "repeat" else _plan(kind, files, flags)
    out = out or Path(f"load-{plan.workload.name}-{datetime.now():%Y%m%d-%H%M%S}.json")
    _check_writable(out, files)
    settled, traffic = traffic_of(plan, source)
    if kind == "repeat" and source:
        _check_same_input(source, plan, settled)
    return Job(settled, traffic, target, given, out)


def compare(files: list[Path], flags: Flags) -> Path:
    """Writes the page, prints the figures and the verdict, and gives the page's path."""
    _refuse(flags.keys() - {"out"}, "compare")
    if not files:
        raise InputError("name the records to compare, as in: kvgate load compare a.json b.json")
    out: Path = flags.get("out", Path("load-report.html"))
    _check_writable(out, files)
    runs = _named(files)
    verdict = judge(runs)
    out.write_text(page.render(runs, verdict), encoding="utf-8", errors="replace")
    print_comparison(runs, verdict)
    return out


def _named(files: list[Path]) -> Runs:
    """A record goes by its label or its file's name. Where two are equal, all get a number."""
    records = [read_record(path) for path in files]
    names = [record.given.label or path.stem for path, record in zip(files, records, strict=True)]
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, start=1)]
    return dict(zip(names, records, strict=True))


def _plan(kind: str, files: list[Path], flags: Flags) -> tuple[Plan, Path | None]:
    reads_file = kind in ("trace", "questions")
    if len(files) != reads_file:
        hint = "" if reads_file else ". To name several servers, repeat --vllm"
        raise InputError(f"`{kind}` takes {'one' if reads_file else 'no'} file{hint}")
    if kind == "questions" and flags.get("lengths", Lengths.NATURAL) != Lengths.NATURAL:
        _refuse({"lengths"}, kind)
    source = {"source": Source.of(files[0], whole="rows" not in flags)} if reads_file else {}
    try:
        return Plan.from_flags(kind, flags | source), files[0] if reads_file else None
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][-1])
        if first["type"] == "extra_forbidden":
            _refuse({name}, kind)
        raise InputError(f"{_flag(name)}: {first['msg']}") from None


def _repeat(files: list[Path], flags: Flags) -> tuple[Plan, Path | None]:
    _refuse(set(flags), "repeat")
    if not 1 <= len(files) <= 2:
        raise InputError("`repeat` takes a record, and then its trace or questions if it had any")
    plan = read_record(files[0]).plan
    if plan.lengths is Lengths.SEED:  # the next endpoint may be a real model
        plan = plan.model_copy(update={"lengths": Lengths.AUTO})
    if not isinstance(plan.workload, Trace | Questions):
        if len(files) == 2:
            raise InputError(f"{files[0]} is a run of `{plan.workload.name}`, which reads no file")
        return plan, None
    wanted = plan.workload.source
    if len(files) == 1:
        raise InputError(f"that run read {wanted.name!r}: name that file after the record")
    found = Source.of(files[1], whole=not wanted.hashed_bytes)
    if not wanted.traffic_sha256 and found.sha256 != wanted.sha256:
        raise _differs(files[1], wanted)
    return plan, files[1]


def _check_same_input(path: Path, recorded: Plan, settled: Plan) -> None:
    """A trace may have been saved anew, as long as it gives the same requests."""
    old = recorded.workload
    if isinstance(old, Trace) and old.source.traffic_sha256 and old != settled.workload:
        raise _differs(path, old.source)


def _differs(path: Path, wanted: Source) -> InputError:
    return InputError(f"{path} differs from the {wanted.name!r} that the run read")


def _check_writable(out: Path, inputs: list[Path]) -> None:
    """Before the run, so that its results are not lost after it."""
    if out.resolve() in {path.resolve() for path in inputs}:
        raise InputError(f"--out: {out} is also an input")
    folder = out.resolve().parent
    if (
        out.is_dir()
        or not folder.is_dir()
        or not os.access(out if out.exists() else folder, os.W_OK)
    ):
        raise InputError(f"cannot write {out}: give --out a file in a folder that can be written")


def _refuse(names: set[str], kind: str) -> None:
    if names:
        raise InputError(f"{_flag(min(names))} does not apply to `{kind}`")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
