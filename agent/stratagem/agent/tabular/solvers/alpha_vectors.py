"""The lower bound on the optimal value of the beliefs at one step: the maximum of a set of alpha vectors.

An *alpha vector* holds the value of one conditional plan in every state of a block. Its *belief* is the one at
which it was computed. Any subset of the vectors is a valid bound, and a small one makes every backup faster. A new
vector therefore removes those that it beats at their beliefs, and a full table drops the least recently used.

The bound is homogeneous, so the subroutines take *weights*: a belief times the probability of reaching it.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints
from stratagem.agent.runtime.jit import inline_subroutine, subroutine
from stratagem.agent.tabular.solvers.columns import copy_columns, find_free_column
from stratagem.agent.tabular.solvers.partition import Blocks
from stratagem.agent.tabular.solvers.problem import SparseBelief

_UNROLLED_ROW_COUNT = 4  # States whose products one pass over the columns adds.


class AlphaVectors(NamedTuple):
    """The vectors of each block. A vector is a column, so that loops over the vectors are vectorized.

    Attributes:
        values: [state, column] the vectors' elements, in the rows of their block's states.
        beliefs: [state, column] the probabilities of their beliefs; all 0 for a vector without one.
        actions: [block, column] the first action of each vector's plan, or `UNKNOWN`.
        last_used: [block, column] the timestamp of the last backup that used each vector.
        counts: [block] the number of columns in use, at least 1.
    """

    values: Floats
    beliefs: NDArray[np.float32]
    actions: Ints
    last_used: Ints
    counts: Ints

    @classmethod
    def from_values(cls, values: Floats, counts: Ints) -> Self:
        """Return a table of `values` [state, column], of which each block uses `counts` [block] columns."""
        shape = (len(counts), values.shape[1])
        beliefs = np.zeros(values.shape, np.float32)
        return cls(values, beliefs, np.full(shape, UNKNOWN), np.zeros(shape, np.int64), counts)

    @property
    def capacity(self) -> int:
        """The number of columns."""
        capacity: int = self.values.shape[1]
        return capacity

    def copy_table(self, capacity: int) -> AlphaVectors:
        """Return a copy with `capacity` columns, which are at least as many as this table has."""
        return AlphaVectors(
            values=copy_columns(self.values, capacity),
            beliefs=copy_columns(self.beliefs, capacity),
            actions=copy_columns(self.actions, capacity),
            last_used=copy_columns(self.last_used, capacity),
            counts=self.counts.copy(),
        )


class NewVector(NamedTuple):
    """The result of a backup.

    Attributes:
        values: [state of the block] the vector's elements.
        action: The first action of its plan.
        belief: The belief that was backed up.
    """

    values: Floats
    action: int
    belief: SparseBelief


@subroutine
def find_best_vector(values: Floats, count: int, states: Ints, weights: Floats, scores: Floats) -> int:
    """Return the best of the first `count` columns of `values` for `weights` on `states`; write each one's `scores`."""
    for column in range(count):
        scores[column] = 0.0
    unrolled_end = len(states) - len(states) % _UNROLLED_ROW_COUNT
    for index in range(0, unrolled_end, _UNROLLED_ROW_COUNT):
        _add_four_rows(values, count, states[index:], weights[index:], scores)
    for index in range(unrolled_end, len(states)):
        weight = weights[index]
        row = values[states[index]]
        for column in range(count):
            scores[column] += weight * row[column]
    best_column = 0
    best_score = scores[0]
    for column in range(1, count):
        if scores[column] > best_score:
            best_column = column
            best_score = scores[column]
    return best_column


@inline_subroutine
def _add_four_rows(values: Floats, count: int, states: Ints, weights: Floats, scores: Floats) -> None:
    """Add the weighted rows of the first four `states` to `scores`, which is then read and written only once."""
    row_0 = values[states[0]]
    row_1 = values[states[1]]
    row_2 = values[states[2]]
    row_3 = values[states[3]]
    weight_0 = weights[0]
    weight_1 = weights[1]
    weight_2 = weights[2]
    weight_3 = weights[3]
    for column in range(count):
        partial_sum = scores[column] + weight_0 * row_0[column] + weight_1 * row_1[column]
        scores[column] = partial_sum + weight_2 * row_2[column] + weight_3 * row_3[column]


@subroutine
def insert_vector(
    vectors: AlphaVectors, blocks: Blocks, vector: NewVector, margins: Floats, gains: Floats, timestamp: int
) -> None:
    """Add `vector` if it raises the bound at its belief. `margins` and `gains` [column] are scratch space."""
    belief = vector.belief
    block = blocks.block_by_state[belief.states[0]]
    states = blocks.states[blocks.offsets[block] : blocks.offsets[block + 1]]
    count = vectors.counts[block]
    incumbent = find_best_vector(vectors.values, count, belief.states, belief.probabilities, margins)
    vectors.last_used[block, incumbent] = timestamp
    if _compute_gain(vectors, incumbent, states, vector) <= 0:
        return

    _compare_columns(vectors, count, states, vector.values, margins, gains)
    for column in range(count - 1, -1, -1):
        if margins[column] >= 0 or gains[column] > 0:
            count -= 1
            _move_column(vectors, block, states, count, column)
    target = find_free_column(vectors.last_used[block], count)
    for index in range(len(states)):
        vectors.values[states[index], target] = vector.values[index]
        vectors.beliefs[states[index], target] = 0.0
    for index in range(len(belief.states)):
        vectors.beliefs[belief.states[index], target] = belief.probabilities[index]
    vectors.actions[block, target] = vector.action
    vectors.last_used[block, target] = timestamp
    vectors.counts[block] = max(count, target + 1)


@inline_subroutine
def _compute_gain(vectors: AlphaVectors, column: int, states: Ints, vector: NewVector) -> float:
    """Return the value of `vector` minus that of `column`, at the former's belief. `states` are the block's."""
    belief = vector.belief
    gain = 0.0
    position = 0
    for index in range(len(belief.states)):
        while states[position] != belief.states[index]:
            position += 1
        gain += belief.probabilities[index] * (vector.values[position] - vectors.values[states[position], column])
    return gain


@inline_subroutine
def _compare_columns(
    vectors: AlphaVectors, count: int, states: Ints, new_values: Floats, margins: Floats, gains: Floats
) -> None:
    """Write the least difference of `new_values` from each column to `margins`, and that at its belief to `gains`."""
    for column in range(count):
        margins[column] = np.inf
        gains[column] = 0.0
    for index in range(len(states)):
        new_value = new_values[index]
        values = vectors.values[states[index]]
        probabilities = vectors.beliefs[states[index]]
        for column in range(count):
            difference = new_value - values[column]
            margins[column] = difference if difference < margins[column] else margins[column]
            gains[column] += probabilities[column] * difference


@inline_subroutine
def _move_column(vectors: AlphaVectors, block: int, states: Ints, source: int, target: int) -> None:
    """Overwrite the vector `target` of a block with its vector `source`."""
    for state in states:
        vectors.values[state, target] = vectors.values[state, source]
        vectors.beliefs[state, target] = vectors.beliefs[state, source]
    vectors.actions[block, target] = vectors.actions[block, source]
    vectors.last_used[block, target] = vectors.last_used[block, source]
