"""The expected next value of a few *rows*, each of which is a state with a joint action.

Few outcomes are enumerated. If most states are possible, the value function is contracted with each factor instead.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Floats, Ints, concatenate_ranges
from stratagem.agent.tabular import limits
from stratagem.agent.tabular.factored.factors import ACTION_AXIS, TransitionFactor

_MAX_OUTCOME_COUNT = 2**22
_ELEMENTS_PER_OUTCOME = 8  # Contracting this many elements takes as long as enumerating one outcome.


class _FactorRows(NamedTuple):
    """A `factor` with the first of its entries [row], and their number, for each row."""

    factor: TransitionFactor
    starts: Ints
    counts: Ints


def compute_row_expectations(
    factors: Sequence[TransitionFactor], coordinates: Mapping[int, Ints], next_values: Floats
) -> Floats:
    """Return the expectation [row] of `next_values` [*state variables], given the `coordinates` [row] of each axis.

    Raises:
        NotTabularError: The rows have too many outcomes.
    """
    factor_rows = []
    for factor in factors:
        rows = factor.rows.look_up_values(coordinates)
        starts = factor.row_offsets[rows]
        factor_rows.append(_FactorRows(factor, starts, factor.row_offsets[rows + 1] - starts))
    outcome_count = int(np.prod([rows.counts for rows in factor_rows], axis=0).sum())
    equivalent_count = len(coordinates[ACTION_AXIS]) * next_values.size // _ELEMENTS_PER_OUTCOME
    limits.check_limit(min(outcome_count, equivalent_count), _MAX_OUTCOME_COUNT, "joint states within a step")
    compute = _enumerate_outcomes if outcome_count < equivalent_count else _contract_values
    return compute(factor_rows, next_values)


def _enumerate_outcomes(factor_rows: Sequence[_FactorRows], next_values: Floats) -> Floats:
    rows = np.arange(len(factor_rows[0].starts))  # [outcome]
    next_states = np.zeros(len(rows), np.int64)
    probabilities = np.ones(len(rows))
    for factor, starts, counts in factor_rows:
        outcome_counts = counts[rows]
        entries = concatenate_ranges(starts[rows], outcome_counts)
        rows = rows.repeat(outcome_counts)
        probabilities = probabilities.repeat(outcome_counts) * factor.probability[entries]
        next_states = next_states.repeat(outcome_counts)
        for axis, values in factor.next_values.items():
            next_states += prod(next_values.shape[axis + 1 :]) * values[entries]
    return np.bincount(rows, probabilities * next_values.ravel()[next_states]).astype(np.float64, copy=False)


def _contract_values(factor_rows: Sequence[_FactorRows], next_values: Floats) -> Floats:
    values = next_values.transpose([axis for rows in factor_rows for axis in rows.factor.next_values])[None]
    for factor, starts, counts in factor_rows:
        entries = concatenate_ranges(starts, counts)
        matrix = np.zeros((len(starts), *(next_values.shape[axis] for axis in factor.next_values)))
        cells = (np.arange(len(starts)).repeat(counts), *(column[entries] for column in factor.next_values.values()))
        np.add.at(matrix, cells, factor.probability[entries])
        values = matrix.reshape(len(starts), 1, -1) @ values.reshape(len(values), matrix[0].size, -1)
    return values.ravel()
