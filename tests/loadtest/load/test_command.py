"""`kvgate load` from end to end, against the simulator."""

import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kvgate_loadtest.load.record import read_record
from kvgate_loadtest.workloads import Sizes, build

SMALL = "reasoning --load-scale 0.04 --answer-scale 0.02"
ROW = {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}


def write_rows(name, *rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def saved(name="run.json"):
    return read_record(Path(name))


def lengths(record):
    return [(entry.size, entry.output_tokens) for entry in record.requests]


@pytest.mark.parametrize("flags", ["", "--plain", "--lengths forced"])
def test_a_run_sends_the_planned_lengths(load, start_vllm, flags):
    result = load(f"{SMALL} --url {start_vllm().url}/v1/ --out run.json {flags}")
    assert result.exit_code == 0
    turns = [chat.turns[0] for chat in build("reasoning", sizes=Sizes(load=0.04, answer=0.02))]
    assert lengths(saved()) == [(t.spans[0].num_tokens, t.num_output_tokens) for t in turns]
    assert len({entry.prompt_tokens - entry.size for entry in saved().requests}) == 1


def test_the_record_describes_the_server_and_counts_this_runs_preemptions(load, start_vllm):
    vllm = start_vllm(num_blocks=65, max_model_len=1024)
    crowd = "sweep --prompt-tokens 200 --answer-tokens 90 --concurrency 4 --step-seconds 0.001"
    run = f"{crowd} --url {vllm.url} --lengths forced --out run.json --gpus 1xL40S"
    load(run)
    before = vllm.engine.stats().preemptions_total
    printed = json.loads(load(f"{run} --json").stdout)
    assert printed["preemptions"] == vllm.engine.stats().preemptions_total - before > 0
    assert "requests" not in printed
    record = saved()
    [replica] = record.endpoint.replicas
    assert (record.endpoint.model, record.endpoint.window) == ("simulated", 1024)
    assert (replica.kv_cache_tokens, replica.max_concurrency) == (1040, 65 / 64)
    assert (replica.version, record.given.gpus) == ("0.35.0+simulated", "1xL40S")
    assert [step.concurrency for step in record.steps] == [1, 2, 4]


def test_agents_resend_their_history_and_a_second_run_finds_no_cache(load, start_vllm):
    run = f"agents --load-scale 0.01 --pause-scale 0 --url {start_vllm().url} --out run.json"
    for _ in range(2):
        load(run)
        entries = saved().requests
        assert [entry.turn for entry in entries] == [*range(8)]
        assert entries[0].cached_tokens == 0
        assert entries[-1].cached_tokens > entries[-2].prompt_tokens - 16


def test_keys_are_sent_by_tenant_and_never_saved_or_shown(load, start_vllm, monkeypatch):
    url = start_vllm(api_key="s3cret").url
    refused = load(f"{SMALL} --url {url} --model simulated --key chat=s3cret")
    assert (refused.exit_code, list(Path().iterdir())) == (1, [])
    assert "--key batch=KEY" in refused.stderr

    monkeypatch.setenv("BATCH_KEY", "s3cret")
    result = load(f"{SMALL} --url {url} --key other --key batch=env:BATCH_KEY --out run.json")
    assert result.exit_code == 0
    assert "s3cret" not in refused.output + result.output + Path("run.json").read_text()


def test_requests_that_fail_stay_in_the_ledger_and_fail_the_run(load, start_vllm):
    long = ROW | {"input_length": 5000, "hash_ids": [*range(10)]}
    write_rows("trace.jsonl", ROW, long)
    result = load(f"trace trace.jsonl --url {start_vllm(max_model_len=4096).url} --out run.json")
    assert result.exit_code == 1
    assert "so some will fail" in result.stderr
    assert "1 x This model's maximum context length is 4096" in result.stdout
    assert [(e.status, e.http_status) for e in saved().requests] == [("ok", 200), ("failed", 400)]


def test_a_record_repeats_with_the_same_trace_only(load, start_vllm):
    url = start_vllm().url
    write_rows("trace.jsonl", ROW, ROW | {"timestamp": 90, "hash_ids": [0, 2]})
    load(f"trace trace.jsonl --prompt-scale 0.5 --plain --url {url} --out run.json")
    assert load(f"repeat run.json trace.jsonl --url {url} --out again.json").exit_code == 0
    assert saved("again.json").plan == saved().plan
    assert lengths(saved("again.json")) == [(300, 5), (300, 5)]
    assert saved("again.json").requests[1].cached_tokens == 256

    assert "that run read 'trace.jsonl'" in load(f"repeat run.json --url {url}").stderr
    write_rows("trace.jsonl", ROW)
    assert "differs from" in load(f"repeat run.json trace.jsonl --url {url}").stderr


def test_a_bailian_trace_is_replayed_in_seconds_and_says_so(load, start_vllm):
    row = ROW | {"chat_id": 0, "parent_chat_id": -1, "input_length": 32}
    write_rows("trace.jsonl", row | {"timestamp": 0.5}, row | {"timestamp": 10.2})
    result = load(f"trace trace.jsonl --load-scale 50 --url {start_vllm().url} --out run.json")
    for output in (result.stderr, result.stdout):
        assert "times read as seconds: 2 requests over 0.194 s" in output
    assert saved().requests[1].sent > 0.19
    assert (saved().plan.workload.time_unit, saved().plan.workload.block_tokens) == ("s", 16)


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2024-05-12 00:00:00+00:00,70,3\n2024-05-12 00:00:00.050000+00:00,90,4\n",
        "Timestamp,Model,Request tokens,Response tokens\n5,GPT-4,70,3\n5.05,GPT-4,90,4\n",
    ],
    ids=["azure", "burstgpt"],
)
def test_a_csv_trace_is_replayed_and_repeats_once_saved_anew(load, start_vllm, text):
    url = start_vllm().url
    Path("a.csv").write_text(text)
    Path("b.csv").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load(f"trace a.csv --url {url} --out run.json").exit_code == 0
    assert load(f"repeat run.json b.csv --url {url} --out again.json").exit_code == 0
    assert lengths(saved()) == lengths(saved("again.json")) == [(70, 3), (90, 4)]
    assert [entry.cached_tokens for entry in saved().requests] == [0, 0]


def test_a_few_rows_of_a_huge_trace_need_only_its_beginning(load, start_vllm):
    url = start_vllm().url
    write_rows("trace.jsonl", *[ROW] * 30)
    os.truncate("trace.jsonl", 2**27)  # with a hole, which takes no disk
    assert load(f"trace trace.jsonl --rows 2 --url {url} --out run.json").exit_code == 0
    assert saved().plan.workload.source.hashed_bytes == 2**26
    assert load(f"repeat run.json trace.jsonl --url {url} --out again.json").exit_code == 0


def test_a_trace_record_of_the_first_release_repeats_in_milliseconds(load, start_vllm):
    url = start_vllm().url
    write_rows("trace.jsonl", ROW, ROW | {"timestamp": 0.5})
    source = {"name": "t", "sha256": hashlib.sha256(Path("trace.jsonl").read_bytes()).hexdigest()}
    old = json.loads(Path(__file__).with_name("record_v1.json").read_text())
    old["plan"]["workload"] = {"name": "trace", "source": source, "block_tokens": 512}
    Path("old.json").write_text(json.dumps(old))
    result = load(f"repeat old.json trace.jsonl --url {url} --out run.json")
    assert "read as milliseconds: 2 requests over 0.0005 s" in result.stderr
    write_rows("trace.jsonl", ROW)
    assert "differs from" in load(f"repeat old.json trace.jsonl --url {url}").stderr


def test_answers_are_checked_and_wrong_ones_are_kept(load, start_vllm):
    write_rows(
        "questions.jsonl",
        {"prompt": "Who are you?", "expect": ["this  REPLY", "comes"]},
        {"prompt": "What is 6 x 7?", "expect": "42"},
        {"prompt": "Anything"},
    )
    run = f"questions questions.jsonl --answer-tokens 4 --url {start_vllm().url} --out run.json"
    result = load(run)
    assert result.exit_code == 1
    assert "1 of 2 checked answers" in result.stdout
    verdicts = [(entry.correct, entry.answer) for entry in saved().requests]
    assert verdicts == [(True, None), (False, " This reply comes from"), (None, None)]

    load(f"{run} --keep-answers --expect reply")
    assert [entry.correct for entry in saved().requests] == [True, False, True]
    assert all(entry.answer for entry in saved().requests)


def test_an_interrupted_run_keeps_what_it_measured(start_vllm, tmp_path):
    vllm, out = start_vllm(speed=1), tmp_path / "run.json"
    command = [sys.executable, "-m", "kvgate", "load", "reasoning", "--load-scale", "0.02"]
    with subprocess.Popen([*command, "--url", vllm.url, "--out", out]) as process:
        while vllm.engine.stats().generation_tokens_total < 50 and process.poll() is None:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.05)
        process.send_signal(signal.SIGINT)
    record = read_record(out)
    assert (process.returncode, record.interrupted, record.summary.gave_up) == (130, True, 3)


def test_an_endpoint_that_is_away_is_named(load, start_vllm):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        away = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert f"cannot reach {away}/v1/models" in load(f"light --url {away}").stderr
        result = load(f"light --url {start_vllm().url} --vllm {away}")
    assert result.exit_code == 1
    assert f"{away}/metrics gives none" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("overlord", "Choose from: light, overload"),
        ("light --rows 5", "--rows does not apply to `light`"),
        ("sweep --seed 0", "--seed does not apply to `sweep`"),
        ("repeat run.json --plain", "--plain does not apply to `repeat`"),
        ("compare run.json", "--url does not apply to `compare`"),
        ("light --load-scale 0", "--load-scale: Input should be greater than 0"),
        ("light --answer-scale nan", "--answer-scale: Input should be a finite number"),
        ("light --duration-scale 1e-9", "no request arrives"),
        ("light --lengths long", "--lengths: Input should be 'auto', 'seed'"),
        ("light extra", "takes no file"),
        ("trace bad.jsonl --time-unit days", "--time-unit: Input should be 's', 'ms'"),
        ("trace", "takes one file"),
        ("trace absent.jsonl", "absent.jsonl: No such file"),
        ("trace bad.jsonl --out bad.jsonl", "is also an input"),
        ("questions bad.jsonl", "bad.jsonl, line 1: unknown key 'expected'"),
        ("light --out absent/run.json", "cannot write absent/run.json"),
        ("light --vllm http://me:s3cret@127.0.0.1", "--vllm must not hold a user"),
        ("light --key chta=s3cret", "must be one of chat, rag"),
        ("light --key chat=", "--key: is empty"),
        ("light --key env:KVGATE_TEST_UNSET", "KVGATE_TEST_UNSET is not set"),
        ("light --label \udcff", "--label is not valid UTF-8"),
    ],
    ids=ascii,
)
def test_bad_arguments_are_named_before_anything_is_sent(load, start_vllm, words, message):
    vllm = start_vllm()
    write_rows("bad.jsonl", {"prompt": "Hello", "expected": "Hi"})
    result = load(f"{words} --url {vllm.url}")
    assert (result.exit_code, vllm.engine.stats().prompt_tokens_total) == (2, 0)
    assert message in result.stderr
    assert "s3cret" not in result.output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1,', '"version": 1', "run.json, line 4: not valid JSON"),
        ('"version": 1,', '"version": 2,', "has version 2, and this kvgate reads 1"),
        ('"kvgate-load"', '"other"', "not a record"),
        ('"status": "ok"', '"status": "fine"', "requests.0.status: Input should be 'ok'"),
        ('"stall": ', '"stall": NaN, "was": ', "requests.0.stall: Input should be a finite"),
    ],
)
def test_a_bad_record_is_named_with_the_place(load, start_vllm, old, new, message):
    load(f"{SMALL} --url {start_vllm().url} --out run.json")
    Path("run.json").write_text(Path("run.json").read_text().replace(old, new))
    result = load("compare run.json")
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_closed_loop_runs_every_job_and_never_more_than_its_workers(load, start_vllm):
    sizes = "--load-scale 0.025 --answer-scale 0.05 --duration-scale 0.001"
    assert load(f"colleagues {sizes} --url {start_vllm().url} --out run.json").exit_code == 0
    record = saved()
    assert {name: (s.ok, s.lost) for name, s in record.tenants.items()} == {
        "agents": (1, 0),
        "script": (10, 0),
    }
    jobs = [entry for entry in record.requests if entry.tenant == "script"]
    assert max(sum(j.sent <= job.sent < j.ended for j in jobs) for job in jobs) <= 4


def test_a_record_of_the_first_release_opens_whole(load):
    sample = Path(__file__).with_name("record_v1.json")
    stored, opened = json.loads(sample.read_text()), read_record(sample).model_dump(mode="json")
    assert stored["summary"].items() <= opened["summary"].items()
    pairs = zip(stored["requests"], opened["requests"], strict=True)
    assert all(old.items() <= new.items() for old, new in pairs)
    assert load(f"compare {sample}").exit_code == 0
