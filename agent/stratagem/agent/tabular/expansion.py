"""Variable elimination in topological order on one sparse joint table: the frontier algorithm of Zweig (1996).

The table has one row for each joint state of positive probability. Adding a variable replaces each row by one for each
of the variable's outcomes. Dropping variables makes rows equal, and those are merged. Each row descends from one
*source*, and only rows of one source are merged, so a table can hold many conditional distributions at once.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.model.packed_network import PackedNetwork
from stratagem.agent.runtime.arrays import Bools, Floats, Ints, States, concatenate_ranges
from stratagem.agent.tabular import limits
from stratagem.agent.tabular.families import Family
from stratagem.agent.tabular.row_keys import encode_rows, group_rows
from stratagem.agent.tabular.schedule import Operation
from stratagem.agent.tabular.step_network import MISSED_GOAL_COLUMN

# The floor of a weight, so that no possible state underflows to an impossible one.
MIN_WEIGHT = 1e-250

# Costs, relative to that of adding a deterministic variable to one row.
OPERATION_WORK = 500  # The fixed cost of an operation.
_MERGING_WORK_PER_ROW = 3
_COPIED_CELLS_PER_WORK = 6


class ImpossibleEvidenceError(Exception):
    """No row is consistent with the evidence."""


class JointTable(NamedTuple):
    """A sparse distribution over joint states.

    Attributes:
        columns: By column, its state [row].
        probabilities: [row] the probability.
    """

    columns: Mapping[int, States]
    probabilities: Floats


class Branching(NamedTuple):
    """The replacement of rows by their outcomes.

    Attributes:
        old_row_count: The number of rows before it.
        old_rows: [new row] the row that it came from.
        factors: [new row] the factor by which its weight differs from that row's.
    """

    old_row_count: int
    old_rows: Ints
    factors: Floats


class Merging(NamedTuple):
    """The merging of equal rows. `new_rows` [old row] is the row that each became part of."""

    new_rows: Ints


class Snapshot(NamedTuple):
    """The `states` and the `weights` [row] of one `column` at some point of an expansion."""

    column: int
    states: States
    weights: Floats


type Trace = list[Branching | Merging | Snapshot]


class Expansion:
    """A mutable joint table.

    Args:
        network: The network whose variables are added.
        table: The initial rows.
        has_row_sources: Whether each initial row is a source of its own. Otherwise all have the source 0.
        trace: If given, every change of the rows is appended to it, for a backward pass.

    Attributes:
        columns: By column, its state [row].
        weights: [row] the probability given its source.
        sources: [row] its source, in ascending order.
        peak_row_count: The most rows that it has had.
        work: The rows that it has processed, weighted by the cost of each operation.
    """

    def __init__(
        self, network: PackedNetwork, table: JointTable, *, has_row_sources: bool = False, trace: Trace | None = None
    ) -> None:
        self._network = network
        self._trace = trace
        self.columns = dict(table.columns)
        self.weights = table.probabilities
        self.peak_row_count = len(self.weights)
        self.work = 0
        self.sources = np.arange(len(self.weights)) if has_row_sources else np.zeros(len(self.weights), np.int64)
        self._source_count = len(self.weights) if has_row_sources else 1
        # These are functions of the source, so they distinguish no rows.
        self._source_columns = set(self.columns) if has_row_sources else set()
        self._may_have_duplicates = False

    def apply_schedule(self, schedule: Sequence[Operation], likelihoods: Mapping[int, Floats]) -> Iterator[int]:
        """Run the operations, and yield each one's column while the rows have it.

        Args:
            schedule: The operations.
            likelihoods: By column, the weight [state] of its evidence. With any, the weights are normalized.

        Raises:
            ImpossibleEvidenceError: The evidence has probability 0.
            NotTabularError: There are too many rows.
        """
        for column, family, dead_columns in schedule:
            self.work += OPERATION_WORK + len(self.weights)
            if family:
                self._add_variable(column, family, [parent for parent in dead_columns if parent != column])
            if column in likelihoods:
                self._apply_likelihood(likelihoods[column][self.columns[column]])
            yield column
            if column in dead_columns:
                self.drop_columns([column])

    def drop_columns(self, columns: Collection[int]) -> None:
        """Sum out `columns`. The rows that become equal are merged later."""
        for column in columns:
            del self.columns[column]
            self._may_have_duplicates |= column not in self._source_columns

    def replace_column(self, column: int, states: States) -> None:
        """Overwrite the `states` [row] of a column."""
        self.columns[column] = states
        self._source_columns.discard(column)
        self._may_have_duplicates = True

    def require_states(self, column: int, is_required: Bools) -> None:
        """Set `MISSED_GOAL_COLUMN` in the rows whose state of `column` is not in the mask `is_required` [state]."""
        is_missed = ~is_required[self.columns[column]]
        self.replace_column(MISSED_GOAL_COLUMN, self.columns[MISSED_GOAL_COLUMN] | is_missed)

    def compute_expectations(self, column: int, values: Floats) -> Floats:
        """Return the expectation [source] of the function `values` [state] of a column."""
        return np.bincount(self.sources, self.weights * values[self.columns[column]], self._source_count)

    def merge_rows(self) -> None:
        """Merge the rows that are equal in their source and in all columns."""
        self._merge_rows_by(np.zeros(len(self.weights), np.int64))

    def _merge_rows_by(self, labels: Ints) -> Ints:
        """Merge the rows that are also equal in their `labels` [row], and return the labels of the new rows."""
        if self._may_have_duplicates and len(self.weights) > self._source_count:
            varying: list[States | Ints] = [labels]
            varying += [states for column, states in self.columns.items() if column not in self._source_columns]
            radices = [self._source_count, *(int(states.max()) + 1 for states in varying)]
            representatives, groups = group_rows(encode_rows([self.sources, *varying], radices, len(labels)))
            self.work += _MERGING_WORK_PER_ROW * len(groups)
            self.weights = np.bincount(groups, self.weights)
            self._select_rows(representatives)
            labels = labels[representatives]
            if self._trace is not None:
                self._trace.append(Merging(groups))
        self._may_have_duplicates = False
        return labels

    def _add_variable(self, column: int, family: Family, dead_parents: Collection[int]) -> None:
        """Add the variable `column`, whose parents the rows have, and drop `dead_parents`."""
        network = self._network
        parent_states = [self.columns[column - distance] for distance in family.parent_distances]
        leaves = family.find_leaves(network, parent_states, len(self.weights))
        self.drop_columns(dead_parents)
        if family.max_outcome_count == 1:
            self.columns[column] = network.entry_states[network.data_offsets[leaves]].astype(np.int16)
            return
        # Rows that reach the same leaf are merged first, so a reset to a wide distribution is expanded only once.
        leaves = family.first_node + self._merge_rows_by(leaves - family.first_node)
        outcome_counts = network.entry_counts[leaves]
        entries = network.data_offsets[leaves]
        row_count = int(outcome_counts.sum())
        max_row_count = min(limits.MAX_ROWS, limits.MAX_CELLS // (len(self.columns) + 1))
        limits.check_limit(row_count, max_row_count, "joint states within a step")
        self.peak_row_count = max(self.peak_row_count, row_count)
        if row_count > len(leaves):
            entries = concatenate_ranges(entries, outcome_counts)
            self._branch_rows(np.arange(len(leaves)).repeat(outcome_counts), network.probabilities[entries])
        self.columns[column] = network.entry_states[entries].astype(np.int16)
        # Rows that only the dead parents distinguished have different leaves, and may now be equal.
        self._may_have_duplicates = bool(dead_parents) and len(leaves) > self._source_count

    def _apply_likelihood(self, row_likelihoods: Floats) -> None:
        """Multiply the weights by `row_likelihoods` [row], remove the impossible rows, and normalize."""
        possible_rows = np.flatnonzero(row_likelihoods)
        if not len(possible_rows):
            raise ImpossibleEvidenceError
        factors = row_likelihoods[possible_rows]
        factors = factors / factors.max()
        self._branch_rows(possible_rows, factors / (factors @ self.weights[possible_rows]))

    def _branch_rows(self, old_rows: Ints, factors: Floats) -> None:
        if self._trace is not None:
            self._trace.append(Branching(len(self.weights), old_rows, factors))
        self.weights = np.maximum(self.weights[old_rows] * factors, MIN_WEIGHT)
        self._select_rows(old_rows)

    def _select_rows(self, rows: Ints) -> None:
        self.work += len(rows) + len(rows) * len(self.columns) // _COPIED_CELLS_PER_WORK
        self.sources = self.sources[rows]
        self.columns = {column: states[rows] for column, states in self.columns.items()}


def iterate_posterior_snapshots(trace: Trace, final_row_count: int) -> Iterator[Snapshot]:
    """Run the backward pass, and yield the snapshots of `trace`, last first, with weights given all its evidence."""
    messages = np.ones(final_row_count)
    for change in reversed(trace):
        match change:
            case Branching(old_row_count, old_rows, factors):
                messages = np.bincount(old_rows, factors * messages, old_row_count)
            case Merging(new_rows):
                messages = messages[new_rows]
            case Snapshot():
                weights = change.weights * messages
                yield change._replace(weights=weights / weights.sum())
