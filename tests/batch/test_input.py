import codecs
import gzip
import json
import os

import pytest
from openai.types import BatchError

from kvgate.batch import source
from kvgate.batch.errors import Stopped, Unusable
from tests.batch.helpers import CHAT, answer, line, lines, refusal


def without(name):
    return {key: value for key, value in line("bad").items() if key != name}


def with_raw_body(body):
    return b'{"custom_id": "bad", "url": "%b", "body": %b}' % (CHAT.encode(), body)


@pytest.mark.parametrize(
    ("bad", "code", "custom_id"),
    [
        (b'{"custom_id": "bad", "bo', "invalid_json_line", None),
        (b"[1, 2]", "invalid_json_line", None),
        (b'{"\xe9": 1}', "invalid_json_line", None),
        (with_raw_body(b'{"prompt": "caf\xe9"}'), "invalid_json_line", "bad"),
        (with_raw_body(b"[" * 200 + b"]" * 200), "invalid_json_line", "bad"),
        (with_raw_body(b"[" * 1500), "invalid_json_line", None),
        (b"x" * 5000, "line_too_long", None),
        (without("custom_id"), "invalid_custom_id", None),
        (line(""), "invalid_custom_id", None),
        (line(True), "invalid_custom_id", None),
        (line("r0", "another question"), "duplicate_custom_id", None),
        (line("r0"), "duplicate_custom_id", None),
        (line("bad") | {"method": "GET"}, "invalid_method", "bad"),
        ({"custom_id": "bad", "body": {"model": "m"}}, "invalid_url", "bad"),
        (without("body"), "invalid_body", "bad"),
        (line("bad") | {"body": "{}"}, "invalid_body", "bad"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_line_gets_a_row_that_names_it(files, stub, monkeypatch, bad, code, custom_id):
    monkeypatch.setattr(source, "MAX_LINE_BYTES", 2000)
    files.write([line("r0"), b"", bad, line("r1")])
    for _ in range(2):
        (row,) = [row for row in await files.run(stub.url) if row["error"]]
        error = BatchError.model_validate(row["error"], strict=True)
        assert (error.code, error.line, row["custom_id"]) == (code, 3, custom_id)
        assert (row["response"], len(files.rows)) == (None, 3)
        assert f"Line 3 failed ({code})" in files.said
    assert sorted(stub.prompts) == ["question r0", "question r1"]


async def test_no_line_can_name_a_host_or_leave_the_routes(files, stub):
    host = stub.url.removeprefix("http://")
    urls = [stub.url + CHAT, f"//{host}{CHAT}", f"@{host}{CHAT}", "/v1/../sleep", f"{CHAT}?a=b", 7]
    files.write(line(number, url=url) for number, url in enumerate(urls))
    assert [row["error"]["code"] for row in await files.run(stub.url)] == ["invalid_url"] * 6
    assert stub.posts == []


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
async def test_addresses_work_with_or_without_v1(files, stub, suffix):
    paths = []
    stub.reply = lambda request: paths.append(request.path) or answer(request)
    urls = [CHAT, "/chat/completions", "v1/chat/completions/"]
    files.write(line(number, url=url) for number, url in enumerate(urls))
    assert {row["custom_id"] for row in await files.run(stub.url + suffix)} == {0, 1, 2}
    assert paths == [CHAT] * 3


@pytest.mark.parametrize(
    ("body", "path"),
    [
        ({"messages": []}, CHAT),
        ({"messages": [], "system": "Be brief."}, "/v1/messages"),
        ({"prompt": "Once"}, "/v1/completions"),
        ({"input": [{"role": "user", "content": "Hi"}]}, "/v1/responses"),
        ({"input": "Hi"}, "/v1/embeddings"),
        ({"input": ["a", "b"]}, "/v1/embeddings"),
        ({"query": "a", "documents": ["b"]}, "/rerank"),
        ({"queries": "a", "documents": ["b"]}, "/score"),
    ],
)
async def test_a_line_with_no_url_goes_where_its_body_belongs(files, stub, body, path):
    paths = []
    stub.reply = lambda request: paths.append(request.path) or answer(request)
    bare = {"custom_id": "r0", "body": body}
    files.write([bare, bare | {"custom_id": "r1", "url": None, "method": None}])
    await files.run(stub.url)
    files.write([bare | {"url": path}, bare | {"custom_id": "r1"}])  # which is the same job
    await files.run(stub.url)
    files.assert_all_answered(2)
    assert paths == [path] * 2


async def test_text_for_a_model_that_cannot_embed_is_answered(files, stub):
    served = []

    async def reply(request):
        model = (await request.json())["model"]
        if (model == "embedder") != (request.path == "/v1/embeddings"):
            return refusal(404, "upstream_refused")(request)
        served.append((model, request.path))
        return answer(request)

    stub.reply = reply
    models = ["chatter", "embedder"] * 100
    files.write(
        {"custom_id": f"r{number}", "body": {"model": model, "input": "Hi"}}
        for number, model in enumerate(models)
    )
    await files.run(stub.url)
    files.assert_all_answered(200)
    assert len(served) == 200
    assert set(served) == {("chatter", "/v1/responses"), ("embedder", "/v1/embeddings")}


@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda items: json.dumps(items, indent=2), "It is a JSON array"),
        (json.dumps, "It is a JSON array"),
        (lambda items: "\n[\n" + ",\n".join(map(json.dumps, items)) + "\n]", "It is a JSON array"),
        (lambda items: "\n".join(json.dumps(x, indent=1) for x in items), "over several lines"),
        (lambda items: "\n".join(map(str, items)), "Line 1: Each line must be one JSON object"),
        (lambda items: "id,text\n" + "r,Hi\n" * len(items), "Line 1: Each line must be one JSON"),
        (lambda items: "\n".join(json.dumps(x["body"]) for x in items), "`custom_id` must be"),
    ],
)
async def test_a_file_of_another_kind_gets_one_refusal(files, stub, save, cause, count):
    files.input.write_text(save(lines(count)), encoding="utf-8-sig")
    with pytest.raises(Unusable, match=f"does not have one request on each line.*{cause}"):
        await files.run(stub.url)
    assert (files.out.exists(), stub.posts) == (False, [])


async def test_a_body_is_sent_as_written_but_never_streamed(files, stub):
    body = b'{"z":1.50,"stream":true,"a":{"y": 1, "x": 2e0},"stream_options":{}}'
    files.write([with_raw_body(body)])
    await files.run(stub.url)
    assert stub.posts == [b'{"z":1.50,"a":{"y": 1, "x": 2e0}}']


async def test_a_file_saved_another_way_is_the_same_job(files, stub):
    items = [line("r0", "café \u2028 au lait"), line("r1"), line("r2")]
    files.write(items[:2])
    await files.run(stub.url)
    texts = [json.dumps(each, sort_keys=True, ensure_ascii=False).encode() for each in items]
    files.input.write_bytes(b"\r\n \r\n".join(codecs.BOM_UTF8 + text for text in texts[::-1]))
    await files.run(stub.url)
    files.assert_all_answered(3)
    assert len(stub.posts) == 3


@pytest.mark.parametrize("save", [lambda text: text.decode().encode("utf-16"), gzip.compress])
async def test_a_file_that_is_not_utf8_is_refused_whole(files, stub, save):
    files.write(lines(2))
    files.input.write_bytes(save(files.input.read_bytes()))
    with pytest.raises(Unusable, match="save it as UTF-8, uncompressed"):
        await files.run(stub.url)


@pytest.mark.parametrize("content", [b"", codecs.BOM_UTF8 + b"\r\n\r\n"])
async def test_an_empty_file_is_not_a_finished_job(files, stub, content):
    files.input.write_bytes(content)
    with pytest.raises(Unusable, match="is empty"):
        await files.run(stub.url)


async def test_an_input_that_cannot_be_read_twice_is_refused(files, stub):
    with pytest.raises(Unusable, match="No such file"):
        await files.run(stub.url)
    os.mkfifo(files.input)
    with pytest.raises(Unusable, match="regular file"):
        await files.run(stub.url)
    assert not files.out.exists()


async def test_an_edit_during_the_run_stops_it(files, stub):
    files.write([line("r0", "one")])
    with files.job(stub.url) as job:
        files.write([line("r0", "two")])
        with pytest.raises(Stopped, match="was changed while the job ran"):
            await job.run()
    assert stub.posts == []
