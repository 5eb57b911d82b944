import json
import random
import re

import pytest

from kvgate.api import Api, FieldPolicy, make_ids_private, parse_request
from kvgate.api.codec import load_body
from kvgate.api.media_headers import read_size
from kvgate.api.medium import MAX_MEDIA
from tests.api.helpers import demand_of, forwarded, image, refusal_of, user_says
from tests.api.media_files import data_url, film, jpeg, mp4, picture, png, sound, wav

TEXT = {"type": "text", "text": "Hi"}
NAMED = {"type": "image_url", "image_url": None, "uuid": "page-1"}
NAMED_INPUT = {**NAMED, "type": "input_image"}


def sent_ids(body):
    return re.findall(r'"uuid": "([^"]*)"', json.dumps(body))


def id_for(namespace, part=NAMED):
    (sent,) = sent_ids(forwarded(demand_of(namespace=namespace, messages=user_says(part))))
    return sent


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (Api.CHAT, {"messages": user_says(NAMED)}),
        (Api.CHAT, {"messages": user_says(picture(9, 9, uuid="page-1"))}),
        (Api.CHAT, {"messages": user_says({"type": "text", "audio_url": None, "uuid": "page-1"})}),
        (Api.CHAT, {"messages": user_says({"input_audio": None, "uuid": "page-1"})}),
        (Api.CHAT, {"messages": user_says({"image_pil": None, "uuid": "page-1"})}),
        (Api.CHAT_BATCH, {"messages": [user_says("Hi"), user_says(NAMED)]}),
        (Api.TOKENIZE, {"messages": user_says(NAMED)}),
        (Api.EMBEDDINGS, {"input": [user_says(NAMED)]}),
        (Api.CLASSIFY, {"input": None, "messages": user_says(NAMED)}),
        (Api.RERANK, {"documents": ["a", {"content": [NAMED]}]}),
        (Api.SCORE, {"text_1": {"content": [NAMED]}}),
        (Api.COHERE_EMBED, {"inputs": [{"content": [NAMED]}]}),
        (Api.RESPONSES, {"input": [{"type": "agent_message", "content": [NAMED_INPUT]}]}),
        (Api.RESPONSES, {"input": [{"type": "function_call_output", "output": [NAMED_INPUT]}]}),
        (Api.COUNT_TOKENS, {"messages": user_says(TEXT, {"type": "image", "uuid": "page-1"})}),
        (Api.COMPLETIONS, {"content_parts": [{"type": "video_url", "uuid": "page-1"}]}),
    ],
)
def test_an_id_is_private_wherever_it_stands(api, fields):
    assert sent_ids(forwarded(demand_of(api, namespace="a", **fields))) == [id_for("a")]
    assert sent_ids(forwarded(demand_of(api, **fields))) == ["page-1"]

    unread = load_body(json.dumps(fields).encode())
    assert make_ids_private(unread, "a")
    expected = json.dumps(fields).replace("page-1", id_for("a"))
    assert json.loads(b"".join(unread.pieces())) == json.loads(expected)


def test_no_other_namespace_can_name_an_id():
    theirs = id_for("a")
    assert theirs not in ("page-1", id_for("b"), id_for("b", {**NAMED, "uuid": theirs}))
    assert id_for("a", {**NAMED, "uuid": 7}) == id_for("a", {**NAMED, "uuid": "7"})
    assert id_for("a", {**NAMED, "uuid": ""}) != id_for("b", {**NAMED, "uuid": ""})


def test_the_values_beside_an_id_keep_their_text():
    raw = (
        rb'{"messages":[{"role":"user","a":[1.50, 1e999],"content":["\u00e9\/",'
        rb'{"image_url":null,"b":1E2,"\u0075uid":"page-1"}]}],"c": { "d" : 0.10 }}'
    )
    expected = raw.replace(rb"\u0075", b"u").replace(b'"c": ', b'"c":')
    expected = expected.replace(b"page-1", id_for("a").encode())
    assert b"".join(parse_request(Api.CHAT, raw, FieldPolicy(), "a").body.pieces()) == expected
    assert make_ids_private(unread := load_body(raw), "a")
    assert b"".join(unread.pieces()) == expected


def test_an_unread_body_without_ids_or_a_namespace_is_left_alone():
    for part, namespace in ((NAMED, None), (image("https://images.example/a"), "a")):
        raw = json.dumps({"messages": user_says(part)}).encode()
        assert not make_ids_private(load_body(raw), namespace)


FRAME = data_url(jpeg(64, 48, 0)).partition(",")[2]


@pytest.mark.parametrize(
    ("part", "kind", "size"),
    [
        (picture(640, 480), "image by pixels", (1, 640, 480)),
        (image(data_url(jpeg(4032, 3024))), "image by pixels", (1, 4032, 3024)),
        (sound(wav(2.5)), "audio by seconds", (2.5, 1, 1)),
        ({"audio_url": data_url(wav(1))}, "audio by seconds", (1, 1, 1)),
        (film(mp4(12, 1280, 720)), "video by seconds", (12, 1280, 720)),
        ({"video_url": f"data:video/jpeg;base64,{FRAME},{FRAME}"}, "video by frames", (2, 64, 48)),
        ({"video_url": f"data:video/jpeg;base64,{FRAME}"}, "video by frames", (1, 64, 48)),
        (film(bytes(300)), "video by bytes", (300, 1, 1)),
        (image(data_url(jpeg(9, 9, 3000, 2))), "image by bytes", (18084, 1, 1)),
        (image("data:;base64,世界世界"), "image by bytes", (3, 1, 1)),
        (picture(0, 2**31), "image by bytes", (96, 1, 1)),
        (NAMED, "image", None),
    ],
)
def test_a_size_is_read_from_the_header(part, kind, size):
    ((medium,),) = demand_of(messages=user_says(part)).media.values()
    assert (medium.kind, medium.size, medium.data) == (kind, size, None)


def test_every_api_gives_an_image_its_size():
    url = data_url(png(30, 20))
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    part = {"type": "input_image", "image_url": url}
    for api, fields in (
        (Api.MESSAGES, {"messages": user_says({"type": "image", "source": source})}),
        (Api.RESPONSES, {"input": [{"type": "agent_message", "content": [part]}]}),
        (Api.COHERE_EMBED, {"images": [url]}),
        (Api.RERANK, {"documents": [{"content": [image(url)]}]}),
    ):
        ((medium,),) = demand_of(api, **fields).media.values()
        assert medium.size == (1, 30, 20)


def test_a_damaged_header_still_gives_a_size():
    draw = random.Random(1)
    for kind, data in (("image", jpeg(9, 9, 2, 8)), ("audio", wav(0.1)), ("video", mp4(1, 9, 9))):
        for _ in range(300):
            damaged = bytearray(data[: draw.randint(len(data) // 2, 2 * len(data))])
            for _ in range(4):
                damaged[draw.randint(-min(300, len(damaged)), 40)] = draw.choice([0, 1, 255])
            assert min(read_size(kind, data_url(damaged), len("data:;base64,"))[1]) > 0


def test_too_many_media_are_refused():
    assert "media" in refusal_of(messages=user_says(*[NAMED] * (MAX_MEDIA + 1))).message
    query = {"content": [NAMED] * 1000}
    assert "media" in refusal_of(Api.RERANK, query=query, documents=["a"] * 60_000).message
