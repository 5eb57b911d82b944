"""Addresses, as people write them."""

import ipaddress
import re
from pathlib import PurePosixPath
from urllib.parse import SplitResult, urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}
UNIX = "unix://"


def vllm_url(text: str) -> str:
    """A server's root, or a Unix socket."""
    if not (text := text.strip()).lower().startswith(("unix:/", "/")):
        return upstream_url(text)
    if not (found := re.fullmatch(r"(?i:unix):(?://)?(/[^/\0][^\0]*?)(/v1)?/?", text)):
        raise ValueError("must give a socket's whole path, as in unix:///run/vllm.sock")
    return UNIX + found[1]


def socket_path(url: str) -> str | None:
    return url.removeprefix(UNIX) if url.startswith(UNIX) else None


def is_local(url: str) -> bool:
    """Whether it leads to another server on each host."""
    name = "localhost" if socket_path(url) else urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def upstream_url(text: str) -> str:
    """The server's root: no `/v1` and no final slash."""
    text = text.strip()
    url = _split(text if "://" in text else f"http://{text}", example="http://127.0.0.1:8000")
    if url.scheme not in _DEFAULT_PORTS:
        raise ValueError("must start with http:// or https://")
    if "@" in url.netloc or url.query or url.fragment:
        raise ValueError("must not hold a user, a password or a query; give a key as api_key")
    path = url.path.rstrip("/").removesuffix("/v1").rstrip("/")
    return f"{url.scheme}://{url.netloc.lower()}{path}"


def upstream_name(url: str) -> str:
    if path := socket_path(url):
        return path
    parts = urlsplit(url)
    port = "" if parts.port else f":{_DEFAULT_PORTS[parts.scheme]}"
    return f"{parts.netloc}{port}{parts.path}"


def store_url(text: str) -> str:
    scheme, _, rest = text.partition("://")
    scheme = scheme.lower().replace("valkey", "redis")
    if scheme not in ("redis", "rediss", "unix") or not rest:
        raise ValueError("must start with redis://, rediss:// or unix://")
    text = f"{scheme}://{rest}"
    if scheme != "unix":
        example = "redis://:PASSWORD@127.0.0.1:6379/0, with the password percent-encoded"
        if not re.fullmatch(r"/?\d*", _split(text, example=example).path):
            raise ValueError(f"must be a URL such as {example}")
    if "?" in text:
        from redis.asyncio.connection import parse_url  # slow to import, and rarely needed

        try:
            parse_url(text)
        except ValueError:
            raise ValueError("has an option after ? with a value of the wrong kind") from None
    return text


def host(text: str) -> str:
    """A name or an address. An IPv6 one may come in brackets."""
    text = text.strip().lower().removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", text):
        try:
            ipaddress.ip_address(text)
        except ValueError:
            raise ValueError("must be a host name or an address, with no port or scheme") from None
    return text


def _split(text: str, *, example: str) -> SplitResult:
    try:
        url = urlsplit(text)
        host(url.hostname or "")
        if url.port != 0 and not url.netloc.endswith(":") and not re.search(r"\s", text):
            return url
    except ValueError:
        pass  # its message quotes the URL, which may hold a password
    raise ValueError(f"must be a URL such as {example}")


def origin(text: str) -> str:
    """As a browser sends it."""
    text = text.strip().lower().rstrip("/")
    if text != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]_-]+", text):
        raise ValueError("must be a scheme and a host with no path, such as https://app.example")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text)


def route_pattern(text: str) -> str:
    text = text.strip().rstrip("/")
    if not re.fullmatch(r"(/[\w.~:@+=,*-]+)+", text, re.ASCII):
        raise ValueError("must be a path that starts with /, such as /v1/audio/transcriptions")
    return text


def root_path(text: str) -> str:
    """With a slash before it and none after it. Empty for the root itself."""
    path = f"/{text.strip().strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/(?!\.+(/|$))[\w.~:@+=,-]+)*", path) or ":/" in path:
        raise ValueError("must be a path with no host, such as /llm")
    return path


def server_folder(text: str) -> str:
    """A folder on vLLM's host, where we cannot look."""
    path = PurePosixPath(text.strip())
    if path.root != "/" or ".." in path.parts:
        raise ValueError("must be a folder's whole path, such as /data")
    return str(path)
