"""One suite for every implementation of `SearchAlgorithm`, and the portfolio's choice between them."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Genetics, Settings
from stratagem.agent.runtime.cancellation import CancellationToken
from stratagem.agent.search.algorithm import prepare_initial_plans
from stratagem.agent.search.exhaustive import ExhaustiveSearch
from stratagem.agent.search.genetic import GeneticSearch
from stratagem.agent.search.hybrid_search import BranchAndBoundSearch, HybridSearch
from stratagem.agent.search.local_search import LocalSearch
from stratagem.agent.search.portfolio import HEURISTIC_ALGORITHMS, select_algorithm
from stratagem.agent.search.scoring.fidelity import choose_screening_fidelity
from tests.support.search_problems import build_problem

# A knapsack whose optimum is items 1, 2 and 5. The greedy order by value for cost would take item 0.
ITEM_COSTS = [5, 4, 4, 3, 6, 2, 7, 3]
ITEM_VALUES = [0.78, 0.6, 0.6, 0.25, 0.7, 0.2, 0.9, 0.3]
KNAPSACK = {
    "budget": 10,
    "actions": {f"buy_{item}": {"cost": cost} for item, cost in enumerate(ITEM_COSTS)},
    "effects": {
        f"got_{item}": {"parents": [f"buy_{item}"], "table": [0, value]} for item, value in enumerate(ITEM_VALUES)
    },
    "objective": "sum",
    "goals": [{"node": f"got_{item}"} for item in range(len(ITEM_COSTS))],
}
OPTIMAL_VALUE = 1.4
OPTIMAL_PLAN_MATRIX = np.array([[0] * 8, [0, 1, 1, 0, 0, 1, 0, 0]], np.int16)

parametrize_algorithms = pytest.mark.parametrize("name", ["exhaustive", *HEURISTIC_ALGORITHMS])


def create_algorithm(name, problem, start_plans=()):
    if name == "exhaustive":
        return ExhaustiveSearch(problem, choose_screening_fidelity(problem, "exact"))
    return HEURISTIC_ALGORITHMS[name](problem, prepare_initial_plans(problem, start_plans))


def build_knapsack_problem(max_evaluations, **settings):
    return build_problem(KNAPSACK, settings=Settings(evaluations=max_evaluations, **settings))


def run_algorithm(name, problem, start_plans=()):
    algorithm = create_algorithm(name, problem, start_plans)
    list(algorithm.run())
    return algorithm


@parametrize_algorithms
def test_incumbent_is_optimal_with_ample_budget(name):
    problem = build_knapsack_problem(5000)
    algorithm = run_algorithm(name, problem)
    assert (problem.space.decode_plan(algorithm.incumbent) == OPTIMAL_PLAN_MATRIX).all()
    assert algorithm.session.archive.select_best().scores.score == approx([OPTIMAL_VALUE])


@parametrize_algorithms
def test_incumbent_is_feasible_at_every_yield(name):
    problem = build_knapsack_problem(1000)
    algorithm = create_algorithm(name, problem)
    incumbents = np.array([algorithm.incumbent for _ in algorithm.run()])
    assert (problem.space.decode_plans(incumbents).costs <= KNAPSACK["budget"]).all()


@parametrize_algorithms
def test_archive_holds_only_feasible_plans(name):
    problem = build_knapsack_problem(1000)
    plans = run_algorithm(name, problem).session.archive.entries.plans
    assert (problem.space.decode_plans(plans).costs <= KNAPSACK["budget"]).all()


@parametrize_algorithms
def test_evaluation_limit_ends_the_search_without_a_proof(name):
    problem = build_knapsack_problem(20)
    algorithm = run_algorithm(name, problem)
    assert 0 < problem.budget.evaluation_count <= 20
    assert not algorithm.is_complete


@parametrize_algorithms
def test_same_seed_scores_the_same_plans(name):
    first, second = (run_algorithm(name, build_knapsack_problem(300)).session.archive.entries for _ in range(2))
    assert np.array_equal(first.plans, second.plans)


@parametrize_algorithms
def test_stop_request_ends_the_search_with_an_incumbent(name):
    token = CancellationToken()
    problem = replace(build_problem(KNAPSACK), budget=Settings(seconds=3600).start_budget(token))
    algorithm = create_algorithm(name, problem)
    token.request_stop()
    assert len(list(algorithm.run())) < 10
    assert not algorithm.session.archive.is_empty


@parametrize_algorithms
def test_only_exact_algorithms_prove_optimality(name):
    algorithm = run_algorithm(name, build_knapsack_problem(20_000))
    assert algorithm.is_complete == (name in ("exhaustive", "auto", "branch-and-bound"))


@pytest.mark.parametrize("name", HEURISTIC_ALGORITHMS)
def test_heuristic_keeps_an_optimal_start_plan(name):
    problem = build_knapsack_problem(5)
    algorithm = run_algorithm(name, problem, [OPTIMAL_PLAN_MATRIX])
    assert (problem.space.decode_plan(algorithm.incumbent) == OPTIMAL_PLAN_MATRIX).all()


@pytest.mark.parametrize(
    ("max_evaluations", "settings", "expected_type"),
    [
        (5000, {}, ExhaustiveSearch),
        (10, {"search": "exhaustive"}, ExhaustiveSearch),
        (10, {}, HybridSearch),
        (10, {"genetics": Genetics()}, GeneticSearch),
        (5000, {"search": "genetic"}, GeneticSearch),
        (5000, {"search": "local"}, LocalSearch),
        (5000, {"search": "branch-and-bound"}, BranchAndBoundSearch),
    ],
)
def test_portfolio_selects_by_settings_and_budget(max_evaluations, settings, expected_type):
    assert type(select_algorithm(build_knapsack_problem(max_evaluations, **settings))) is expected_type
