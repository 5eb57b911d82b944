from kvgate_loadtest.results import Objective, Result, Status, summarise, summarise_by_tenant


def served(ttft, stall=0.0, tenant="chat"):
    tokens = {"prompt_tokens": 100, "cached_tokens": 25, "output_tokens": 10}
    return Result(tenant, 1.0, Status.OK, ttft, stall, ended=9.0, size=100, **tokens)


RESULTS = [
    served(5.0, stall=1.0),
    served(5.1),
    served(0.2, stall=1.1, tenant="batch"),
    Result("chat", 2.0, Status.REFUSED, ended=2.25, size=900),
]


def test_only_prompt_and_smooth_answers_count_towards_goodput():
    summary = summarise(RESULTS)
    assert (summary.sent, summary.ok, summary.good, summary.good_tokens) == (4, 3, 1, 120)
    assert summarise(RESULTS, Objective(ttft_seconds=6, stall_seconds=2)).good == 3


def test_latencies_cover_served_requests_and_refusals_have_their_own():
    summary = summarise(RESULTS)
    assert (summary.ttft_p50, summary.ttft_max, summary.refusal_p50) == (5.0, 5.1, 0.25)
    assert (summary.stalled, summary.stall_max, summary.cached_share) == (1, 1.1, 0.25)


def test_a_bias_against_large_prompts_shows():
    summary = summarise(RESULTS)
    assert (summary.served_share, summary.served_share_largest_quarter) == (0.75, 0)


def test_tenants_are_summed_apart():
    assert {name: s.sent for name, s in summarise_by_tenant(RESULTS).items()} == {
        "batch": 1,
        "chat": 3,
    }


def test_no_results_give_no_latencies():
    summary = summarise([])
    assert (summary.sent, summary.seconds, summary.ttft_p50) == (0, 0, None)


def stream(gap_seconds, ttft=1.0):
    """Eleven tokens, so ten gaps."""
    ended = ttft + 10 * gap_seconds
    tokens = {"prompt_tokens": 78, "output_tokens": 11}
    return Result("chat", 0.0, Status.OK, ttft, gap_seconds, ended, **tokens)


def test_smooth_goodput_counts_good_streams_with_a_small_mean_gap():
    summary = summarise([stream(0.049), stream(0.051), stream(0.02, ttft=6)])
    assert (summary.good_tokens, summary.smooth_tokens) == (200, 100)
    assert (summary.token_gap_p50, summary.token_gap_p95) == (0.049, 0.051)


def test_plain_replies_have_no_gap_rather_than_a_perfect_one():
    summary = summarise([served(1.0)])
    assert (summary.token_gap_p50, summary.smooth_tokens) == (None, None)
