"""Keeps one token counter open for each model."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kvgate.counting import Counter, open_counter
from kvgate.fleet.catalog import Catalog
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import ModelSettings, Settings
from kvgate.upstream import FrontEnd, Replica, State

log = logging.getLogger(__name__)

FIRST_TRY_SECONDS = 1.0


@dataclass(frozen=True)
class _Recipe:
    tokenizer: str | None
    chat_template: Path | None
    window: int
    # Replicas that differ in this cannot all be matched, so any change calls for a new comparison.
    front_ends: frozenset[FrontEnd]


class Counters:
    def __init__(self, catalog: Callable[[], Catalog]) -> None:
        self._catalog = catalog
        self._counters: dict[str, Counter] = {}
        self._recipes: dict[str, _Recipe] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._slow: Replica | None = None  # the last to let a count time out

    def get(self, model: str) -> Counter | None:
        return self._counters.get(model)

    async def open(self, model: str, settings: Settings, *, again: bool = False) -> None:
        """Does nothing if the model's counter was opened the same way, unless asked `again`."""
        async with self._locks[model]:
            recipe = self._recipe(model, settings)
            if recipe is None or (recipe == self._recipes.get(model) and not again):
                return
            counter = await open_counter(
                model=model,
                tokenizer=recipe.tokenizer,
                chat_template=recipe.chat_template,
                window=recipe.window,
                remote=partial(self._tokenize, model),
                front_end=min(recipe.front_ends),
            )
            previous = self._counters.get(model)
            self._counters[model], self._recipes[model] = counter, recipe
            if previous is not None:
                previous.close()
            level = logging.WARNING if counter.is_loading else logging.INFO
            log.log(level, "%s counting: %s", model, counter.source)

    def close(self) -> None:
        for counter in self._counters.values():
            counter.close()

    def _recipe(self, model: str, settings: Settings) -> _Recipe | None:
        catalog = self._catalog()
        base = catalog.bases.get(model)
        if base is None:
            return None
        named = (settings.models[n] for n in catalog.names_of(base) if n in settings.models)
        given = next(named, ModelSettings())
        front_ends = frozenset(r.facts.listing.front_end for r in base.replicas if r.facts)
        return _Recipe(given.tokenizer or base.root, given.chat_template, base.window, front_ends)

    async def _tokenize(self, model: str, body: dict[str, Any]) -> list[int]:
        base = self._catalog().bases.get(model)
        live = [r for r in base.replicas if r.state in (State.UP, State.WARMING)] if base else []
        refusal = Refusal(Outcome.UPSTREAM_UNAVAILABLE, "No replica is up. Retry shortly.")
        live.sort(key=lambda replica: (not replica.up, replica is self._slow, replica.num_calls))
        for replica in live:
            # A frozen replica looks the least busy. Only the first try is cut short, or a prompt
            # that takes long to count would never be counted.
            has_spare = replica is live[0] and len(live) > 1
            try:
                async with asyncio.timeout(FIRST_TRY_SECONDS if has_spare else None):
                    # The base model's name: this replica may not know an alias or an adapter.
                    return await replica.client.tokenize({**body, "model": model})
            except TimeoutError:
                self._slow = replica
                replica.suspect()
            except Refusal as error:
                if error.outcome is not Outcome.UPSTREAM_UNAVAILABLE:
                    raise
                refusal = error
        raise refusal
