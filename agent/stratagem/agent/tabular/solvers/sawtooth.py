"""The upper bound on the optimal value of the beliefs at one step: Hauskrecht's sawtooth interpolation.

It interpolates bounds at the *corners*, where the state is certain, and at other beliefs, the *points*. Any subset of
the points gives a valid bound, so a full table drops the least recently used.

The bound is homogeneous, so the subroutines take *weights*: a belief times the probability of reaching it.
"""

from typing import NamedTuple, Self

import numpy as np

from stratagem.agent.runtime.arrays import Floats, Ints
from stratagem.agent.runtime.jit import inline_subroutine, kernel, subroutine
from stratagem.agent.tabular.solvers.columns import copy_columns, find_free_column
from stratagem.agent.tabular.solvers.partition import Blocks
from stratagem.agent.tabular.solvers.problem import SparseBelief


class SawtoothBound(NamedTuple):
    """The corners, and the points of each block. A point is a column, so that loops over the points are vectorized.

    Attributes:
        corners: [state] an upper bound on the value if the state is certain.
        reciprocals: [state, column] the reciprocals of a point's probabilities, which are infinite outside its support.
        offsets: [block, column] the point's bound minus the linear interpolation of `corners`.
        last_used: [block, column] the timestamp of the last backup that used each point.
        counts: [block] the number of columns in use.
    """

    corners: Floats
    reciprocals: Floats
    offsets: Floats
    last_used: Ints
    counts: Ints

    @classmethod
    def from_corners(cls, corners: Floats, block_count: int, capacity: int) -> Self:
        """Return the bound without points."""
        return cls(
            corners=corners,
            reciprocals=np.zeros((len(corners), capacity)),
            offsets=np.zeros((block_count, capacity)),
            last_used=np.zeros((block_count, capacity), np.int64),
            counts=np.zeros(block_count, np.int64),
        )

    @property
    def capacity(self) -> int:
        """The number of columns."""
        capacity: int = self.reciprocals.shape[1]
        return capacity

    def copy_table(self, capacity: int) -> SawtoothBound:
        """Return a copy with `capacity` columns, which are at least as many as this table has."""
        return SawtoothBound(
            corners=self.corners.copy(),
            reciprocals=copy_columns(self.reciprocals, capacity),
            offsets=copy_columns(self.offsets, capacity),
            last_used=copy_columns(self.last_used, capacity),
            counts=self.counts.copy(),
        )


@subroutine
def interpolate_corners(corners: Floats, states: Ints, weights: Floats) -> float:
    """Return the upper bound that the corners alone give for `weights` on `states`."""
    value = 0.0
    for index in range(len(states)):
        value += weights[index] * corners[states[index]]
    return value


@subroutine
def compute_sawtooth_offset(
    bound: SawtoothBound, blocks: Blocks, states: Ints, weights: Floats, ratios: Floats, timestamp: int
) -> float:
    """Return the amount, at most 0, that the best point adds to `interpolate_corners`. `ratios` is scratch space."""
    block = blocks.block_by_state[states[0]]
    count = bound.counts[block]
    if count == 0:
        return 0.0
    for column in range(count):
        ratios[column] = np.inf
    index = 0
    for state in blocks.states[blocks.offsets[block] : blocks.offsets[block + 1]]:
        weight = 0.0
        if index < len(states) and states[index] == state:
            weight = weights[index]
            index += 1
        row = bound.reciprocals[state]
        for column in range(count):
            ratio = weight * row[column]  # NaN if neither belief has the state, which the comparison ignores.
            ratios[column] = ratio if ratio < ratios[column] else ratios[column]
    best_column = 0
    best_offset = 0.0
    for column in range(count):
        offset = ratios[column] * bound.offsets[block, column]
        if offset < best_offset:
            best_column = column
            best_offset = offset
    bound.last_used[block, best_column] = max(bound.last_used[block, best_column], timestamp)
    return best_offset


@kernel
def update_upper_bound(
    bound: SawtoothBound, blocks: Blocks, belief: SparseBelief, value: float, margins: Floats, timestamp: int
) -> None:
    """Record that the optimal value of `belief`, in one block, is at most `value`. `margins` is scratch space."""
    block = blocks.block_by_state[belief.states[0]]
    offset = value - interpolate_corners(bound.corners, belief.states, belief.probabilities)
    if offset >= compute_sawtooth_offset(bound, blocks, belief.states, belief.probabilities, margins, timestamp):
        return
    if len(belief.states) == 1:
        corner = belief.states[0]
        bound.corners[corner] = value
        for column in range(bound.counts[block]):  # Each point keeps its bound.
            bound.offsets[block, column] -= offset / bound.reciprocals[corner, column]
        return

    states = blocks.states[blocks.offsets[block] : blocks.offsets[block + 1]]
    count = _remove_dominated_points(bound, block, states, belief, offset, margins)
    target = find_free_column(bound.last_used[block], count)
    for state in states:
        bound.reciprocals[state, target] = np.inf
    for index in range(len(belief.states)):
        bound.reciprocals[belief.states[index], target] = 1 / belief.probabilities[index]
    bound.offsets[block, target] = offset
    bound.last_used[block, target] = timestamp
    bound.counts[block] = max(count, target + 1)


@inline_subroutine
def _remove_dominated_points(
    bound: SawtoothBound, block: int, states: Ints, belief: SparseBelief, offset: float, inverse_ratios: Floats
) -> int:
    """Remove the points whose bounds follow from the `offset` at `belief`, and return how many remain."""
    count: int = bound.counts[block]
    for column in range(count):
        inverse_ratios[column] = 0.0
    for index in range(len(belief.states)):
        row = bound.reciprocals[belief.states[index]]
        for column in range(count):
            inverse_ratios[column] = max(inverse_ratios[column], row[column] * belief.probabilities[index])
    for column in range(count - 1, -1, -1):
        if bound.offsets[block, column] >= offset / inverse_ratios[column]:
            count -= 1
            for state in states:
                bound.reciprocals[state, column] = bound.reciprocals[state, count]
            bound.offsets[block, column] = bound.offsets[block, count]
            bound.last_used[block, column] = bound.last_used[block, count]
    return count
