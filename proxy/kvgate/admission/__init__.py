"""The admission core: synchronous and pure. Events and `now` go in, decisions come out.

`core.Admission` is the only door. It hands each event to the `Scheduler` of the request's model,
which is the only thing that changes that model's queue and engines.

A request arrives as a `Request` and is tracked as a `Ticket`. It waits in its tenant's queue, then
holds room on one engine as a `Run`, and is released once. Each decision is one `Selection`:

1. Order (`fair_tree`, `queue/`). The tree gives the class, the tenant and the member whose turn it
   is. That member's oldest request is first, and until it is promoted, one with a cached prefix
   may go before it.
2. Place (`engine/group`, `engine/speeds`). The engine with the request's prefix is tried first,
   then the least full of those that are fast enough.
3. Check (`engine/state`). The engine needs a free sequence slot, time in its budget, and room in
   its cache until the request is likely to end.

A selection only reads. The scheduler then applies what it found, and tells an `Observer`.
Whatever is only reported is worked out from those events, in `kvgate.reporting`.

An engine's cache is known in three layers. The `ledger` counts the blocks of our own requests, and
mirrors the prefix cache. The `footprint` turns those tokens into room, which differs for models
with sliding windows or recurrent state. The `correction` is whatever vLLM's gauge still shows more,
or less. *Room* is always measured in tokens of the engine's capacity, so room / capacity is the
share of its blocks.

An engine's time belongs to `compute`. Its `step_cost` is the one model of that time, which `timing`
teaches. Prompts spend its `budget`, of which `pace` keeps a share for protected streams. A long
prompt goes in `slices`: it holds its room from the first `Slice` on, and gets its `Start` after the
last.

If the request is short of room, `pausing` may find answers that should give way. Each gets a
`Pause`, and comes back to the front of its queue with its answer so far as part of its prompt.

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
    Pause,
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
    "Pause",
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
