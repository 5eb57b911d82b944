"""The names that clients can ask for, and the replicas behind each."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvgate.settings import ModelSettings, Tenant
from kvgate.upstream import Replica, State


@dataclass(slots=True)
class Target:
    """A base model or one of its adapters."""

    name: str  # what vLLM calls it
    model: str  # the base model, whose queue and KV cache an adapter shares
    root: str | None
    replicas: list[Replica] = field(default_factory=list)
    window: int = 0
    reachable: bool = False  # a request has a replica to wait for
    pools: frozenset[str] | None = None  # set if only some of the model's replicas have it

    @property
    def adapter(self) -> str | None:
        return None if self.name == self.model else self.name


def pools_of(replicas: Iterable[Replica]) -> frozenset[str]:
    return frozenset(engine.pool for replica in replicas for engine in replica.engines)


class Catalog:
    """Built anew on every change. It keeps the models of replicas that are away, so that a
    client is told to retry and not that its model does not exist."""

    def __init__(self, replicas: Iterable[Replica], models: Mapping[str, ModelSettings]) -> None:
        self.bases: dict[str, Target] = {}
        self.targets: dict[str, Target] = {}
        known = [(replica, replica.facts.listing) for replica in replicas if replica.facts]
        for replica, listing in known:
            model = listing.names[0]
            base = self.bases.setdefault(model, Target(model, model, listing.root))
            base.replicas.append(replica)
        self.targets.update(self.bases)
        for base in self.bases.values():
            base.window = _smallest_window(base.replicas)
        for replica, listing in known:
            base = self.bases[listing.names[0]]
            for name in listing.names[1:]:
                self.targets.setdefault(name, base)
            for name in listing.adapters:
                self._add_adapter(name, base, replica)
        for each in self.targets.values():
            each.reachable = any(r.state in (State.UP, State.WARMING) for r in each.replicas)
        for name, settings in models.items():
            if target := self.targets.get(name):
                for alias in settings.aliases:
                    self.targets.setdefault(alias, target)

    def _add_adapter(self, name: str, base: Target, replica: Replica) -> None:
        adapter = self.targets.setdefault(name, Target(name, base.model, None, window=base.window))
        if adapter.adapter and adapter.model == base.model:
            adapter.replicas.append(replica)
            everywhere = len(adapter.replicas) == len(base.replicas)
            adapter.pools = None if everywhere else pools_of(adapter.replicas)

    def find(self, name: str | None, tenant: Tenant) -> Target | None:
        """With no name, the base model, as in vLLM, provided that the tenant has only one."""
        if not name:
            bases = [base for base in self.bases.values() if self._allows(tenant, base)]
            return bases[0] if len(bases) == 1 else None
        target = self.targets.get(name)
        return target if target and self._allows(tenant, target) else None

    def names_for(self, tenant: Tenant) -> list[str]:
        return [name for name, target in self.targets.items() if self._allows(tenant, target)]

    def names_of(self, target: Target) -> Collection[str]:
        return [name for name, other in self.targets.items() if other is target]

    def card(self, name: str, created: int) -> dict[str, Any]:
        target = self.targets[name]
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "vllm",
            "root": target.root,
            "parent": target.model if target.adapter else None,
            "max_model_len": target.window,
        }

    def _allows(self, tenant: Tenant, target: Target) -> bool:
        """Any of a model's names allows all of them. An adapter must be named itself."""
        if tenant.models is None:
            return True
        return any(self.targets.get(name) is target for name in tenant.models)


def _smallest_window(replicas: list[Replica]) -> int:
    # Also over replicas that are away: a queued request may be placed on one that returns.
    return min(replica.facts.listing.window for replica in replicas if replica.facts)
