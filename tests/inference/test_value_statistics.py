"""Statistics of a plan's value over uncertain parameters, against closed forms."""

import math

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Requirement, Settings, parse_mission
from tests.support.enumeration_oracle import compute_snr_decibels

RETRY_MISSION = """
horizon: 3
effects:
  done:
    rules: [{if: {prev.done: true}, p: 1}, {p: %s}]
goals: [{node: done, is: true}]
"""

# The value of this mission is uniform on [0.5, 0.9].
UNIFORM_MISSION = "{events: {win: {p: {uniform: [0.5, 0.9]}}}, goals: [{node: win}]}"
UNIFORM_MEAN = 0.7
UNIFORM_STD = 0.4 / math.sqrt(12)


def compute_beta_moment(alpha, beta, order):
    return math.prod((alpha + index) / (alpha + beta + index) for index in range(order))


def compute_uniform_moment(low, high, order):
    return (high ** (order + 1) - low ** (order + 1)) / (order + 1) / (high - low)


# For each prior of the success probability: the first two moments of the probability of three failures.
FAILURE_MOMENTS = [
    ("{uniform: [0.2, 0.6]}", compute_uniform_moment(0.4, 0.8, 3), compute_uniform_moment(0.4, 0.8, 6)),
    ("{beta: [2, 8]}", compute_beta_moment(8, 2, 3), compute_beta_moment(8, 2, 6)),
    ("{beta: [0.1, 0.3]}", compute_beta_moment(0.3, 0.1, 3), compute_beta_moment(0.3, 0.1, 6)),
    ("{dirichlet: {true: 2, false: 8}}", compute_beta_moment(8, 2, 3), compute_beta_moment(8, 2, 6)),
    ("{uniform: [0.2, 0.6], redraw: true}", 0.6**3, compute_uniform_moment(0.4, 0.8, 2) ** 3),
    ("{uniform: [0.5, 0.5]}", 1 / 8, 1 / 64),
]


@pytest.mark.parametrize("method", ["exact", pytest.param("sampled", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("prior", "first_moment", "second_moment"), FAILURE_MOMENTS)
def test_parameter_used_three_times_has_the_closed_form_moments(agent, method, prior, first_moment, second_moment):
    mission = parse_mission(RETRY_MISSION % prior)
    values = [
        agent.evaluate(mission, [{}] * 3, Settings(method=method, seed=seed, seconds=0.05)).value for seed in range(20)
    ]
    z_scores = np.array([(value.mean - (1 - first_moment)) / max(value.stderr, 1e-12) for value in values])
    assert np.sqrt(np.mean(z_scores**2)) < 1.7
    assert values[0].std == approx(math.sqrt(max(0, second_moment - first_moment**2)), abs=0.004)


def test_confidence_turns_table_entries_into_dirichlet_priors(agent):
    mission = parse_mission("""
        effects:
          binary: {table: [0.25], confidence: 8}
          ternary: {states: [a, b, c], table: [{a: 0.2, b: 0.8}], confidence: 3}
        goals: [{node: binary}, {node: ternary, is: a}]
    """)
    binary, ternary = agent.evaluate(mission, [{}]).over_time
    assert (binary.mean[0], binary.std[0]) == approx((0.25, math.sqrt(0.25 * 0.75 / 9)), abs=0.002)
    assert (ternary.mean[0], ternary.std[0]) == approx((0.2, math.sqrt(0.2 * 0.8 / 4)), abs=0.002)


@pytest.fixture(scope="module", params=["exact", "sampled"])
def uniform_plans(request, agent):
    """Evaluations of the uniform mission, by the required level."""
    mission = parse_mission(UNIFORM_MISSION)
    return {
        level: agent.evaluate(mission, [{}], Settings(method=request.param), Requirement(level=level, confidence=0.9))
        for level in (0.53, 0.548, 0.6)
    }


def test_interval_and_lower_bound_are_quantiles(uniform_plans):
    value = uniform_plans[0.6].value
    assert [*value.interval, value.lower_bound] == approx([0.51, 0.89, 0.52], abs=0.004)


def test_normal_interval_and_lower_bound_use_the_moments(uniform_plans):
    value = uniform_plans[0.6].value
    expected_interval = [UNIFORM_MEAN - 1.96 * UNIFORM_STD, UNIFORM_MEAN + 1.96 * UNIFORM_STD]
    assert value.normal_interval == approx(expected_interval, abs=0.002)
    assert value.normal_lower_bound == approx(UNIFORM_MEAN - 1.645 * UNIFORM_STD, abs=0.002)


def test_snr_uses_the_moments(uniform_plans):
    assert uniform_plans[0.6].value.snr == approx(compute_snr_decibels(UNIFORM_MEAN, UNIFORM_STD), abs=0.02)


@pytest.mark.parametrize(("level", "expected"), [(0.53, True), (0.548, False)])
def test_requirement_is_met_below_the_true_quantile(uniform_plans, level, expected):
    """The 10% quantile is 0.54, whereas a Gaussian's would be 0.552."""
    assert uniform_plans[level].requirement.met is expected


def test_requirement_reports_the_z_score(uniform_plans):
    assert uniform_plans[0.6].requirement.z == approx((UNIFORM_MEAN - 0.6) / UNIFORM_STD, abs=0.01)


def test_weighted_snr_averages_the_losses_of_the_goals(agent):
    """This is equation 12 of Tu et al."""
    mission = parse_mission("""
        events: {a: {p: {experts: [0.4, 0.8]}}, b: {p: 0.5}}
        goals: [{node: a, weight: 3}, {node: b, weight: 1}]
    """)
    loss = 0.75 / 0.36 * (1 + 3 * 0.04 / 0.36) + 0.25 / 0.25
    assert agent.evaluate(mission, [{}]).value.weighted_snr == approx(-10 * math.log10(loss))


@pytest.mark.parametrize("prior", ["{beta: [0.0001, 9.9999]}", "{experts: [0, 1], weights: [0.99999, 0.00001]}"])
def test_mean_in_the_tail_of_a_prior_is_within_its_stderr(agent, prior):
    mission = parse_mission(f"""
        events: {{a: {{p: {prior}}}, b: {{p: {{uniform: [0.8, 1]}}}}}}
        goals: [{{node: a}}, {{node: b}}]
    """)
    for seed in range(10):
        value = agent.evaluate(mission, [{}], Settings(seed=seed)).value
        assert value.mean == approx(9e-6, abs=4.5 * value.stderr + 1e-18)
        assert value.stderr < 4e-6
