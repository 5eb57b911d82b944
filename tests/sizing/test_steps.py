import json
import re
from pathlib import Path

import pytest

from kvgate.admission.messages import Reading
from kvgate.sizing import steps
from kvgate.sizing.history import History, Lengths

# Five seconds of the rig's metrics for each case.
LINES = (Path(__file__).parent / "rig_steps.jsonl").read_text().splitlines()
RECORDED = {row["case"]: row for row in map(json.loads, LINES)}


def history(fields):
    gaps = {float(bound): count for bound, count in fields["gaps"].items()}
    return History(**fields | {"gaps": gaps, "prompts": Lengths(**fields["prompts"])})


def advised(case):
    """Each flag with its value."""
    row = RECORDED[case]
    readings = [Reading(**fields) for fields in row["readings"]]
    before, after = history(row["before"]), history(row["after"])
    found = [*steps.batch_size(readings, after.since(before)), *steps.long_prompts(after)]
    pairs = (re.match(r"Try (\S+) (\d+)", finding.advice).groups() for finding in found)
    return {flag: int(value) for flag, value in pairs}


def test_overload_is_told_a_batch_size_near_the_best_that_was_measured():
    assert 320 <= advised("overload")["--max-num-batched-tokens"] <= 512


def test_long_prompts_that_stalled_others_are_told_a_threshold():
    assert 256 <= advised("after long prompts")["--long-prefill-token-threshold"] <= 1024


@pytest.mark.parametrize(
    "case", ["overload, batches of 416", "long answers", "long prompts, with the threshold"]
)
def test_a_server_that_has_taken_the_advice_gets_none(case):
    assert advised(case) == {}


def test_missing_series_give_no_advice():
    assert [*steps.batch_size([Reading()] * 3, History()), *steps.long_prompts(History())] == []
