"""Each check of the soak fails when it should."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest
from prometheus_client.samples import Sample

from kvgate_loadtest.processes import HOST, Failed
from kvgate_loadtest.soak.checks import Evidence, problems
from kvgate_loadtest.soak.client import Client, Seen
from kvgate_loadtest.soak.traffic import Call

GAUGES = ("kvgate_requests_waiting", "kvgate_requests_running", "kvgate_kv_reserved_tokens")


def metrics(outcomes=("ok", "client_closed"), **gauges):
    counters = [Sample("kvgate_requests_total", {"outcome": name}, 1) for name in outcomes]
    return counters + [Sample(name, {}, gauges.get(name, 0)) for name in GAUGES]


GOOD = Evidence(
    seen=[Seen("a", "ok"), Seen()],
    logged=[("a", "ok"), ("b", "client_closed")],
    metrics=metrics(),
    rss_bytes=[50, 100, 100, 100, 101],
    exit_status=0,
)


def test_a_clean_run_passes():
    assert problems(GOOD, judge_memory=True) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seen": [*GOOD.seen, Seen()]}, "3 requests were sent"),
        ({"logged": [("a", "ok"), ("a", "client_closed")]}, "2 lines for 1 ids"),
        ({"seen": [Seen("a", "upstream_error"), Seen()]}, "upstream_error where the log has ok"),
        ({"seen": [Seen("a", "ok"), Seen("c")]}, "where the log has nothing"),
        ({"seen": [Seen("a", "ok"), Seen(fault="no reply")]}, "1 clients saw no reply"),
        ({"metrics": metrics(["ok"])}, "kvgate_requests_total has"),
        ({"logged": [("a", "ok"), ("b", "internal_error")]}, "ended in internal_error"),
        ({"logged": [("a", "queue_full"), ("b", "queue_full")]}, "only 0 requests were served"),
        *(({"metrics": metrics(**{name: 1})}, f"{name}{{}} ended at 1") for name in GAUGES),
        ({"rss_bytes": [50, 100, 110, 120, 130]}, "memory grew 1.30x"),
        ({"messages": "Traceback (most recent call last):"}, "a traceback"),
        ({"exit_status": None}, "exit status"),
    ],
)
def test_a_fault_is_named(change, words):
    assert words in "\n".join(problems(replace(GOOD, **change), judge_memory=True))


def test_a_kill_excuses_only_what_it_can_have_cut_or_left_unlogged():
    def found(fault, began_at):
        seen = [*GOOD.seen, Seen("c", None, fault, began_at, began_at + 2)]
        return problems(replace(GOOD, seen=seen, killed_at=[-10.0]), judge_memory=False)

    assert found("no reply", -11) == []
    assert found("no end within 60 s", -11) == ["1 clients saw no end within 60 s"]
    assert len(found("no reply", -9)) == len(found("no reply", -16)) == 3


@pytest.mark.parametrize(("is_shadow", "num_problems"), [(True, 0), (False, 2)])
def test_only_a_shadow_request_may_have_its_line_long_after_its_answer(is_shadow, num_problems):
    seen = [*GOOD.seen, Seen("c", "ok", None, -16, -15, is_shadow)]
    found = problems(replace(GOOD, seen=seen, killed_at=[-10.0]), judge_memory=False)

    assert len(found) == num_problems


def test_a_missing_gauge_does_not_pass_for_zero():
    with pytest.raises(Failed, match="kvgate_kv_reserved_tokens is missing"):
        problems(replace(GOOD, metrics=metrics()[:-1]), judge_memory=False)


def stream(*events, end=b"0\r\n\r\n"):
    head = b"HTTP/1.1 200 OK\r\nx-request-id: a\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunks = [b"%x\r\ndata: %b\n\n\r\n" % (len(event) + 8, event) for event in events]
    return head + b"".join(chunks) + end


THIS, REPLY = (b'{"choices":[{"index":0,"text":" %b"}]}' % word for word in (b"This", b"reply"))
ERROR = b'{"error":{"code":"upstream_error"}}'


@pytest.mark.parametrize(
    ("reply", "outcome", "fault"),
    [
        (stream(THIS, REPLY, b"[DONE]"), "ok", None),
        (stream(THIS, ERROR, b"[DONE]"), "upstream_error", None),
        (stream(THIS), None, "a stream ended with neither its answer nor an error event"),
        (stream(THIS, end=b""), None, "a reply was cut off"),
        (stream(THIS, THIS, REPLY, b"[DONE]"), "ok", "an answer with text lost or repeated"),
        (stream(REPLY, b"[DONE]"), "ok", "an answer with text lost or repeated"),
        (stream(THIS[:-3], b"[DONE]"), "ok", "an answer that is not JSON"),
        (b"", None, "no reply"),
    ],
)
async def test_the_client_tells_a_whole_stream_from_a_broken_one(reply, outcome, fault):
    async def answer(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, HOST, 0) as server:
        with closing(Client(server.sockets[0].getsockname()[1])) as client:
            seen = await client.send(Call("sk-a", "/v1/completions", b"{}", 1, 2))

    assert (seen.outcome, seen.fault) == (outcome, fault)


async def test_the_client_sends_nothing_more_after_a_stream_that_says_to_close():
    reply = stream(THIS, REPLY, b"[DONE]").replace(b"\r\n", b"\r\nConnection: close\r\n", 1)

    async def answer(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(reply)
        await reader.read(1)
        writer.close()

    async with await asyncio.start_server(answer, HOST, 0) as server:
        with closing(Client(server.sockets[0].getsockname()[1])) as client:
            call = Call("sk-a", "/v1/completions", b"{}", 1, 2)
            seen = [await client.send(call) for _ in range(2)]

    assert [(each.outcome, each.fault) for each in seen] == [("ok", None)] * 2
