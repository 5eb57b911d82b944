"""Who is asking and what they may use: keys, quotas, budgets, and the store that proxies share."""

from kvgate.tenancy.budgets import Budgets, BudgetStatus
from kvgate.tenancy.keys import Keyring, client_key, new_key
from kvgate.tenancy.names import member_name
from kvgate.tenancy.quotas import Grant, Quotas, QuotaStatus, Size
from kvgate.tenancy.store import Store

__all__ = [
    "BudgetStatus",
    "Budgets",
    "Grant",
    "Keyring",
    "QuotaStatus",
    "Quotas",
    "Size",
    "Store",
    "client_key",
    "member_name",
    "new_key",
]
