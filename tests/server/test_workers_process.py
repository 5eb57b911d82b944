"""`kvgate serve` with workers, as a real process."""

import asyncio
import signal
import socket
import ssl
import sys
from pathlib import Path

import pytest
import yaml

from tests.server.test_reaching_vllm import pem, tls_in  # noqa: F401
from tests.server.test_shutdown import Process
from tests.server.test_workers import CLOSE
from tests.support import behaviours as do
from tests.support.gate import Reply, chat_body
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def children(process):
    lists = Path(f"/proc/{process.child.pid}/task").glob("*/children")
    return [int(each) for path in lists for each in path.read_text().split()]


def is_alive(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


async def test_tls_secret_files_a_reload_and_ctrl_c(stack, start_vllm, tmp_path, pem):  # noqa: F811
    theirs = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem / "gate.pem")
    theirs.verify_mode = ssl.CERT_REQUIRED
    theirs.load_cert_chain(pem / "vllm.pem", pem / "vllm.key")
    vllm = await start_vllm(tls=theirs)
    tls = tls_in(pem, ca_file="vllm.pem", cert_file="gate.pem", key_file="gate.key")
    (key := tmp_path / "key").write_text("sk-old")
    tenants = {"a": {"api_keys": ["file:key"]}}
    settings = {"workers": 2, "upstreams": [{"url": vllm.url, "tls": tls}], "tenants": tenants}
    (path := tmp_path / "kvgate.yaml").write_text(yaml.safe_dump(settings))
    process = await Process().start(stack, path)
    client, workers = process.client, children(process)

    async def statuses(key):
        return {(await client.chat(key=key, headers=CLOSE)).status for _ in range(10)}

    assert (len(workers), await statuses("sk-old")) == (2, {200})
    key.write_text("sk-new")
    process.child.send_signal(signal.SIGHUP)
    await process.says("Reloaded")
    assert [await statuses(each) for each in ("sk-old", "sk-new")] == [{401}, {200}]

    vllm.behaviour = do.held()
    running = await client.open(json=chat_body(stream=True), key="sk-new")
    process.child.send_signal(signal.SIGINT)
    await process.says("Draining")
    vllm.release()
    assert (await Reply.read(running)).body.endswith(b"data: [DONE]\n\n")
    log, errors = await process.child.communicate()
    assert (process.child.returncode, log.count(b"\n"), b"Traceback" in errors) == (0, 31, False)
    assert not any(map(is_alive, workers))


async def test_orphans_free_the_port_finish_and_exit(stack, vllm, tmp_path):
    (path := tmp_path / "kvgate.yaml").write_text(f"{{workers: 2, upstreams: ['{vllm.url}']}}")
    process = await Process().start(stack, path)
    workers, vllm.behaviour = children(process), do.held()
    running = await process.client.open(json=chat_body(stream=True))
    address = "127.0.0.1", running.url.port

    flags = "--config", str(path), "--port", str(address[1]), "--admin-port", "0"
    second = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "kvgate", "serve", *flags, stderr=asyncio.subprocess.PIPE
    )
    stack.callback(lambda: second.returncode is None and second.kill())
    assert (await second.communicate())[1].endswith(b"Address already in use.\n")

    def is_free():
        try:
            socket.create_server(address).close()
        except OSError:
            return False
        return True

    process.child.kill()
    await until(is_free)
    vllm.release()
    assert (await Reply.read(running)).body.count(do.token_event()) == 5
    await until(lambda: not any(map(is_alive, workers)))
