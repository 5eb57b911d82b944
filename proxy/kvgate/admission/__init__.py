"""The admission core: synchronous and pure. Events and `now` go in, decisions come out.

`core.Admission` is the only door. It hands each event to the `Scheduler` of the request's model,
which is the only thing that changes that model's queue and engines.

A request arrives as a `Request` and is tracked as a `Ticket`. It waits in its tenant's queue, then
holds room on one engine as a `Run`, and is released once. Each decision is one `Selection`:

1. Order (`queue/`). A tenant that is short of its guaranteed share goes first, then the highest
   class, and in it the tenant that has had the least. Of that tenant's requests, one with a cached
   prefix goes first, then the oldest of its least served member. `fair_share` keeps the accounts.
2. Place (`engine/group`, `selection`). The engine with the request's prefix is tried first, then
   the least full.
3. Check (`engine/state`). The engine needs a free sequence slot, little prefill ahead, time to
   spare between protected streams' tokens, and room in its cache until the request is likely to
   end.

A selection only reads. The scheduler then applies what it found.

An engine's cache is known in three layers. The `ledger` counts the blocks of our own requests, and
mirrors the prefix cache. The `footprint` turns those tokens into room, which differs for models
with sliding windows or recurrent state. The `correction` is whatever vLLM's gauge still shows more,
or less. *Room* is always measured in tokens of the engine's capacity, so room / capacity is the
share of its blocks.

An engine's time belongs to `compute`. Its `step_cost` learns what a step takes, `pace` meters
prefill by that, and `slices` feeds a long prompt in parts. A sliced request holds its room from the
first `Slice` on, and gets its `Start` after the last.

When a queue is longer than its tenant will wait, `wait_estimate` refuses newcomers at once. A
patient tenant's are let in, and `patience` lets fresh requests pass the late ones.
docs/admission.md has the policy with its figures.
"""

from kvgate.admission.core import Admission
from kvgate.admission.messages import (
    TOKEN_BYTES,
    Decision,
    EngineStatus,
    Limit,
    ModelStatus,
    PoolSpec,
    Priority,
    QueueLimits,
    Reading,
    Refuse,
    Request,
    Sizing,
    Slice,
    Start,
    TenantPolicy,
    TenantStatus,
    Usage,
)

__all__ = [
    "TOKEN_BYTES",
    "Admission",
    "Decision",
    "EngineStatus",
    "Limit",
    "ModelStatus",
    "PoolSpec",
    "Priority",
    "QueueLimits",
    "Reading",
    "Refuse",
    "Request",
    "Sizing",
    "Slice",
    "Start",
    "TenantPolicy",
    "TenantStatus",
    "Usage",
]
