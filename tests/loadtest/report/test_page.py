import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from kvgate_loadtest.report import plot, tables
from kvgate_loadtest.report.plot import Axis, Scale, Series, lay_out
from kvgate_loadtest.results import summarise

MARKUP = '"><script src=x>{{ 7 * 7 }}</script>[/bold]'
SMALL = "--load-scale 0.04 --answer-scale 0.02 --duration-scale 0.001 --pause-scale 0"


class Page(HTMLParser):
    def __init__(self, name="load-report.html"):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(Path(name).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_users_text_stays_text_and_the_page_loads_nothing(load, start_vllm):
    url = start_vllm(model=MARKUP).url
    given = [word for flag in ("--label", "--gpus", "--expect") for word in (flag, MARKUP)]
    result = load(f"platform {SMALL} --url {url} --out run.json", *given)
    assert f"the answer lacks: {MARKUP}" in result.stdout
    assert load("compare run.json").exit_code == 0
    page = Page()
    assert page.texts.count(MARKUP) > 4
    assert {"agents", "batch", "rag", "Goodput", "KV cache in use"} <= set(page.texts)
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}


def test_unlike_runs_are_compared_with_a_warning(load, start_vllm):
    url = start_vllm().url
    load(f"reasoning {SMALL} --url {url} --out a.json")
    load(f"sweep --concurrency 2 --step-seconds 0.01 --answer-tokens 4 --url {url} --out b.json")
    load("compare a.json a.json --out same.html")
    load("compare a.json b.json --out unlike.html")
    same, unlike = Page("same.html").texts, Page("unlike.html").texts
    assert {"a (1)", "a (2)"} <= set(same)
    assert "Throughput by concurrency" in set(unlike) - set(same)
    assert ["not comparable" in "".join(texts) for texts in (same, unlike)] == [False, True]


def test_a_run_with_no_requests_and_no_metrics_still_has_a_page(load, start_vllm):
    load(f"reasoning {SMALL} --url {start_vllm().url} --out a.json")
    emptied = json.loads(Path("a.json").read_text()) | {"requests": [], "samples": []}
    Path("a.json").write_text(json.dumps(emptied | {"new_field": 1}))
    assert load("compare a.json").exit_code == 0
    assert "KV cache in use" not in Page().texts


def best(name, *changes):
    rows = tables.figure_rows([replace(summarise([]), **change) for change in changes])
    return [cell.best for cell in next(row for row in rows if row.name == name).cells]


def test_the_best_figure_is_marked_unless_all_tie():
    assert best("Good", {"good": 100}, {"good": 99}, {"good": 50}) == [True, True, False]
    assert best("Good", {"good": 100}, {"good": 99}) == [False, False]


def test_a_time_won_by_serving_less_is_not_the_best():
    runs = [{"sent": 9, "ok": ok, "seconds": s} for ok, s in ((3, 10), (9, 20), (9, 30))]
    assert best("Last request ended, s", *runs) == [False, True, False]


@pytest.mark.parametrize("scale", Scale)
@pytest.mark.parametrize("values", [[0], [1, 1], [0, 0.0004], [0.3, 0.7], [3, 1_234_567]])
def test_every_point_lies_within_the_axes(scale, values):
    series = Series("a", "run0", [(value, value) for value in values])
    laid_out = lay_out("", "", Axis("", scale), Axis("", scale), [series])
    for x, y in laid_out.series[0].points:
        assert plot.LEFT <= x <= plot.RIGHT
        assert plot.TOP <= y <= plot.BOTTOM
    assert len({label for _, label in laid_out.x_ticks}) == len(laid_out.x_ticks) >= 2


def test_a_point_is_drawn_at_its_ticks():
    series = Series("a", "run0", [(0.1, 0), (1, 200_000), (10, 480_000)])
    laid_out = lay_out("", "", Axis("", Scale.LOG), Axis(""), [series])
    x, y = laid_out.series[0].points[1]
    assert (dict(laid_out.x_ticks)[x], dict(laid_out.y_ticks)[y]) == ("1", "200k")
