"""Shares of the service on a simulated engine."""

import pytest

from kvgate.admission import TenantPolicy
from kvgate_loadtest.harness.teams import share_of_team, share_under_flood


@pytest.mark.parametrize("prompts", ["ordinary", "cached"])
def test_a_guaranteed_share_is_kept_and_does_not_swallow_the_higher_class(prompts):
    """At first the forecasts are far too high, and their refunds must not become credit."""
    assert 0.15 <= share_under_flood(TenantPolicy("t", min_share=0.2), prompts, 40, 1) <= 0.25


def test_many_members_get_no_more_than_their_tenants_weight():
    assert share_of_team(30, 40, 1) == pytest.approx(0.5, abs=0.04)
