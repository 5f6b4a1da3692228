"""A run's beliefs, posteriors and decisions agree with enumeration and numerical integration."""

import math
import random

import numpy as np
import pytest
from pytest import approx
from scipy import integrate, special, stats

from stratagem.agent import ImpossibleObservation, Mission
from stratagem.agent.inference import engine
from stratagem.agent.model.distributions import Dirichlet
from tests.support.enumeration_oracle import (
    ExactPosterior,
    compute_mean_and_std,
    get_states,
    iterate_feasible_plans,
    list_chance_nodes,
    list_predicates,
    make_payoff_function,
)
from tests.support.random_missions import generate_mission, sample_feasible_plan
from tests.support.runs import RunDriver

LATE_REPORT_PROBABILITY = 0.3
OBSERVATION_PROBABILITY = 0.3


def assert_decision_matches_enumeration(mission, decision, posterior, observations, last_completed_step):
    """Check the belief, the parameter's posterior and the plan's value. `posterior` has each node's last state."""
    names = list_chance_nodes(mission)
    marginals = [decision.belief[name][get_states(mission, name)[-1]] for name in names]
    assert marginals == approx([posterior.compute_probability(index) for index in range(len(names))], abs=1e-9)

    prior = mission.get("parameters", {}).get("rate")
    if prior and not prior.get("redraw"):
        estimate = decision.parameters["rate"]
        assert (estimate.mean, estimate.std) == approx(posterior.compute_parameter_moments(prior), abs=1e-7)

    if not decision.lost_goals and not any(path.startswith("actions") for path in decision.violated):
        steps = decision.plan.steps
        outcome = ExactPosterior(mission, steps, list_predicates(mission, "goals"), observations, last_completed_step)
        expected_moments = outcome.compute_payoff_moments(make_payoff_function(mission, steps))
        assert (decision.plan.value.mean, decision.plan.value.std) == approx(expected_moments, abs=1e-7)


@pytest.mark.parametrize("seed", range(150))
def test_run_with_hidden_nodes_late_reports_and_deviations_matches_enumeration(agent, seed):
    rng = random.Random(seed)
    mission = generate_mission(seed)
    mission.pop("observed", None)
    executed_steps = sample_feasible_plan(mission, seed)
    if not executed_steps:
        pytest.skip("no feasible plan was sampled")
    run = RunDriver(agent, Mission.parse(mission))
    names = list_chance_nodes(mission)
    observations = {}
    last_completed_step = 0
    while last_completed_step < mission["horizon"]:
        current_step = last_completed_step + 1
        step = rng.randint(1, current_step) if rng.random() < LATE_REPORT_PROBABILITY else current_step
        observed = {
            name: rng.choice(get_states(mission, name))
            for name in names
            if (name, step) not in observations and rng.random() < OBSERVATION_PROBABILITY
        }
        done = executed_steps[step - 1] if step == current_step else None
        next_observations = observations | {(name, step): state for name, state in observed.items()}
        next_completed_step = max(last_completed_step, step)
        predicates = [(name, get_states(mission, name)[-1:], next_completed_step) for name in names]
        posterior = ExactPosterior(
            mission, executed_steps[:next_completed_step], predicates, next_observations, next_completed_step
        )
        if not posterior.evidence_probability:
            with pytest.raises(ImpossibleObservation):
                run.send_report(step, observed=observed, done=done)
            continue
        decision = run.send_report(step, observed=observed, done=done)
        observations = next_observations
        last_completed_step = next_completed_step
        assert decision.plan.steps[:last_completed_step] == executed_steps[:last_completed_step]
        assert_decision_matches_enumeration(mission, decision, posterior, observations, last_completed_step)


@pytest.mark.parametrize("seed", range(60))
def test_decision_is_the_best_continuation(agent, seed):
    mission = generate_mission(seed, prior_count=1) | {"criterion": "mean", "tolerance": 0}
    mission = {key: value for key, value in mission.items() if key not in ("observed", "constraints")}
    executed_steps = sample_feasible_plan(mission, seed) if mission["horizon"] > 1 else None
    if not executed_steps:
        pytest.skip("no feasible plan was sampled")
    continuations = [steps for steps in iterate_feasible_plans(mission) if steps[0] == executed_steps[0]]
    run = RunDriver(agent, Mission.parse(mission))
    state = get_states(mission, "fire")[0]
    try:
        decision = run.send_report(1, observed={"fire": state}, done=executed_steps[0])
        observations = {("fire", 1): state}
    except ImpossibleObservation:
        decision = run.send_report(1, done=executed_steps[0])
        observations = {}

    values = []
    for steps in random.Random(seed).sample(continuations, min(12, len(continuations))):
        posterior = ExactPosterior(mission, steps, list_predicates(mission, "goals"), observations, 1)
        if posterior.evidence_probability:
            mean, _ = posterior.compute_payoff_moments(make_payoff_function(mission, steps))
            values.append(mean)
    if not values:
        pytest.skip("no sampled continuation is consistent with the evidence")
    assert decision.plan.steps in continuations
    if decision.lost_goals:
        assert max(values) == 0
    else:
        assert decision.plan.value.mean >= max(values) - 1e-9


@pytest.mark.parametrize(("success_count", "failure_count"), [(1, 0), (7, 3), (0, 40)])
def test_uniform_prior_becomes_a_truncated_beta(agent, success_count, failure_count):
    mission = """
        horizon: 50
        parameters: {rate: {uniform: [0.2, 0.6]}}
        events: {heads: {p: rate}}
        goals: [{node: heads}]
    """
    run = RunDriver(agent, mission)
    for step, state in enumerate([True] * success_count + [False] * failure_count, start=1):
        decision = run.send_report(step, observed={"heads": state}, done={})

    def integrate_power(power):
        return integrate.quad(lambda p: p ** (success_count + power) * (1 - p) ** failure_count, 0.2, 0.6, epsabs=0)[0]

    mean = integrate_power(1) / integrate_power(0)
    std = math.sqrt(integrate_power(2) / integrate_power(0) - mean**2)
    assert (decision.parameters["rate"].mean, decision.parameters["rate"].std) == approx((mean, std), abs=1e-5)
    assert decision.plan.value.mean == approx(mean, abs=0.001)


@pytest.mark.parametrize(("alpha", "beta"), [(0.05, 0.05), (1, 1), (0.3, 500), (2e5, 1e5), (30, 0.2)])
def test_beta_samples_match_scipy_quantiles(alpha, beta):
    uniforms = np.linspace(0.001, 0.999, 200)[None]
    samples = np.empty((2, 200))
    Dirichlet((alpha, beta)).transform_uniforms(uniforms, samples, np.zeros(200), oversampling_fraction=0)
    assert samples[0] == approx(stats.beta.ppf(uniforms[0], alpha, beta), abs=5e-3 * stats.beta.std(alpha, beta))


def test_counts_update_a_dirichlet_but_not_a_redrawn_parameter(agent):
    mission = """
        horizon: 3
        events:
          sky: {states: [sun, rain, snow], p: {dirichlet: {sun: 3, rain: 2, snow: 1}}}
          gust: {p: {beta: [1, 3], redraw: true}}
        goals: [{node: sky, is: snow}, {node: gust}]
    """
    run = RunDriver(agent, mission)
    run.send_report(1, observed={"sky": "snow", "gust": True}, done={})
    decision = run.send_report(2, observed={"sky": " SNOW ", "gust": True}, done={})
    means = {name: estimate.mean for name, estimate in decision.parameters.items()}
    assert means == approx({"sky.sun": 3 / 8, "sky.rain": 2 / 8, "sky.snow": 3 / 8, "gust": 0.25})
    assert decision.plan.value.mean == approx(3 / 8 * 0.25, abs=0.003)


@pytest.mark.parametrize(
    ("prior", "sensor", "positive_count", "negative_count"),
    [
        ([2, 18], [0.1, 0.9], 100, 20),
        ([1, 200], [0.001, 0.99], 20, 0),
        ([20, 80], [0.1, 0.9], 57, 6),
        ([1, 99], [0.01, 0.95], 60, 0),
        ([99, 1], [0.01, 0.95], 0, 60),
        ([0.2, 30], [0.05, 0.9], 40, 10),
        ([50, 5000], [0.01, 0.9], 300, 0),
        ([1, 1], [0.2, 0.7], 150, 150),
    ],
)
@pytest.mark.slow
def test_indirect_evidence_moves_a_parameter_far_from_its_prior(agent, prior, sensor, positive_count, negative_count):
    mission = f"""
        horizon: {positive_count + negative_count + 1}
        parameters: {{rate: {{beta: {prior}}}}}
        events: {{fault: {{p: rate, seen: never}}}}
        effects: {{alarm: {{parents: [fault], table: {sensor}}}}}
        goals: [{{node: fault}}]
    """
    run = RunDriver(agent, mission, evaluations=100)
    for step, alarm in enumerate([True] * positive_count + [False] * negative_count, start=1):
        decision = run.send_report(step, observed={"alarm": alarm}, done={})

    false_positive_rate, true_positive_rate = sensor
    rates = (np.arange(100_000) + 0.5) / 100_000
    alarm_probabilities = false_positive_rate + (true_positive_rate - false_positive_rate) * rates
    log_likelihoods = positive_count * np.log(alarm_probabilities) + negative_count * np.log1p(-alarm_probabilities)
    weights = special.softmax(stats.beta.logpdf(rates, *prior) + log_likelihoods)
    mean, std = compute_mean_and_std(list(zip(rates, weights, strict=True)))
    assert (decision.parameters["rate"].mean, decision.parameters["rate"].std) == approx((mean, std), abs=0.003)
    checkpoint_tolerance = 0.003 if decision.summed_up else 0
    assert decision.plan.value.mean == approx(mean, abs=5 * decision.plan.value.stderr + 1e-5 + checkpoint_tolerance)
    assert decision.plan.value.stderr < 0.002
    if negative_count:
        fault_probabilities = rates * (1 - true_positive_rate) / (1 - alarm_probabilities)
    else:
        fault_probabilities = rates * true_positive_rate / alarm_probabilities
    assert decision.belief["fault"]["true"] == approx(fault_probabilities @ weights, abs=0.003)


@pytest.mark.slow
def test_parameters_that_act_only_as_a_product_get_their_joint_posterior(agent):
    mission = """
        horizon: 81
        parameters: {a: {beta: [2, 20]}, b: {uniform: [0.1, 0.9]}}
        events: {spark: {p: a}}
        effects: {fire: {parents: [spark], table: [0, b]}}
        goals: [{node: fire}]
    """
    run = RunDriver(agent, mission, evaluations=100)
    for step in range(1, 81):
        decision = run.send_report(step, observed={"fire": step % 2 == 0}, done={})
    a, b = np.meshgrid(np.linspace(0.001, 0.999, 999), np.linspace(0.1005, 0.8995, 800))
    weights = special.softmax(stats.beta.logpdf(a, 2, 20) + 40 * np.log(a * b) + 40 * np.log1p(-a * b))
    means = [decision.parameters["a"].mean, decision.parameters["b"].mean, decision.plan.value.mean]
    assert means == approx([(values * weights).sum() for values in (a, b, a * b)], abs=0.003)


@pytest.mark.parametrize("max_multiplications", [10**6, 60])
def test_scenarios_start_from_the_belief_even_if_the_evidence_is_too_wide(agent, monkeypatch, max_multiplications):
    names = [f"cell_{index}" for index in range(5)]
    hidden_nodes = {
        name: {
            "parents": [f"prev.{name}", f"prev.{names[index - 1]}", f"prev.{names[index - 2]}"],
            "table": [0.1, 0.3, 0.2, 0.6, 0.7, 0.8, 0.9, 0.95],
        }
        for index, name in enumerate(names)
    }
    sensors = {
        f"sign_{index}": {"parents": [name, names[index - 1]], "table": [0.001, 0.3, 0.4, 0.9]}
        for index, name in enumerate(names)
    }
    mission = {"horizon": 5, "effects": hidden_nodes | sensors, "goals": [{"node": "cell_0"}, {"node": "cell_3"}]}

    def compute_final_value(method):
        run = RunDriver(agent, mission, method=method)
        for step in range(1, 5):
            observed = {name: (step + index) % 3 == 0 for index, name in enumerate(sensors)}
            decision = run.send_report(step, observed=observed, done={})
        return decision.plan.value

    exact = compute_final_value("exact")
    monkeypatch.setattr(engine, "_MAX_EVIDENCE_MULTIPLICATIONS", max_multiplications)
    sampled = compute_final_value("sampled")
    assert sampled.mean == approx(exact.mean, abs=4 * sampled.stderr)
    assert sampled.stderr < 0.03
