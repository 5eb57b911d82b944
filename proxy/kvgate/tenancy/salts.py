"""What keeps one tenant's prompts and media out of another's reach in vLLM's caches.

Once there are tenants, no salt or media id of a client's reaches vLLM as it is: each is hashed with
its tenant's scope. So nobody can present another tenant's salt through kvgate, even knowing it. The
deployment's `secret`, where there is a place to keep one, also hides it from vLLM's direct callers.
"""

import hashlib
import hmac
from functools import lru_cache

from kvgate.settings import Tenant


def scope_of(tenant: Tenant, secret: str) -> str | None:
    """The same for tenants that share a cache. None where there are no tenants to keep apart."""
    match tenant.cache_salt:
        case None:
            return None
        case False:
            key, name = secret, "shared"
        case True:
            key, name = secret, f"tenant\0{tenant.name}"
        case own_secret:
            key, name = own_secret, tenant.name
    return _digest(key, name)


@lru_cache(maxsize=4096)
def _digest(key: str, name: str) -> str:
    return hmac.digest(key.encode(errors="surrogatepass"), name.encode(), "sha256").hex()


def salt_for(tenant: Tenant, secret: str, clients_salt: str | None) -> str | None:
    """The `cache_salt` that vLLM gets."""
    if (scope := scope_of(tenant, secret)) is None:
        return clients_salt
    if clients_salt is None:
        return scope if tenant.cache_salt else None
    return hashlib.sha256(f"{scope}\0{clients_salt}".encode()).hexdigest()
