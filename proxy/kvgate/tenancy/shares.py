"""Dividing one KV pool among proxies."""

from collections.abc import Mapping

# An idle proxy keeps this much, so that its next request starts without waiting for a new lease.
_IDLE_SHARE = 0.04
# A proxy asks for more than it uses, so that it can grow between two renewals.
_GROWTH = 1.25


def divide(demands: Mapping[str, float]) -> dict[str, float]:
    """Max-min fair shares that sum to 1. Demands are fractions of the pool, and may exceed it."""
    wanted = {proxy: _IDLE_SHARE + demand * _GROWTH for proxy, demand in demands.items()}
    shares: dict[str, float] = {}
    left = 1.0
    for proxy in sorted(wanted, key=wanted.__getitem__):
        shares[proxy] = min(wanted[proxy], left / (len(wanted) - len(shares)))
        left -= shares[proxy]
    return {proxy: share + left / len(shares) for proxy, share in shares.items()}
