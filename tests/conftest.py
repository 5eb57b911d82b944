import pytest

from kvgate.server import listener, proxy
from kvgate.tenancy import store as store_module
from kvgate.tenancy.usage import meter
from tests.tenancy.redis_server import RedisServer


@pytest.fixture
def only_loopback(monkeypatch):
    """Lets a test's settings name every address, while its ports stay on this machine."""

    monkeypatch.setattr(proxy, "bind", lambda _host, port: listener.bind("127.0.0.1", port))


@pytest.fixture
def store(monkeypatch):
    """A busy test machine must not look like a hung store."""
    monkeypatch.setattr(store_module, "_CALL_SECONDS", 10)
    monkeypatch.setattr(meter, "_CATCH_UP_SECONDS", 10)
    with RedisServer() as server:
        yield server
