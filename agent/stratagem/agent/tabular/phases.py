"""The transitions and rewards of the steps that have the same dynamics, computed for a batch of states at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Bools, Floats, Ints, States, compute_offsets, concatenate_ranges
from stratagem.agent.tabular.expansion import Expansion, JointTable
from stratagem.agent.tabular.flat_model import FlatTransitions
from stratagem.agent.tabular.layout import Layout
from stratagem.agent.tabular.reduction import Reducer
from stratagem.agent.tabular.row_keys import RowIndex
from stratagem.agent.tabular.schedule import ScheduleRequest
from stratagem.agent.tabular.step_network import MISSED_GOAL_COLUMN, StepNetwork
from stratagem.agent.tabular.step_objectives import StepObjective, list_step_objectives

_INDEXING_WORK_PER_ENTRY = 3


class FlatSpaces(NamedTuple):
    """The states and observations that have been found so far, and the joint actions.

    `actions` [joint action, action column] has the commands of the actions `action_columns`. The others are omitted.
    """

    layout: Layout
    states: RowIndex
    observations: RowIndex
    action_columns: Sequence[int]
    actions: States


class Batch(NamedTuple):
    """The rows of some consecutive states.

    Attributes:
        entry_counts: [row] the number of its entries.
        next_state: [entry] the next state.
        observation: [entry] the observation.
        probability: [entry] the probability.
        is_legal: [row] whether the joint action is executed unchanged.
        rewards: [row, objective] the expected reward.
    """

    entry_counts: Ints
    next_state: Ints
    observation: Ints
    probability: Floats
    is_legal: Bools
    rewards: Floats


class BatchCost(NamedTuple):
    """The `work` of a batch, the probabilities and rewards that it stores, and the most rows that it had at a time."""

    work: int
    entry_count: int
    peak_row_count: int


def group_steps(network: StepNetwork, layout: Layout) -> list[list[int]]:
    """Return the steps from 1 on, grouped by the dynamics of their transitions."""
    step_objectives = list_step_objectives(network.model)
    is_early = np.isin(np.arange(network.model.node_count), list(layout.early_nodes))
    transition_diagrams = np.where(is_early, network.diagrams[2:], network.diagrams[1:-1])
    steps_by_key: dict[object, list[int]] = {}
    for step, diagrams in enumerate(transition_diagrams, 1):
        steps_by_key.setdefault((diagrams.tobytes(), step_objectives[step].conjuncts), []).append(step)
    return list(steps_by_key.values())


def expand_initial_state(
    network: StepNetwork, state_columns: Sequence[int], check_work: Callable[[int], None]
) -> Expansion:
    """Return the distribution of `state_columns` at the first decision, in columns that are relative to step 0.

    `check_work` is the argument of `Phase.add_batch`.
    """
    next_columns = [network.shift_column(column, 1) for column in state_columns]
    given_columns = {*range(len(network.model.actions.specs)), *network.interface_columns}
    request = ScheduleRequest(frozenset(given_columns), frozenset(next_columns), frozenset())
    table = JointTable(dict.fromkeys(given_columns, np.zeros(1, np.int16)), np.ones(1))
    expansion = Expansion(network.model.network, table)
    for _ in expansion.apply_schedule(network.get_schedule(0, request), {}):
        check_work(expansion.work)
    return expansion


class Phase:
    """The builder of the transitions that some steps share.

    Args:
        network: The mission's network.
        spaces: The spaces, to which it adds the states and observations that it finds.
        step: One of the steps.
        objectives: The distinct objectives of the steps. They have the same conjuncts.

    Attributes:
        objectives: The `objectives` argument.
        schedule: The operations of a transition.
        operation_count: The number of variables that a row passes through.
    """

    def __init__(
        self, network: StepNetwork, spaces: FlatSpaces, step: int, objectives: Sequence[StepObjective]
    ) -> None:
        model = network.model
        layout = spaces.layout
        self._network = network
        self._spaces = spaces
        self.objectives = objectives
        self._required_states = objectives[0].required_states
        self._next_columns = [network.shift_column(column, 1) for column in layout.state_columns]
        executed_nodes = model.legality.executed_nodes if model.legality else {}
        self._action_by_executed_node = {node: action for action, node in executed_nodes.items()}
        reward_columns = (column for objective in objectives for column in objective.column_rewards)
        request = ScheduleRequest(
            given=frozenset((*layout.state_columns, *spaces.action_columns)),
            kept=frozenset((*self._next_columns, *layout.observation_columns, *layout.condition_columns.values())),
            measured=frozenset((*reward_columns, *self._required_states, *executed_nodes.values())),
        )
        self.schedule = network.get_schedule(step, request)
        self.operation_count = len(self.schedule) + len(objectives)
        self._batches: list[Batch] = []

    def add_batch(self, states: States, check_work: Callable[[int], None], reducer: Reducer | None) -> BatchCost:
        """Compute the rows of the next `states` [state, column], and return what this took.

        `check_work` is called with the work so far after each variable, and may raise an error to give up.
        """
        is_distinct = np.ones((len(states), len(self._spaces.actions)), np.bool_)
        if reducer:
            is_distinct = reducer.find_distinct_rows(states)
        batch, cost = self._compute_rows(states, is_distinct, check_work, reducer)
        if not is_distinct.all():
            ranks = is_distinct.cumsum().reshape(is_distinct.shape) - 1
            batch = _select_rows(batch, np.where(is_distinct, ranks, ranks[:, :1]).ravel())
        self._batches.append(batch)
        entry_count = len(batch.next_state) + batch.rewards.size
        return cost._replace(work=cost.work + entry_count - cost.entry_count, entry_count=entry_count)

    def _compute_rows(
        self, states: States, is_selected: Bools, check_work: Callable[[int], None], reducer: Reducer | None
    ) -> tuple[Batch, BatchCost]:
        """Return the rows that `is_selected` [state, joint action] marks."""
        spaces = self._spaces
        state_rows, action_rows = is_selected.nonzero()
        row_count = len(state_rows)
        columns = dict(zip(spaces.layout.state_columns, states.T.take(state_rows, axis=1), strict=True))
        columns.update(zip(spaces.action_columns, spaces.actions.T.take(action_rows, axis=1), strict=True))
        expansion = Expansion(
            self._network.model.network, JointTable(columns, np.ones(row_count)), has_row_sources=True
        )

        reward_count = row_count * len(self.objectives)
        check_work(reward_count)
        rewards = np.tile([objective.constant for objective in self.objectives], (row_count, 1))
        is_legal = np.ones(row_count, np.bool_)
        for column in expansion.apply_schedule(self.schedule, {}):
            check_work(reward_count + expansion.work)
            if column != MISSED_GOAL_COLUMN:
                self._add_rewards(expansion, column, rewards)
            if column in self._required_states:
                expansion.require_states(column, self._required_states[column])
            if column in self._action_by_executed_node:
                commands = columns[self._action_by_executed_node[column]][expansion.sources]
                is_legal[expansion.sources[expansion.columns[column] != commands]] = False
        self._add_rewards(expansion, MISSED_GOAL_COLUMN, rewards)

        next_states, observations = self._index_outcomes(expansion, reducer)
        entry_counts = np.bincount(expansion.sources, minlength=row_count)
        batch = Batch(entry_counts, next_states, observations, expansion.weights, is_legal, rewards)
        work = reward_count + expansion.work + _INDEXING_WORK_PER_ENTRY * len(next_states)
        return batch, BatchCost(work, len(next_states) + reward_count, expansion.peak_row_count)

    def build_arrays(self, observation_ranks: Ints | None) -> tuple[FlatTransitions, Floats]:
        """Return the transitions and the rewards [objective, state, action] of all batches, and discard those.

        `observation_ranks` [observation] renumbers the observations. If it is None, they are the next states.
        """
        fields = list(zip(*self._batches, strict=True))
        self._batches = []
        rows = Batch._make(np.concatenate(fields.pop(0)) for _ in Batch._fields)  # This frees each field's parts.
        action_count = len(self._spaces.actions)
        transitions = FlatTransitions(
            row_offsets=compute_offsets(rows.entry_counts),
            next_state=rows.next_state,
            observation=rows.next_state if observation_ranks is None else observation_ranks[rows.observation],
            probability=rows.probability,
            is_legal=rows.is_legal.reshape(-1, action_count),
        )
        return transitions, rows.rewards.T.reshape(len(self.objectives), -1, action_count)

    def _add_rewards(self, expansion: Expansion, column: int, rewards: Floats) -> None:
        """Add the expected rewards of `column` to `rewards` [row, objective]."""
        for index, objective in enumerate(self.objectives):
            if column in objective.column_rewards:
                rewards[:, index] += expansion.compute_expectations(column, objective.column_rewards[column])

    def _index_outcomes(self, expansion: Expansion, reducer: Reducer | None) -> tuple[Ints, Ints]:
        """Merge the final rows, and return the next state [entry] and the observation [entry] of each."""
        layout = self._spaces.layout
        # A conditionally observed column may also be part of the next state, so its report gets a column of its own.
        report_columns = []
        for column in layout.observation_columns:
            report_column = column
            if column in layout.condition_columns:
                report_column = self._network.shift_column(column, 2)
                is_seen = expansion.columns[layout.condition_columns[column]] == 1
                unseen_state = np.int16(self._network.get_state_count(column))
                expansion.replace_column(report_column, np.where(is_seen, expansion.columns[column], unseen_state))
            report_columns.append(report_column)
        expansion.drop_columns(expansion.columns.keys() - {*self._next_columns, *report_columns})
        expansion.merge_rows()

        row_count = len(expansion.weights)
        next_columns = [expansion.columns[column] for column in self._next_columns]
        if reducer and reducer.merging_analysis:
            next_columns = list(reducer.merge_states(np.column_stack(next_columns), self._spaces.states).T)
        next_states = self._spaces.states.add_rows(next_columns, row_count)
        if layout.is_fully_observed:
            return next_states, next_states[:0]
        reports = [expansion.columns[column] for column in report_columns]
        return next_states, self._spaces.observations.add_rows(reports, row_count)


def _select_rows(batch: Batch, rows: Ints) -> Batch:
    """Return the `rows` of a `batch` whose observations are its next states. They may repeat."""
    entry_counts = batch.entry_counts[rows]
    entries = concatenate_ranges(compute_offsets(batch.entry_counts)[rows], entry_counts)
    return Batch(
        entry_counts=entry_counts,
        next_state=batch.next_state[entries],
        observation=batch.observation,
        probability=batch.probability[entries],
        is_legal=batch.is_legal[rows],
        rewards=batch.rewards[rows],
    )
