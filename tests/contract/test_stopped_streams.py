"""A stream that its caller stops is charged for what vLLM had sent.

vLLM would go on sending until it learns of the stop. So it is reached through a tap, which lets
nothing through after the event that holds a certain word.
"""

import contextlib
import json
import socket
import socketserver
import threading
import uuid
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from kvgate.api import Api
from tests.contract.answers import CHAT_APIS, Answer, answer_of, events_of, usage_of
from tests.contract.conftest import run_gate

pytestmark = pytest.mark.usefixtures("scripted")

LAST_WORD = "banana"  # one token, so no event ends inside it
WORDS = "It is 12.5 km to Zürich, and unpronounceably far to 東京; " * 6


def answer_with_last_word_in(part):
    """Long enough after the word that the same event does not hold the part's end."""
    texts = dict.fromkeys(("reasoning", "text", "arguments"), WORDS.strip())
    texts[part] = f"{WORDS}{LAST_WORD} {WORDS * 4}".strip()
    texts["arguments"] = json.dumps({"note": texts["arguments"]}, ensure_ascii=False)
    return Answer(**texts)


class Tap(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.target) as vllm, contextlib.suppress(OSError):
            threading.Thread(target=self.pass_replies, args=(vllm,), daemon=True).start()
            while data := self.request.recv(1 << 16):
                vllm.sendall(data)
            vllm.shutdown(socket.SHUT_RDWR)

    def pass_replies(self, vllm):
        with contextlib.suppress(OSError):
            while data := vllm.recv(1 << 16):
                if (start := data.find(LAST_WORD.encode())) >= 0:
                    while (end := data.find(b"\n\n", start)) < 0:
                        data += vllm.recv(1 << 16)
                    self.request.sendall(data[: end + 2])
                    return
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def gate(vllm, tmp_path_factory):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tap, bind_and_activate=False) as tap:
        tap.daemon_threads, tap.request_queue_size = True, 64
        tap.target = urlsplit(vllm.url).hostname, urlsplit(vllm.url).port
        tap.server_bind()
        tap.server_activate()
        threading.Thread(target=tap.serve_forever, daemon=True).start()
        tapped = replace(vllm, url=f"http://127.0.0.1:{tap.server_address[1]}")
        yield from run_gate(tapped, tmp_path_factory.mktemp("gate"))
        tap.shutdown()


def num_tokens(vllm, text):
    body = {"prompt": text, "add_special_tokens": False}
    return json.loads(vllm.call("/tokenize", body)[1])["count"]


def stop(gate, api, body):
    """The events up to the last word, and the request's line in the log."""
    request_id, events = uuid.uuid4().hex, []
    with gate.open(api, body, {"X-Request-Id": request_id}) as reply:
        for line in map(bytes.decode, reply):
            events += events_of([line])
            if LAST_WORD in line:
                break
    return events, gate.logged(request_id)


@pytest.mark.parametrize(
    ("api", "part", "fields"),
    [
        *((api, part, {}) for api in CHAT_APIS for part in ("reasoning", "text", "arguments")),
        (Api.CHAT, "text", {"include_reasoning": False}),
        (Api.COMPLETIONS, "text", {}),
    ],
    ids=json.dumps,
)
def test_it_is_charged_within_two_tokens(gate, vllm, api, part, fields):
    answer = answer_with_last_word_in(part)
    body = answer.request(api, stream=True) | fields
    events, line = stop(gate, api, body)

    after_last_word = getattr(answer_of(events), part).partition(LAST_WORD)[2]
    sent = answer.script.partition(LAST_WORD)[0] + LAST_WORD + after_last_word
    assert answer.script.startswith(sent)
    num_sent = num_tokens(vllm, sent)
    if part == "arguments" and api is not Api.CHAT:
        # These APIs tell no tokens, and vLLM's parser keeps the call's opening to itself.
        opening = sent[sent.index("<tool_call>") : sent.index(' {"note"')]
        least = num_sent - num_tokens(vllm, opening)
    else:
        least = num_sent
    assert line["outcome"] == "client_closed"
    assert least - 2 <= line["output_tokens"] <= num_sent + 2

    short = {"stream": False, api.wire.limit_fields[-1]: 1}
    assert line["prompt_tokens"] == usage_of([json.loads(vllm.call(api, body | short)[1])])[0]
