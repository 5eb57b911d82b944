"""Sends requests through three proxies while things fail, and checks that nothing is lost."""

import argparse
import math
import sys
from collections import Counter

from kvgate_loadtest.processes import run_command
from kvgate_loadtest.soak.checks import MAX_GROWTH, MIN_REQUESTS_FOR_MEMORY
from kvgate_loadtest.soak.run import MIN_REQUESTS, Report, soak


def describe(report: Report) -> str:
    outcomes = sum((evidence.outcomes for evidence in report.proxies), Counter[str]())
    sizes = [evidence.early_and_late_rss for evidence in report.proxies]
    memory = [f"{a / 2**20:.1f} to {b / 2**20:.1f} MiB ({b / a:.3f}x)" for a, b in sizes]
    num_sent = report.departures.total()
    num_cut = sum(sum(map(each.was_cut_by_a_kill, each.seen)) for each in report.proxies)
    return "\n".join(
        [
            f"{num_sent:,} requests in {report.seconds:.0f} s",
            f"Inside a killed process: {num_cut:,} cut, {num_sent - outcomes.total():,} not logged",
            f"Outcomes: {_tally(outcomes)}",
            f"Clients set to leave: {_tally(report.departures)}",
            f"Faults: {_tally(report.faults)}",
            f"Memory, early to late: {', '.join(memory)}",
            *(f"FAILED {problem}" for problem in report.problems),
            *([] if report.problems else ["Every check passed."]),
        ]
    )


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())


def main() -> None:
    parser = argparse.ArgumentParser("python -m kvgate_loadtest.soak", description=__doc__)
    memory = f"from {MIN_REQUESTS_FOR_MEMORY:,}, memory may grow {MAX_GROWTH}x at most"
    parser.add_argument("--requests", type=int, default=100_000, help=f"default: 100000; {memory}")
    parser.add_argument("--seed", type=int, default=1, help="of traffic and faults (default: 1)")
    parser.add_argument("--minutes", type=float, default=math.inf, help="to stop early after")
    options = parser.parse_args()
    if options.requests < MIN_REQUESTS:
        parser.error(f"--requests must be at least {MIN_REQUESTS}, so that every fault meets some")
    report = run_command(soak(options.requests, options.seed, 60 * options.minutes))
    print(describe(report))
    sys.exit(bool(report.problems))


if __name__ == "__main__":
    main()
