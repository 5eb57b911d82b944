import sys

import pytest

from kvgate_loadtest.processes import Failed, local_url, open_host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


async def test_children_and_files_are_gone_afterwards():
    async with open_host() as host:
        child = host.spawn("sleeper", "sleep", 60)
        child.check_alive()

    assert child.process.poll() is not None
    assert not host.folder.exists()


async def test_a_child_that_fails_to_start_is_quoted_and_gets_no_kvgate_variable(monkeypatch):
    monkeypatch.setenv("KVGATE_CONFIG", "real.yaml")
    async with open_host() as host:
        child = host.spawn("server", "sh", "-c", "echo config: ${KVGATE_CONFIG:-none} >&2; exit 3")
        with pytest.raises(Failed, match=r"server exited with status 3\.\nconfig: none"):
            await host.wait_until_serving(child, local_url(host.reserve_port()))


async def test_a_missing_program_is_named():
    async with open_host() as host:
        with pytest.raises(Failed, match=r"Cannot run .*absent: No such file"):
            host.spawn("router", host.folder / "absent")
