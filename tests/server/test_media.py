"""Media, seen from outside."""

import pytest

from tests.api.helpers import image
from tests.api.media_files import film, mp4, picture
from tests.support import behaviours as do

TENANTS = {name: {"api_keys": [f"sk-{name}"], "cache_salt": True} for name in "ab"}


async def test_a_media_id_is_one_tenants_on_every_proxy(start_gate, vllm):
    first, second = [await start_gate(vllm, tenants=TENANTS) for _ in range(2)]
    bare = {"type": "image_url", "image_url": None, "uuid": "page-1"}
    await first.chat([picture(64, 64, uuid="page-1")], key="sk-a")
    await second.chat([bare], key="sk-a")
    await first.chat([bare], key="sk-b")
    sent, named, other = (call.body["messages"][0]["content"][0]["uuid"] for call in vllm.calls)
    assert sent == named
    assert len({sent, other, "page-1"}) == 3


async def test_files_pass_only_under_the_allowed_folders(start_gate, vllm):
    gate = await start_gate(vllm, allowed_media_paths=["/data/"])
    assert (await gate.chat([image("file:///data/1.png")])).status == 200
    reply = await gate.chat([image("file:///data/../1.png")])
    assert (reply.status, len(vllm.calls)) == (400, 1)
    assert "allowed_media_paths" in reply.message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("make", "tokens"),
    [(lambda tag: picture(64, 64, tag), 70), (lambda tag: film(mp4(9, 640, 480, tag)), 900)],
)
async def test_usage_corrects_the_count_of_the_next_medium(gate, vllm, make, tokens, stream):
    vllm.behaviour = do.answer(prompt_tokens=tokens)
    replies = [await gate.chat([make(tag)], stream=stream) for tag in range(2)]
    first, second = (int(reply.headers["x-kvgate-prompt-tokens"]) for reply in replies)
    assert (first != tokens, second) == (True, tokens)
