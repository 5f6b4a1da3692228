"""Where the exact message is too large, the filter extends its window or projects, and reports its error."""

import random

import numpy as np
import pytest
import yaml
from pytest import approx

from stratagem.agent import Mission, parse_mission
from stratagem.simulations import World
from tests.support.environment import PROJECT_ROOT
from tests.support.filter_driver import build_reports, filter_reports, iterate_beliefs
from tests.support.forward_oracle import MISSING, filter_switching_cause, filter_units, sample_readings
from tests.support.hidden_missions import (
    build_reading_reports,
    build_switching_cause_mission,
    build_unit_mission,
    get_unit_probabilities,
)


def test_window_is_extended_while_evidence_is_sparse():
    mission = parse_mission("""
        horizon: 60
        sets: {u: 1..30}
        events: {shock: {p: 0.01, seen: never}}
        effects:
          bad_<u>: {seen: never, rules: [{if: {shock: true}, p: 0.95}, {keep: true}]}
        goals: [{node: bad_30, is: false}]
    """)

    _, belief, summary = filter_reports(mission, build_reports([{}] * 23 + [{"bad_1": True}]))

    assert not belief.is_approximate
    assert summary.stderr < 0.01
    assert summary.states["bad_30"]["true"] == approx(0.95, abs=1e-9 + 4 * summary.stderr)


@pytest.fixture(scope="module", params=[12, pytest.param(140, marks=pytest.mark.slow)])
def coupled_run(request):
    """The readings of 16 mutually dependent units, and the filter's result at every second step."""
    readings = sample_readings(2, request.param, unit_count=16, onset=0.15, observed_fraction=0.3)
    mission = build_switching_cause_mission(16, 140)
    return readings, list(iterate_beliefs(mission, build_reading_reports(readings), 2, seconds=0.1))


def test_projected_belief_is_within_four_errors(coupled_run):
    readings, results = coupled_run
    expected = filter_switching_cause(readings)

    for step, _, summary in results:
        actual = [summary.states["storm"]["true"], *get_unit_probabilities(summary.states, 16)]
        assert actual == approx(expected[step - 1], abs=1e-9 + 4 * summary.stderr)


def test_projected_belief_is_marked_approximate(coupled_run):
    _, results = coupled_run

    assert results[-1].belief.is_approximate
    for _, belief, summary in results:
        assert belief.is_approximate == (summary.method == "assumed-density") == (belief.approximation_error > 0)


def test_projection_of_parameters_keeps_common_cause():
    mission = build_unit_mission(
        30,
        50,
        "{if: {hot: true}, p: 0.2}, {p: rate}",
        parameters="{rate: {uniform: [0.01, 0.03]}, hit: {uniform: [0.75, 0.85]}}",
        causes="hot: {initial: 0.3, seen: never, rules: [{keep: true}]}",
        hit_rate="hit",
    )
    readings = np.full((12, 30), MISSING)
    readings[:8, :15] = np.random.default_rng(0).random((8, 15)) < 0.22
    readings[11, :10] = 1
    midpoints = (np.arange(20) + 0.5) / 20
    grid = np.meshgrid([0, 1], 0.01 + 0.02 * midpoints, 0.75 + 0.1 * midpoints)
    is_hot, rates, hit_rates = (axis.ravel() for axis in grid)
    onsets = np.where(is_hot, 0.2, rates)
    _, expected = filter_units(np.log(np.where(is_hot, 0.3, 0.7)), onsets[:, None], readings, hit_rates[:, None])

    summary = filter_reports(mission, build_reading_reports(readings), seconds=0.1).summary

    assert summary.method == "assumed-density"
    assert get_unit_probabilities(summary.states, 30) == approx(expected, abs=min(0.03, 4 * summary.stderr))


def test_projection_keeps_improbable_state_possible():
    mission = parse_mission("""
        horizon: 400
        parameters: {hit: {uniform: [0.98, 0.99]}, miss: {uniform: [0.01, 0.02], forget: 0.001}}
        effects:
          bad: {initial: 0.5, seen: never, rules: [{keep: true}]}
          alarm: {rules: [{if: {bad: true}, p: hit}, {p: miss}]}
        objective: sum
        goals: [{node: bad, is: false}]
    """)

    _, belief, summary = filter_reports(mission, build_reports([{"alarm": False}] * 300 + [{"bad": True}]))

    assert belief.is_approximate
    assert summary.states["bad"]["true"] == 1


@pytest.mark.slow
def test_wide_half_hidden_mission_stays_calibrated():
    document = yaml.safe_load((PROJECT_ROOT / "simulations/benchmarks/campaign/l-1.yaml").read_text())
    hidden_names = list(document["effects"])[1::2]
    for name in hidden_names:
        document["effects"][name]["seen"] = "never"
    mission = Mission.parse(document | {"horizon": 120})
    rng = random.Random(0)
    world = World(mission, np.random.default_rng(0))
    steps = [dict.fromkeys(rng.sample(sorted(mission.actions), 6), "true") for _ in range(mission.horizon)]
    reports = [world.advance(step_actions) for step_actions in steps]

    forecasts = []
    outcomes = []
    for result in iterate_beliefs(mission, reports, 4, seconds=0.1, summary_seconds=0.05):
        model = result.belief.model
        forecasts += [result.summary.states[name]["true"] for name in hidden_names]
        outcomes += [world.true_state.node_states[result.step, model.chance_nodes[name]] for name in hidden_names]
        z_scores = [
            (moments.means[0] - world.true_state.parameter_values[offset]) / moments.stds[0]
            for offset, moments in result.summary.moments.items()
        ]
        assert 0.5 < np.std(z_scores) < 1.4

    probabilities = np.array(forecasts)
    brier_score = np.mean((probabilities - outcomes) ** 2)
    assert brier_score == approx(np.mean(probabilities * (1 - probabilities)), rel=0.25)
