"""Run one study and print its table as Markdown."""

import argparse
from pathlib import Path

from kvgate_loadtest.harness.ablation import ablation
from kvgate_loadtest.harness.decider import decider
from kvgate_loadtest.harness.defaults import clients, layouts
from kvgate_loadtest.harness.measure import yardstick
from kvgate_loadtest.harness.pace import agreement, pace
from kvgate_loadtest.harness.scaling import scaling
from kvgate_loadtest.harness.search import search
from kvgate_loadtest.harness.studies import Options, fairness, harm, sizes, workloads
from kvgate_loadtest.harness.teams import members, shares
from kvgate_loadtest.jsonl import InputError

_ALL = (
    yardstick,
    workloads,
    ablation,
    sizes,
    harm,
    clients,
    layouts,
    search,
    pace,
    agreement,
    fairness,
    shares,
    members,
    scaling,
    decider,
)
STUDIES = {study.__name__: study for study in _ALL}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m kvgate_loadtest.harness",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="\n".join(f"{name:10} {study.__doc__}" for name, study in STUDIES.items()),
    )
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--seeds", type=int, default=3, help="figures are medians over this many")
    parser.add_argument("--cases", type=int, default=300, help="how many the search draws")
    parser.add_argument("--first-case", type=int, default=1, help="the seed of the first")
    parser.add_argument("--recording", type=Path, help="agent conversations, for `clients`")
    parser.add_argument("--only", help="a pattern for the names of the yardstick's runs")
    parser.add_argument("--alone", action="store_true", help="run the yardstick with no proxy")
    parser.add_argument("--save", type=Path, help="a file for the yardstick's figures")
    parser.add_argument("--against", type=Path, help="such a file, to compare with")
    parser.add_argument("--processes", type=int, help="how many to use (default: every core)")
    args = parser.parse_args()
    if args.seeds < 1 or args.cases < 2:
        parser.error("--seeds must be at least 1, and --cases at least 2")
    cases = range(args.first_case, args.first_case + args.cases)
    options = Options(
        range(1, args.seeds + 1),
        cases,
        args.recording,
        args.only,
        args.alone,
        args.save,
        args.against,
        args.processes,
    )
    try:
        for number, row in enumerate(STUDIES[args.study](options)):
            print("|", " | ".join(row), "|", flush=True)
            if not number:
                print("|---" * len(row) + "|")
    except InputError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
