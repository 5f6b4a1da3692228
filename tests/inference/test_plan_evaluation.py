"""The three inference methods on a given plan, against enumeration, pyAgrum and closed forms."""

import math
import random
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import ImpossibleObservation, Infeasible, Mission, Settings, parse_mission
from tests.support.enumeration_oracle import (
    ExactPosterior,
    compute_discrete_cvar,
    compute_plan_cost,
    list_predicates,
    make_payoff_function,
)
from tests.support.random_missions import generate_mission, sample_feasible_plan

EXACT_TOLERANCE = 1e-9
RANDOM_MISSION_CVAR_ALPHA = 0.3
PYAGRUM_HORIZON = 4


class RandomCase(NamedTuple):
    mission: dict
    steps: list
    posterior: ExactPosterior  # Of the goals, then the constraints.


def generate_case(seed):
    mission = generate_mission(seed)
    steps = sample_feasible_plan(mission, seed) or [{}] * mission["horizon"]
    predicates = list_predicates(mission, "goals") + list_predicates(mission, "constraints")
    return RandomCase(mission, steps, ExactPosterior(mission, steps, predicates))


def assert_value_matches(plan, case):
    payoff = make_payoff_function(case.mission, case.steps)
    assert (plan.method, plan.value.stderr) == ("exact", 0)
    assert plan.cost == compute_plan_cost(case.mission, case.steps)
    expected_moments = case.posterior.compute_payoff_moments(payoff)
    assert (plan.value.mean, plan.value.std) == approx(expected_moments, abs=EXACT_TOLERANCE)
    if plan.value.cvar is not None:
        expected_cvar = compute_discrete_cvar(case.posterior.compute_values(payoff), RANDOM_MISSION_CVAR_ALPHA)
        assert plan.value.cvar == approx(expected_cvar, abs=EXACT_TOLERANCE)


def assert_probabilities_match(plan, case):
    probabilities = [predicate.p for predicate in plan.goals + plan.constraints]
    expected = [case.posterior.compute_probability(index) for index in range(len(probabilities))]
    assert probabilities == approx(expected, abs=EXACT_TOLERANCE)


def assert_joint_outcomes_match(plan, case):
    for outcome in plan.outcomes:
        expected, _ = case.posterior.compute_payoff_moments(
            lambda truth_values, holds=outcome.holds: list(truth_values[: len(holds)]) == holds
        )
        assert outcome.p == approx(expected, abs=EXACT_TOLERANCE)


def assert_first_trajectory_matches(plan, case):
    trajectory = plan.over_time[0]
    predicates = [(trajectory.node, trajectory.is_, step) for step in range(1, len(trajectory.mean) + 1)]
    posterior = ExactPosterior(case.mission, case.steps, predicates)
    expected = [posterior.compute_probability(index) for index in range(len(predicates))]
    assert trajectory.mean == approx(expected, abs=EXACT_TOLERANCE)


@pytest.mark.parametrize("seed", range(200))
def test_exact_evaluation_matches_enumeration(agent, seed):
    case = generate_case(seed)
    if not case.posterior.evidence_probability:
        with pytest.raises((Infeasible, ImpossibleObservation)):
            agent.evaluate(Mission.parse(case.mission), case.steps)
        return
    plan = agent.evaluate(Mission.parse(case.mission), case.steps)
    assert_value_matches(plan, case)
    assert_probabilities_match(plan, case)
    assert_joint_outcomes_match(plan, case)
    assert_first_trajectory_matches(plan, case)


@pytest.mark.slow
def test_monte_carlo_stderr_is_calibrated(agent):
    z_scores = []
    for seed in range(250):
        mission, steps, posterior = generate_case(seed)
        if not posterior.evidence_probability:
            continue
        plan = agent.evaluate(Mission.parse(mission), steps, Settings(method="sampled", seconds=0.02, seed=seed))
        mean, std = posterior.compute_payoff_moments(make_payoff_function(mission, steps))
        assert plan.method == "sampled"
        assert plan.value.std == approx(std, abs=0.02)
        assert plan.value.mean == approx(mean, abs=4.5 * plan.value.stderr + EXACT_TOLERANCE)
        if plan.value.stderr > 1e-4:
            z_scores.append((plan.value.mean - mean) / plan.value.stderr)
    assert len(z_scores) > 100
    assert 0.8 < np.std(z_scores) < 1.2


def generate_dynamic_mission(seed):
    """Return a mission with 12 multi-state nodes, three observations at step 1, and four goals."""
    rng = random.Random(seed)
    state_counts = {f"n{index:02}": rng.choice([2, 2, 3, 4]) for index in range(12)}
    names = list(state_counts)
    effects = {}
    for index, name in enumerate(names):
        parents = rng.sample(names[:index], min(index, 2))
        if rng.random() < 0.5:
            parents.append(f"prev.{name}")
        row_count = math.prod(state_counts[parent.removeprefix("prev.")] for parent in parents)
        rows = np.random.default_rng([seed, index]).dirichlet([1] * state_counts[name], row_count)
        states = [str(state) for state in range(state_counts[name])]
        table = [dict(zip(states, row, strict=True)) for row in rows.tolist()]
        effects[name] = {"states": states, "parents": parents, "table": table}
    observed = dict.fromkeys(rng.sample(names, 3), "1")
    goals = [{"node": name, "is": "1", "at": [rng.randint(1, PYAGRUM_HORIZON)]} for name in rng.sample(names, 4)]
    return {"horizon": PYAGRUM_HORIZON, "effects": effects, "observed": observed, "goals": goals}


@cache
def compute_pyagrum_goal_probabilities(seed):
    """Unroll `generate_dynamic_mission(seed)` in pyAgrum, and return the posterior of each goal."""
    import pyagrum  # Slow to import.

    mission = generate_dynamic_mission(seed)
    network = pyagrum.BayesNet()
    for step, (name, effect) in product(range(PYAGRUM_HORIZON + 1), mission["effects"].items()):
        variable = f"{name}_{step}"
        network.add(variable, len(effect["states"]))
        if step == 0:
            network.cpt(variable).fillWith([float(state == "0") for state in effect["states"]])
            continue
        parents = [
            f"{name}_{step - 1}" if parent.startswith("prev.") else f"{parent}_{step}" for parent in effect["parents"]
        ]
        for parent in parents:
            network.addArc(parent, variable)
        combinations = product(*(range(network.variable(parent).domainSize()) for parent in parents))
        for row, parent_states in zip(effect["table"], combinations, strict=True):
            network.cpt(variable)[dict(zip(parents, parent_states, strict=True))] = list(row.values())
    engine = pyagrum.LazyPropagation(network)
    engine.setEvidence({f"{name}_1": 1 for name in mission["observed"]})
    return [engine.posterior(f"{goal['node']}_{goal['at'][0]}")[1] for goal in mission["goals"]]


@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-7), ("sampled", 0.02)])
@pytest.mark.parametrize("seed", range(12))
def test_multi_state_network_matches_pyagrum(agent, seed, method, tolerance):
    mission = Mission.parse(generate_dynamic_mission(seed))
    plan = agent.evaluate(mission, [{}] * PYAGRUM_HORIZON, Settings(method=method, seconds=0.1))
    assert [goal.p for goal in plan.goals] == approx(compute_pyagrum_goal_probabilities(seed), abs=tolerance)


@pytest.mark.parametrize("method", ["exact", "sampled", "factored"])
def test_sixty_parents_need_no_full_table(agent, method):
    names = [f"part_{index}" for index in range(60)]
    mission = Mission.parse(
        {
            "events": {name: {"p": 0.98} for name in names},
            "effects": {
                "conjunction": {"rules": [{"if": dict.fromkeys(names, True), "p": 0.9}, {"p": 0.1}]},
                "disjunction": {"noisy_or": {"causes": dict.fromkeys(names, 0.01), "leak": 0.05}},
            },
            "goals": [{"node": "conjunction"}, {"node": "disjunction"}],
        }
    )
    plan = agent.evaluate(mission, [{}], Settings(method=method))
    expected = [0.1 + 0.8 * 0.98**60, 1 - 0.95 * (1 - 0.0098) ** 60]
    assert [goal.p for goal in plan.goals] == approx(expected, abs=0.003 if method == "sampled" else EXACT_TOLERANCE)


@pytest.mark.parametrize("seed", range(8))
def test_wide_diagrams_keep_their_distribution_when_decomposed(agent, seed):
    rng = random.Random(seed)
    probabilities = {f"e{index:02}": rng.uniform(0.5, 0.9) for index in range(14)}
    names = list(probabilities)
    rules = [{"if": {name: rng.random() < 0.8 for name in rng.sample(names, 4)}, "p": rng.random()} for _ in range(9)]
    rules.append({"if": {}, "p": 0.5})
    assignments = [dict(zip(names, states, strict=True)) for states in product([False, True], repeat=len(names))]
    table = [
        next(rule["p"] for rule in rules if rule["if"].items() <= assignment.items()) for assignment in assignments
    ]
    weights = [
        math.prod(p if assignment[name] else 1 - p for name, p in probabilities.items()) for assignment in assignments
    ]
    mission = {
        "events": {name: {"p": probability} for name, probability in probabilities.items()},
        "effects": {"by_rules": {"rules": rules}, "by_table": {"parents": names, "table": table}},
        "goals": [{"node": "by_rules"}, {"node": "by_table"}],
    }
    plan = agent.evaluate(Mission.parse(mission), [{}], Settings(method="factored"))
    assert [goal.p for goal in plan.goals] == approx([np.dot(weights, table)] * 2)


def test_long_markov_chain_reaches_its_stationary_distribution(agent):
    mission = parse_mission("""
        horizon: 5000
        effects: {up: {parents: [prev.up], table: [0.3, 0.9]}}
        goals: [{node: up}]
    """)
    assert agent.evaluate(mission, [{}] * 5000).value.mean == approx(0.75, abs=EXACT_TOLERANCE)


def test_mean_field_rounding_errors_do_not_grow_over_steps(agent):
    names = ["a", "b", "c"]
    effect = {"parents": [f"prev.{name}" for name in names], "table": [0.1 + 0.2 * row.bit_count() for row in range(8)]}
    mission = Mission.parse({"horizon": 200, "effects": dict.fromkeys(names, effect), "goals": [{"node": "a"}]})
    assert agent.evaluate(mission, [{}] * 200, Settings(method="factored")).value.mean == approx(0.1 / 0.4)


@pytest.fixture(scope="module")
def infeasible_plan(agent):
    mission = parse_mission("""
        horizon: 2
        budget: 1
        resources: {crews: 1}
        actions:
          dig: {cost: 1, max_times: 1, uses: {crews: 1}}
          fill: {at: 2, after: [dig], uses: {crews: 1}}
        effects: {hole: {parents: [dig], table: [0, 0.5]}}
        goals: [{node: hole}]
        constraints: [{node: hole, max: 0.4}]
    """)
    return agent.evaluate(mission, [{"dig": "true", "fill": "true"}, {"dig": "true"}])


def test_infeasible_plan_has_a_value(infeasible_plan):
    assert infeasible_plan.value.mean == 0.5


def test_infeasible_plan_lists_its_violations(infeasible_plan):
    assert infeasible_plan.violated == [
        "budget",
        "resources.crews",
        "actions.dig.max_times",
        "actions.fill.at",
        "actions.fill.after",
        "constraints[0]",
    ]
