"""Who is asking and what they may use: keys, quotas, and the store that proxies share."""

from kvgate.tenancy.keys import Keyring, client_key, new_key
from kvgate.tenancy.quotas import Grant, Quotas, QuotaStatus
from kvgate.tenancy.store import Store

__all__ = ["Grant", "Keyring", "QuotaStatus", "Quotas", "Store", "client_key", "new_key"]
