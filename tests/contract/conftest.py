"""`kvgate serve` in front of the real vLLM at KVGATE_TEST_VLLM_URL.

KVGATE_TEST_CHAT_TEMPLATE names the file that vLLM was given with --chat-template, if any.
KVGATE_TEST_RIG, python or rust, says that it is the rig with that front end, its thinking model
and both parsers.
"""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

START_SECONDS = 100
LAG_SECONDS = 30


def eventually(find):
    """What `find` gives, once that is true. Logs and metrics lag a moment behind a reply."""
    deadline = time.monotonic() + LAG_SECONDS
    while not (found := find()):
        assert time.monotonic() < deadline, "it did not show in time"
        time.sleep(0.02)
    return found


@dataclass
class Server:
    url: str
    model: str = ""
    window: int = 0
    is_rust: bool = False

    def open(self, path, body=None, headers=None):
        data = None if body is None else json.dumps({"model": self.model, **body}).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, data, headers)
        return urllib.request.urlopen(request, timeout=60)

    def call(self, path, body=None, headers=None):
        """The status and the text of the reply."""
        try:
            with self.open(path, body, headers) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


@dataclass
class Gate(Server):
    admin: Server | None = None
    request_log: Path | None = None

    def __post_init__(self):
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="any", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="any", max_retries=0)

    def logged(self, request_id):
        """The request's line in the request log."""

        def find():
            whole_lines = self.request_log.read_text().split("\n")[:-1]
            return [line for line in whole_lines if request_id in line]

        return json.loads(eventually(find)[0])


@pytest.fixture(scope="session")
def vllm():
    url = os.environ.get("KVGATE_TEST_VLLM_URL")
    if not url:
        pytest.skip("KVGATE_TEST_VLLM_URL does not name a vLLM server")
    url = url.rstrip("/").removesuffix("/v1")
    card = json.loads(Server(url).call("/v1/models")[1])["data"][0]
    is_rust = "rust_frontend_version" in Server(url).call("/version")[1]
    assert os.environ.get("KVGATE_TEST_RIG") in (None, "rust" if is_rust else "python")
    return Server(url, card["id"], card["max_model_len"], is_rust)


@pytest.fixture(scope="session")
def scripted(vllm):
    if not os.environ.get("KVGATE_TEST_RIG"):
        pytest.skip("only the rig can be told what to answer")


@pytest.fixture(scope="session")
def parses_tools(vllm):
    """Without a tool parser, vLLM takes tools only with `tool_choice: none`."""
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "max_tokens": 1}
    return vllm.call("/v1/chat/completions", body)[0] == 200


@pytest.fixture(scope="session")
def gate(vllm, tmp_path_factory):
    yield from run_gate(vllm, tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def own_gate(vllm, tmp_path_factory):
    """For tests whose odd requests would shake the shared one's trust in its counts."""
    yield from run_gate(vllm, tmp_path_factory.mktemp("gate"))


def kvgate_command(name, vllm, folder, **settings):
    """The arguments and the environment that point a command at this vLLM."""
    if template := os.environ.get("KVGATE_TEST_CHAT_TEMPLATE"):
        settings["models"] = {vllm.model: {"chat_template": str(Path(template).resolve())}}
    (folder / "kvgate.yaml").write_text(json.dumps({"upstreams": [vllm.url], **settings}))
    command = [sys.executable, "-c", "from kvgate.cli import main; main()", name]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("KVGATE_")}
    return [*command, "--config", str(folder / "kvgate.yaml")], environment


def run_gate(vllm, folder, **settings):
    port, admin_port = free_ports(2)
    command, environment = kvgate_command("serve", vllm, folder, **settings)
    command += ["--port", str(port), "--admin-port", str(admin_port)]

    log, request_log = folder / "kvgate.log", folder / "requests.jsonl"
    with log.open("w") as errors, request_log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=environment)
    try:
        admin = Server(f"http://127.0.0.1:{admin_port}")
        deadline = time.monotonic() + START_SECONDS
        while not is_ready(admin):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        url = f"http://127.0.0.1:{port}"
        yield Gate(url, vllm.model, vllm.window, vllm.is_rust, admin, request_log)
    finally:
        process.kill()
        process.wait()


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def is_ready(admin):
    """A slow hub lets kvgate serve before its tokenizer has loaded, and the tests need it."""
    try:
        return admin.call("/ready")[0] == 200 and "still loading" not in admin.call("/status")[1]
    except OSError:
        return False
