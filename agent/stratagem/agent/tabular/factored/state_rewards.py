"""Moves the rewards that the state alone determines to the previous step, which changes no decision.

A holding cost on the previous stock would otherwise distinguish states that have the same future, and so keep
`state_variables` from merging them. The value functions then omit that reward of their first step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.tabular.expansion import Expansion, JointTable
from stratagem.agent.tabular.factored.step_graph import StepGraph
from stratagem.agent.tabular.schedule import ScheduleRequest
from stratagem.agent.tabular.step_network import StepNetwork
from stratagem.agent.tabular.step_objectives import StepObjective, list_step_objectives

type ColumnRewards = Mapping[int, Floats]
"""By column, the reward [state]."""


class MovedRewards(NamedTuple):
    """The `objectives` [step - 1] after the move, and the `state_rewards` [step - 1] that each step has lost."""

    objectives: list[StepObjective]
    state_rewards: tuple[ColumnRewards, ...]


def move_state_rewards(graph: StepGraph, state_columns: Sequence[int]) -> MovedRewards:
    """Return the objectives of the mission of `graph`. Equal ones are the same object."""
    model = graph.network.model
    objectives = list_step_objectives(model)[1:]
    reward_columns = {column for objective in set(objectives) for column in objective.column_rewards}
    moved_columns = {column for column in reward_columns if _is_movable(graph, column, state_columns)}
    if not moved_columns:
        return MovedRewards(objectives, ({},) * len(objectives))
    state_rewards = {
        objective: {column: values for column, values in objective.column_rewards.items() if column in moved_columns}
        for objective in set(objectives)
    }

    def combine_objectives(objective: StepObjective, next_objective: StepObjective | None) -> StepObjective:
        rewards = {column: values for column, values in objective.column_rewards.items() if column not in moved_columns}
        for column, values in state_rewards[next_objective].items() if next_objective else ():
            rewards[graph.network.shift_column(column, 1)] = model.objective.rewards.discount * values
        return replace(objective, column_rewards=rewards)

    pairs = list(zip(objectives, [*objectives[1:], objectives[-1] if model.mission.is_ongoing else None], strict=True))
    combined = {pair: combine_objectives(*pair) for pair in set(pairs)}
    return MovedRewards([combined[pair] for pair in pairs], tuple(state_rewards[entry] for entry in objectives))


def compute_state_reward(network: StepNetwork, step: int, rewards: ColumnRewards, table: JointTable) -> float:
    """Return the expectation of one step's `MovedRewards.state_rewards`, given the `table` of the state columns."""
    if not rewards:
        return 0.0
    expansion = Expansion(network.model.network, table)
    request = ScheduleRequest(frozenset(table.columns), frozenset(), frozenset(rewards))
    columns = expansion.apply_schedule(network.get_schedule(step, request), {})
    total = sum(
        expansion.compute_expectations(column, rewards[column]).item() for column in columns if column in rewards
    )
    return float(total / table.probabilities.sum())


def _is_movable(graph: StepGraph, column: int, state_columns: Sequence[int]) -> bool:
    """Return whether `column` is the same function of state columns at every step.

    Boolean columns rarely merge, so a function of one is left, since the move would enlarge the table of rewards.
    """
    network = graph.network
    given_columns = {*state_columns, *range(len(network.model.actions.specs))}
    ancestors = graph.list_ancestors([column], given_columns)
    inputs = graph.find_inputs([column], given_columns)
    if not ancestors or not inputs.issubset(state_columns) or 2 in map(network.get_state_count, inputs):
        return False
    diagrams = network.diagrams[1:, ancestors]
    return bool((diagrams == diagrams[0]).all() and np.all(network.outcome_counts[1, ancestors] == 1))
