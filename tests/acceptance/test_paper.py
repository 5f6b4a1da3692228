"""The two examples of Tu, Levchuk and Pattipati (2002)."""

from functools import cache

import pytest
from pytest import approx

from stratagem.agent import Settings
from stratagem.simulations import example

OPTIMAL_STEPS = {
    "coupons": [{"paper_coupons": "true", "paper_url": "true", "web_coupons": "true"}] * 7,
    "seaport": [
        {"stop_boats": "true"},
        {"stop_aircraft": "true"},
        {},
        {"stop_tanks": "true", "advance": "true"},
        {"advance": "true"},
    ],
}
# The mean and the standard deviation of the optimal plan's value.
TRUE_MOMENTS = {"coupons": (0.8040, 0.0134), "seaport": (0.8864, 0.0072)}
FACTORED_MOMENTS = {"coupons": (0.8376, 0.0146), "seaport": (0.8637, 0.0089)}

for_each_example = pytest.mark.parametrize("name", OPTIMAL_STEPS)


@cache
def plan_example(agent, name, method):
    return agent.plan(example(name), Settings(method=method))


@for_each_example
def test_published_plan_is_proved_optimal(any_agent, name):
    plan = plan_example(any_agent, name, "auto")
    assert (plan.steps, plan.optimal, plan.method) == (OPTIMAL_STEPS[name], True, "exact")


@for_each_example
def test_exact_method_gives_true_moments(any_agent, name):
    value = plan_example(any_agent, name, "auto").value
    assert (value.mean, value.std) == approx(TRUE_MOMENTS[name], abs=0.0005)


@for_each_example
@pytest.mark.parametrize("method", ["sampled", "factored"])
def test_approximate_method_finds_published_plan_without_proof(agent, name, method):
    plan = plan_example(agent, name, method)
    assert (plan.steps, plan.optimal, plan.method) == (OPTIMAL_STEPS[name], False, method)


@for_each_example
def test_sampled_method_gives_true_moments(agent, name):
    value = plan_example(agent, name, "sampled").value
    assert (value.mean, value.std) == approx(TRUE_MOMENTS[name], abs=0.002)


@for_each_example
def test_factored_method_gives_published_moments(agent, name):
    value = plan_example(agent, name, "factored").value
    assert (value.mean, value.std) == approx(FACTORED_MOMENTS[name], abs=0.0005)


@for_each_example
def test_factored_method_reports_its_bias(agent, name):
    expected_bias = FACTORED_MOMENTS[name][0] - TRUE_MOMENTS[name][0]
    assert plan_example(agent, name, "factored").value.bias == approx(expected_bias, abs=0.0005)


@for_each_example
@pytest.mark.parametrize("seed", range(3))
def test_genetic_algorithm_finds_published_plan(agent, name, seed):
    plan = agent.plan(example(name), Settings(search="genetic", seed=seed, evaluations=2000))
    assert (plan.steps, plan.optimal) == (OPTIMAL_STEPS[name], False)


def test_normal_interval_matches_published_region(agent, seaport):
    value = agent.evaluate(seaport, OPTIMAL_STEPS["seaport"], Settings(method="factored")).value
    assert value.normal_interval == approx([0.8467, 0.8816], abs=0.001)


def test_sampling_noise_does_not_widen_interval(agent, seaport):
    value = agent.evaluate(seaport, OPTIMAL_STEPS["seaport"], Settings(method="sampled", seconds=0.05)).value
    assert value.interval == approx([0.873, 0.900], abs=0.004)
