"""Dynamic programming over the states: backward induction, and modified policy iteration for an infinite horizon.

The result is the optimum of an MDP, and an upper bound on that of a POMDP. With an infinite horizon, the least and the
greatest change of a value in one backup bound the fixed point (MacQueen's bounds), so the error is always known.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Floats, Ints
from stratagem.agent.runtime.cancellation import raise_if_cancelled
from stratagem.agent.tabular.solvers.problem import DecisionProblem, Stage

_RELATIVE_TOLERANCE = 1e-11  # Of the largest value, for the distance between the bounds.
_ROUNDING_ERROR = 1e-15  # Of the largest value, in the change of one backup.
_MAX_DIRECT_STATE_COUNT = 400  # Up to here, a policy is evaluated by a dense linear solve.
_POLICY_SWEEP_COUNT = 40  # Backups that evaluate a policy approximately, for more states.
_BLIND_SWEEP_COUNT = 60
_BLIND_GROUP_ROW_COUNT = 100_000  # Of the policies that are evaluated together, and end their sweeps together.
_CALL_WORK = 10_000  # The fixed cost of one backup of all states, in entries.


class StateValues(NamedTuple):
    """The optimal values when the state is observed.

    Attributes:
        upper: [layer, state] an upper bound on the value.
        errors: [layer] the most by which `upper` exceeds the value of its own greedy policy; 0 with a finite horizon.
    """

    upper: Floats
    errors: Floats


def compute_state_values(problem: DecisionProblem, max_work: float) -> StateValues:
    """Solve `problem` as an MDP. Policy iteration stops early after it has read about `max_work` entries."""
    finite_stages = problem.finite_stages
    values = StateValues(np.zeros((len(finite_stages) + 1, problem.state_count)), np.zeros(len(finite_stages) + 1))
    if problem.is_ongoing:
        values.upper[-1], values.errors[-1] = _iterate_policies(problem.stages[-1], problem.discount, max_work)
    states = np.arange(problem.state_count)
    for layer in reversed(range(len(finite_stages))):
        raise_if_cancelled()
        action_values = finite_stages[layer].compute_action_values(states, values.upper[layer + 1], problem.discount)
        values.upper[layer] = action_values.max(axis=1)
        values.errors[layer] = problem.discount * values.errors[layer + 1]
    return values


def evaluate_blind_policies(problem: DecisionProblem, policy_count: int) -> list[Floats]:
    """Return lower bounds on the values of the policies that always take one action, and so need no observations.

    Returns:
        For each layer, the values [policy, state] of the `policy_count` policies with the highest mean over the states.
    """
    values = np.zeros((problem.action_count, problem.state_count))
    if problem.is_ongoing:
        stage = problem.stages[-1]
        group_size = 1 + _BLIND_GROUP_ROW_COUNT // problem.state_count
        for start in range(0, problem.action_count, group_size):
            actions = slice(start, start + group_size)
            rows = np.ascontiguousarray(stage.transitions.executed_rows[:, actions].T)
            previous_values = _repeat_backups(stage, rows, values[actions], problem.discount, _BLIND_SWEEP_COUNT)
            values[actions] = stage.back_up_rows(rows, previous_values, problem.discount)
            min_changes = (values[actions] - previous_values).min(axis=1, keepdims=True)
            values[actions] += _sum_later_discounts(problem.discount) * min_changes
    layers = [_select_best_policies(values, policy_count)]
    for stage in reversed(problem.finite_stages):
        raise_if_cancelled()
        values = stage.back_up_rows(np.ascontiguousarray(stage.transitions.executed_rows.T), values, problem.discount)
        layers.append(_select_best_policies(values, policy_count))
    return layers[::-1]


def _select_best_policies(values: Floats, policy_count: int) -> Floats:
    """Return the `policy_count` rows of `values` [policy, state] with the highest means, the highest first."""
    return values[np.argsort(-values.mean(axis=1), kind="stable")[:policy_count]]


def _sum_later_discounts(discount: float) -> float:
    """Return the sum of the discount's powers from the first on."""
    return discount / (1 - discount)


def _iterate_policies(stage: Stage, discount: float, max_work: float) -> tuple[Floats, float]:
    """Return an upper bound [state] on the values of a stage that repeats forever, and the bound's greatest error."""
    state_count, action_count = stage.rewards.shape
    states = np.arange(state_count)
    all_rows = stage.transitions.executed_rows.reshape(1, -1)
    entry_count = len(stage.transitions.probability)
    iteration_work = entry_count + _POLICY_SWEEP_COUNT * (entry_count / action_count + _CALL_WORK)
    later_discounts = _sum_later_discounts(discount)
    relative_tolerance = max(_RELATIVE_TOLERANCE, _ROUNDING_ERROR * later_discounts)
    values = np.zeros(state_count)
    work = 0.0
    while True:
        raise_if_cancelled()
        action_values = stage.back_up_rows(all_rows, values[None], discount).reshape(state_count, action_count)
        best_actions = action_values.argmax(axis=1)
        improved_values = action_values[states, best_actions]
        changes = improved_values - values
        upper = improved_values + later_discounts * changes.max()
        error = later_discounts * float(np.ptp(changes))
        work += iteration_work
        if error <= relative_tolerance * np.abs(upper).max() or work >= max_work:
            return upper, error
        rows = stage.transitions.executed_rows[states, best_actions]
        if state_count <= _MAX_DIRECT_STATE_COUNT:
            values = _solve_policy_equations(stage, rows, discount)
        else:
            values = _repeat_backups(stage, rows[None], improved_values[None], discount, _POLICY_SWEEP_COUNT)[0]


def _repeat_backups(stage: Stage, rows: Ints, values: Floats, discount: float, backup_count: int) -> Floats:
    """Return `values` [policy, state] after `backup_count` backups under the policies' `rows` [policy, state]."""
    selected_rows = rows.reshape(-1, 1)  # Contiguous rows are much faster to read.
    selected_stage = Stage(stage.transitions.select_rows(selected_rows), stage.rewards.ravel()[selected_rows])
    new_rows = np.arange(rows.size).reshape(rows.shape)
    for _ in range(backup_count):
        raise_if_cancelled()
        previous_values = values
        values = selected_stage.back_up_rows(new_rows, values, discount)
        if np.array_equal(values, previous_values):
            break
    return values


def _solve_policy_equations(stage: Stage, rows: Ints, discount: float) -> Floats:
    """Return the values [state] of the policy that takes `rows` [state] forever."""
    transitions = stage.transitions
    state_count = len(rows)
    entries, entry_counts = transitions.list_entries(rows)
    cells = state_count * np.arange(state_count).repeat(entry_counts) + transitions.next_state[entries]
    matrix = np.bincount(cells, transitions.probability[entries], state_count**2).reshape(state_count, state_count)
    values = np.linalg.solve(np.eye(state_count) - discount * matrix, stage.rewards.ravel()[rows])
    return values.astype(np.float64, copy=False)
