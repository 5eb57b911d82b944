import asyncio
import json
import math
import socket

import pytest
from aiohttp import web

from kvgate.batch import sender, source, window
from kvgate.batch.errors import Stopped, Unusable
from kvgate.batch.replies import Reply
from tests.batch.helpers import KEY, answer, drop, line, lines, refusal
from tests.support.waiting import until


def page(status, **headers):
    return lambda _: web.Response(status=status, text="<html>\n</html>", headers=headers)


def pending(body):
    return lambda _: web.Response(body=body, headers={"x-kvgate-outcome": "pending"})


def unavailable(_):
    return web.json_response({"message": "Service Unavailable"}, status=503)


def aborted(_):
    body = {"choices": [{"finish_reason": "abort"}]}
    return web.json_response(body, headers={"x-kvgate-outcome": "ok"})


@pytest.mark.parametrize(
    "reply",
    [
        refusal(503, "queue_full", retry_after="60", retry_after_ms="1"),
        refusal(429, "rate_limit_exceeded", retry_after="0.001"),
        refusal(429, "upstream_refused"),
        refusal(503, "upstream_unavailable", retry_after="soon"),
        refusal(503, "shutting_down"),
    ],
)
async def test_a_refused_line_is_tried_until_it_is_served(files, stub, reply):
    files.write(lines(1))
    stub.script += [reply] * 10
    await files.run(stub.url)
    files.assert_all_answered(1)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "2", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "2", "retry-after-ms": "nan"}, 2),
        ({"retry-after": "-1"}, None),
    ],
)
def test_the_finer_hint_is_used(headers, seconds):
    assert Reply(503, headers, b"").retry_seconds == seconds


async def test_a_line_waits_out_its_hint_while_others_run(files, stub):
    files.write(lines(3))
    stub.script.append(refusal(503, "queue_full", retry_after="59"))
    running = asyncio.create_task(files.run(stub.url))
    await until(lambda: files.out.exists() and len(files.rows) == 2)
    running.cancel()
    await asyncio.wait([running])
    assert len(stub.posts) == 3
    assert "2 of 3 succeeded, 1 still to run" in files.said


@pytest.mark.parametrize(
    ("reply", "num_tries", "code", "status"),
    [
        (refusal(400, "context_length_exceeded"), 1, "context_length_exceeded", 400),
        (page(413), 1, "http_413", 413),
        (refusal(502, "upstream_error", x_should_retry="false"), 1, "upstream_error", 502),
        (refusal(502, "upstream_error"), 4, "upstream_error", 502),
        (aborted, 4, "upstream_error", 200),
        (page(200), 4, "http_200", 200),
        (page(504), 4, "http_504", 504),
        (drop, 4, "connection_error", None),
    ],
)
async def test_a_line_that_fails_on_a_server_that_is_up(
    files, stub, reply, num_tries, code, status
):
    files.write(lines(1))
    stub.reply = reply
    (row,) = await files.run(stub.url)
    assert (row["error"]["code"], row["error"]["line"], len(stub.posts)) == (code, 1, num_tries)
    assert (row["response"] or {}).get("status_code") == status


@pytest.mark.parametrize("outage", [drop, page(502), page(404)])
async def test_an_outage_costs_no_line(files, stub, outage):
    files.write(lines(3))
    up, looks = stub.models, []

    def look(request):
        looks.append(request)
        if len(looks) == 30:
            stub.models, stub.reply = up, answer
        return outage(request)

    def fail(request):
        stub.models = look
        return outage(request)

    stub.reply = fail
    await files.run(stub.url)
    files.assert_all_answered(3)
    assert len(stub.posts) == 6


@pytest.mark.parametrize("loss", [drop, page(504), page(503), unavailable, pending(b"  ")])
async def test_lost_replies_are_bounded_though_the_server_seems_down(
    files, stub, loss, monkeypatch
):
    monkeypatch.setattr(sender, "REFUSAL_SECONDS", -1)  # so that every 503 counts as late
    files.write(lines(1))
    up = stub.models

    def look(request):
        stub.models = up
        return page(504)(request)

    def lose(request):
        stub.models = look
        return loss(request)

    stub.reply = lose
    (row,) = await files.run(stub.url)
    assert (bool(row["error"]), len(stub.posts)) == (True, sender.MAX_FAULTS)


async def test_a_balancer_that_refuses_at_once_uses_up_no_tries(files, stub, monkeypatch):
    monkeypatch.setattr(sender, "REFUSAL_SECONDS", math.inf)
    files.write(lines(1))
    stub.script += [page(503)] * 10
    await files.run(stub.url)
    files.assert_all_answered(1)


async def test_a_reply_that_was_kept_alive_counts_as_its_real_self(files, stub):
    def late(status, body, **headers):
        head = json.dumps({"status": status, "headers": headers})
        return pending(f"   {head}\n{json.dumps(body, indent=1)}".encode())

    files.write(lines(1))
    stub.script += [late(503, {}, **{"x-kvgate-outcome": "queue_full", "Retry-After": "0.001"})] * 5
    stub.script.append(late(400, {"error": {"message": "Too long."}}))
    (row,) = await files.run(stub.url)
    assert (row["response"]["status_code"], row["error"]["message"]) == (400, "Too long.")
    stub.reply = late(200, {"choices": []}, **{"X-Request-Id": "id"})
    (row,) = await files.run(stub.url)
    assert row["response"] == {"status_code": 200, "request_id": "id", "body": {"choices": []}}


async def test_replies_that_are_still_pending_do_not_hold_up_others(files, stub):
    async def slow(request):
        response = web.StreamResponse(headers={"x-kvgate-outcome": "pending"})
        await response.prepare(request)
        await response.write(b" ")
        await until(lambda: files.rows)
        await response.write(b'{"status": 200, "headers": {}}\n{}')
        return response

    files.write(lines(11))
    stub.script += [slow] * 10
    stub.reply = lambda _: web.json_response({"text": "x" * 100_000})
    await files.run(stub.url)
    files.assert_all_answered(11)


async def test_a_lasting_outage_stops_the_job_with_no_error_rows(files, stub, monkeypatch):
    monkeypatch.setattr(sender, "MAX_DOWN_SECONDS", 0.02)
    files.write(lines(3))
    stub.reply = refusal(503, "upstream_unavailable", "No replica.")
    with pytest.raises(Stopped, match=r"has been down for .* No replica"):
        await files.run(stub.url)
    assert files.rows == []


async def test_a_spent_budget_stops_the_job_and_keeps_what_was_running(files, stub, monkeypatch):
    monkeypatch.setattr(window, "FIRST_REQUESTS", 4)
    files.write(lines(50))
    spent = refusal(429, "budget_exceeded", "Spent.", x_should_retry="false", retry_after="7200")

    async def slow(request):
        await until(lambda: len(stub.posts) == 4)
        await asyncio.sleep(0.05)
        return answer(request)

    stub.script += [slow, spent, spent, spent]
    with pytest.raises(
        Stopped, match=r"line \d+ \(budget_exceeded\): Spent\. Try again in 2 h 0 min"
    ):
        await files.run(stub.url)
    assert (len(stub.posts), [row["error"] for row in files.rows]) == (4, [None])
    await files.run(stub.url)
    files.assert_all_answered(50)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (refusal(401, "invalid_api_key", f"{KEY} is wrong"), "refuses the key"),
        (page(404), "must be kvgate's main port"),
        (page(200), "must be kvgate's main port"),
        (page(307, location="/elsewhere"), "redirects elsewhere"),
    ],
)
async def test_a_wrong_key_or_address_stops_before_any_row(files, stub, reply, message):
    files.write([b"bad", *lines(3)])
    stub.models = reply
    with pytest.raises(Stopped, match=message) as stop:
        await files.run(stub.url)
    assert (files.rows, stub.posts) == ([], [])
    assert KEY not in f"{stop.value} {files.said}"


@pytest.mark.parametrize("num_answered", [0, 2])
async def test_a_port_where_nothing_listens_stops_it_before_the_input_is_read(
    files, stub, monkeypatch, num_answered
):
    if num_answered:
        files.write(lines(num_answered))
        await files.run(stub.url)
    files.write(lines(3))
    monkeypatch.delattr(source.Source, "scan")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(Stopped, match="is kvgate running there"):
            await files.run(f"127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize("reply", [refusal(401, "invalid_api_key"), page(307, location="/other")])
async def test_a_revoked_key_or_a_redirect_stops_a_running_job(files, stub, reply):
    files.write(lines(1))
    stub.reply = reply
    with pytest.raises(Stopped):
        await files.run(stub.url)
    assert (files.rows, len(stub.posts)) == ([], 1)


async def test_a_proxy_that_still_waits_for_vllm_is_the_right_address(files, stub):
    files.write(lines(1))
    stub.models = refusal(503, "upstream_unavailable")
    await files.run(stub.url)
    files.assert_all_answered(1)


async def test_an_error_can_neither_show_the_key_nor_steer_the_terminal(files, stub, monkeypatch):
    monkeypatch.setenv("BATCH_KEY", KEY)
    files.write(lines(1))
    stub.reply = lambda request: refusal(400, None, f"\x1b[2J\n{request.headers}")(request)
    await files.run(stub.url, "env:BATCH_KEY")
    assert "Bearer [key]" in files.said
    assert KEY not in files.said + files.out.read_text()
    assert "\x1b" not in files.said


@pytest.mark.parametrize(("url", "key"), [(f"http://me:{KEY}@host", None), ("host", f"{KEY} x")])
def test_a_bad_flag_is_not_quoted(files, url, key):
    with pytest.raises(Unusable) as error:
        files.job(url, key)
    assert KEY not in str(error.value)


async def test_a_large_reply_over_many_lines_is_one_row(files, stub):
    files.write([line("r0")])
    stub.reply = lambda _: web.Response(text='{\r\n"data": [\n' + "0.5,\n" * 50_000 + '"a\\nb"]}\n')
    (row,) = await files.run(stub.url)
    assert row["response"]["body"] == {"data": [0.5] * 50_000 + ["a\nb"]}
