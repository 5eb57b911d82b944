"""Run one study and print its table as Markdown."""

import argparse

from kvgate_loadtest.harness.scaling import scaling
from kvgate_loadtest.harness.studies import ablation, fairness, harm, sizes, workloads

STUDIES = {study.__name__: study for study in (workloads, ablation, sizes, harm, fairness, scaling)}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m kvgate_loadtest.harness",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="\n".join(f"{name:10} {study.__doc__}" for name, study in STUDIES.items()),
    )
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--seeds", type=int, default=3, help="figures are medians over this many")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    for number, row in enumerate(STUDIES[args.study](range(1, args.seeds + 1))):
        print("|", " | ".join(row), "|", flush=True)
        if not number:
            print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
