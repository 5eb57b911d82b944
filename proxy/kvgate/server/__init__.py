"""The process: its ports, its reloads and its life. It puts the gateway and the fleet together."""

from kvgate.server.listener import StartupError
from kvgate.server.proxy import Proxy
from kvgate.server.run import serve

__all__ = ["Proxy", "StartupError", "serve"]
