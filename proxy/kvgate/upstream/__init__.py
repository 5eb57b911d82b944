"""Talking to vLLM: look-ups, its metrics, what they reveal, and each replica's health."""

from kvgate.upstream.client import (
    RANK_HEADER,
    KeyRefused,
    Unreachable,
    UpstreamError,
    VllmClient,
    open_session,
)
from kvgate.upstream.connection import Broken, Connection
from kvgate.upstream.discovery import Capacity, Facts, FrontEnd, discover
from kvgate.upstream.dns import Address, addresses_of
from kvgate.upstream.engine import Engine
from kvgate.upstream.metrics import Scrape, parse_metrics
from kvgate.upstream.pool import CannotConnect
from kvgate.upstream.replica import Replica, State

__all__ = [
    "RANK_HEADER",
    "Address",
    "Broken",
    "CannotConnect",
    "Capacity",
    "Connection",
    "Engine",
    "Facts",
    "FrontEnd",
    "KeyRefused",
    "Replica",
    "Scrape",
    "State",
    "Unreachable",
    "UpstreamError",
    "VllmClient",
    "addresses_of",
    "discover",
    "open_session",
    "parse_metrics",
]
