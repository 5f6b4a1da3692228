"""Estimation of the conditional probability tables of a given structure, by expectation-maximization (EM).

Each table row has a uniform Dirichlet prior, and the estimate is the posterior mean. Without missing values this is
counting. Otherwise EM (Dempster, Laird and Rubin, 1977) starts from the complete cases, and assumes that values are
missing at random. `rows` is always [row, node] state indices, with UNKNOWN for a missing value.
"""

from collections import deque
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from stratagem.agent.learning.expectation_step import build_table_layout, compute_expected_counts
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States

type ParentLists = Sequence[Sequence[int]]  # [node] the indices of its parents.

_PRIOR_SAMPLE_SIZE = 1.0  # Pseudo-counts in each table row, divided equally among the states.
_MAX_ITERATIONS = 100
_WINDOW_ITERATIONS = 5  # Convergence is measured over so many iterations, and the result is their average.
# Thresholds for the mean change of the probabilities over one window, in standard errors.
_CONVERGED_CHANGE = 0.2  # Below this, EM has converged.
_MAX_NOISE_CHANGE = 1.5  # Below this, a change that has stopped shrinking is sampling noise.
_SHRINKAGE_LAG = 2  # A change is compared with that of so many iterations earlier.
_MIN_STANDARD_ERROR = 1e-12


class FittedTables(NamedTuple):
    """The estimated tables of a network.

    Attributes:
        tables: For each node, [parent configuration, state] probabilities.
        row_counts: For each node, [parent configuration] the prior sample size plus the number of complete cases.
    """

    tables: list[Floats]
    row_counts: list[Floats]


class CompleteCaseCounts:
    """The prior plus the counts of the rows in which a family is fully observed, with all tables in one flat array.

    Args:
        rows: [row, node] the data.
        cardinalities: [node] state counts.
        parents: The structure.

    Attributes:
        layout: The position of each table in the flat array.
        counts: [entry] the counts.
    """

    def __init__(self, rows: States, cardinalities: Ints, parents: ParentLists) -> None:
        families = [[*node_parents, node] for node, node_parents in enumerate(parents)]
        tables = [
            count_family_states(rows, cardinalities, family) + _PRIOR_SAMPLE_SIZE / cardinalities[family[-1]]
            for family in families
        ]
        self.layout = build_table_layout(cardinalities, families)
        self.counts: Floats = np.concatenate([table.ravel() for table in tables])
        self._row_counts = [table.sum(axis=1) for table in tables]
        row_lengths = cardinalities.repeat([len(table) for table in tables])
        self._table_row_by_entry = np.arange(len(row_lengths)).repeat(row_lengths)

    def sum_rows(self, entries: Floats) -> Floats:
        """Return [entry] the sum of the table row that contains each entry."""
        row_sums: Floats = np.bincount(self._table_row_by_entry, entries).astype(np.float64)
        return row_sums[self._table_row_by_entry]

    def normalize_rows(self, entries: Floats) -> Floats:
        """Return [entry] the entries divided by the sums of their table rows. Applied to counts, it is the M-step."""
        return entries / self.sum_rows(entries)

    def unpack_tables(self, probabilities: Floats) -> FittedTables:
        """Return `probabilities` [entry] as one table for each node, together with the complete-case row counts."""
        flat_tables = np.split(probabilities, self.layout.table_offsets[1:-1])
        tables = [
            table.reshape(-1, cardinality)
            for table, cardinality in zip(flat_tables, self.layout.cardinalities, strict=True)
        ]
        return FittedTables(tables, self._row_counts)


def count_family_states(rows: States, cardinalities: Ints, family: Sequence[int]) -> Floats:
    """Return the contingency table [parent configuration, state] of a family whose child is last.

    Rows in which any member of the family is missing are not counted.
    """
    entries = np.zeros(len(rows), np.int64)
    is_complete = np.ones(len(rows), np.bool_)
    for node in family:
        entries = entries * cardinalities[node] + rows[:, node]
        is_complete &= rows[:, node] != UNKNOWN
    counts = np.bincount(entries[is_complete], minlength=prod(cardinalities[list(family)].tolist()))
    return counts.reshape(-1, cardinalities[family[-1]]).astype(np.float64)


def fit_tables(
    rows: States, cardinalities: Ints, parents: ParentLists, rng: np.random.Generator
) -> tuple[FittedTables, States]:
    """Estimate the tables of a structure that has no latent node.

    Args:
        rows: [row, node] the data.
        cardinalities: [node] state counts.
        parents: The structure.
        rng: The source of the samples for missing values.

    Returns:
        The tables, and a copy of `rows` in which each missing value is imputed with a posterior sample.
    """
    complete_cases = CompleteCaseCounts(rows, cardinalities, parents)
    imputed_rows = rows.copy(order="C")
    is_missing = np.ascontiguousarray(rows == UNKNOWN)
    if is_missing.any():
        imputed_rows[is_missing] = 0
        counts = _run_em(complete_cases, imputed_rows, is_missing, rng)
    else:
        counts = complete_cases.counts
    return complete_cases.unpack_tables(complete_cases.normalize_rows(counts)), imputed_rows


def _run_em(
    complete_cases: CompleteCaseCounts, imputed_rows: States, is_missing: Bools, rng: np.random.Generator
) -> Floats:
    """Iterate to convergence, updating `imputed_rows`, and return [entry] the mean counts over the last window."""
    probabilities = complete_cases.normalize_rows(complete_cases.counts)
    row_weights = np.ones(len(imputed_rows))
    window = deque([complete_cases.counts] * _WINDOW_ITERATIONS)
    changes = []
    for iteration in range(_MAX_ITERATIONS):
        seed = int(rng.integers(2**32))
        expected_counts, _ = compute_expected_counts(
            complete_cases.layout, np.log(probabilities), imputed_rows, is_missing, row_weights, seed
        )
        counts = complete_cases.counts + expected_counts
        probabilities = complete_cases.normalize_rows(counts)
        earlier_probabilities = complete_cases.normalize_rows(window.popleft())
        window.append(counts)
        variances = probabilities * (1 - probabilities) / complete_cases.sum_rows(counts)
        standard_errors = np.sqrt(variances) + _MIN_STANDARD_ERROR
        changes.append(float(np.mean(abs(probabilities - earlier_probabilities) / standard_errors)))
        if iteration > _WINDOW_ITERATIONS and _has_converged(changes):
            break
    mean_counts: Floats = np.mean(list(window), axis=0)
    return mean_counts


def _has_converged(changes: list[float]) -> bool:
    """Return whether the latest change is negligible or, as under Gibbs sampling, is noise that no longer shrinks."""
    has_stopped_shrinking = changes[-1] >= changes[-1 - _SHRINKAGE_LAG]
    return changes[-1] < _CONVERGED_CHANGE or (has_stopped_shrinking and changes[-1] < _MAX_NOISE_CHANGE)
