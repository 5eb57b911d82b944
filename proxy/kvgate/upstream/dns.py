"""Turns one DNS name into the replicas behind it."""

import asyncio
import socket
from dataclasses import dataclass

from yarl import URL


@dataclass(frozen=True, slots=True)
class Address:
    name: str  # the metrics label
    url: str
    host: str | None = None  # the DNS name, with its port, that `url` was resolved from


async def addresses_of(name: str, url: str) -> list[Address]:
    """One address for each record of the URL's host. Raises `OSError` if it has none."""
    parsed = URL(url)
    return [
        Address(
            f"{name}@{ip}", str(parsed.with_host(ip)).rstrip("/"), parsed.host_port_subcomponent
        )
        for ip in await resolve(parsed.raw_host or "")
    ]


async def resolve(host: str) -> list[str]:
    records = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    # A dual-stack pod has a record of each family, and its cache must not be counted twice.
    ipv4 = [record for record in records if record[0] == socket.AF_INET]
    return sorted({str(record[4][0]) for record in ipv4 or records})
