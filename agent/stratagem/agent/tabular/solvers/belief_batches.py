"""Kernels that advance and back up many beliefs of one step in a call, so that the interpreter's time does not matter.

Only `insert_vectors` changes a bound. The others may therefore run in several threads, each with its own `Expansion`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, compute_offsets
from stratagem.agent.runtime.jit import inline_subroutine, kernel, subroutine
from stratagem.agent.tabular.solvers.alpha_vectors import AlphaVectors, NewVector, find_best_vector, insert_vector
from stratagem.agent.tabular.solvers.backup import EvaluationMode, compute_vector, evaluate_actions, find_maximum
from stratagem.agent.tabular.solvers.expansion import OUTCOME_WORK, Expansion, StageArrays, expand_action
from stratagem.agent.tabular.solvers.partition import Blocks
from stratagem.agent.tabular.solvers.problem import SparseBelief
from stratagem.agent.tabular.solvers.value_bounds import ValueBounds

_INSERTION_WORK = 5  # For one state of one vector, in multiply-add operations.


class BeliefBatch(NamedTuple):
    """Several beliefs, each within one block. `offsets` [belief + 1] index the other arrays."""

    offsets: Ints
    states: Ints
    probabilities: Floats

    @classmethod
    def from_beliefs(cls, beliefs: Sequence[SparseBelief]) -> Self:
        """Concatenate at least one belief."""
        return cls(
            offsets=compute_offsets(len(belief.states) for belief in beliefs),
            states=np.concatenate([belief.states for belief in beliefs]),
            probabilities=np.concatenate([belief.probabilities for belief in beliefs]),
        )

    @classmethod
    def allocate_arrays(cls, belief_count: int, max_block_size: int) -> Self:
        """Return a batch for a kernel to fill."""
        size = belief_count * max_block_size
        return cls(np.zeros(belief_count + 1, np.int64), np.empty(size, np.int64), np.empty(size))

    @property
    def belief_count(self) -> int:
        """The number of beliefs."""
        return len(self.offsets) - 1


class VectorBatch(NamedTuple):
    """The results of the backups of a `BeliefBatch`.

    Attributes:
        values: [belief, state of its block] the new alpha vector.
        actions: [belief] its first action, or `UNKNOWN` if the backup found no better vector.
    """

    values: Floats
    actions: Ints


@inline_subroutine
def _get_belief(batch: BeliefBatch, index: int) -> SparseBelief:
    """Return one belief of `batch`."""
    first = batch.offsets[index]
    end = batch.offsets[index + 1]
    return SparseBelief(batch.states[first:end], batch.probabilities[first:end])


@kernel
def advance_beliefs(
    stage: StageArrays,
    vectors: AlphaVectors,
    batch: BeliefBatch,
    actions: Ints,
    follows_vector: Bools,
    quantiles: Floats,
    expansion: Expansion,
    children: BeliefBatch,
) -> int:
    """Sample the successors of the first beliefs of `batch`, as many as there are `quantiles`. Return the work.

    Args:
        stage: The beliefs' stage.
        vectors: The lower bound of their layer.
        batch: The beliefs.
        actions: [belief] the action to take.
        follows_vector: [belief] whether to take the action of the belief's best vector instead, if it has one.
        quantiles: [belief] a uniform random number below 1, which selects the observation.
        expansion: Scratch space.
        children: Receives the successors.
    """
    lists = stage.outcome_lists
    work = 0
    for index in range(len(quantiles)):
        belief = _get_belief(batch, index)
        block = stage.blocks.block_by_state[belief.states[0]]
        action = actions[index]
        if follows_vector[index]:
            count = vectors.counts[block]
            best = find_best_vector(vectors.values, count, belief.states, belief.probabilities, expansion.column_values)
            if vectors.actions[block, best] != UNKNOWN:
                action = vectors.actions[block, best]
            work += len(belief.states) * (count + OUTCOME_WORK)
        outcomes = lists.outcomes[lists.offsets[block] : lists.offsets[block + 1]]
        work += expand_action(stage.table, belief, outcomes, action, expansion)
        _append_child(expansion, _sample_branch(expansion, action, quantiles[index]), children, index)
    return work


@inline_subroutine
def _sample_branch(expansion: Expansion, action: int, quantile: float) -> int:
    """Return the branch of `action` at which the cumulative probability exceeds `quantile`."""
    selected_branch: int = expansion.first_branches[action]
    for branch in range(expansion.first_branches[action], expansion.end_branches[action]):
        if expansion.branch_probabilities[branch] > 0 and quantile >= 0:
            selected_branch = branch
            quantile -= expansion.branch_probabilities[branch]
    return selected_branch


@inline_subroutine
def _append_child(expansion: Expansion, branch: int, children: BeliefBatch, index: int) -> None:
    """Write the belief after `branch` to `children`, which has `index` beliefs so far."""
    end = children.offsets[index]
    for position in range(expansion.branch_offsets[branch], expansion.branch_offsets[branch + 1]):
        if expansion.weights[position] > 0:
            children.states[end] = expansion.next_states[position]
            children.probabilities[end] = expansion.weights[position] / expansion.branch_probabilities[branch]
            end += 1
    children.offsets[index + 1] = end


@kernel
def back_up_beliefs(
    stage: StageArrays,
    vectors: AlphaVectors,
    next_bounds: ValueBounds,
    batch: BeliefBatch,
    extra_actions: Ints,
    ranked_action_count: int,
    expansion: Expansion,
    results: VectorBatch,
    timestamp: int,
) -> int:
    """Compute a new vector for each belief from a sample of the actions, and return the work.

    Args:
        stage: The beliefs' stage.
        vectors: The lower bound of their layer.
        next_bounds: The bounds of the next layer.
        batch: The beliefs.
        extra_actions: [belief, index] actions to try.
        ranked_action_count: How many actions to try besides: those of the belief's best vectors. If the best one has
            no action, all are tried.
        expansion: Scratch space.
        results: Receives the vectors.
        timestamp: The current time.
    """
    lists = stage.outcome_lists
    work = 0
    for index in range(len(batch.offsets) - 1):
        belief = _get_belief(batch, index)
        block = stage.blocks.block_by_state[belief.states[0]]
        count = vectors.counts[block]
        best = find_best_vector(vectors.values, count, belief.states, belief.probabilities, expansion.column_values)
        old_value = expansion.column_values[best]
        vectors.last_used[block, best] = timestamp
        _select_candidates(vectors.actions[block, :count], best, ranked_action_count, expansion)
        for action in extra_actions[index]:
            expansion.is_candidate[action] = True
        outcomes = lists.outcomes[lists.offsets[block] : lists.offsets[block + 1]]
        mode = EvaluationMode.APPROXIMATE.value
        work += evaluate_actions(stage, belief, outcomes, next_bounds, expansion, mode, timestamp)
        work += len(belief.states) * (count + OUTCOME_WORK)
        action = find_maximum(expansion.lower)
        results.actions[index] = UNKNOWN
        if expansion.lower[action] > old_value:
            results.actions[index] = action
            work += compute_vector(stage, block, action, next_bounds.vectors.values, expansion, results.values[index])
    return work


@subroutine
def _select_candidates(vector_actions: Ints, best_vector: int, action_count: int, expansion: Expansion) -> None:
    """Mark the `action_count` actions whose vectors have the highest `column_values` as the only candidates."""
    priorities = expansion.priorities
    for action in range(len(priorities)):
        priorities[action] = -np.inf
        expansion.is_candidate[action] = vector_actions[best_vector] == UNKNOWN
    for column in range(len(vector_actions)):
        action = vector_actions[column]
        if action != UNKNOWN:
            priorities[action] = max(priorities[action], expansion.column_values[column])
    for _ in range(action_count):
        action = find_maximum(priorities)
        priorities[action] = -np.inf
        expansion.is_candidate[action] = True


@kernel
def insert_vectors(
    vectors: AlphaVectors,
    blocks: Blocks,
    batch: BeliefBatch,
    results: VectorBatch,
    expansion: Expansion,
    timestamp: int,
) -> int:
    """Add the `results` of the backups of `batch` to `vectors`, and return the work."""
    work = 0
    for index in range(len(results.actions)):
        if results.actions[index] != UNKNOWN:
            belief = _get_belief(batch, index)
            vector = NewVector(results.values[index], results.actions[index], belief)
            insert_vector(vectors, blocks, vector, expansion.column_values, expansion.column_gains, timestamp)
            block = blocks.block_by_state[belief.states[0]]
            state_count = blocks.offsets[block + 1] - blocks.offsets[block]
            work += _INSERTION_WORK * state_count * (vectors.counts[block] + OUTCOME_WORK)
    return work


@kernel
def select_greedy_actions(
    stage: StageArrays,
    vectors: AlphaVectors,
    next_bounds: ValueBounds,
    batch: BeliefBatch,
    is_candidate: Bools,
    expansion: Expansion,
    actions: Ints,
    residuals: Floats,
    timestamp: int,
) -> int:
    """Select each belief's best action by one-step lookahead, as a run does. Return the work.

    Args:
        stage: The beliefs' stage.
        vectors: The lower bound of their layer.
        next_bounds: The bounds of the next layer.
        batch: The beliefs.
        is_candidate: [belief, action] the actions to select from.
        expansion: Scratch space.
        actions: [belief] receives the action.
        residuals: [belief] receives the Bellman residual: the action's lower bound minus that of `vectors`.
        timestamp: As in `evaluate_actions`.
    """
    lists = stage.outcome_lists
    work = 0
    for index in range(len(actions)):
        belief = _get_belief(batch, index)
        block = stage.blocks.block_by_state[belief.states[0]]
        for action in range(len(expansion.is_candidate)):
            expansion.is_candidate[action] = is_candidate[index, action]
        outcomes = lists.outcomes[lists.offsets[block] : lists.offsets[block + 1]]
        mode = EvaluationMode.LOWER_BOUND.value
        work += evaluate_actions(stage, belief, outcomes, next_bounds, expansion, mode, timestamp)
        count = vectors.counts[block]
        best = find_best_vector(vectors.values, count, belief.states, belief.probabilities, expansion.column_values)
        actions[index] = find_maximum(expansion.lower)
        residuals[index] = expansion.lower[actions[index]] - expansion.column_values[best]
    return work
