"""The expectation of the next values through afterstates, which suits a model that is mostly deterministic.

A factor often has few distinct rows. An *afterstate* is a choice of one distinct row for each factor, and it is a
function of the state and the joint action. The expectation is computed for each afterstate, and then looked up.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.runtime.arrays import Floats, Ints
from stratagem.agent.tabular import limits
from stratagem.agent.tabular.factored.factors import ACTION_AXIS, MAX_TABLE_SIZE, Table, TransitionFactor

_MAX_MATRIX_SIZE = 2**16  # Rows of a stochastic factor times its next values.

# Estimated times.
_FACTOR_SECONDS = 5e-6
_MULTIPLICATION_SECONDS = 0.1e-9
_ELEMENT_SECONDS = 2e-9


class _DistinctRows(NamedTuple):
    """A factor as the distinct row of each of its rows, and their distributions.

    Attributes:
        next_axes: The factor's state variables.
        labels: The distinct row, as a function of the factor's axes.
        matrix: [joint next value, distinct row] the probabilities; None if each label is itself the next value.
        label_count: The number of distinct rows.
    """

    next_axes: list[int]
    labels: Table
    matrix: Floats | None
    label_count: int


class AfterstateExpectation:
    """An `Expectation` through afterstates. Its arguments and errors are those of `VariableElimination`."""

    def __init__(self, factors: Sequence[TransitionFactor], sizes: Mapping[int, int]) -> None:
        self._sizes = sizes
        self._factors = sorted((_find_distinct_rows(factor, sizes) for factor in factors), key=_rank_factor)
        self.next_axes = [axis for factor in self._factors for axis in factor.next_axes]
        used_axes = {axis for factor in factors for axis in factor.rows.axes}
        self.axes = tuple(axis for axis in (*range(len(sizes) - 1), ACTION_AXIS) if axis in used_axes)

        result_size = prod(sizes[axis] for axis in self.axes)
        limits.check_limit(result_size, MAX_TABLE_SIZE, "entries in one table")
        self.seconds = _ELEMENT_SECONDS * result_size
        size = prod(sizes[axis] for axis in self.next_axes)
        for matrix in self._matrices:
            size = size // len(matrix) * matrix.shape[1]
            limits.check_limit(size, MAX_TABLE_SIZE, "entries in one table")
            self.seconds += _FACTOR_SECONDS + size * (_ELEMENT_SECONDS + _MULTIPLICATION_SECONDS * len(matrix))

    @property
    def _matrices(self) -> list[Floats]:
        return [factor.matrix for factor in self._factors if factor.matrix is not None]

    @cached_property
    def _afterstates(self) -> NDArray[np.int32]:
        """The afterstate of each combination of `axes`. The stochastic factors are its last digits."""
        terms: list[NDArray[np.int32]] = []
        stride = 1
        for factor in sorted(self._factors, key=lambda factor: factor.matrix is not None)[::-1]:
            terms.append((stride * factor.labels.align_values(self.axes)).astype(np.int32))
            stride *= factor.label_count
        # Adding the two smallest terms each time leaves few additions of full size.
        while len(terms) > 1:
            first = terms.pop(min(range(len(terms)), key=lambda index: terms[index].size))
            sizes = [prod(np.broadcast_shapes(first.shape, term.shape)) for term in terms]
            terms.append(first + terms.pop(sizes.index(min(sizes))))
        return terms[0].ravel()

    def compute_expectations(self, next_values: Floats) -> Floats:
        """Return the flattened expectations over `axes`, given the flattened values over `next_axes`."""
        values = next_values
        for matrix in self._matrices:  # Each product moves the first axis to the end.
            values = values.reshape(len(matrix), -1).T @ matrix
        return values.ravel()[self._afterstates]


def _rank_factor(factor: _DistinctRows) -> float:
    """Return a sort key by which the factors that enlarge the array least come first, and deterministic ones last."""
    return np.inf if factor.matrix is None else factor.label_count / len(factor.matrix)


def _find_distinct_rows(factor: TransitionFactor, sizes: Mapping[int, int]) -> _DistinctRows:
    next_axes = list(factor.next_values)
    shape = [sizes[axis] for axis in next_axes]
    next_values: Ints = np.asarray(np.ravel_multi_index(list(factor.next_values.values()), shape))
    rows = factor.rows.values
    if len(next_values) == rows.size:
        return _DistinctRows(next_axes, Table(factor.rows.axes, next_values.reshape(rows.shape)), None, prod(shape))
    limits.check_limit(rows.size * prod(shape), _MAX_MATRIX_SIZE, "entries in one table")
    matrix = np.zeros((rows.size, prod(shape)))
    np.add.at(matrix, (np.arange(rows.size).repeat(np.diff(factor.row_offsets)), next_values), factor.probability)
    keys = matrix.view(f"V{matrix[0].nbytes}").ravel()
    _, representatives, labels = np.unique(keys, return_index=True, return_inverse=True)
    table = Table(factor.rows.axes, labels.reshape(rows.shape))
    return _DistinctRows(next_axes, table, matrix[representatives].T, len(representatives))
