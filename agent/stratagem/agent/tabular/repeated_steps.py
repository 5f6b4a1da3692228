"""The forward pass over consecutive steps with the same dynamics and actions, as products with one matrix.

Once such a step leaves the support of the interface table unchanged, so do the following ones. Each is then the same
linear map of the probabilities, which is far cheaper than an expansion.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.rewards import RewardFactor
from stratagem.agent.runtime.arrays import Floats, Ints
from stratagem.agent.runtime.cancellation import raise_if_cancelled
from stratagem.agent.tabular.evidence import StepEvidence
from stratagem.agent.tabular.expansion import MIN_WEIGHT, Expansion, JointTable
from stratagem.agent.tabular.row_keys import RowIndex
from stratagem.agent.tabular.schedule import ScheduleRequest
from stratagem.agent.tabular.step_network import get_step_network

MAX_MATRIX_ROW_COUNT = (
    4096  # Of the table. The outcomes of different rows do not merge, so a matrix costs more than a step.
)


class RepeatedSteps(NamedTuple):
    """The result of `advance_repeated_steps`.

    Attributes:
        table: The interface table after the last step.
        step_rewards: [step - first step, term] the undiscounted rewards.
        paid_cost: The sum of `RewardModel.cost_factors`.
    """

    table: JointTable
    step_rewards: Floats
    paid_cost: float


class _SparseMatrix(NamedTuple):
    """The `probabilities` [entry] of the transitions from `rows` to `next_rows` of a table."""

    rows: Ints
    next_rows: Ints
    probabilities: Floats


def have_same_support(first: JointTable, second: JointTable) -> bool:
    """Return whether two interface tables have the same rows in the same order."""
    return len(first.probabilities) == len(second.probabilities) and all(
        np.array_equal(states, second.columns[column]) for column, states in first.columns.items()
    )


def advance_repeated_steps(
    model: CompiledMission, table: JointTable, steps: range, evidence: StepEvidence
) -> RepeatedSteps:
    """Apply `steps` of one phase to `table`, whose support they preserve. Each has `evidence`, without likelihoods."""
    rewards = model.objective.rewards
    factors = [*rewards.factors, *rewards.cost_factors]
    matrix, row_values = _build_step_matrix(model, table, steps.start, evidence, factors)
    probabilities = table.probabilities
    values = np.empty((len(steps), len(factors)))
    for index in range(len(steps)):
        raise_if_cancelled()
        values[index] = row_values @ probabilities
        weights = matrix.probabilities * probabilities[matrix.rows]
        probabilities = np.maximum(np.bincount(matrix.next_rows, weights, len(probabilities)), MIN_WEIGHT)
    for index, factor in enumerate(factors):
        values[:, index] *= np.isin(steps, factor.steps)
    step_rewards = rewards.constants[:, steps.start : steps.stop].T.copy()
    for index, factor in enumerate(rewards.factors):
        step_rewards[:, factor.term] += values[:, index]
    paid_cost = float(values[:, len(rewards.factors) :].sum())
    return RepeatedSteps(JointTable(table.columns, probabilities), step_rewards, paid_cost)


def _build_step_matrix(
    model: CompiledMission, table: JointTable, step: int, evidence: StepEvidence, factors: list[RewardFactor]
) -> tuple[_SparseMatrix, Floats]:
    """Return the transition matrix of `table` at `step`, and the expected `factors` [factor, row]."""
    network = get_step_network(model)
    row_count = len(table.probabilities)
    fixed_columns = {node: np.full(row_count, state, np.int16) for node, state in evidence.fixed_states.items()}
    columns = {**table.columns, **fixed_columns}
    next_columns = [network.shift_column(column, 1) for column in table.columns]
    request = ScheduleRequest(frozenset(columns), frozenset(next_columns), frozenset(entry.node for entry in factors))
    expansion = Expansion(model.network, JointTable(columns, np.ones(row_count)), has_row_sources=True)
    row_values = np.zeros((len(factors), row_count))
    for column in expansion.apply_schedule(network.get_schedule(step, request), {}):
        for index, factor in enumerate(factors):
            if factor.node == column:
                row_values[index] = expansion.compute_expectations(column, factor.values)
    expansion.merge_rows()

    row_index = RowIndex(list(map(network.get_state_count, table.columns)))
    indices = row_index.add_rows(list(table.columns.values()), row_count)
    rows = np.zeros(row_count, np.int64)  # [index] a row of the table. Equal rows have one index.
    rows[indices] = np.arange(row_count)
    next_rows = rows[
        row_index.find_rows([expansion.columns[column] for column in next_columns], len(expansion.weights))
    ]
    return _SparseMatrix(expansion.sources, next_rows, expansion.weights), row_values
