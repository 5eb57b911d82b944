import pytest

from kvgate.server import listener, proxy


@pytest.fixture
def only_loopback(monkeypatch):
    """Lets a test's settings name every address, while its ports stay on this machine."""

    def listen(connections, _host, *rest):
        return listener.listen(connections, "127.0.0.1", *rest)

    monkeypatch.setattr(proxy, "listen", listen)
