"""A POMDP with enumerated states, actions and observations, in sparse arrays. An MDP is a special case.

A *stage* holds the transitions and rewards of one step, and steps are indexed from 0. All stages have the same states
and actions. A *row* is a state with an action, and has the index `state * action_count + action`. An *entry* is one
possible result of a row. An *outcome* is a distinct triple of an action, an observation and a next state, and a
*branch* is a distinct pair of an action and an observation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Bools, Floats, Ints, Rows, compute_offsets, concatenate_ranges
from stratagem.agent.runtime.jit import kernel
from stratagem.agent.tabular.row_keys import group_rows


class SparseBelief(NamedTuple):
    """A distribution over the states.

    Attributes:
        states: The states of positive probability, in ascending order.
        probabilities: Their probabilities, which sum to 1.
    """

    states: Ints
    probabilities: Floats


class OutcomeTable(NamedTuple):
    """The transitions as a sparse matrix [row, outcome]. Outcomes are sorted by action, observation and next state.

    Attributes:
        row_offsets: [row + 1] the row's first entry.
        outcome: [entry] its outcome.
        probability: [entry] its probability.
        action: [outcome] its action.
        branch: [outcome] its branch.
        next_state: [outcome] its next state.
    """

    row_offsets: Ints
    outcome: Rows
    probability: Floats
    action: Ints
    branch: Ints
    next_state: Ints


@dataclass(frozen=True, eq=False)
class Transitions:
    """The joint distribution of the next state and the observation, for each row.

    Attributes:
        is_allowed: [action] whether the action may be taken at this step. At least one may.
        is_legal: [state, action] False if the row repeats that of another action, which is executed instead.
        row_offsets: [row + 1] the row's first entry.
        next_state: [entry] the next state.
        observation: [entry] the observation, a small non-negative index.
        probability: [entry] a positive probability. Those of a row sum to 1.
    """

    is_allowed: Bools
    is_legal: Bools
    row_offsets: Ints
    next_state: Ints
    observation: Ints
    probability: Floats

    @cached_property
    def executed_rows(self) -> Ints:
        """[state, action] the row itself if the action is allowed, else that of the first allowed action.

        The solvers can therefore maximize over all actions.
        """
        state_count, action_count = self.is_legal.shape
        actions = np.where(self.is_allowed, np.arange(action_count), self.is_allowed.argmax())
        rows: Ints = actions + action_count * np.arange(state_count)[:, None]
        return rows

    @cached_property
    def reveals_next_state(self) -> bool:
        """Whether each observation occurs with only one next state."""
        state_by_observation = np.zeros(self.observation.max() + 1, np.int64)
        state_by_observation[self.observation] = self.next_state
        return np.array_equal(state_by_observation[self.observation], self.next_state)

    @cached_property
    def outcome_table(self) -> OutcomeTable:
        """The entries of `executed_rows`, by outcome."""
        state_count, action_count = self.is_legal.shape
        executed = self if self.is_allowed.all() else self.select_rows(self.executed_rows)
        observation_count = int(self.observation.max()) + 1
        keys = np.tile(observation_count * np.arange(action_count), state_count).repeat(np.diff(executed.row_offsets))
        keys += executed.observation
        keys *= state_count
        keys += executed.next_state
        representatives, outcomes = group_rows(keys)
        outcome_keys = keys[representatives]
        del keys, representatives  # Each is as large as the transitions' own arrays.
        branch_keys, next_states = np.divmod(outcome_keys, state_count)
        starts_branch = np.diff(branch_keys, prepend=branch_keys[0]) > 0
        return OutcomeTable(
            row_offsets=executed.row_offsets,
            outcome=outcomes.astype(np.uint32),
            probability=executed.probability,
            action=branch_keys // observation_count,
            branch=starts_branch.cumsum(),
            next_state=next_states,
        )

    def select_rows(self, rows: Ints) -> Transitions:
        """Return transitions whose row [state, action] is that of `rows`, and in which each is allowed and legal."""
        entries, entry_counts = self.list_entries(rows.ravel())
        return Transitions(
            is_allowed=np.ones(rows.shape[1], np.bool_),
            is_legal=np.ones(rows.shape, np.bool_),
            row_offsets=compute_offsets(entry_counts),
            next_state=self.next_state[entries],
            observation=self.observation[entries],
            probability=self.probability[entries],
        )

    def select_actions(self, states: Ints, is_candidate: Bools) -> Bools:
        """Return the allowed actions of `is_candidate` [action] that are legal in all `states`.

        If none of them is, return all of them.
        """
        is_allowed = is_candidate & self.is_allowed
        is_legal: Bools = is_allowed & self.is_legal[states].all(axis=0)
        return is_legal if is_legal.any() else is_allowed

    def list_entries(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the concatenated entries of `rows`, and the number of entries of each."""
        first_entries = self.row_offsets[rows]
        entry_counts = self.row_offsets[rows + 1] - first_entries
        return concatenate_ranges(first_entries, entry_counts), entry_counts


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of a problem.

    Attributes:
        transitions: The dynamics. Stages that differ only in their rewards should share this object.
        rewards: [state, action] the expected, undiscounted reward.
    """

    transitions: Transitions
    rewards: Floats

    @cached_property
    def executed_rewards(self) -> Floats:
        """[state, action] the rewards of `Transitions.executed_rows`."""
        if self.transitions.is_allowed.all():
            return self.rewards
        return self.rewards.ravel()[self.transitions.executed_rows]

    def back_up_rows(self, rows: Ints, next_values: Floats, discount: float) -> Floats:
        """Return the reward plus the discounted expected next value of some rows, for several value functions.

        Args:
            rows: [function, index] the rows to evaluate under each function.
            next_values: [function, state] the values of the next states.
            discount: The discount factor.

        Returns:
            An array with the shape of `rows`.
        """
        transitions = self.transitions
        values = self.rewards.ravel()[rows]
        _add_expectations(
            transitions.row_offsets,
            transitions.next_state,
            transitions.probability,
            rows,
            next_values,
            discount,
            values,
        )
        return values

    def compute_action_values(self, states: Ints, next_values: Floats, discount: float) -> Floats:
        """Return the value [index, action] of each action in each of `states`, given the `next_values` [state]."""
        rows = self.transitions.executed_rows[states].reshape(1, -1)
        return self.back_up_rows(rows, next_values[None], discount).reshape(len(states), -1)


@kernel
def _add_expectations(
    row_offsets: Ints,
    next_state: Ints,
    probability: Floats,
    rows: Ints,
    next_values: Floats,
    discount: float,
    values: Floats,
) -> None:
    """Add `discount` times the expectation of `next_values` under each of `rows` to `values`."""
    for function in range(rows.shape[0]):
        for index in range(rows.shape[1]):
            row = rows[function, index]
            expectation = 0.0
            for entry in range(np.uint64(row_offsets[row]), np.uint64(row_offsets[row + 1])):
                expectation += probability[entry] * next_values[function, np.uint64(next_state[entry])]
            values[function, index] += discount * expectation


@dataclass(frozen=True, eq=False)
class DecisionProblem:
    """A sequence of stages. Its value is the expected sum of their discounted rewards.

    Attributes:
        stages: One for each step. Equal steps should share one object.
        discount: The discount factor; below 1 if `is_ongoing`.
        is_ongoing: Whether the last stage repeats forever.
    """

    stages: tuple[Stage, ...]
    discount: float
    is_ongoing: bool

    @property
    def state_count(self) -> int:
        """The number of states."""
        return len(self.stages[0].rewards)

    @property
    def action_count(self) -> int:
        """The number of actions."""
        action_count: int = self.stages[0].rewards.shape[1]
        return action_count

    @property
    def finite_stages(self) -> tuple[Stage, ...]:
        """The stages that occur only once."""
        return self.stages[:-1] if self.is_ongoing else self.stages

    @cached_property
    def distinct_transitions(self) -> list[Transitions]:
        """The transitions of the stages, each once."""
        return list(dict.fromkeys(stage.transitions for stage in self.stages))

    @cached_property
    def reward_magnitude(self) -> float:
        """The largest absolute reward, which is the scale of rounding errors."""
        return max(float(np.abs(stage.executed_rewards).max()) for stage in set(self.stages))

    @cached_property
    def reward_ranges(self) -> Floats:
        """[stage] the greatest minus the least reward."""
        range_by_stage = {stage: np.ptp(stage.executed_rewards) for stage in set(self.stages)}
        return np.array([range_by_stage[stage] for stage in self.stages])

    def get_layer(self, step: int) -> int:
        """Return the index of the value function for the start of `step`. Before the end it is that of the stage too.

        There is one layer for each of `finite_stages`, and a last one for the repeating stage or for the end.
        """
        return min(step, len(self.stages) - self.is_ongoing)

    def restrict_actions(self, first_step: int, masks: Mapping[int, Bools]) -> DecisionProblem:
        """Return the problem from `first_step` on, with only the actions of `masks` [action] at their steps.

        Each mask must leave an allowed action.
        """
        end_step = max(len(self.stages), max(masks) + 2) if self.is_ongoing else len(self.stages)
        restricted: dict[tuple[Transitions, bytes], Transitions] = {}
        stages = []
        for step in range(first_step, end_step):
            stage = self.get_stage(step)
            if step in masks:
                transitions = replace(stage.transitions, is_allowed=stage.transitions.is_allowed & masks[step])
                key = (stage.transitions, masks[step].tobytes())
                stage = Stage(restricted.setdefault(key, transitions), stage.rewards)
            stages.append(stage)
        return replace(self, stages=tuple(stages))

    def get_stage(self, step: int) -> Stage:
        """Return the stage of `step`, which is before the end of the problem."""
        return self.stages[self.get_layer(step)]
