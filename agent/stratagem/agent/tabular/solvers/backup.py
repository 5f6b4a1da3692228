"""The kernels of a point-based Bellman backup at one belief.

`evaluate_actions` expands the belief by each candidate action and every observation, and bounds each action's value
from the bounds of the next layer. `compute_vector` then builds the alpha vector of the best action.
"""

from enum import IntEnum

import numpy as np

from stratagem.agent.runtime.arrays import Floats, Ints
from stratagem.agent.runtime.jit import inline_subroutine, kernel, subroutine
from stratagem.agent.tabular.solvers.alpha_vectors import AlphaVectors, find_best_vector
from stratagem.agent.tabular.solvers.expansion import ENTRY_WORK, OUTCOME_WORK, Expansion, StageArrays, expand_action
from stratagem.agent.tabular.solvers.problem import SparseBelief
from stratagem.agent.tabular.solvers.sawtooth import compute_sawtooth_offset, interpolate_corners
from stratagem.agent.tabular.solvers.value_bounds import ValueBounds

_SCAN_LENGTH = 8  # The search for the best column takes as long as this many states.
_SAWTOOTH_WORK = 2  # For one state of one point.
_MIN_WEIGHT_FRACTION = 0.3  # Of a branch's mean weight, for a state to count in `EvaluationMode.APPROXIMATE`.
_MIN_TRUNCATED_WORK = 500  # A search for the best vector that is cheaper than this reads all states.


class EvaluationMode(IntEnum):
    """What `evaluate_actions` computes."""

    APPROXIMATE = 0  # As `LOWER_BOUND`, but unlikely states do not count in the choice of a branch's vector.
    LOWER_BOUND = 1  # The best lower bound. Upper bounds come from the corners alone.
    BOTH_BOUNDS = 2  # The best lower bound, and the best upper bound with its `branch_gaps`.
    ALL_ACTIONS = 3  # Both bounds of every candidate.


@kernel
def evaluate_actions(
    stage: StageArrays,
    belief: SparseBelief,
    outcomes: Ints,
    next_bounds: ValueBounds,
    expansion: Expansion,
    mode: int,
    timestamp: int,
) -> int:
    """Fill `expansion` for the actions of its `is_candidate`, and return the work in multiply-add operations.

    Args:
        stage: The belief's stage.
        belief: The belief to expand.
        outcomes: A sorted superset of its possible outcomes.
        next_bounds: The bounds of the next layer.
        expansion: Receives the result.
        mode: The value of an `EvaluationMode`. numba converts an enumeration argument slowly.
        timestamp: The current time, to mark the vectors and points that are used. With 0, the bounds do not change.
    """
    work = _expand_candidates(stage, belief, outcomes, next_bounds.sawtooth.corners, expansion)
    best_lower = -np.inf
    best_upper = -np.inf
    while True:
        action = find_maximum(expansion.priorities)
        if expansion.priorities[action] == -np.inf:
            return work
        if mode != EvaluationMode.ALL_ACTIONS and expansion.upper[action] < best_lower:
            return work
        expansion.priorities[action] = -np.inf
        min_weight_fraction = _MIN_WEIGHT_FRACTION if mode == EvaluationMode.APPROXIMATE else 0.0
        expansion.lower[action] = _average_reward(stage.rewards, belief, action)
        work += len(expansion.priorities) * ENTRY_WORK
        work += _add_lower_bounds(stage, action, next_bounds.vectors, expansion, min_weight_fraction, timestamp)
        may_be_best = mode == EvaluationMode.BOTH_BOUNDS and expansion.upper[action] >= best_upper
        if may_be_best or mode == EvaluationMode.ALL_ACTIONS:
            work += _refine_upper_bound(stage, action, next_bounds, expansion, timestamp)
        best_lower = max(best_lower, expansion.lower[action])
        best_upper = max(best_upper, expansion.upper[action])


@inline_subroutine
def _expand_candidates(
    stage: StageArrays, belief: SparseBelief, outcomes: Ints, corners: Floats, expansion: Expansion
) -> int:
    """Expand each candidate, and set its upper bound and its priority from the `corners`. Return the work."""
    work = 0
    for action in range(len(expansion.upper)):
        upper = -np.inf
        if expansion.is_candidate[action]:
            work += expand_action(stage.table, belief, outcomes, action, expansion)
            first = expansion.first_branches[action]
            end = expansion.branch_offsets[expansion.end_branches[action]]
            future = interpolate_corners(corners, expansion.next_states[first:end], expansion.weights[first:end])
            upper = _average_reward(stage.rewards, belief, action) + stage.discount * future
        expansion.upper[action] = upper
        expansion.priorities[action] = upper
        expansion.lower[action] = -np.inf
    return work


@subroutine
def _average_reward(rewards: Floats, belief: SparseBelief, action: int) -> float:
    """Return the expected reward of `action` in `belief`."""
    reward = 0.0
    for index in range(len(belief.states)):
        reward += belief.probabilities[index] * rewards[belief.states[index], action]
    return reward


@subroutine
def find_maximum(values: Floats) -> int:
    """Return the index of the first greatest of `values`."""
    best_index = 0
    for index in range(len(values)):
        if values[index] > values[best_index]:
            best_index = index
    return best_index


@inline_subroutine
def _add_lower_bounds(
    stage: StageArrays,
    action: int,
    vectors: AlphaVectors,
    expansion: Expansion,
    min_weight_fraction: float,
    timestamp: int,
) -> int:
    """Select the vector of each branch of `action`, and add their values to its lower bound. Return the work.

    A state counts in the selection if it has more than `min_weight_fraction` of its branch's mean weight. The value
    of the selected vector is exact in any case. `branch_gaps` receives its negative.
    """
    work = 0
    for branch in range(expansion.first_branches[action], expansion.end_branches[action]):
        expansion.best_vectors[branch] = 0
        expansion.branch_gaps[branch] = 0.0
        if expansion.branch_probabilities[branch] == 0:
            continue
        states = expansion.next_states[expansion.branch_offsets[branch] : expansion.branch_offsets[branch + 1]]
        weights = expansion.weights[expansion.branch_offsets[branch] : expansion.branch_offsets[branch + 1]]
        block = stage.blocks.block_by_state[states[0]]
        count = vectors.counts[block]
        min_weight = 0.0
        if len(states) * count >= _MIN_TRUNCATED_WORK:
            min_weight = min_weight_fraction * expansion.branch_probabilities[branch] / len(states)
        size = 0
        for index in range(len(states)):
            expansion.selected_states[size] = states[index]
            expansion.state_values[size] = weights[index]
            size += weights[index] > min_weight
        vector = find_best_vector(
            vectors.values, count, expansion.selected_states[:size], expansion.state_values, expansion.column_values
        )
        lower = expansion.column_values[vector]
        if min_weight > 0:
            lower = 0.0
            for index in range(len(states)):
                lower += weights[index] * vectors.values[states[index], vector]
        vectors.last_used[block, vector] = max(vectors.last_used[block, vector], timestamp)
        expansion.best_vectors[branch] = vector
        expansion.branch_gaps[branch] = -lower
        expansion.lower[action] += stage.discount * lower
        work += (size + _SCAN_LENGTH) * (count + OUTCOME_WORK)
    return work


@inline_subroutine
def _refine_upper_bound(
    stage: StageArrays, action: int, bounds: ValueBounds, expansion: Expansion, timestamp: int
) -> int:
    """Tighten the upper bound of `action` with the points, and complete its `branch_gaps`. Return the work."""
    blocks = stage.blocks
    sawtooth = bounds.sawtooth
    work = 0
    for branch in range(expansion.first_branches[action], expansion.end_branches[action]):
        if expansion.branch_probabilities[branch] == 0:
            continue
        states = expansion.next_states[expansion.branch_offsets[branch] : expansion.branch_offsets[branch + 1]]
        weights = expansion.weights[expansion.branch_offsets[branch] : expansion.branch_offsets[branch + 1]]
        offset = compute_sawtooth_offset(sawtooth, blocks, states, weights, expansion.column_values, timestamp)
        expansion.upper[action] += stage.discount * offset
        expansion.branch_gaps[branch] += interpolate_corners(sawtooth.corners, states, weights) + offset
        block = blocks.block_by_state[states[0]]
        row_count = blocks.offsets[block + 1] - blocks.offsets[block] + _SCAN_LENGTH
        work += row_count * _SAWTOOTH_WORK * (sawtooth.counts[block] + OUTCOME_WORK)
    return work


@kernel
def compute_vector(
    stage: StageArrays, block: int, action: int, next_values: Floats, expansion: Expansion, values: Floats
) -> int:
    """Write the alpha vector of `action` to `values` [state of the block], and return the work.

    `expansion` holds the result of `evaluate_actions` for a belief in `block`, with all of that block's outcomes.
    `next_values` [state, column] are the next layer's vectors.
    """
    table = stage.table
    lists = stage.outcome_lists
    outcomes = lists.outcomes[lists.offsets[block] : lists.offsets[block + 1]]
    for branch in range(expansion.first_branches[action], expansion.end_branches[action]):
        vector = expansion.best_vectors[branch]
        for position in range(expansion.branch_offsets[branch], expansion.branch_offsets[branch + 1]):
            expansion.outcome_values[outcomes[position]] = next_values[expansion.next_states[position], vector]
    states = stage.blocks.states[stage.blocks.offsets[block] : stage.blocks.offsets[block + 1]]
    entry_count = 0
    for index in range(len(states)):
        row = states[index] * len(expansion.upper) + action
        future = 0.0
        for entry in range(np.uint64(table.row_offsets[row]), np.uint64(table.row_offsets[row + 1])):
            future += table.probability[entry] * expansion.outcome_values[table.outcome[entry]]
        values[index] = stage.rewards[states[index], action] + stage.discount * future
        entry_count += table.row_offsets[row + 1] - table.row_offsets[row]
    return 2 * ENTRY_WORK * entry_count + OUTCOME_WORK * len(states)
