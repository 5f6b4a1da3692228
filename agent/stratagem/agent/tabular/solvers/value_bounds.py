"""Lower and upper bounds on the optimal values of a problem's beliefs, with a fixed limit on their memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from stratagem.agent.tabular.solvers.alpha_vectors import AlphaVectors
from stratagem.agent.tabular.solvers.columns import copy_columns
from stratagem.agent.tabular.solvers.dynamic_programming import StateValues, evaluate_blind_policies
from stratagem.agent.tabular.solvers.partition import Partition
from stratagem.agent.tabular.solvers.problem import DecisionProblem
from stratagem.agent.tabular.solvers.sawtooth import SawtoothBound

INITIAL_CAPACITY = 8  # Columns.
MAX_VECTOR_COUNT = 4096  # Of one block. More would slow every backup.
_MAX_POINT_COUNT = 512  # Of one block.
_MAX_LOAD = 0.8  # A table grows when a block uses this fraction of its columns.


class ValueBounds(NamedTuple):
    """The bounds of one layer."""

    vectors: AlphaVectors
    sawtooth: SawtoothBound

    @property
    def byte_count(self) -> int:
        """The memory of its arrays."""
        return sum(array.nbytes for array in (*self.vectors, *self.sawtooth))

    def copy_bounds(self) -> ValueBounds:
        """Return a copy that shares no array."""
        vectors = self.vectors.copy_table(self.vectors.capacity)
        return ValueBounds(vectors, self.sawtooth.copy_table(self.sawtooth.capacity))

    def reserve_columns(self, max_capacity: int) -> ValueBounds:
        """Return these bounds, with larger copies of the tables that are nearly full and below `max_capacity`."""
        vectors = _grow_full_table(self.vectors, min(max_capacity, MAX_VECTOR_COUNT))
        return ValueBounds(vectors, _grow_full_table(self.sawtooth, min(max_capacity, _MAX_POINT_COUNT)))


def _grow_full_table[Table: (AlphaVectors, SawtoothBound)](table: Table, max_capacity: int) -> Table:
    """Return `table`, or a copy with up to twice the capacity if it is nearly full for some block."""
    capacity = table.capacity
    if capacity >= max_capacity or table.counts.item(table.counts.argmax()) < _MAX_LOAD * capacity:
        return table
    # An odd number of cache lines in a row keeps a column's elements in different cache sets.
    return table.copy_table(min(2 * capacity + INITIAL_CAPACITY, max_capacity))


@dataclass(frozen=True, eq=False)
class PointBasedSolution:
    """The bounds of all layers. A search returns new bounds, and leaves these unchanged.

    Attributes:
        partition: The problem's blocks.
        layers: The bounds of each layer.
        timestamp: The number of kernel calls that have used the bounds.
    """

    partition: Partition
    layers: Sequence[ValueBounds]
    timestamp: int = 0

    @classmethod
    def create_initial(cls, problem: DecisionProblem, state_values: StateValues, partition: Partition) -> Self:
        """Return the bounds that blind policies and full observability give."""
        tables = [
            AlphaVectors.from_values(
                copy_columns(policy_values.T, INITIAL_CAPACITY), np.full(partition.block_count, len(policy_values))
            )
            for policy_values in evaluate_blind_policies(problem, INITIAL_CAPACITY)
        ]
        return cls.from_vectors(tables, state_values, partition)

    @classmethod
    def from_vectors(cls, tables: Sequence[AlphaVectors], state_values: StateValues, partition: Partition) -> Self:
        """Return the bounds that the vectors of each layer and full observability give."""
        layers = [
            ValueBounds(vectors, SawtoothBound.from_corners(corners, partition.block_count, INITIAL_CAPACITY))
            for vectors, corners in zip(tables, state_values.upper, strict=True)
        ]
        return cls(partition, layers)

    def compute_max_capacity(self, max_bytes: int) -> int:
        """Return how many vectors and points each block of each layer can have within `max_bytes` in all."""
        column_bytes = sum(array[:, 0].nbytes for table in self.layers[0] for array in table if array.ndim > 1)
        return max(INITIAL_CAPACITY, int(max_bytes // (len(self.layers) * column_bytes)))
