"""The names that clients can ask for, and the replicas behind each."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from kvgate.settings import ModelSettings, Tenant
from kvgate.upstream import Replica, State


@dataclass(eq=False, slots=True)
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
        # Replicas of different models may share a name, as during a roll-out.
        self._choices: dict[str, list[Target]] = {}
        known = [(replica, replica.facts.listing) for replica in replicas if replica.facts]
        for replica, listing in known:
            model = listing.names[0]
            base = self.bases.setdefault(model, Target(model, model, listing.root))
            base.replicas.append(replica)
        for base in self.bases.values():
            base.window = _smallest_window(base.replicas)
            self._choices[base.name] = [base]
        for replica, listing in known:
            base = self.bases[listing.names[0]]
            for name in listing.names[1:]:
                if base not in (choices := self._choices.setdefault(name, [])):
                    choices.append(base)
            for name in listing.adapters:
                self._add_adapter(name, base, replica)
        for each in chain(*self._choices.values()):
            states = (replica.state for replica in each.replicas if not replica.is_drained)
            each.reachable = any(state in (State.UP, State.WARMING) for state in states)
        for name, settings in models.items():
            for alias in settings.aliases if name in self._choices else ():
                self._choices.setdefault(alias, self._choices[name])
        self.targets = {name: choices[0] for name, choices in self._choices.items()}

    def _add_adapter(self, name: str, base: Target, replica: Replica) -> None:
        choices = self._choices.setdefault(name, [])
        if not any(each.model == base.model for each in choices):
            choices.append(Target(name, base.model, None, window=base.window))
        for adapter in choices:
            if adapter.adapter and adapter.model == base.model:
                adapter.replicas.append(replica)
                everywhere = len(adapter.replicas) == len(base.replicas)
                adapter.pools = None if everywhere else pools_of(adapter.replicas)

    def find(self, name: str | None, tenant: Tenant) -> Target | None:
        """With no name, the base model, as in vLLM, provided that the tenant has only one."""
        if not name:
            bases = [base for base in self.bases.values() if self._allows(tenant, base)]
            return bases[0] if len(bases) == 1 else None
        return _best([each for each in self._choices.get(name, ()) if self._allows(tenant, each)])

    def best(self, name: str) -> Target | None:
        """Whatever any tenant may use."""
        return _best(self._choices.get(name, []))

    def replicas_of(self, target: Target) -> list[Replica]:
        """As they are now, for a target of an earlier catalog."""
        same = (each for each in self._choices.get(target.name, ()) if each.model == target.model)
        return next(same, target).replicas

    def replicas_for(self, tenant: Tenant) -> list[Replica]:
        bases = [base for base in self.bases.values() if self._allows(tenant, base)]
        return [replica for base in bases for replica in base.replicas if replica.takes_requests]

    def names_for(self, tenant: Tenant) -> list[str]:
        return [name for name in self.targets if self.find(name, tenant)]

    def names_of(self, target: Target) -> Collection[str]:
        return [name for name, choices in self._choices.items() if target in choices]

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
        return any(target in self._choices.get(name, ()) for name in tenant.models)


def _best(choices: list[Target]) -> Target | None:
    if len(choices) < 2:
        return choices[0] if choices else None

    def load(target: Target) -> float:
        calls = [replica.num_calls + 1 for replica in target.replicas if replica.takes_requests]
        return sum(calls) / len(calls) if calls else math.inf

    return min(choices, key=lambda target: (not target.reachable, load(target)))


def _smallest_window(replicas: list[Replica]) -> int:
    # Also over replicas that are away: a queued request may be placed on one that returns.
    return min(replica.facts.listing.window for replica in replicas if replica.facts)
