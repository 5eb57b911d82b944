"""The simulator's /metrics page, under vLLM's names and labels."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.registry import Collector

from kvgate_loadtest.sim.engine import Engine

_SECONDS_BUCKETS = (0.01, 0.02, 0.04, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_GAP_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 10, 80)


class Metrics(Collector):
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine = engine
        self._labels = {"engine": "0", "model_name": model}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        lengths = _length_buckets(engine.config.max_model_len)
        self._prompt = self._histogram("request_prompt_tokens", "Prompt lengths.", lengths)
        self._output = self._histogram("request_generation_tokens", "Answer lengths.", lengths)
        self._limit = self._histogram("request_params_max_tokens", "Output limits.", lengths)
        self._ttft = self._histogram("time_to_first_token_seconds", "Time to the first token.")
        self._gap = self._histogram("inter_token_latency_seconds", "Token gaps.", _GAP_BUCKETS)
        self._latency = self._histogram("e2e_request_latency_seconds", "Time to the last token.")
        self._successes = Counter(
            "vllm:request_success",
            "Sequences that ran to their end.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )

    def first_token(self, seconds: float) -> None:
        self._ttft.observe(seconds)

    def next_token(self, seconds: float) -> None:
        self._gap.observe(seconds)

    def finished(
        self,
        reason: str,
        *,
        seconds: float,
        num_prompt_tokens: int,
        num_output_tokens: int,
        max_tokens: int,
    ) -> None:
        self._successes.labels(**self._labels, finished_reason=reason).inc()
        self._latency.observe(seconds)
        self._prompt.observe(num_prompt_tokens)
        self._output.observe(num_output_tokens)
        self._limit.observe(max_tokens)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for name, text, value in (
            ("kv_cache_usage_perc", "The fraction of blocks that are held.", stats.kv_usage),
            ("num_requests_running", "Sequences that hold blocks.", stats.num_running),
            ("num_requests_waiting", "Sequences queued or preempted.", stats.num_waiting),
            ("num_preemptions_total", "Preemptions.", stats.preemptions_total),
            ("generation_tokens_total", "Tokens generated.", stats.generation_tokens_total),
            ("prompt_tokens_total", "Prompt tokens, cached or not.", stats.prompt_tokens_total),
            ("prompt_tokens_cached_total", "Cached prompt tokens.", stats.cached_tokens_total),
            ("prefix_cache_queries_total", "Tokens looked up.", stats.prefix_queries_total),
            ("prefix_cache_hits_total", "Tokens found.", stats.prefix_hits_total),
            ("external_prefix_cache_hits_total", "Tokens loaded.", stats.external_hits_total),
        ):
            yield _series(name, text, self._labels, value)
        labels = {"engine": "0", **self._engine.config.cache_labels()}
        yield _series("cache_config_info", "The cache's settings.", labels, 1)

    def _histogram(
        self, name: str, text: str, buckets: Sequence[float] = _SECONDS_BUCKETS
    ) -> Histogram:
        family = Histogram(
            f"vllm:{name}", text, list(self._labels), registry=self._registry, buckets=buckets
        )
        return family.labels(**self._labels)


def _series(name: str, text: str, labels: dict[str, str], value: float) -> Metric:
    family = name.removesuffix("_total")
    metric = Metric(f"vllm:{family}", text, "gauge" if family == name else "counter")
    metric.add_sample(f"vllm:{name}", labels, value)
    return metric


def _length_buckets(window: int) -> list[int]:
    """1, 2, 5, 10, 20, 50 and so on, up to the window."""
    steps = (step * 10**power for power in range(len(str(window))) for step in (1, 2, 5))
    return [step for step in steps if step <= window]
