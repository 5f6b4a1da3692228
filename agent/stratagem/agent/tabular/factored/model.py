"""A mission whose state is always known, as a factored MDP. It omits the same limits as a flat model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import inf, prod

import numpy as np

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States
from stratagem.agent.tabular import limits
from stratagem.agent.tabular.factored.backup import BellmanOperator, Policy, estimate_maximum_seconds
from stratagem.agent.tabular.factored.factors import ACTION_AXIS, FactorBuilder, Table, TransitionFactor
from stratagem.agent.tabular.factored.lookahead import compute_row_expectations
from stratagem.agent.tabular.factored.state_rewards import ColumnRewards, move_state_rewards
from stratagem.agent.tabular.factored.state_variables import StateVariable, TransitionScope, find_state_variables
from stratagem.agent.tabular.factored.step_graph import Domain, StepGraph
from stratagem.agent.tabular.joint_actions import JointActions, enumerate_joint_actions
from stratagem.agent.tabular.layout import Layout, build_layout
from stratagem.agent.tabular.limits import NotTabularError, WorkMeter
from stratagem.agent.tabular.phases import group_steps
from stratagem.agent.tabular.step_network import get_step_network
from stratagem.agent.tabular.step_objectives import StepObjective

MAX_STATE_COUNT = 2**22
_MAX_COLUMN_COMBINATIONS = 2**32  # Before the reductions of `state_variables`.
_MAX_COLUMN_COUNT = 32
_MAX_ACTION_VALUE_COUNT = 2**27  # States times joint actions.
_SETUP_WORK_PER_NODE = 500  # In each phase.


@dataclass(frozen=True, eq=False)
class FactoredTransitions:
    """The dynamics of one phase: its `factors`, their `operator`, and the `legality` of the joint actions."""

    factors: Sequence[TransitionFactor]
    operator: BellmanOperator
    legality: Table


@dataclass(frozen=True, eq=False)
class FactoredStage:
    """One step, with the attributes of a `FlatStage`."""

    transitions: FactoredTransitions
    rewards: Table
    is_allowed: Bools

    def back_up_values(self, next_values: Floats) -> tuple[Floats, Policy]:
        """Call `BellmanOperator.back_up_values` with the tables of this stage."""
        transitions = self.transitions
        return transitions.operator.back_up_values(next_values, self.rewards, transitions.legality, self.is_allowed)


@dataclass(frozen=True, eq=False)
class FactoredModel:
    """The factored form of a mission. A *state* is an index into the product of its state variables.

    Attributes:
        layout: The columns of the state.
        variables: The state variables.
        actions: [joint action, action] the commands, as in `FlatModel`.
        stages: [step - 1] the steps. Equal ones are the same object.
        state_rewards: [step - 1] the rewards that the stages and the values omit, since the previous stage has them.
        discount: The discount factor.
        is_ongoing: Whether the last stage repeats forever.
    """

    layout: Layout
    variables: Sequence[StateVariable]
    actions: States
    stages: tuple[FactoredStage, ...]
    state_rewards: tuple[ColumnRewards, ...]
    discount: float
    is_ongoing: bool

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """[state variable] the number of its values."""
        return tuple(variable.domain.size for variable in self.variables)

    @property
    def state_count(self) -> int:
        """The number of states."""
        return prod(self.shape)

    @cached_property
    def byte_count(self) -> int:
        """The approximate memory of its tables, and of the offsets of their backups."""
        stages = set(self.stages)
        byte_count = sum({id(stage.rewards): stage.rewards.values.nbytes for stage in stages}.values())
        for transitions in {stage.transitions for stage in stages}:
            byte_count += transitions.legality.values.nbytes + 3 * np.dtype(np.int64).itemsize * self.state_count
            byte_count += sum(3 * factor.probability.nbytes for factor in transitions.factors)
        return byte_count

    @cached_property
    def backup_seconds(self) -> float:
        """The estimated time of the slowest stage's backup."""
        return max(stage.transitions.operator.seconds for stage in set(self.stages))

    @cached_property
    def repetition_counts(self) -> list[int]:
        """[step - 1] the number of steps directly before it that have the same stage."""
        return [count for _, run in groupby(self.stages) for count, _ in enumerate(run)]

    def get_stage(self, step: int) -> FactoredStage:
        """Return the stage of `step`, from 1 on. The last stage stands for all later ones."""
        return self.stages[min(step, len(self.stages)) - 1]

    def find_states(self, columns: Mapping[int, States]) -> Ints | None:
        """Return the state [row] of the rows of the state `columns`, or None if one is unreachable."""
        values = [variable.find_values(columns) for variable in self.variables]
        if any((variable_values == UNKNOWN).any() for variable_values in values):
            return None
        return np.asarray(np.ravel_multi_index(values, self.shape), np.int64)

    def get_coordinates(self, states: Ints, actions: Ints) -> dict[int, Ints]:
        """Return, by axis, the value [row] in one row for each of `states` with each of the joint `actions`."""
        state_values = np.unravel_index(states.repeat(len(actions)), self.shape)
        return dict(enumerate(state_values)) | {ACTION_AXIS: np.tile(actions, len(states))}

    def compute_expectations(
        self, stage: FactoredStage, coordinates: Mapping[int, Ints], next_values: Floats
    ) -> Floats:
        """Return the expectation [row] of `next_values` [state], for the rows of `get_coordinates`.

        Raises:
            NotTabularError: The rows have too many outcomes.
        """
        return compute_row_expectations(stage.transitions.factors, coordinates, next_values.reshape(self.shape))

    def find_likeliest_successor(self, stage: FactoredStage, state: int, action: int) -> int:
        """Return the most probable next state."""
        coordinates = [*map(int, np.unravel_index(state, self.shape)), action]
        next_values = [0] * len(self.shape)
        for factor in stage.transitions.factors:
            row = factor.rows.values[tuple(coordinates[axis] for axis in factor.rows.axes)]
            start, end = factor.row_offsets[row : row + 2]
            entry = start + factor.probability[start:end].argmax()
            for axis, values in factor.next_values.items():
                next_values[axis] = values[entry]
        return int(np.ravel_multi_index(next_values, self.shape))


def build_factored_model(model: CompiledMission, meter: WorkMeter, max_backup_seconds: float = inf) -> FactoredModel:
    """Return the factored form of a mission that has an additive objective, and no priors or limits across steps.

    Args:
        model: The mission.
        meter: It limits the work.
        max_backup_seconds: The limit on the estimated time of one backup.

    Raises:
        NotTabularError: The state is hidden, or the mission is too large.
    """
    network = get_step_network(model)
    meter.add_work(_SETUP_WORK_PER_NODE * model.node_count + model.horizon)
    layout = build_layout(network, "sufficient", ())
    if not (layout.is_fully_observed and layout.state_columns):
        raise NotTabularError("a factored model needs a state that is always known")
    limits.check_limit(len(layout.state_columns), _MAX_COLUMN_COUNT, "state variables")
    combination_count = prod(map(network.get_state_count, layout.state_columns))
    limits.check_limit(combination_count, _MAX_COLUMN_COMBINATIONS, "states")
    actions = enumerate_joint_actions(model.actions)
    if not all(mask.any() for mask in actions.step_masks):
        raise NotTabularError("no joint action is within the capacities; raise them", ("resources",))

    step_groups = group_steps(network, layout)
    meter.add_work(_SETUP_WORK_PER_NODE * model.node_count * len(step_groups))
    graphs = [StepGraph(network, steps[0], meter) for steps in step_groups]
    objectives, state_rewards = move_state_rewards(graphs[0], layout.state_columns)
    scope = TransitionScope(
        graphs=graphs,
        state_columns=layout.state_columns,
        actions=_create_action_domain(model, actions.choices),
        reward_columns=sorted({column for objective in set(objectives) for column in objective.column_rewards}),
    )
    variables = find_state_variables(scope)
    sizes = {ACTION_AXIS: len(actions.choices)} | {axis: entry.domain.size for axis, entry in enumerate(variables)}
    limits.check_limit(prod(sizes.values()) // sizes[ACTION_AXIS], MAX_STATE_COUNT, "states")
    limits.check_limit(prod(sizes.values()), _MAX_ACTION_VALUE_COUNT, "pairs of a state and a joint action")
    _check_backup_seconds(estimate_maximum_seconds(sizes), max_backup_seconds)

    stage_by_step: dict[int, FactoredStage] = {}
    for steps, graph in zip(step_groups, scope.graphs, strict=True):
        builder = FactorBuilder(scope, graph, variables)
        factors = builder.build_factors()
        operator = BellmanOperator(factors, sizes)
        _check_backup_seconds(operator.seconds, max_backup_seconds)
        transitions = FactoredTransitions(factors, operator, builder.build_legality())
        stage_by_step |= _build_stages(
            model, actions, builder, transitions, {step: objectives[step - 1] for step in steps}
        )
    stages = tuple(stage_by_step[step] for step in sorted(stage_by_step))
    if model.mission.is_ongoing and len(set(stages[1:])) > 1:
        raise NotTabularError("a factored model of an ongoing mission needs the same stage at each step from 2 on")
    discount = float(model.objective.rewards.discount)
    return FactoredModel(layout, variables, actions.choices, stages, state_rewards, discount, model.mission.is_ongoing)


def _check_backup_seconds(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise NotTabularError(f"one backup would take {seconds:.2g} s, and may take {max_seconds:.2g} s")


def _create_action_domain(model: CompiledMission, choices: States) -> Domain:
    """Return `TransitionScope.actions` for the joint actions `choices` [joint action, action]."""
    commands = dict(enumerate(np.ascontiguousarray(choices.T)))
    executed_nodes = model.legality.executed_nodes if model.legality else {}
    return Domain(len(choices), commands | {node: commands[action] for action, node in executed_nodes.items()})


def _build_stages(
    model: CompiledMission,
    actions: JointActions,
    builder: FactorBuilder,
    transitions: FactoredTransitions,
    objectives: Mapping[int, StepObjective],
) -> dict[int, FactoredStage]:
    """Return the stage of each step of one phase, given their `objectives` by step."""
    rewards: dict[StepObjective, Table] = {}
    stages: dict[tuple[StepObjective, int], FactoredStage] = {}
    stage_by_step = {}
    for step, objective in objectives.items():
        mask = actions.step_masks[step - 1]
        if objective not in rewards:
            rewards[objective] = builder.build_rewards(objective, model.objective.cost_weight * actions.costs)
        if (objective, id(mask)) not in stages:
            if not has_legal_actions(transitions.legality, mask):
                raise NotTabularError("a state has no joint action that is both legal and within the limits")
            stages[objective, id(mask)] = FactoredStage(transitions, rewards[objective], mask)
        stage_by_step[step] = stages[objective, id(mask)]
    return stage_by_step


def has_legal_actions(legality: Table, is_allowed: Bools) -> bool:
    """Return whether every state has a legal joint action among those of `is_allowed` [joint action]."""
    if ACTION_AXIS not in legality.axes:
        return bool(is_allowed.any())
    dimension = legality.axes.index(ACTION_AXIS)
    return bool(legality.values.compress(is_allowed, dimension).any(axis=dimension).all())
