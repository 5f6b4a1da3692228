"""A mission as a POMDP with enumerated states, joint actions and observations, in compressed sparse rows.

A *row* is a state with a joint action, and has the index `state * action_count + action`. An *entry* is one possible
result of a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.nodes import BOOLEAN_STATES
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States
from stratagem.agent.tabular.layout import Layout
from stratagem.agent.tabular.relevance import RelevanceAnalysis
from stratagem.agent.tabular.row_keys import RowIndex
from stratagem.agent.tabular.step_network import MISSED_GOAL_COLUMN


@dataclass(frozen=True, eq=False)
class FlatTransitions:
    """The joint distribution of the next state and the observation, for each row.

    Attributes:
        row_offsets: [row + 1] the row's first entry.
        next_state: [entry] the next state.
        observation: [entry] the observation.
        probability: [entry] a positive probability. Those of a row sum to 1.
        is_legal: [state, action] whether it is executed unchanged. Otherwise its row is that of what is executed.
    """

    row_offsets: Ints
    next_state: Ints
    observation: Ints
    probability: Floats
    is_legal: Bools


@dataclass(frozen=True, eq=False)
class FlatStage:
    """One step.

    Attributes:
        transitions: The dynamics. Steps with the same dynamics have the same object.
        rewards: [state, action] the expected, undiscounted sum of the goals and the rewards, minus the weighted costs.
        is_allowed: [action] whether `at`, required actions and the step's capacities allow it.
    """

    transitions: FlatTransitions
    rewards: Floats
    is_allowed: Bools


@dataclass(frozen=True, eq=False)
class FlatModel:
    """The flat form of a mission. It omits the limits that span several steps, and the chance constraints.

    Attributes:
        model: The mission.
        layout: The columns of the states and of the observations.
        state_index: The states. They include all that are reachable, and no transition leaves them.
        observations: [observation, column] the state of each of the layout's observation columns, or its number of
            states if the condition of its `seen` is false.
        actions: [joint action, action] the commands, by increasing cost and then by increasing number of starts.
        initial_probabilities: [state] the distribution at the first decision, before any observation.
        stages: [step - 1] the steps. Equal ones are the same object.
        relevance: If set, a state stands for all that differ from it only in columns that this finds irrelevant.
    """

    model: CompiledMission
    layout: Layout
    state_index: RowIndex
    observations: States
    actions: States
    initial_probabilities: Floats
    stages: tuple[FlatStage, ...]
    relevance: RelevanceAnalysis | None = None

    @property
    def states(self) -> States:
        """[state, column] the state of each of the layout's state columns."""
        return self.state_index.rows

    @property
    def discount(self) -> float:
        """The factor by which the rewards of each step count less than those of the previous one."""
        return 1.0 if self.model.objective.is_conjunctive else self.model.objective.rewards.discount

    @cached_property
    def byte_count(self) -> int:
        """The memory of its arrays."""
        stages = set(self.stages)
        arrays = {id(stage.rewards): stage.rewards for stage in stages}
        for transitions in {stage.transitions for stage in stages}:
            arrays |= {id(array): array for array in vars(transitions).values()}
        return self.states.nbytes + sum(array.nbytes for array in arrays.values())

    def find_states(self, columns: Sequence[States], row_count: int) -> Ints:
        """Return the state [row] of each row of the state `columns`, or `UNKNOWN` if the model lacks it."""
        states = self.state_index.find_rows(columns, row_count)
        absent_rows = np.flatnonzero(states == UNKNOWN)
        if self.relevance and len(absent_rows):
            cleared_states, _ = self.relevance.clear_irrelevant_columns(np.column_stack(columns)[absent_rows])
            states[absent_rows] = self.state_index.find_rows(list(cleared_states.T), len(absent_rows))
        return states

    def describe_state(self, state: int) -> dict[str, str]:
        """Return the state name of each column of a flat state, by the name of its node."""
        return self._describe_columns(self.layout.state_columns, self.states[state].tolist())

    def describe_observation(self, observation: int) -> dict[str, str]:
        """Return the state name of each column that an observation reveals, by the name of its node."""
        return self._describe_columns(self.layout.observation_columns, self.observations[observation].tolist())

    def describe_action(self, action: int) -> dict[str, str]:
        """Return the state of each action that a joint action starts, by name."""
        specs = zip(self.model.actions.specs, self.actions[action].tolist(), strict=True)
        return {spec.node.name: spec.format_choice(choice) for spec, choice in specs if choice}

    def _describe_columns(self, columns: Sequence[int], states: Sequence[int]) -> dict[str, str]:
        """Return the state names by node name. A name that is empty or repeated gets the position of its column."""
        description: dict[str, str] = {}
        for position, (column, state) in enumerate(zip(columns, states, strict=True)):
            node = self.model.nodes[column % self.model.node_count]
            name = "missed goal" if column == MISSED_GOAL_COLUMN else node.name
            state_names = BOOLEAN_STATES if column == MISSED_GOAL_COLUMN else node.states
            if not name or name in description:
                name = f"{name or 'auxiliary'} {position}"
            if state < len(state_names):
                description[name] = state_names[state] or str(state)
        return description
