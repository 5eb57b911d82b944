"""What a comparison says, in the terminal and in a browser."""

import re
from pathlib import Path

import pytest

from kvgate_loadtest.load.plan import Plan
from kvgate_loadtest.load.record import Entry, Given, Step, read_record
from kvgate_loadtest.load.sweep import knee, levels
from kvgate_loadtest.report.terminal import TerminalDisplay, print_record
from kvgate_loadtest.report.verdict import judge
from kvgate_loadtest.results import Status, summarise, summarise_by_tenant
from tests.telemetry.browser import CHROMIUM, Tab, chromium

FIRST_RELEASE = read_record(Path(__file__).parents[1] / "load" / "record_v1.json")
MARKUP = "[/bold]<img src=x>"
NUM_LINES = """(range => (range.selectNode(node.lastChild), range.getClientRects().length))
    (document.createRange())"""


def served(count, ttft=0.1, ended=10, tenant="chat", **more):
    sizes = {"prompt_tokens": 800, "output_tokens": 100}
    return [Entry(tenant, 0, Status.OK, ttft, ended=ended, **sizes, **more)] * count


def refused(count, outcome, http_status=503, tenant="chat"):
    fields = {"outcome": outcome, "http_status": http_status, "error": "Try later."}
    return [Entry(tenant, 0, Status.REFUSED, ended=1, **fields)] * count


def run(entries=None, workload="light", changes=None, **flags):
    entries = entries or served(10)
    fields = {
        "plan": Plan.from_flags(workload, flags),
        "requests": entries,
        "summary": summarise(entries),
        "tenants": summarise_by_tenant(entries),
    }
    return FIRST_RELEASE.model_copy(update=fields | (changes or {}))


def sweep(*rates, **flags):
    steps = [
        Step(concurrency=level, output_tokens_per_second=rate, summary=summarise(served(1000)))
        for level, rate in zip(levels(4096), rates, strict=False)
    ]
    return run(served(10 * len(steps)), "sweep", {"steps": steps, "knee": knee(steps)}, **flags)


def trace(sha256, traffic_sha256, **flags):
    source = {"name": f"{sha256}.csv", "sha256": sha256, "traffic_sha256": traffic_sha256}
    return run(workload="trace", source=source, **flags)


def compare(load, *records):
    for name, record in zip("abcd", records, strict=False):
        record.save(Path(f"{name}.json"))
    result = load("compare", *(f"{name}.json" for name in "abcd"[: len(records)]))
    assert result.exit_code == 0
    return result.stdout, Path("load-report.html").read_text().replace("&#34;", '"')


@pytest.mark.parametrize(
    ("better", "worse", "words"),
    [
        (run(), run(served(10, ttft=6)), "more tokens of goodput (10,000 against 0)."),
        (
            run(served(8) + refused(2, "queue_full")),
            run(served(4) + served(6, ttft=6)),
            'more tokens of goodput (8,000 against 4,000), though "worse" had fewer lost requests '
            "(0 against 2).",
        ),
        (
            run(served(5) + served(5, ttft=6, ended=20)),
            run(served(5, ttft=6) + served(5) + refused(3, None)),
            "fewer lost requests (0 against 3).",
        ),
        (run(), run(served(10, ended=20)), "fewer seconds to finish (10.0 against 20.0)."),
        (run(), run(served(10, ttft=2)), "a first token at p95 (0.10 against 2.00)."),
        (
            run(served(4, correct=True)),
            run(served(6, correct=True) + served(2, correct=False)),
            'wrong answers (0.0% against 25.0%), though "worse" had more tokens of goodput (8,000 '
            "against 4,000).",
        ),
        (sweep(50, 90), sweep(60, 70), "a second at its best step (90 against 70)."),
    ],
    ids=["goodput", "with a price", "lost", "finish", "first token", "answers", "sweep"],
)
def test_one_sentence_names_the_better_run_in_either_order(better, worse, words):
    sentence = judge({"better": better, "worse": worse}).sentence
    assert sentence == judge({"worse": worse, "better": better}).sentence
    assert sentence.startswith('"better" was better than "worse", with ')
    assert sentence.endswith(words)


def test_noise_decides_nothing():
    close = {"a": run(served(100)), "b": run(served(101, ttft=0.14, ended=10.4))}
    assert judge(close).sentence.startswith("No run was clearly better")
    idle = {"a": run(refused(1, None)), "b": run(refused(2, None))}
    assert judge(idle).sentence == "No run was better: none served a request."
    assert judge({"a": run()}).sentence == ""


def test_the_best_of_several_is_set_against_the_next():
    runs = {"a": run(served(2)), "b": run(served(9)), "c": run(served(5))}
    rest = 'ahead of "c" with more tokens of goodput (9,000 against 5,000).'
    assert judge(runs).sentence == f'"b" was best, {rest}'
    assert judge(runs | {"d": runs["b"]}).sentence == f'"b" and "d" were best, and close, {rest}'


def test_a_record_of_the_first_release_is_ranked_though_it_lacks_figures():
    newer = run(FIRST_RELEASE.requests + refused(1, None), changes={"plan": FIRST_RELEASE.plan})
    assert "fewer lost requests (0 against 1)" in judge({"a": FIRST_RELEASE, "b": newer}).sentence


CAPPED = sweep(9, 15, 20, concurrency=4)


def test_sweeps_with_the_same_options_are_ranked_wherever_they_stop(load):
    printed, page = compare(load, sweep(9, 20, 20, 20), sweep(5, 9, 16, 30, 30, 30))
    for text in (" ".join(printed.split()), page):
        assert '"b" was better than "a", with more output tokens a second at its best step' in text
        assert "At a concurrency of 8, the highest that they share" in text
        assert "not comparable" not in text
    assert 'class="best"' not in page, "the longer sweep's totals would win by its length"
    alike = {"a": sweep(9, 20, 20, 20), "b": sweep(5, 9, 20, 20, 20)}
    assert judge(alike).sentence == "No run was clearly better: their best steps are close."


def test_the_worst_requests_are_of_every_bad_fate_and_never_good(load):
    entries = served(50, ttft=4) + served(50, ttft=30) + refused(3, "queue_full")
    page = compare(load, run(entries), run())[1]
    fates = re.findall(r'<tr><th><span class="key ([a-z-]+)">', page)
    assert fates == ["refused"] * 3 + ["slow"] * 17
    assert "b</span>: every request was good." in page


def test_the_terminal_and_the_page_give_the_verdict(load):
    printed, page = compare(load, run(served(5)), run())
    for text in (printed, page):
        assert '"b" was better than "a", with more tokens of goodput' in text
    assert 'class="best"' in page
    assert printed.endswith("Wrote load-report.html\n")


@pytest.mark.parametrize(
    ("one", "other", "words"),
    [
        (CAPPED, sweep(5, 6, 7, 8), 'different steps: a concurrency of 4 in "a", a conc'),
        (CAPPED, sweep(5, 6, 7, 8), 'output tokens a second were 20 in "a", 7 in "b"'),
        (sweep(9), sweep(), 'no step in "b"'),
        (run(served(5), plain=True), run(), 'plain in "a", streamed in "b"'),
        (run(served(5)), run(workload="overload"), 'light in "a", overload in "b"'),
        (run(served(5)), run(load_scale=2), '--load-scale differs: 1 in "a", 2 in "b"'),
        (run(served(5)), run(retries=2), "--retries differs"),
        (run(served(5)), run(lengths="natural"), "--lengths differs"),
        (run(served(5)), run(ttft_seconds=9), "--ttft-seconds differs"),
        (run(served(5), changes={"interrupted": True}), run(), '"a" was interrupted'),
        (trace("x", "1"), trace("y", "2"), 'contents differ: x.csv in "a", y.csv in "b"'),
        (trace("x", None, time_unit="ms"), trace("x", "1", time_unit="s"), "--time-unit differs"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_runs_that_are_not_comparable_get_a_warning_and_no_best(load, one, other, words):
    printed, page = compare(load, one, other)
    for text in (printed, page):
        assert "not comparable" in text
        assert words in text
        assert "was better" not in text
    assert 'class="best"' not in page


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (trace("x", "1"), trace("y", "1", rows=500)),  # the same requests from another file
        (trace("x", None), trace("x", "1")),  # an older record
        (sweep(1, 2), sweep(1, 2, concurrency=2)),
        (run(), run(priority=True, keep_answers=True)),
    ],
)
def test_differences_that_leave_the_traffic_alone_are_no_obstacle(one, other):
    assert judge({"a": one, "b": other}).comparable


REFUSALS = [
    *refused(7, "budget_exceeded", 429, tenant="batch"),
    *refused(5, "queue_full"),
    *refused(3, None, 429),
    *refused(2, "ok", 200),
    *refused(1, MARKUP),
]


def test_a_run_and_a_comparison_print_refusals_by_reason(load, capsys):
    print_record(run(REFUSALS))
    alone = " ".join(capsys.readouterr().out.split())
    assert "Refused: budget_exceeded 7 0 7 Refused: queue_full 0 5 5" in alone
    assert "7 refused (budget_exceeded), the last with: Try later." in alone
    printed = " ".join(compare(load, run(), run(REFUSALS))[0].split())
    assert f"HTTP 429 0 3 Refused: error in the stream 0 2 Refused: {MARKUP} 0 1" in printed


def test_reasons_past_the_tenth_are_added_up(load):
    entries = [entry for number in range(50) for entry in refused(1, f"reason_{number}")]
    assert "Refused: other reasons 40" in " ".join(compare(load, run(entries))[0].split())


def test_progress_counts_each_request_once(capsys):
    display, ledger = TerminalDisplay(), [Entry("chat", 0), *served(2), Entry("chat", 0)]
    display.progress(10, ledger)
    ledger[0].status, ledger[0].ended = Status.GAVE_UP, 15
    display.progress(20, ledger + served(1))
    lines = capsys.readouterr().err.splitlines()
    assert lines == ["10 s, 2 in flight, 2 ok", "20 s, 1 in flight, 1 gave up, 3 ok"]


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH (Debian's package: chromium)")
async def test_every_run_and_reason_is_in_view_on_a_phone(load):
    given = {"given": Given(label="a_label_of_one_very_long_word" * 2)}
    overloaded = run(served(2000) + REFUSALS, changes=given)
    cases = [(run(), overloaded), (run(), overloaded, sweep(*range(9000, 9900, 100)), sweep(1, 1))]
    hidden = """(box => box.left < 0 || box.right > 390 || node.scrollWidth > node.clientWidth + 1)
        (node.getBoundingClientRect()) && node.outerHTML.slice(0, 200)"""
    with chromium() as devtools:
        async with Tab.open(devtools) as tab:
            await tab.emulate(390)
            for records, verdict in zip(cases, ("was better", "not comparable"), strict=True):
                compare(load, *records)
                await tab.go((Path.cwd() / "load-report.html").as_uri())
                await tab.shows(".verdict", verdict)
                await tab.shows("code", "kvgate load repeat")  # at the page's end
                await tab.each("details", "node.open = true")
                assert not any(await tab.each("html, .card, .scroll, th, td", hidden))
                rows = [row[:3] for row in await tab.rows(".scroll:has(.figures)")]
                assert ["Refused: budget_exceeded", "0", "7"] in rows
                assert [f"Refused: {MARKUP}", "0", "1"] in rows
            for width in (320, 700, 1280):
                await tab.emulate(width)
                assert set(await tab.each(".worst :is(.key, .tenant)", NUM_LINES)) == {1}
            assert tab.faults == []
