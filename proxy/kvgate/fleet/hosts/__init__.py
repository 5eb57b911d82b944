"""Proxies on one store: who decides, and how they talk. `fleet.sharing` has the idea."""
