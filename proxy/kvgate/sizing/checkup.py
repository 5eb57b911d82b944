"""Everything that `kvgate check` learnt about one server, and what follows from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from kvgate.admission.messages import Reading
from kvgate.sizing import steps
from kvgate.sizing.findings import Code, Finding, diagnose, diagnose_traffic
from kvgate.sizing.history import History
from kvgate.upstream import Facts, Scrape

_SERIES = {
    "kv_usage": "vllm:kv_cache_usage_perc",
    "num_running": "vllm:num_requests_running",
    "num_waiting": "vllm:num_requests_waiting",
    "preemptions_total": "vllm:num_preemptions_total",
    "generation_tokens_total": "vllm:generation_tokens_total",
    "prompt_tokens_total": "vllm:prompt_tokens_total",
}


@dataclass(frozen=True, slots=True)
class Watch:
    """The metrics over a few seconds. Empty if /metrics could not be read."""

    scrapes: list[Scrape] = field(default_factory=list)
    first: History = field(default_factory=History)
    last: History = field(default_factory=History)

    def readings(self, rank: int) -> list[Reading]:
        return [scrape.readings[rank] for scrape in self.scrapes if rank in scrape.readings]


@dataclass(frozen=True, slots=True)
class Counting:
    source: str
    matches: bool | None  # whether local counts equal vLLM's; None if they were not compared


@dataclass(frozen=True, slots=True)
class Checkup:
    name: str
    facts: Facts | None = None
    problem: str | None = None  # why kvgate could not use the server
    watch: Watch = field(default_factory=Watch)
    counting: Counting | None = None
    missing_routes: tuple[str, ...] = ()  # that kvgate serves, and this front end has not got
    # False for an encoder or Whisper, which computes each prompt whole and from its start. vLLM
    # does not start with a flag that asks for anything else.
    splits_prompts: bool = True
    resume_problem: str | None = None  # why it cannot continue answers, if it generates any
    kv_cache_tokens: int | None = None  # from the settings
    max_num_seqs: int | None = None  # from the settings

    @property
    def missing_metrics(self) -> list[str]:
        if self.facts is None:
            return []
        scrape = self.facts.scrape
        reading = next(iter(scrape.readings.values()), Reading())
        missing = [series for name, series in _SERIES.items() if getattr(reading, name) is None]
        return missing if scrape.cache_config else ["vllm:cache_config_info", *missing]

    def findings(self) -> list[Finding]:
        found = []
        if self.problem:
            advice = "kvgate would send this upstream nothing until that is put right."
            found.append(Finding(Code.CANNOT_SERVE, f"{self.problem}.", advice))
        if self.facts:
            found += [
                *self._set_up(self.facts),
                *self._routes(),
                *self._resuming(),
                *self._counts(),
            ]
            found += self._load(self.facts)
        return found

    def _set_up(self, facts: Facts) -> Iterator[Finding]:
        warning = facts.capacity(self.kv_cache_tokens).warning
        if not facts.scrape.readings:
            yield Finding(
                Code.MISSING_METRICS,
                "/metrics shows no engine series, so kvgate cannot see the cache or the load.",
                warning or "Start vLLM without --disable-log-stats.",
            )
            return
        if missing := self.missing_metrics:
            yield Finding(
                Code.MISSING_METRICS,
                f"/metrics lacks {', '.join(missing)}.",
                "kvgate serves without them, on its own estimates. A current vLLM has them all.",
            )
        if warning:
            evidence = "/metrics gives no exact size for the KV cache."
            yield Finding(Code.UNCERTAIN_CAPACITY, evidence, warning)

    def _routes(self) -> Iterator[Finding]:
        if self.missing_routes:
            yield Finding(
                Code.MISSING_ROUTES,
                f"vLLM's Rust front end lacks {', '.join(self.missing_routes)}.",
                "kvgate passes its 501 on to the caller, and charges no tokens. If callers need "
                "these routes, start vLLM with VLLM_USE_RUST_FRONTEND=0.",
            )

    def _resuming(self) -> Iterator[Finding]:
        if self.resume_problem:
            evidence = "Answers on this replica cannot be paused for others, or moved off it."
            yield Finding(Code.CANNOT_RESUME, evidence, f"That is because {self.resume_problem}.")

    def _counts(self) -> Iterator[Finding]:
        if self.counting is None or self.counting.matches:
            return
        evidence = f"Prompts are counted by {self.counting.source}."
        if self.counting.matches is None:
            advice = "Set this model's tokenizer in the settings, to save vLLM a call per request."
            yield Finding(Code.REMOTE_COUNTING, evidence, advice)
        else:
            advice = (
                "If vLLM was started with --chat-template or --tokenizer, give the same as this "
                "model's chat_template or tokenizer in the settings."
            )
            yield Finding(Code.COUNT_MISMATCH, evidence, advice)

    def _load(self, facts: Facts) -> Iterator[Finding]:
        first, last = self.watch.first, self.watch.last
        watched = last.since(first)
        for rank in facts.ranks:
            readings = self.watch.readings(rank)
            if len(readings) < 2:
                continue
            engine = f"Engine {rank}: " if len(facts.ranks) > 1 else ""
            found = diagnose(readings, hit_rate=watched.hit_rate, max_num_seqs=self.max_num_seqs)
            if self.splits_prompts:
                found += steps.batch_size(readings, watched)
            for finding in found:
                yield replace(finding, evidence=engine + finding.evidence)
        if self.splits_prompts:
            yield from steps.long_prompts(last)
        # vLLM also turns prefix caching off by itself for a model that has no attention.
        has_attention = facts.scrape.cache_config.get("is_attention_free") != "True"
        if not facts.prefix_caching and self.splits_prompts and has_attention:
            evidence = "Prefix caching is off, so every prompt is computed in full."
            advice = "Start vLLM with --enable-prefix-caching."
            yield Finding(Code.POOR_PREFIX_REUSE, evidence, advice)
        yield from diagnose_traffic(first, last)
