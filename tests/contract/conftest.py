"""`kvgate serve` in front of the real vLLM at KVGATE_TEST_VLLM_URL.

KVGATE_TEST_CHAT_TEMPLATE names the file that vLLM was given with --chat-template, if any.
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


@dataclass
class Server:
    url: str
    model: str = ""
    window: int = 0

    def call(self, path, body=None):
        """The status and the text of the reply."""
        data = None if body is None else json.dumps({"model": self.model, **body}).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            with urllib.request.urlopen(request, timeout=60) as reply:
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

    def __post_init__(self):
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="any", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="any", max_retries=0)


@pytest.fixture(scope="session")
def vllm():
    url = os.environ.get("KVGATE_TEST_VLLM_URL")
    if not url:
        pytest.skip("KVGATE_TEST_VLLM_URL does not name a vLLM server")
    url = url.rstrip("/").removesuffix("/v1")
    card = json.loads(Server(url).call("/v1/models")[1])["data"][0]
    return Server(url, card["id"], card["max_model_len"])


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


def run_gate(vllm, folder):
    port, admin_port = free_ports(2)
    command = [sys.executable, "-c", "from kvgate.cli import main; main()", "serve"]
    command += ["--upstream", vllm.url, "--port", str(port), "--admin-port", str(admin_port)]
    if template := os.environ.get("KVGATE_TEST_CHAT_TEMPLATE"):
        settings = {"models": {vllm.model: {"chat_template": str(Path(template).resolve())}}}
        (folder / "kvgate.yaml").write_text(json.dumps(settings))
        command += ["--config", str(folder / "kvgate.yaml")]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("KVGATE_")}

    log = folder / "kvgate.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        admin = Server(f"http://127.0.0.1:{admin_port}")
        deadline = time.monotonic() + START_SECONDS
        while not is_ready(admin):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield Gate(f"http://127.0.0.1:{port}", vllm.model, vllm.window, admin)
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
    try:
        return admin.call("/ready")[0] == 200
    except OSError:
        return False
