"""The relaxation, the proofs of optimality and the reported optimality gap."""

import math
import random

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput, Mission, Settings, parse_mission
from stratagem.agent.search.relaxation import build_relaxation
from stratagem.agent.search.scoring.fidelity import choose_screening_fidelity
from tests.support.random_missions import generate_mission
from tests.support.search_problems import build_problem


def generate_knapsack(seed, item_count, cost_budget):
    """Return the pairs (cost, value) of the items, and a mission whose optimum is that of their knapsack problem."""
    rng = random.Random(seed)
    items = [(rng.randint(1, 9), round(rng.uniform(0.1, 0.9), 3)) for _ in range(item_count)]
    document = {
        "budget": cost_budget,
        "actions": {f"buy_{index}": {"cost": cost} for index, (cost, _) in enumerate(items)},
        "events": {"boom": {"p": 0.5}},
        "effects": {
            f"got_{index}": {"parents": [f"buy_{index}", "boom"], "table": [0, 0, 0, value]}
            for index, (_, value) in enumerate(items)
        },
        "goals": [{"node": f"got_{index}", "weight": 2} for index in range(item_count)],
        "objective": "sum",
    }
    return items, Mission.parse(document)


def solve_knapsack(items, cost_budget):
    """Return the optimal value, by dynamic programming."""
    best_values = [0.0] * (cost_budget + 1)
    for cost, value in items:
        for capacity in range(cost_budget, cost - 1, -1):
            best_values[capacity] = max(best_values[capacity], best_values[capacity - cost] + value)
    return best_values[-1]


@pytest.mark.parametrize("seed", range(40))
def test_bound_of_a_prefix_holds_for_every_completion(seed):
    document = generate_mission(seed)
    document.pop("observed", None)
    problem = build_problem(document, seed)
    relaxation = build_relaxation(problem) if problem.space.gene_count else None
    plans = next(problem.space.iterate_feasible_plans(500))
    if relaxation is None or not len(plans):
        return
    scorer = problem.create_scorer(choose_screening_fidelity(problem, "exact"))
    scores = scorer.score_plans(problem.space.decode_plans(plans))
    for depth in range(problem.space.gene_count):
        prefixes = np.zeros_like(plans)
        prefixes[:, :depth] = plans[:, :depth]
        bounds = relaxation.compute_bounds(prefixes, depth, scorer.evaluator.parameter_samples)
        assert (bounds.max_score >= scores.score - 1e-9).all()
        assert (bounds.min_violation <= scores.violation + 1e-9).all()


def test_optimum_of_a_trillion_plans_is_proved(agent):
    rng = random.Random(0)
    tables = [[round(rng.uniform(0.9, 1), 3) for _ in range(4)] for _ in range(40)]
    document = {
        "actions": {f"flip_{index}": {} for index in range(40)},
        "events": {f"gust_{index}": {"p": 0.3} for index in range(40)},
        "effects": {
            f"ok_{index}": {"parents": [f"flip_{index}", f"gust_{index}"], "table": tables[index]}
            for index in range(40)
        },
        "goals": [{"node": f"ok_{index}"} for index in range(40)],
    }
    plan = agent.plan(parse_mission(document), Settings(evaluations=500_000))
    probabilities = np.reshape(tables, (40, 2, 2)) @ [0.7, 0.3]  # [goal, action's state]
    assert plan.optimal
    assert plan.gap == 0
    assert plan.value.mean == approx(math.prod(probabilities.max(axis=1)))


def test_unproved_plan_reports_its_gap_to_the_relaxation(agent):
    items, mission = generate_knapsack(seed=1, item_count=40, cost_budget=90)
    plan = agent.plan(mission, Settings(evaluations=60_000))
    assert plan.value.mean == approx(solve_knapsack(items, 90), rel=0.005)
    assert not plan.optimal
    assert plan.bound == approx(sum(value for _, value in items))
    assert plan.gap == approx(plan.bound - plan.value.mean)


def test_branch_and_bound_is_rejected_without_exact_inference(agent):
    _, mission = generate_knapsack(seed=1, item_count=4, cost_budget=9)
    with pytest.raises(InvalidInput, match=r"search: branch-and-bound has no upper bound.*use auto"):
        agent.plan(mission, Settings(search="branch-and-bound", method="sampled"))
