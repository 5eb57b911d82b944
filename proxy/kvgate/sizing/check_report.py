"""The result of `kvgate check`, as JSON and for people."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict
from typing import Any

from kvgate.sizing.checkup import Checkup
from kvgate.sizing.findings import Code, Finding
from kvgate.sizing.history import History
from kvgate.sizing.text import paragraph, table
from kvgate.upstream import Facts

_WINDOW_NOTE = (
    "A shorter --max-model-len helps vLLM start and guards against huge requests. It frees little: "
    "the cache is paged, so a request holds only the tokens that it has."
)
_VERDICTS = {
    True: "kvgate can serve.",
    False: "kvgate could not serve.",
    None: "Nothing was contacted.",
}


def report(checkups: list[Checkup], configured_models: Collection[str]) -> dict[str, Any]:
    findings = [(checkup.name, finding) for checkup in checkups for finding in checkup.findings()]
    return {
        "can_serve": any(checkup.problem is None for checkup in checkups),
        "upstreams": [_upstream(checkup) for checkup in checkups],
        "findings": [
            {"upstream": name, **asdict(finding)}
            for name, finding in (*findings, *_unknown_models(checkups, configured_models))
        ],
    }


def offline_report() -> dict[str, Any]:
    """Whether kvgate can serve is not known."""
    return {"can_serve": None, "upstreams": [], "findings": []}


def with_findings(result: dict[str, Any], findings: Iterable[Finding]) -> dict[str, Any]:
    """For those that concern no upstream."""
    added = [{"upstream": None, **asdict(finding)} for finding in findings]
    return result | {"findings": [*result["findings"], *added]}


def render(result: dict[str, Any]) -> str:
    lines = ["The settings are valid."]
    for upstream in result["upstreams"]:
        lines += ["", upstream["name"]]
        lines += table([(f["name"], f"{f['value']} ({f['source']})") for f in upstream["facts"]])
        if (use := upstream.get("window_use")) and use["fraction"] <= 0.5:
            lines += ["", paragraph(_WINDOW_NOTE, "  ")]
        if not upstream["can_serve"]:
            lines.append("  cannot be used")
    lines += ["", "Findings" if result["findings"] else "No findings."]
    for finding in result["findings"]:
        place = f" at {finding['upstream']}" if finding["upstream"] else ""
        lines.append(f"  {finding['code']}{place}")
        lines += [paragraph(finding[part], "    ") for part in ("evidence", "advice")]
    lines += ["", _VERDICTS[result["can_serve"]]]
    return "\n".join(lines)


def _unknown_models(
    checkups: list[Checkup], configured: Collection[str]
) -> Iterator[tuple[None, Finding]]:
    listings = [checkup.facts.listing for checkup in checkups if checkup.facts]
    if len(listings) < len(checkups):
        return  # a server that is away may have it
    served = sorted({name for listing in listings for name in listing.names + listing.adapters})
    for name in configured:
        if name not in served:
            evidence = f"No upstream serves {name}, so its entry under models has no effect."
            yield None, Finding(Code.UNKNOWN_MODEL, evidence, f"Use one of: {', '.join(served)}.")


def _upstream(checkup: Checkup) -> dict[str, Any]:
    entry = {"name": checkup.name, "can_serve": checkup.problem is None, "facts": []}
    facts = checkup.facts
    if facts is None:
        return entry
    tokens, window = facts.capacity(checkup.kv_cache_tokens).tokens, facts.listing.window
    window_use = _window_use(checkup.watch.last, window)
    return entry | {
        "version": facts.version,
        "front_end": facts.listing.front_end.value,
        "model": facts.model,
        "max_model_len": window,
        "kv_cache_tokens": tokens,
        "max_concurrency": round(tokens / window, 2) if tokens else None,
        "prefix_caching": facts.prefix_caching if facts.scrape.cache_config else None,
        "missing_metrics": checkup.missing_metrics,
        "missing_routes": list(checkup.missing_routes),
        "counts_match": checkup.counting and checkup.counting.matches,
        "window_use": window_use,
        "facts": [
            {"name": name, "value": value, "source": source}
            for name, value, source in (*_discovered(checkup, facts), *_observed(checkup, window))
        ],
    }


def _window_use(history: History, window: int) -> dict[str, Any] | None:
    if not (history.prompts and history.answers):
        return None
    return {
        "prompts": asdict(history.prompts),
        "answers": asdict(history.answers),
        "fraction": round(min((history.prompts.p99 + history.answers.p99) / window, 1), 4),
    }


def _discovered(checkup: Checkup, facts: Facts) -> Iterator[tuple[str, str, str]]:
    tokens = facts.capacity(checkup.kv_cache_tokens).tokens
    for name, value, source in facts.describe(checkup.kv_cache_tokens):
        if name == "KV cache" and tokens:
            value += f", or {tokens / facts.listing.window:,.1f} requests that fill the window"
        yield name, value, source
    missing = ", ".join(checkup.missing_metrics) or "none"
    yield "missing metrics", missing if facts.scrape.readings else "all", "/metrics"
    if counting := checkup.counting:
        verdicts = {True: "equal vLLM's", False: "differ from vLLM's", None: "not in use"}
        yield "local counts", verdicts[counting.matches], counting.source


def _observed(checkup: Checkup, window: int) -> Iterator[tuple[str, str, str]]:
    watch = checkup.watch
    if readings := [r for scrape in watch.scrapes for r in scrape.readings.values()]:
        peak = (
            f"{max(r.num_running or 0 for r in readings)} running, "
            f"{max(r.num_waiting or 0 for r in readings)} waiting, "
            f"{max(r.kv_usage or 0 for r in readings):.0%} of the cache"
        )
        yield "peak load", peak, f"/metrics, {len(watch.scrapes)} readings"
    for name, lengths in (("prompts", watch.last.prompts), ("answers", watch.last.answers)):
        if lengths:
            value = (
                f"half within {lengths.p50:,} tokens, 99% within {lengths.p99:,}, "
                f"all within {lengths.longest:,}"
            )
            yield name, value, f"/metrics, {lengths.num_requests:,} requests"
    if use := _window_use(watch.last, window):
        yield "window used", f"at most {use['fraction']:.1%}", "the two 99% figures, added"
