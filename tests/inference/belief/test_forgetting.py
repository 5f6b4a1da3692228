"""Exponential forgetting lets a parameter's posterior follow a drift."""

from functools import cache

import pytest
from pytest import approx

from tests.support.filter_driver import FilterRunDriver, build_reports, iterate_beliefs
from tests.support.hidden_missions import build_event_mission, build_wear_mission, simulate_idle_reports

# The event's frequency is 0.1 for 100 steps, and then 0.9 for 60.
OUTCOMES = [(step % 10 == 0) != (step > 100) for step in range(1, 161)]


@cache
def estimate_final_mean(agent, prior, forgetting_rate):
    run = FilterRunDriver(agent, build_event_mission(f"{{{prior}, forget: {forgetting_rate}}}"))
    return run.send_reports(build_reports({"a": outcome} for outcome in OUTCOMES))[-1].parameters["a"].mean


@pytest.mark.parametrize("prior", ["beta: [1, 1]", "experts: [0.1, 0.5, 0.9]", "uniform: [0.05, 0.95]"])
@pytest.mark.slow
def test_only_forgetting_tracks_drift(agent, prior):
    assert estimate_final_mean(agent, prior, 0) < 0.55
    assert estimate_final_mean(agent, prior, 0.05) > 0.7


def test_beta_counts_decay_geometrically(agent):
    weights = [0.95**age for age in range(len(OUTCOMES), 0, -1)]
    success_count = sum(weight for weight, outcome in zip(weights, OUTCOMES, strict=True) if outcome)

    assert estimate_final_mean(agent, "beta: [1, 1]", 0.05) == approx((1 + success_count) / (2 + sum(weights)))


@pytest.mark.slow
def test_drift_of_hidden_node_is_tracked():
    true_mission = build_wear_mission({"by_step": [0.05] * 300 + [0.6]}, 0.9, 450)
    mission = build_wear_mission("{beta: [1, 1], forget: 0.015}", 0.9, 450)

    results = iterate_beliefs(mission, simulate_idle_reports(true_mission, 1), 150, summary_seconds=0.05)

    means = {result.step: result.get_moments("onset")[0] for result in results}
    assert (means[300], means[450]) == approx((0.05, 0.6), abs=0.2)
