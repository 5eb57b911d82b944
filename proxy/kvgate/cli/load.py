from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from kvgate.cli import process

if TYPE_CHECKING:
    from kvgate_loadtest.load.command import Job

_EXIT_INTERRUPTED = 130


def _option(panel: str, text: str, default: str | None = None, metavar: str | None = None) -> Any:
    """Defaults belong to the plan. Here None means that the flag was not given."""
    return Option(help=text, show_default=default or False, metavar=metavar, rich_help_panel=panel)


def _switch(panel: str, flag: str, text: str) -> Any:
    return Option(flag, help=text, rich_help_panel=panel)


_WHERE, _SIZES, _TRACE = "Where to send", "Sizes of built-in workloads and traces", "Traces"
_LOOP, _CLIENTS, _RECORD = "Sweeps and questions", "How clients behave", "The record"

Text = str | None
Texts = list[str] | None
Integer = int | None
Number = float | None


def load(
    workload: Annotated[
        str,
        Argument(
            help="light, overload, shifting, neighbour, reasoning, documents, agents, platform, "
            "closed, ramped, gather, colleagues, long_prompts, summaries, surge, latecomers; "
            "sweep; trace FILE; questions FILE; repeat RECORD; compare RECORD..."
        ),
    ],
    files: Annotated[list[Path] | None, Argument(help="What that workload reads.")] = None,
    url: Annotated[Text, _option(_WHERE, "Any OpenAI endpoint.", metavar="ADDRESS")] = None,
    vllm: Annotated[
        Texts, _option(_WHERE, "A vLLM behind it, to read metrics from. Repeatable.", metavar="URL")
    ] = None,
    model: Annotated[Text, _option(_WHERE, "The served name.", "the first listed")] = None,
    key: Annotated[
        Texts,
        _option(_WHERE, "KEY or TENANT=KEY. KEY may be env:NAME or file:PATH.", "sk-TENANT"),
    ] = None,
    seed: Annotated[Integer, _option(_SIZES, "Draws the lengths and arrivals.", "1")] = None,
    load_scale: Annotated[Number, _option(_SIZES, "Multiplies rates and counts.", "1")] = None,
    prompt_scale: Annotated[Number, _option(_SIZES, "Multiplies prompt lengths.", "1")] = None,
    answer_scale: Annotated[Number, _option(_SIZES, "Multiplies answer lengths.", "1")] = None,
    duration_scale: Annotated[Number, _option(_SIZES, "Multiplies arrival periods.", "1")] = None,
    pause_scale: Annotated[Number, _option(_SIZES, "Multiplies agents' pauses.", "1")] = None,
    rows: Annotated[Integer, _option(_TRACE, "Replay the first so many.", "all")] = None,
    time_unit: Annotated[
        Text, _option(_TRACE, "Of its times: s, ms, us or ns.", "the format's", "UNIT")
    ] = None,
    block_tokens: Annotated[
        Integer, _option(_TRACE, "Tokens to a hash id.", "the format's")
    ] = None,
    whole_blocks: Annotated[bool, _switch(_TRACE, "--whole-blocks", "Round prompts up.")] = False,
    max_prompt_tokens: Annotated[Integer, _option(_TRACE, "Leave longer prompts out.")] = None,
    concurrency: Annotated[
        Integer, _option(_LOOP, "A sweep's highest step; questions at once.", "256; 8")
    ] = None,
    prompt_tokens: Annotated[Integer, _option(_LOOP, "A sweep's prompt length.", "1000")] = None,
    answer_tokens: Annotated[
        Integer, _option(_LOOP, "A sweep's answer length; the limit for questions.", "150; 512")
    ] = None,
    step_seconds: Annotated[Number, _option(_LOOP, "How long each step sends.", "15")] = None,
    plain: Annotated[bool, _switch(_CLIENTS, "--plain", "Do not stream.")] = False,
    retries: Annotated[Integer, _option(_CLIENTS, "After a refusal, by its hint.", "0")] = None,
    priority: Annotated[bool, _switch(_CLIENTS, "--priority", "Send vLLM's priority.")] = False,
    lengths: Annotated[
        Text, _option(_CLIENTS, "How answers get their length: seed, forced or natural.", "auto")
    ] = None,
    ttft_seconds: Annotated[Number, _option(_CLIENTS, "The longest good first wait.", "5")] = None,
    stall_seconds: Annotated[Number, _option(_CLIENTS, "The longest good gap.", "1")] = None,
    expect: Annotated[Text, _option(_CLIENTS, "Text that every answer must hold.")] = None,
    out: Annotated[Path | None, _option(_RECORD, "Where to save it, or the page.")] = None,
    keep_answers: Annotated[bool, _switch(_RECORD, "--keep-answers", "Save their text.")] = False,
    label: Annotated[Text, _option(_RECORD, "The run's name in comparisons.")] = None,
    revision: Annotated[Text, _option(_RECORD, "The model's revision.")] = None,
    precision: Annotated[Text, _option(_RECORD, "The weights' precision, such as fp8.")] = None,
    gpus: Annotated[Text, _option(_RECORD, "The layout, such as '2 x H100, TP 2'.")] = None,
    as_json: Annotated[bool, _switch(_RECORD, "--json", "Print it without the ledger.")] = False,
) -> None:
    """Load any OpenAI endpoint and save a record of the run, or compare records in a page."""
    flags = {
        name: value
        for name, value in locals().items()
        if value is not None and value is not False and name not in ("workload", "files", "as_json")
    }
    from kvgate_loadtest.jsonl import InputError
    from kvgate_loadtest.load import command
    from kvgate_loadtest.load.target import EndpointError

    try:
        if workload.lower() == "compare":
            typer.echo(f"Wrote {command.compare(files or [], flags)}")
        else:
            _run(command.prepare(workload.lower(), files or [], flags), as_json)
    except InputError as error:
        process.fail(error, process.EXIT_BAD_INPUT)
    except (EndpointError, OSError) as error:
        process.fail(error)


def _run(job: "Job", as_json: bool) -> None:
    from asyncio import CancelledError

    from kvgate_loadtest.report.terminal import print_record

    try:
        record = process.run(job.run())
    except CancelledError:
        process.fail("interrupted before the run began", _EXIT_INTERRUPTED)
    try:
        record.save(job.out)
    finally:  # a full disk must not cost the figures too
        if as_json:
            typer.echo(record.model_dump_json(exclude={"samples", "requests"}))
        else:
            print_record(record)
    typer.echo(f"Saved the record as {job.out}", err=True)
    if record.interrupted:
        raise typer.Exit(_EXIT_INTERRUPTED)
    if any(entry.is_fault for entry in record.requests):
        raise typer.Exit(process.EXIT_FAILED)
