"""Trials of heuristic search value iteration (HSVI; Smith and Simmons, 2004), which make the two bounds converge.

A trial follows the action with the highest upper bound, and the observation that contributes most to the gap between
the bounds. It then backs up both bounds in reverse order.
"""

import numpy as np

from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.backup import EvaluationMode, compute_vector
from stratagem.agent.tabular.solvers.belief_batches import BeliefBatch, VectorBatch, insert_vectors
from stratagem.agent.tabular.solvers.problem import SparseBelief
from stratagem.agent.tabular.solvers.query import ActionValues
from stratagem.agent.tabular.solvers.sawtooth import update_upper_bound
from stratagem.agent.tabular.solvers.search_state import MAX_TRIAL_DEPTH, Node, SearchState, record_work

_DESCENT_FRACTION = 0.35  # Of the budget. A trial that has used this much starts its backups.
_TARGET_GAP_FRACTION = 0.2  # A trial ends where the discounted gap is below this fraction of the root's.
_MIN_CORNER_PROBABILITY = 0.9  # If a state of a belief is more likely, its corner is backed up too.


def run_heuristic_trial(state: SearchState, root_step: int, root_values: ActionValues, budget: ComputeBudget) -> None:
    """Run one trial, or as much of it as `budget` allows. The root must be the last node that was expanded."""
    path = _select_path(state, root_step, root_values, budget)
    while path and budget.progress < 1:
        node = path.pop()
        _back_up_nearest_corner(state, node, budget)
        if budget.progress >= 1:
            return
        _back_up_upper_bound(state, node, budget)
        _back_up_lower_bound(state, node, budget)


def _select_path(state: SearchState, root_step: int, root_values: ActionValues, budget: ComputeBudget) -> list[Node]:
    """Return the nodes of a trial, without the root."""
    problem = state.problem
    expansion = state.expansion
    end_step = root_step + 1 + MAX_TRIAL_DEPTH
    if not problem.is_ongoing:
        end_step = min(end_step, len(problem.stages))
    action = int((root_values.upper + root_values.offsets).argmax())
    target_gap = _TARGET_GAP_FRACTION * root_values.gap
    path = []
    for step in range(root_step + 1, end_step):
        target_gap /= problem.discount
        branches = expansion.get_branches(action)
        excess_gaps = expansion.branch_gaps[branches] - target_gap * expansion.branch_probabilities[branches]
        branch = int(excess_gaps.argmax())
        if excess_gaps.item(branch) <= 0 or budget.progress >= _DESCENT_FRACTION:
            break
        belief = expansion.extract_belief(branches.start + branch)
        outcomes = state.partition.get_block_outcomes(problem.get_stage(step).transitions, belief.states.item(0))
        path.append(Node(step, belief, outcomes))
        _back_up_upper_bound(state, path[-1], budget)
        action = int(expansion.upper.argmax())
    return path


def _back_up_nearest_corner(state: SearchState, node: Node, budget: ComputeBudget) -> None:
    """Back up the corner near `node`, if any, since the sawtooth bound is weak between a point and a corner."""
    belief = node.belief
    index = int(belief.probabilities.argmax())
    if len(belief.states) > 1 and belief.probabilities.item(index) > _MIN_CORNER_PROBABILITY:
        corner = node._replace(belief=SparseBelief(belief.states[index : index + 1], np.ones(1)))
        _back_up_upper_bound(state, corner, budget)


def _back_up_upper_bound(state: SearchState, node: Node, budget: ComputeBudget) -> None:
    """Expand `node`, and update its upper bound."""
    state.expand_node(node, EvaluationMode.BOTH_BOUNDS, budget)
    expansion = state.expansion
    update_upper_bound(
        state.reserve_columns(node.step).sawtooth,
        state.partition.blocks,
        node.belief,
        expansion.upper.item(expansion.upper.argmax()),
        expansion.column_values,
        state.create_timestamp(),
    )
    record_work(budget, 0)


def _back_up_lower_bound(state: SearchState, node: Node, budget: ComputeBudget) -> None:
    """Update the lower bound of `node`, which must be the last node that was expanded."""
    expansion = state.expansion
    blocks = state.partition.blocks
    belief = node.belief
    block = blocks.block_by_state.item(belief.states.item(0))
    action = int(expansion.lower.argmax())
    results = VectorBatch(np.empty((1, state.partition.max_block_size)), np.array([action]))
    next_values = state.get_bounds(node.step + 1).vectors.values
    work = compute_vector(state.get_stage_arrays(node.step), block, action, next_values, expansion, results.values[0])
    batch = BeliefBatch(np.array([0, len(belief.states)]), *belief)
    vectors = state.get_writable_bounds(node.step).vectors
    work += insert_vectors(vectors, blocks, batch, results, expansion, state.create_timestamp())
    record_work(budget, work, call_count=2)
