"""A weakly coupled mission as a list of *classes*. The members of a class are components that differ only in names."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from stratagem.agent.lookahead.decomposition.backups import Dynamics, add_outcomes
from stratagem.agent.lookahead.decomposition.coupling import Coupling
from stratagem.agent.lookahead.decomposition.limit_automaton import build_limit_automaton
from stratagem.agent.lookahead.decomposition.partition import Component, find_components
from stratagem.agent.lookahead.decomposition.restriction import Restriction
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.rewards import MIN_STEP_DISCOUNT
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States, compute_offsets
from stratagem.agent.tabular.flat_model import FlatModel
from stratagem.agent.tabular.flattening import FlatteningOptions, get_flat_model
from stratagem.agent.tabular.limits import NotTabularError, check_limit, find_unsupported_feature

FLATTENING_OPTIONS = FlatteningOptions(observations="all", max_work=1_000_000)  # About 20 ms for one class.

_MIN_CONTROLLED_COMPONENT_COUNT = 2
_MAX_COMPONENT_COUNT = 1024
_MAX_COMPONENT_NODE_COUNT = 64
_MAX_CLASS_COUNT = 128
_MAX_STATE_COUNT = 256  # Of one class.
_MAX_OUTCOME_COUNT = 2**15  # States × observations of one class.
_MAX_TABLE_SIZE = 2**23  # Numbers in the usage and reward tables of all classes.
_CACHED_MISSION_COUNT = 4


class ObservationTable(NamedTuple):
    """The reports that each observation of a transition stands for.

    Attributes:
        columns: [member, column] the observed node, plus the mission's node count if it is that of the next step.
        states: [observation, column] its state, or `UNKNOWN` if the observation does not tell.
    """

    columns: Ints
    states: States

    def match_reports(self, reports: States, members: Ints) -> Bools:
        """Return whether each observation [episode, member, observation] agrees with `reports`.

        Those are [episode, 2 × node]: the observed state or `UNKNOWN` at the transition's step, and then at the next.
        """
        reported = reports[:, self.columns[members]][:, :, None]
        is_match: Bools = ((reported == self.states) | (reported == UNKNOWN) | (self.states == UNKNOWN)).all(axis=3)
        return is_match


@dataclass(frozen=True, eq=False)
class ComponentClass:
    """The components with one flat model, and with the same demands on the coupling constraints.

    Attributes:
        flat: The flat model of the first member.
        dynamics: The same in the form that the kernels read.
        nodes: [member, local node] the mission's nodes.
        node_count: The number of the mission's nodes.
        is_shared: As in `Component`. A shared class has one member.
        usage: [step, local action, slot] the demands.
        is_allowed: [step, local action] whether `at`, required actions and the capacities allow it.
        is_feasible: [limit state, local action] whether the component's limits across steps allow it.
    """

    flat: FlatModel
    dynamics: Dynamics
    nodes: Ints
    node_count: int
    is_shared: bool
    usage: Floats
    is_allowed: Bools
    is_feasible: Bools

    @property
    def actions(self) -> Ints:
        """[member, action] the indices of the mission's actions."""
        return self.nodes[:, : self.flat.actions.shape[1]]

    @cached_property
    def return_range(self) -> float:
        """An upper bound on the difference between two returns of a member."""
        return float(np.ptp(self.dynamics.rewards, axis=(1, 2)).sum())

    def get_observation_table(self, step: int) -> ObservationTable:
        """Return the table of the transition from `step`. That from step 0 samples the initial state."""
        return self._observation_table if step else self._initial_transition[0]

    def compute_outcomes(self, step: int, beliefs: Floats, actions: Ints) -> Floats:
        """Return P(observation, next state) [row, observation, state], given `beliefs` [row, state] and `actions`."""
        if not step:
            return np.tile(self._initial_transition[1], (len(beliefs), 1, 1))
        outcomes = np.zeros((len(beliefs), len(self.flat.observations), beliefs.shape[1]))
        add_outcomes(self.dynamics, step, beliefs, actions, outcomes)
        return outcomes

    def find_legal_actions(self, step: int, beliefs: Floats) -> Bools:
        """Return whether each local action [row, local action] is legal in all states of `beliefs` [row, state]."""
        is_legal: Bools = beliefs @ ~self.dynamics.is_legal[self.dynamics.phases[step]] == 0
        return is_legal

    @cached_property
    def _observation_table(self) -> ObservationTable:
        is_next, local_nodes = np.divmod(np.array(self.flat.layout.observation_columns, np.int64), self.nodes.shape[1])
        return ObservationTable(self.nodes[:, local_nodes] + is_next * self.node_count, self.flat.observations)

    @cached_property
    def _initial_transition(self) -> tuple[ObservationTable, Floats]:
        """The observations of the initial state's `seen: before` columns, and the outcomes [observation, state]."""
        flat = self.flat
        layout = flat.layout
        reports = np.full((len(flat.states), len(layout.observation_columns)), UNKNOWN, np.int16)
        for index, column in enumerate(layout.observation_columns):
            state_column = column - self.nodes.shape[1]
            if state_column >= 0 and state_column in layout.state_columns:
                reports[:, index] = flat.states[:, layout.state_columns.index(state_column)]
        distinct_reports, observations = np.unique(reports, axis=0, return_inverse=True)
        outcomes = (observations == np.arange(len(distinct_reports))[:, None]) * flat.initial_probabilities
        return self._observation_table._replace(states=distinct_reports), outcomes


class Decomposition(NamedTuple):
    """A weakly coupled mission.

    Attributes:
        model: The mission.
        classes: Its classes, the shared ones first.
        coupling: Its coupling constraints.
    """

    model: CompiledMission
    classes: tuple[ComponentClass, ...]
    coupling: Coupling


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def decompose_mission(model: CompiledMission) -> Decomposition | None:
    """Return the classes of `model`, or None if it is not weakly coupled or a component is too large."""
    if not _is_supported(model):
        return None
    components = find_components(model)
    controlled_count = sum(component.action_count > 0 for component in components)
    if controlled_count < _MIN_CONTROLLED_COMPONENT_COUNT or len(components) > _MAX_COMPONENT_COUNT:
        return None
    if max(len(component.nodes) for component in components) > _MAX_COMPONENT_NODE_COUNT:
        return None
    coupling = Coupling(model.actions, [component.nodes[: component.action_count] for component in components])
    try:
        return Decomposition(model, _build_classes(model, components, coupling), coupling)
    except NotTabularError:
        return None


def _is_supported(model: CompiledMission) -> bool:
    """Return whether the mission has an end, and its objective is the expectation of a sum."""
    objective = model.objective
    is_additive = not (objective.is_conjunctive or objective.criterion.is_per_goal or objective.constraints)
    is_finite = not model.mission.is_ongoing and objective.rewards.discounts[-1] > MIN_STEP_DISCOUNT
    has_other_coupling = model.terminal_node is not None or model.actions.scheduled_actions
    return (
        is_additive and is_finite and model.horizon > 1 and not (has_other_coupling or find_unsupported_feature(model))
    )


def _build_classes(
    model: CompiledMission, components: Sequence[Component], coupling: Coupling
) -> tuple[ComponentClass, ...]:
    """Group equal components, and flatten one of each group. Raise `NotTabularError` if they are too large."""
    goals_by_node: dict[int, list[int]] = {}
    for index, goal in enumerate(model.objective.goals):
        goals_by_node.setdefault(goal.variable % model.node_count, []).append(index)
    groups: dict[Hashable, tuple[Restriction, list[Component]]] = {}
    for component in components:
        restriction = Restriction(model, component, goals_by_node)
        limit_key = coupling.compute_key(component.nodes[: component.action_count])
        key = component.own_nodes if component.is_shared else (restriction.compute_key(), limit_key)
        groups.setdefault(key, (restriction, []))[1].append(component)
        check_limit(len(groups), _MAX_CLASS_COUNT, "distinct components")

    classes = []
    table_size = 0
    for restriction, members in groups.values():
        flat = get_flat_model(restriction.build_model(), FLATTENING_OPTIONS)
        table_size += model.horizon * len(flat.actions) * (len(coupling.capacity) + len(flat.states))
        check_limit(table_size, _MAX_TABLE_SIZE, "demands and rewards")
        check_limit(len(flat.states), _MAX_STATE_COUNT, "states")
        check_limit(len(flat.states) * len(flat.observations), _MAX_OUTCOME_COUNT, "outcomes")
        classes.append(_build_class(model, flat, members, coupling))
    return tuple(classes)


def _build_class(
    model: CompiledMission, flat: FlatModel, members: Sequence[Component], coupling: Coupling
) -> ComponentClass:
    actions = members[0].nodes[: members[0].action_count]
    automaton = build_limit_automaton(
        flat.model.actions, flat.actions, partial(coupling.fits_private_resources, actions)
    )
    stages = (flat.stages[0], *flat.stages)  # [step]
    phases = list(dict.fromkeys(stage.transitions for stage in stages))
    first_entries = compute_offsets(len(phase.probability) for phase in phases)[:-1]
    dynamics = Dynamics(
        phases=np.array([phases.index(stage.transitions) for stage in stages]),
        row_offsets=np.array([phase.row_offsets for phase in phases]) + first_entries[:, None],
        next_state=np.concatenate([phase.next_state for phase in phases], dtype=np.int64),
        observation=np.concatenate([phase.observation for phase in phases], dtype=np.int64),
        probability=np.concatenate([phase.probability for phase in phases]),
        is_legal=np.array([phase.is_legal for phase in phases]),
        rewards=np.array([stage.rewards for stage in stages]) * model.objective.rewards.discounts[:, None, None],
        next_limit_states=automaton.next_states,
    )
    usage = coupling.compute_usage(actions, flat.actions)
    return ComponentClass(
        flat=flat,
        dynamics=dynamics,
        nodes=np.array([member.nodes for member in members]),
        node_count=model.node_count,
        is_shared=members[0].is_shared,
        usage=usage,
        is_allowed=np.array([stage.is_allowed for stage in stages]) & (usage <= coupling.capacity).all(axis=2),
        is_feasible=automaton.is_feasible,
    )
