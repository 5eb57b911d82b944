"""A simulated engine that steps by the virtual clock."""

from collections.abc import Callable, Hashable

from kvgate.admission import Reading
from kvgate_loadtest.harness.clock import Clock
from kvgate_loadtest.sim.engine import Engine, EngineConfig, Output


class Replica:
    def __init__(
        self, config: EngineConfig, clock: Clock, deliver: Callable[[list[Output]], None]
    ) -> None:
        self.engine = Engine(config)
        self._clock = clock
        self._deliver = deliver
        self._stepping = False
        self._inbox: dict[Hashable, tuple[bytes, int]] = {}
        self._stats = self.engine.stats()

    def add(self, request_id: Hashable, prompt: bytes, num_output_tokens: int) -> None:
        """As in vLLM, the scheduler sees a request only between two steps."""
        self._inbox[request_id] = (prompt, num_output_tokens)
        if not self._stepping:
            self._step()

    def abort(self, request_id: Hashable) -> None:
        self._inbox.pop(request_id, None)
        self.engine.abort(request_id)

    def reading(self) -> Reading:
        """As in vLLM, the gauges are those of the last finished step."""
        stats = self._stats
        return Reading(
            kv_usage=stats.kv_usage,
            num_running=stats.num_running,
            num_waiting=stats.num_waiting,
            preemptions_total=stats.preemptions_total,
            generation_tokens_total=stats.generation_tokens_total,
            prompt_tokens_total=stats.prompt_tokens_total,
            num_deferred=0,
            prefix_hits_total=stats.prefix_hits_total,
            cached_tokens_total=stats.cached_tokens_total,
            first_tokens_total=stats.first_tokens_total,
            gap_seconds_total=stats.gap_seconds_total,
        )

    def _step(self) -> None:
        for request_id, (prompt, num_output_tokens) in self._inbox.items():
            self.engine.add(request_id, prompt, num_output_tokens)
        self._inbox.clear()
        self._stepping = self.engine.has_work
        if self._stepping:
            self._clock.after(self.engine.schedule(), self._complete)

    def _complete(self) -> None:
        outputs = self.engine.complete()
        self._stats = self.engine.stats()
        self._step()  # the next step is planned before anyone hears of this one
        self._deliver(outputs)
