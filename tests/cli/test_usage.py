import asyncio
import csv
import json

import pytest

from kvgate.tenancy.usage.in_sqlite import InSqlite
from kvgate.tenancy.usage.totals import Batch, Counts, Report, Row
from tests.cli.test_commands import kvgate

ROWS = {
    Row("2026-03-09", "team", "ci", "m"): Counts(1, 1000, 0, 5),
    Row("2026-03-10", "team", "", "m"): Counts(2, 300, 100, 20, 1),
    Row("2026-03-11", "rag", "", "e"): Counts(4, 40, 0, 0),
}


@pytest.fixture
def usage(tmp_path):
    def usage(*flags, rows=ROWS):
        asyncio.run(InSqlite(tmp_path).save(Report(Batch(1, rows), "secret")))
        (tmp_path / "kvgate.yaml").write_text("state_dir: .")
        return kvgate("usage", "--config", tmp_path / "kvgate.yaml", *flags)

    return usage


def test_the_table_sums_by_tenant(usage):
    assert usage().stdout == (
        "tenant  requests  prompt_tokens  cached_tokens  output_tokens  estimated_requests\n"
        "rag            4             40              0              0                   0\n"
        "team           3          1,300            100             25                   1\n"
        "total          7          1,340            100             25                   1\n"
    )


def test_json_and_csv_say_how_many_requests_were_estimated(usage):
    assert [row["estimated_requests"] for row in json.loads(usage("--json").stdout)] == [0, 1]
    header, *_ = usage("--csv").stdout.splitlines()
    assert header == "tenant,requests,prompt_tokens,cached_tokens,output_tokens,estimated_requests"


def test_both_ends_of_a_period_are_included(usage):
    flags = ("--by", "day, member", "--since", "2026-03-09", "--until", "2026-03-10", "--json")
    rows = json.loads(usage(*flags).stdout)
    assert [(row["day"], row["member"], row["requests"]) for row in rows] == [
        ("2026-03-09", "ci", 1),
        ("2026-03-10", None, 2),
    ]


def test_a_period_without_usage_has_a_total_of_nothing(usage):
    assert usage("--since", "2027-01-01").stdout.split()[-6:] == ["total", *"00000"]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("-2", "'-2"),
        ("a;+1", "a;'+1"),
        ('x","=1', 'x","=1'),
        ("ci-2@example.org", "ci-2@example.org"),
    ],
)
def test_no_name_is_a_formula_in_csv(usage, name, cell):
    result = usage("--by", "member", "--csv", rows={Row("2026-03-09", "t", name, "m"): Counts(1)})
    assert list(csv.reader(result.stdout.splitlines()))[1] == [cell, *"10000"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--by", "team"], "--by takes any of tenant, member, key, model, day"),
        (["--json", "--csv"], "not both"),
        (["--since", "2026-03-10", "--until", "2026-03-09"], "--since is after --until"),
        (["--since", "03/09/2026"], "does not match"),
    ],
)
def test_a_bad_flag_is_named(usage, flags, expected):
    result = usage(*flags)
    assert (result.exit_code, expected in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("settings", "status", "expected"),
    [
        ("mode: enforce", 2, "set state_dir or store"),
        ("state_dir: elsewhere", 1, "no proxy has run with this state_dir"),
        ("store: {url: 'unix://{}/absent.sock'}", 1, "Usage cannot be read in the store"),
    ],
)
def test_usage_that_cannot_be_read_is_not_shown_as_none(tmp_path, settings, status, expected):
    (tmp_path / "kvgate.yaml").write_text(settings.replace("{}", str(tmp_path)))
    result = kvgate("usage", "--config", tmp_path / "kvgate.yaml")
    assert (result.exit_code, result.stdout) == (status, "")
    assert expected in result.stderr
