import pytest

from kvgate.server import listener, proxy


@pytest.fixture
def only_loopback(monkeypatch):
    """Lets a test's settings name every address, while its ports stay on this machine."""

    monkeypatch.setattr(proxy, "bind", lambda _host, port: listener.bind("127.0.0.1", port))
