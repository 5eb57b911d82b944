"""The admission core: synchronous and pure. Events and `now` go in, decisions come out."""

from kvgate.admission.core import Admission
from kvgate.admission.messages import (
    TOKEN_BYTES,
    Decision,
    Limit,
    ModelStatus,
    PoolSpec,
    PoolStatus,
    Priority,
    QueueLimits,
    Reading,
    Refuse,
    Request,
    Start,
    TenantPolicy,
    TenantStatus,
    Usage,
)

__all__ = [
    "TOKEN_BYTES",
    "Admission",
    "Decision",
    "Limit",
    "ModelStatus",
    "PoolSpec",
    "PoolStatus",
    "Priority",
    "QueueLimits",
    "Reading",
    "Refuse",
    "Request",
    "Start",
    "TenantPolicy",
    "TenantStatus",
    "Usage",
]
