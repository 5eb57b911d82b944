"""Settings change under a running proxy."""

from functools import partial

import pytest
import yaml

from kvgate.server.reload import Reloader
from kvgate.settings import load_settings
from tests.support import behaviours as do
from tests.support.gate import Gate, Reply, chat_body
from tests.support.waiting import until


class SettingsFile:
    def __init__(self, path, vllm):
        self.path, self.vllm, self.gate = path, vllm, None
        self.load = partial(load_settings, path, {"listen": {"port": 0}, "admin": {"port": 0}})

    def text(self, **settings):
        tenants = {"a": {"api_keys": ["sk-a"], "requests_per_minute": 2}}
        return yaml.safe_dump({"upstreams": [self.vllm.url], "tenants": tenants} | settings)

    async def change(self, text, result="applied"):
        count = self.gate.metric("reloads_total", result=result)
        self.path.write_text(text)
        await until(lambda: self.gate.metric("reloads_total", result=result) > count)


@pytest.fixture
async def file(tmp_path, stack, vllm):
    file = SettingsFile(tmp_path / "kvgate.yaml", vllm)
    file.path.write_text(file.text())
    file.gate = await Gate.start(stack, file.load())
    file.gate.proxy.spawn(Reloader(file.gate.proxy, file.load, file.path).run())
    await file.gate.all_up()
    return file


async def test_keys_change_while_a_removed_tenants_stream_finishes(file, vllm):
    vllm.script.append(do.held())
    running = await file.gate.open(json=chat_body(stream=True), key="sk-a")
    await file.change(file.text(tenants={"b": {"api_keys": ["sk-b"]}}))
    assert [(await file.gate.chat(key=key)).status for key in ("sk-a", "sk-b")] == [401, 200]
    vllm.release()
    assert (await Reply.read(running)).events[-1] == "[DONE]"
    await file.gate.emptied()


async def test_the_log_says_what_changed(file, caplog):
    await file.change(file.text(mode="shadow"))
    assert "Reloaded the settings. mode: enforce -> shadow." in caplog.text


async def test_a_quota_is_not_reset(file):
    for _ in range(2):
        await file.gate.chat(key="sk-a")
    await file.change(file.text(overload_status=429))
    assert (await file.gate.chat(key="sk-a")).outcome == "rate_limit_exceeded"


async def test_a_raised_limit_starts_those_who_wait(file, vllm):
    tenant = {"api_keys": ["sk-a"], "max_concurrent": 1}
    await file.change(file.text(tenants={"a": tenant}))
    vllm.behaviour = do.held()
    file.gate.begin(key="sk-a")
    file.gate.begin(key="sk-a")
    await until(lambda: file.gate.num_waiting == 1)
    await file.change(file.text(tenants={"a": tenant | {"max_concurrent": 2}}))
    await until(lambda: len(vllm.calls) == 2)


async def test_a_removed_replica_drains_and_a_new_one_takes_over(file, vllm, start_vllm):
    vllm.behaviour = do.held()
    running = await file.gate.open(json=chat_body(stream=True), key="sk-a")
    new = await start_vllm()
    await file.change(file.text(upstreams=[new.url]))
    await file.gate.all_up()
    assert ((await file.gate.chat(key="sk-a")).status, len(new.calls)) == (200, 1)
    vllm.release()
    assert (await Reply.read(running)).events[-1] == "[DONE]"
    await until(lambda: not file.gate.proxy.fleet.draining)
    assert vllm.name not in (await file.gate.admin("/metrics")).body.decode()


async def test_no_request_is_lost_while_every_replica_is_replaced(file, start_vllm):
    new = await start_vllm()
    file.path.write_text(file.text(upstreams=[new.url]))
    file.gate.proxy.reconfigure(file.load())
    assert ((await file.gate.chat(key="sk-a")).status, len(new.calls)) == (200, 1)


async def test_an_override_changes_without_a_new_warm_up(file, vllm):
    await file.change(file.text(upstreams=[{"url": vllm.url, "kv_cache_tokens": 8000}]))
    assert (file.gate.metric("kv_capacity_tokens"), len(vllm.probes)) == (8000, 1)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: "",
        lambda file: file.text() + "tenant: {}\n",
        lambda file: file.text() + "queue: {max_requests: [",
        lambda file: file.text(tenants={}),
    ],
    ids=["empty", "misspelt", "half-written", "no tenants"],
)
async def test_a_bad_file_is_refused_and_the_old_settings_stay(file, spoil, caplog):
    await file.change(spoil(file), result="refused")
    assert "Keeping the old settings" in caplog.text
    assert [(await file.gate.chat(key=key)).status for key in ("sk-a", None)] == [200, 401]
    await file.change(file.text(overload_status=429))


async def test_a_change_that_needs_a_restart_says_so(file, caplog):
    await file.change(file.text(admin={"host": "localhost"}))
    assert "The change to admin's address takes effect at the next restart" in caplog.text


async def test_a_changed_key_file_is_reloaded(file, tmp_path):
    (key := tmp_path / "key").write_text("sk-old\n")
    await file.change(file.text(tenants={"a": {"api_keys": ["file:key"]}}))
    await until(lambda: file.gate.proxy.settings.secret_files)
    assert (await file.gate.chat(key="sk-old")).status == 200
    key.write_text("sk-new\n")
    await until(lambda: file.gate.metric("reloads_total", result="applied") == 2)
    assert [(await file.gate.chat(key=key)).status for key in ("sk-old", "sk-new")] == [401, 200]


async def test_reloading_goes_on_after_an_unforeseen_error(file, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(file.gate.proxy, "reconfigure", lambda _: 1 / 0)
        await file.change(file.text(overload_status=429), "refused")
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()
    await file.change(file.text())


async def test_a_removed_replica_is_shown_as_draining_until_it_is_empty(
    file, vllm, start_vllm, caplog
):
    vllm.behaviour, gate = do.held(), file.gate
    stream = gate.begin(key="sk-a", stream=True)
    await until(lambda: vllm.calls)
    await file.change(file.text(upstreams=[(await start_vllm()).url]))
    assert (await gate.admin("/status")).json["draining"] == [{"name": vllm.name, "num_running": 1}]
    assert gate.metric("upstream_draining_requests", upstream=vllm.name) == 1
    vllm.release()
    assert (await stream).events[-1] == "[DONE]"
    await until(lambda: f"{vllm.name} has drained" in caplog.text)
    assert gate.proxy.status().draining == []
