"""The point-based search finds good policies, and the value that it states is that of the policy that it returns."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from pytest import approx

from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.offline_search import OfflineSearch
from stratagem.agent.tabular.solvers.packed_vectors import PackedVectors
from stratagem.agent.tabular.solvers.partition import find_partition
from stratagem.agent.tabular.solvers.query import Query, Root
from stratagem.agent.tabular.solvers.search_state import compute_survival_probabilities
from stratagem.agent.tabular.solvers.solver import TabularSolver
from tests.support.dense_pomdps import (
    DenseStage,
    build_problem,
    create_tiger_stage,
    sample_stage,
    solve_by_expectimax,
    to_sparse_belief,
)

DISCOUNT = 0.9


def create_query(problem, weights, step=0):
    return Query(step, to_sparse_belief(weights / weights.sum()), np.zeros(problem.action_count))


def prepare_solver(problem):
    return TabularSolver.create_initial(problem).prepare_for_belief(
        create_query(problem, np.ones(problem.state_count)).belief, 0
    )


def search_offline(solver, weights_by_root, microseconds, max_element_count=10**6, thread_count=1):
    roots = [
        Root(weights.sum(), create_query(solver.problem, weights).exclude_illegal_actions(solver.problem))
        for weights in weights_by_root
    ]
    search = OfflineSearch(solver, roots, max_element_count, thread_count, np.random.default_rng(0), lambda *_: None)
    return search.compute_policy(ComputeBudget(max_evaluations=microseconds))


def sample_hidden_stage(rng, state_count, action_count):
    """Return a stage in which every action is legal, and every state may follow."""
    joint = rng.dirichlet(np.full(2 * state_count, 0.3), (state_count, action_count))
    rewards = rng.normal(size=(state_count, action_count))
    return DenseStage(joint.reshape(state_count, action_count, state_count, 2), rewards, np.ones(rewards.shape, bool))


def enumerate_policy_value(solver, stages, weights, step=0):
    """Return the value of the actions that `solver` selects without a search, over all observation sequences."""
    if step == len(stages) or not weights.any():
        return 0.0
    query = create_query(solver.problem, weights, step)
    _, values = solver.evaluate_actions(query, ComputeBudget(max_evaluations=1), np.random.default_rng(0))
    action = values.select_action()
    successors = np.einsum("s,sno->on", weights, stages[step].joint[:, action])
    future = sum(enumerate_policy_value(solver, stages, next_weights, step + 1) for next_weights in successors)
    return weights @ stages[step].rewards[:, action] + DISCOUNT * future


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("max_element_count", [0, 10**6])
def test_estimate_is_the_value_of_the_packed_policy(seed, max_element_count):
    rng = np.random.default_rng(seed)
    stages = [sample_hidden_stage(rng, 4, 3)] * 5
    solver = prepare_solver(build_problem(stages, DISCOUNT))
    weights_by_root = rng.dirichlet(np.ones(8)).reshape(2, 4)
    result = search_offline(solver, weights_by_root, 40_000, max_element_count)
    saved_solver = solver.replace_vectors(result.vectors)
    expected = sum(enumerate_policy_value(saved_solver, stages, weights) for weights in weights_by_root)
    assert result.estimate.mean == approx(expected, abs=4 * result.estimate.stderr + 1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_estimate_obeys_legality_that_depends_on_hidden_state(seed):
    rng = np.random.default_rng(seed)
    is_legal = (rng.random((3, 3)) < 0.8) | [True, False, False]
    stages = [sample_stage(rng, 1, 3, 3)._replace(is_legal=is_legal)] * 4
    solver = prepare_solver(build_problem(stages, DISCOUNT))
    if solver.point_based:
        weights = np.full(3, 1 / 3)
        result = search_offline(solver, [weights], 20_000)
        expected = enumerate_policy_value(solver.replace_vectors(result.vectors), stages, weights)
        assert result.estimate.mean == approx(expected, abs=4 * result.estimate.stderr + 1e-3)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_search_with_many_actions_reaches_the_optimum(thread_count):
    stages = [sample_hidden_stage(np.random.default_rng(0), 4, 12)] * 3
    weights = np.full(4, 1 / 4)
    result = search_offline(prepare_solver(build_problem(stages, DISCOUNT)), [weights], 100_000, 10**6, thread_count)
    expected = solve_by_expectimax(stages, DISCOUNT, weights).max()
    assert (result.estimate.mean, result.upper_bound) == approx((expected, expected), abs=1e-5)


def test_search_on_several_threads_is_repeatable():
    stage = sample_hidden_stage(np.random.default_rng(0), 12, 8)
    solver = prepare_solver(build_problem([stage], DISCOUNT, is_ongoing=True))
    results = [search_offline(solver, [np.full(12, 1 / 12)], 30_000, thread_count=2) for _ in range(2)]
    assert results[0].estimate == results[1].estimate


def test_packed_vectors_are_rounded_down():
    solution = prepare_solver(build_problem([create_tiger_stage()], 0.95, is_ongoing=True)).point_based
    (layer,) = solution.layers
    (table,) = PackedVectors.from_solution(solution, 10**6).build_tables(solution.partition.blocks.block_by_state)
    errors = (layer.vectors.values - table.values[:, : layer.vectors.capacity])[:, : table.counts[0]]
    assert 0 <= errors.min() <= errors.max() < 1e-3


def test_packed_vectors_obey_their_size_limit():
    solver = prepare_solver(build_problem([sample_hidden_stage(np.random.default_rng(0), 4, 8)] * 5, DISCOUNT))
    assert len(PackedVectors.from_solution(solver.point_based, 41).values) == 40


def test_trial_lengths_do_not_depend_on_how_the_discount_is_written():
    stage = create_tiger_stage()
    scaled_stages = [stage._replace(rewards=stage.rewards * DISCOUNT**step) for step in range(10)]
    expected = compute_survival_probabilities(build_problem([stage] * 10, DISCOUNT), 2)
    assert compute_survival_probabilities(build_problem(scaled_stages, 1.0), 2) == approx(expected)


def test_query_too_short_to_copy_the_bounds_shares_them():
    solver = prepare_solver(build_problem([create_tiger_stage()], 0.95, is_ongoing=True))
    large_layer = solver.point_based.layers[0]
    large_layer = large_layer._replace(vectors=large_layer.vectors.copy_table(4096))
    solver = replace(solver, point_based=replace(solver.point_based, layers=[large_layer]))
    budget = ComputeBudget(max_evaluations=100)
    next_solver, _ = solver.evaluate_actions(create_query(solver.problem, np.ones(2)), budget, np.random.default_rng(0))
    assert next_solver.point_based.layers[0] is large_layer


def merge_confusable_states(joint, blocks, source_states):
    """Merge the blocks of any two states that can follow `source_states` after the same action and observation."""
    for is_possible in joint[sorted(source_states)].sum(axis=0).transpose(0, 2, 1).reshape(-1, len(joint)) > 0:
        successors = set(np.flatnonzero(is_possible).tolist())
        merged = [block for block in blocks if block & successors]
        blocks = (blocks - set(merged)) | ({frozenset().union(*merged)} if merged else set())
    return blocks


@pytest.mark.parametrize("seed", range(60))
def test_partition_is_the_finest_closed_one(seed):
    rng = np.random.default_rng(seed)
    joint = np.zeros((12, 2, 12, 8))
    for state, action, _ in np.ndindex(12, 2, 2):
        joint[state, action, rng.integers(12), rng.integers(8)] += 0.5
    blocks = merge_confusable_states(joint, {frozenset([state]) for state in range(12)}, {0, 1})
    for _ in range(12):
        for block in blocks:
            blocks = merge_confusable_states(joint, blocks, block)
    problem = build_problem([DenseStage(joint, np.zeros((12, 2)), np.ones((12, 2), bool))], DISCOUNT)
    labels = find_partition(problem, to_sparse_belief([0.5, 0.5]), 0).blocks.block_by_state
    for pair in combinations(range(12), 2):
        assert (labels[pair[0]] == labels[pair[1]]) == any(block >= set(pair) for block in blocks)
