from kvgate_loadtest.bench.chats import Prose
from kvgate_loadtest.bench.scale import Cost
from kvgate_loadtest.bench.table import Case, markdown


def test_ratios_are_taken_within_each_round_and_lag_is_the_worst():
    base = dict.fromkeys(Case, (0.001, 0.002, 0.004))
    ours = dict.fromkeys(Case, (0.003, 0.012, 0.008))

    rows = markdown({"relay": base, "kvgate": ours}).splitlines()

    assert rows[2] == f"| {Case.SHORT} | 2,000 µs | 8,000 µs (3.00x) |"
    assert rows[-1] == f"| {Case.LAG} | 4 ms | 12 ms |"


def test_a_projection_stops_at_whichever_is_full_first():
    assert Cost(1000, 9, [1, 3], 0.5).cells == ["111", "4,000.0 µs", "500.0 µs", "500"]
    assert Cost(1000, 9, [1, 3], 4).most_per_second == 250


def test_prose_follows_its_seed_and_keeps_bringing_new_words():
    prose = Prose(1)
    first = prose.text(1_000_000)

    assert Prose(1).text(1_000_000) == first
    later = prose.text(100_000).split()
    assert 0.005 < len(set(later) - set(first.split())) / len(later) < 0.05
