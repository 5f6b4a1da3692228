"""The solvers reach the optimum of decision problems that are given as arrays, and their bounds always contain it."""

import numpy as np
import pytest
from pytest import approx

from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.nominal_plan import compute_nominal_plan
from stratagem.agent.tabular.solvers.partition import find_partition
from stratagem.agent.tabular.solvers.query import Query
from stratagem.agent.tabular.solvers.solver import TabularSolver
from stratagem.agent.tabular.solvers.value_bounds import INITIAL_CAPACITY
from tests.support.dense_pomdps import (
    build_problem,
    create_dense_stage,
    create_tiger_stage,
    sample_stage,
    solve_by_expectimax,
    solve_by_policy_enumeration,
    to_sparse_belief,
)

TIGER = build_problem([create_tiger_stage()], 0.95, is_ongoing=True)
TIGER_VALUE = 19.371368


def evaluate_actions(solver, probabilities, microseconds=1e6, step=0, offsets=None):
    if offsets is None:
        offsets = np.zeros(solver.problem.action_count)
    query = Query(step, to_sparse_belief(probabilities), np.asarray(offsets, float))
    return solver.evaluate_actions(query, ComputeBudget(max_evaluations=microseconds), np.random.default_rng(0))


def solve_problem(problem, probabilities, microseconds=1e6, **query_fields):
    return evaluate_actions(TabularSolver.create_initial(problem), probabilities, microseconds, **query_fields)[1]


def sample_finite_problem(seed):
    """Return the stages, the discount and an initial belief within one visible state."""
    rng = np.random.default_rng(seed)
    visible_count = int(rng.integers(1, 3))
    hidden_count = int(rng.integers(1, 4))
    stages = [sample_stage(rng, visible_count, hidden_count, 3) for _ in range(5 - visible_count)]
    belief = np.zeros(visible_count * hidden_count)
    belief[:hidden_count] = rng.dirichlet(np.ones(hidden_count))
    return stages, rng.choice([0.7, 1.0]), belief


@pytest.mark.parametrize("seed", range(100))
def test_finite_horizon_optimum_matches_expectimax(seed):
    stages, discount, belief = sample_finite_problem(seed)
    expected = solve_by_expectimax(stages, discount, belief)
    values = solve_problem(build_problem(stages, discount), belief)
    assert values.is_exact
    assert values.best_lower == approx(expected.max(), abs=1e-8)
    assert expected[values.select_action()] == approx(expected.max(), abs=1e-8)


@pytest.mark.parametrize("seed", range(40))
def test_bounds_contain_the_optimum_with_any_budget_and_least_memory(seed):
    stages, discount, belief = sample_finite_problem(seed)
    expected = solve_by_expectimax(stages, discount, belief)
    is_legal = np.isfinite(expected)
    solver = TabularSolver.create_initial(build_problem(stages, discount), max_bytes=0)
    for microseconds in (1, 300, 1000):
        solver, values = evaluate_actions(solver, belief, microseconds)
        assert (values.lower[is_legal] <= expected[is_legal] + 1e-9).all()
        assert (values.upper[is_legal] >= expected[is_legal] - 1e-9).all()


@pytest.mark.parametrize("seed", range(40))
def test_ongoing_mdp_optimum_matches_policy_enumeration(seed):
    rng = np.random.default_rng(seed)
    stage = sample_stage(rng, 4, 1, 3)
    discount = rng.choice([0.5, 0.99, 0.99999])
    solver = TabularSolver.create_initial(build_problem([stage], discount, is_ongoing=True))
    for belief, expected in zip(np.eye(4), solve_by_policy_enumeration(stage, discount), strict=True):
        _, values = evaluate_actions(solver, belief, step=1000)
        assert values.is_exact
        assert values.best_lower == approx(expected, rel=1e-8)


@pytest.mark.parametrize("seed", range(30))
def test_ongoing_pomdp_after_a_distinct_first_stage_matches_deep_expectimax(seed):
    rng = np.random.default_rng(seed)
    first_stage = sample_stage(rng, 1, 3, 2)
    stage = sample_stage(rng, 1, 3, 2)
    belief = rng.dirichlet(np.ones(3))
    discount = 0.1
    truncation_error = np.abs(stage.rewards).max() * discount**5 / (1 - discount)
    expected = solve_by_expectimax([first_stage, stage, stage, stage, stage], discount, belief).max()
    values = solve_problem(build_problem([first_stage, stage], discount, is_ongoing=True), belief, 10_000)
    assert values.best_lower == approx(expected, abs=truncation_error)
    assert values.gap < truncation_error


@pytest.mark.parametrize("max_work", [1, 2e9])
def test_policy_iteration_on_a_long_cycle_bounds_its_error(max_work):
    state_count = 450
    transition = np.roll(np.eye(state_count), 1, axis=1)[:, None]
    rewards = np.eye(state_count)[:, :1]
    stage = create_dense_stage(transition, np.ones((1, state_count, 1)), rewards)
    solver = TabularSolver.create_initial(build_problem([stage], 0.99, is_ongoing=True), max_work)
    _, values = evaluate_actions(solver, np.eye(state_count)[0])
    assert values.lower[0] - 1e-12 <= 1 / (1 - 0.99**state_count) <= values.upper[0] + 1e-12
    assert values.is_exact == (max_work > 1)


def test_tiger_is_solved_exactly():
    values = solve_problem(TIGER, [0.5, 0.5])
    assert values.is_exact
    assert values.best_lower == approx(TIGER_VALUE, abs=1e-6)


def test_offsets_apply_to_the_first_step_only():
    values = solve_problem(TIGER, [0.5, 0.5], 60_000, offsets=[-np.inf, -1, 0])
    assert values.select_action() == 2
    assert values.lower[2] == approx(-45 + 0.95 * TIGER_VALUE, abs=0.01)


def test_tie_goes_to_the_first_action():
    stage = create_tiger_stage()._replace(rewards=np.array([[0.3, 0.1 + 0.2, 0.3]] * 2))
    assert solve_problem(build_problem([stage] * 3, 1.0), [0.5, 0.5]).select_action() == 0


def test_query_leaves_the_solver_unchanged():
    solver, _ = evaluate_actions(TabularSolver.create_initial(TIGER), [0.5, 0.5], 2000)
    _, first_values = evaluate_actions(solver, [0.5, 0.5], 5000)
    _, second_values = evaluate_actions(solver, [0.5, 0.5], 5000)
    assert (first_values.best_lower, first_values.gap) == (second_values.best_lower, second_values.gap)


def test_returned_solver_keeps_its_bounds():
    solver, values = evaluate_actions(TabularSolver.create_initial(TIGER), [0.5, 0.5], 10_000)
    assert evaluate_actions(solver, [0.5, 0.5], 1)[1].best_lower == approx(values.best_lower)


def test_memory_stays_within_its_limit():
    rng = np.random.default_rng(1)
    stage = sample_stage(rng, 1, 8, 3)._replace(is_legal=np.ones((8, 3), bool))
    solver = TabularSolver.create_initial(build_problem([stage], 0.95, is_ongoing=True), max_bytes=0)
    solver, _ = evaluate_actions(solver, np.full(8, 1 / 8), 20_000)
    (bounds,) = solver.point_based.layers
    assert bounds.vectors.capacity == bounds.sawtooth.capacity == INITIAL_CAPACITY


def test_partition_separates_the_visible_states():
    stage = sample_stage(np.random.default_rng(0), 3, 4, 2)
    partition = find_partition(build_problem([stage], 0.9), to_sparse_belief(np.full(12, 1 / 12)), 0)
    assert partition.blocks.block_by_state.tolist() == [0] * 4 + [1] * 4 + [2] * 4


def test_uncertain_belief_about_a_deterministic_hidden_state_is_not_treated_as_observed():
    transition = np.stack([np.eye(2)] * 2, axis=1)
    stage = create_dense_stage(transition, np.ones((2, 2, 1)), np.eye(2))
    solver, certain_values = evaluate_actions(TabularSolver.create_initial(build_problem([stage] * 4, 1.0)), [1, 0])
    _, uncertain_values = evaluate_actions(solver, [0.6, 0.4])
    assert (certain_values.best_lower, uncertain_values.best_lower) == approx((4, 4 * 0.6))


def test_nominal_plan_follows_the_optimal_path_of_a_deterministic_problem():
    transition = np.stack([np.eye(3), np.roll(np.eye(3), 1, axis=1)], axis=1)
    stage = create_dense_stage(transition, np.stack([np.eye(3)] * 2), [[0, 0], [0, 0], [1, 0]])
    solver = TabularSolver.create_initial(build_problem([stage], 0.9, is_ongoing=True))
    assert compute_nominal_plan(solver, to_sparse_belief([1, 0, 0]), 0, 0, 5).tolist() == [0, 1, 1, 0, 0]
