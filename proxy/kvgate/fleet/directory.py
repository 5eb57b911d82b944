"""Which replicas exist: those in the settings, and those behind their DNS names."""

import asyncio
import logging
from collections.abc import Sequence

from kvgate.settings import UpstreamSettings
from kvgate.upstream import Address, addresses_of

log = logging.getLogger(__name__)

Members = dict[Address, UpstreamSettings]


class Directory:
    def __init__(self) -> None:
        self._resolved: dict[tuple[str, str], list[Address]] = {}

    def members(self, upstreams: Sequence[UpstreamSettings]) -> Members:
        members = {}
        for upstream in upstreams:
            if upstream.discover:
                addresses = self._resolved.get((upstream.name, upstream.url), [])
            else:
                addresses = [Address(upstream.name, upstream.url)]
            members.update(dict.fromkeys(addresses, upstream))
        return members

    async def look_up(self, upstreams: Sequence[UpstreamSettings]) -> None:
        keys = [(upstream.name, upstream.url) for upstream in upstreams if upstream.discover]
        await asyncio.gather(*(self._resolve(*key) for key in keys))

    async def _resolve(self, name: str, url: str) -> None:
        try:
            self._resolved[name, url] = await addresses_of(name, url)
        except (OSError, UnicodeError) as error:
            # A DNS outage must not empty the fleet. Replicas that are gone fail their own checks.
            if (name, url) not in self._resolved:
                log.warning("Waiting for %s: its name does not resolve (%s).", name, error)
                self._resolved[name, url] = []
