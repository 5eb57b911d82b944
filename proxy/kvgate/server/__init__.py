"""The proxy itself: the request path, the fleet behind it, and the process's life."""

from kvgate.server.listener import StartupError
from kvgate.server.proxy import Proxy
from kvgate.server.run import serve

__all__ = ["Proxy", "StartupError", "serve"]
