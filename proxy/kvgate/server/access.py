"""Who may read the admin pages that name members, whose names are often mail addresses.

A key opens them. So does being on this machine, if the port is bound to loopback. A web page in a
local browser can reach such a port too, by pointing a name of its own at 127.0.0.1 (DNS rebinding),
but it cannot keep that name out of the `Host` header.
"""

import ipaddress
import logging
import secrets
from collections.abc import Sequence

from aiohttp import web
from pydantic import SecretStr
from yarl import URL

from kvgate.settings import key_digest
from kvgate.tenancy import client_key

log = logging.getLogger(__name__)

# A reverse proxy on this machine calls from loopback, on behalf of anyone.
_RELAY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")
_REACHED_AT = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Access:
    def __init__(self, host: str) -> None:
        self._host = host
        self._is_loopback = _is_loopback(host)
        self._digests: frozenset[str] = frozenset()
        self._token: str | None = None

    @property
    def takes_keys(self) -> bool:
        return bool(self._digests)

    def configure(self, digests: Sequence[SecretStr], port: int) -> None:
        """Where a key is needed and none is set, it makes a token and prints a link with it."""
        if digests or self._is_loopback:
            self._token = None
            self._digests = frozenset(digest.get_secret_value() for digest in digests)
        elif self._token is None:
            self._token = secrets.token_hex(24)
            self._digests = frozenset([key_digest(self._token)])
            host, query = _REACHED_AT.get(self._host, self._host), {"token": self._token}
            log.info(
                "admin.api_keys is not set, so the status page opens only with this link: %s",
                URL.build(scheme="http", host=host, port=port, path="/", query=query),
            )

    def allows(self, request: web.BaseRequest) -> bool:
        keys = (client_key(request.headers), request.query.get("token"))
        # Looking up a hash takes no time that depends on how much of a key was right.
        if any(key and key_digest(key) in self._digests for key in keys):
            return True
        return self._is_loopback and _is_local(request)


def _is_local(request: web.BaseRequest) -> bool:
    if any(name in request.headers for name in _RELAY_HEADERS):
        return False
    try:  # Every browser sends the header, so a request without it is a script's.
        host = URL.build(authority=request.headers.get("Host", "localhost")).raw_host
    except ValueError:
        return False
    return _is_loopback(host or "")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.removesuffix(".") == "localhost"
