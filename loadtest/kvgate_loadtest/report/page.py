"""Runs side by side in one HTML page, which has no scripts and loads nothing."""

from importlib.resources import files
from itertools import chain, islice, zip_longest

import jinja2

from kvgate_loadtest.load.record import Entry, Record
from kvgate_loadtest.report import plot, plots, tables
from kvgate_loadtest.report.figures import STEP_FIGURES, findings
from kvgate_loadtest.report.verdict import Runs, Verdict

_NUM_COLOURS = 8
_NUM_ENTRIES_SHOWN = 20
_WORST_FIRST = ("fault", "gave up", "refused", "slow")


def render(named: Runs, verdict: Verdict) -> str:
    records = list(named.values())
    runs = [
        plots.Run(name, f"run{index % _NUM_COLOURS}", record)
        for index, (name, record) in enumerate(named.items())
    ]
    tenants = sorted({tenant for record in records for tenant in record.tenants})
    return _template().render(
        runs=runs,
        workloads=list(dict.fromkeys(record.plan.workload.name for record in records)),
        verdict=verdict,
        objectives=list({record.plan.objective for record in records}),
        overall=tables.overall_rows(records, ranked=verdict.ranks_totals),
        by_tenant={
            tenant: tables.result_rows([(r, tenant) for r in records], ranked=verdict.ranks_totals)
            for tenant in (tenants if len(tenants) > 1 else [])
        },
        setup=tables.setup_rows(records),
        comparisons=plots.comparisons(runs),
        ledgers=plots.ledgers(runs),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = files(__package__).joinpath("page.html.j2").read_text(encoding="utf-8")
    helpers = {
        "frame": plot,
        "fate": plots.fate,
        "wait_seconds": plots.wait_seconds,
        "findings": findings,
        "step_figures": STEP_FIGURES,
        "worst": _worst,
    }
    return environment.from_string(source, globals=helpers)


def _worst(record: Record) -> list[Entry]:
    """The worst of each bad fate. They take turns for a place, so that no fate hides another."""

    def seconds(entry: Entry) -> float:
        return max(plots.wait_seconds(entry), entry.stall)

    by_fate: dict[str, list[Entry]] = {name: [] for name in _WORST_FIRST}
    for entry in sorted(record.requests, key=seconds, reverse=True):
        if (name := plots.fate(entry, record.plan.objective)) in by_fate:
            by_fate[name].append(entry)
    turns = filter(None, chain.from_iterable(zip_longest(*by_fate.values())))
    chosen = islice(turns, _NUM_ENTRIES_SHOWN)
    return sorted(chosen, key=lambda e: _WORST_FIRST.index(plots.fate(e, record.plan.objective)))
