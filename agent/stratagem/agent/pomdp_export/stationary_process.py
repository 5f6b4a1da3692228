"""A mission as a stationary process with an infinite horizon, which is all that a `.pomdp` file can state.

- A finite horizon is unrolled: the state includes the step, and the last step leads to an absorbing state.
- An action that a step does not allow acts as the cheapest one that it allows.
- If something uncertain is observed before the first action, a step is prepended in which that happens.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stratagem.agent.errors import FieldPath, InvalidInput
from stratagem.agent.formats.pomdp.cassandra_writer import is_valid_name
from stratagem.agent.formats.pomdp.distributions import MAX_PROBABILITY_COUNT
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.nodes import BOOLEAN_STATES
from stratagem.agent.model.ongoing.shifting import is_stationary
from stratagem.agent.model.schema.actions import Supply
from stratagem.agent.model.schema.size_limits import MAX_STATES
from stratagem.agent.runtime.arrays import Floats, Ints, concatenate_ranges
from stratagem.agent.tabular.expansion import Expansion, JointTable
from stratagem.agent.tabular.flat_model import FlatModel, FlatStage
from stratagem.agent.tabular.flattening import FlatteningOptions, get_flat_model
from stratagem.agent.tabular.schedule import ScheduleRequest
from stratagem.agent.tabular.step_network import get_step_network


class Outcomes(NamedTuple):
    """The joint distribution of the next state and the observation. Each field is [entry], in the order of `state`."""

    state: Ints
    action: Ints
    next_state: Ints
    observation: Ints
    probability: Floats


@dataclass(frozen=True)
class StationaryProcess:
    """A POMDP in which an observation may depend on both states of a transition.

    Attributes:
        notes: Sentences on how it differs from the mission.
        discount: The discount factor.
        action_labels: [action]
        state_labels: [state]
        observation_labels: [observation]
        start: [state] The initial probability.
        outcomes: The dynamics.
        rewards: [state, action] The expected reward.
    """

    notes: list[str]
    discount: float
    action_labels: list[str]
    state_labels: list[str]
    observation_labels: list[str]
    start: Floats
    outcomes: Outcomes
    rewards: Floats


def check_export_size(count: int, max_count: int, quantity: str) -> None:
    """Raise `InvalidInput` if the file would have more than `max_count` of a `quantity`, which is a plural noun."""
    if count > max_count:
        message = f"as .pomdp, the mission would have more than {max_count:,} {quantity}"
        raise InvalidInput(f"{message}; use fewer nodes, states or, if the horizon is finite, steps")


def build_stationary_process(model: CompiledMission) -> StationaryProcess:
    """Return a process with the same optimal value as the mission.

    Raises:
        InvalidInput: The mission is too large, or has a feature that the process cannot express.
    """
    for field_path in _list_unsupported_fields(model):
        raise InvalidInput("cannot be written as .pomdp; remove it", field_path)
    for parameter in model.parameters.values():
        raise InvalidInput("is a prior, which cannot be written as .pomdp; give a number", parameter.field_path)
    flat = get_flat_model(model, FlatteningOptions(is_reduced=False))
    for step, stage in enumerate(flat.stages, 1):
        if not stage.is_allowed.any():
            raise InvalidInput(f"no action is possible at step {step}; raise the capacities", ("resources",))
    actions = np.flatnonzero(np.any([stage.is_allowed for stage in set(flat.stages)], axis=0))
    build_process = _build_ongoing_process if model.mission.is_ongoing else _build_unrolled_process
    process, first_states = build_process(flat, actions)
    return _prepend_initial_observation(process, flat, first_states)


def _list_unsupported_fields(model: CompiledMission) -> list[FieldPath]:
    """Return the fields that constrain a policy across steps, or that condition the first step."""
    mission = model.mission
    fields: list[FieldPath] = [(key,) for key in ("constraints", "observed") if getattr(mission, key)]
    if mission.budget is not None:
        fields.append(("budget",))
    for name, supply in mission.resources.items():
        if isinstance(supply, Supply) and not supply.by_step:
            fields.append(("resources", name, "stock"))
    for name, action in mission.actions.items():
        keys = action.model_dump(include={"schedules", "max_times", "after", "duration", "as_"}, exclude_defaults=True)
        fields += [("actions", name, key) for key in keys]
    return fields


def _build_ongoing_process(flat: FlatModel, actions: Ints) -> tuple[StationaryProcess, Ints]:
    """Return the process of a mission whose steps are all alike, and the flat states of its first states."""
    if len(set(flat.stages)) > 1 or not is_stationary(flat.model):
        message = "is `ongoing`, but the steps differ, which .pomdp cannot express; give a number of steps"
        raise InvalidInput(message, ("horizon",))
    states = np.arange(len(flat.states))
    check_export_size(len(states), MAX_STATES, "states")
    outcomes, rewards = _select_outcomes(flat.stages[0], states, actions)
    labels = [_format_label(flat.describe_state(state)) for state in states.tolist()]
    return _assemble_process(flat, actions, labels, flat.initial_probabilities, outcomes, rewards), states


def _build_unrolled_process(flat: FlatModel, actions: Ints) -> tuple[StationaryProcess, Ints]:
    """Return the process over the reachable pairs of a step and a state, and the flat states of step 1."""
    first_states = np.flatnonzero(flat.initial_probabilities)
    states = first_states
    labels: list[str] = []
    layers = []
    rewards = []
    entry_count = 0
    for step, stage in enumerate(flat.stages, 1):
        first_index = len(labels)
        check_export_size(first_index + len(states) + 1, MAX_STATES, "states")
        labels += [f"t{step}_{_format_label(flat.describe_state(state))}" for state in states.tolist()]
        outcomes, stage_rewards = _select_outcomes(stage, states, actions)
        rewards.append(stage_rewards)
        if step == len(flat.stages):
            layers.append(_lead_to_state(range(first_index, len(labels) + 1), len(actions), len(labels)))
            break
        states, next_indices = np.unique(outcomes.next_state, return_inverse=True)
        layers.append(outcomes._replace(state=first_index + outcomes.state, next_state=len(labels) + next_indices))
        entry_count += len(next_indices)
        check_export_size(entry_count, MAX_PROBABILITY_COUNT, "probabilities")
    labels.append("end")
    rewards.append(np.zeros((1, len(actions))))
    start = np.zeros(len(labels))
    start[: len(first_states)] = flat.initial_probabilities[first_states]
    process = _assemble_process(flat, actions, labels, start, _concatenate_outcomes(layers), np.concatenate(rewards))
    notes = [f"A state includes its step. After step {len(flat.stages)}, the state `end` earns nothing."]
    if not all(stage.is_allowed[actions].all() for stage in flat.stages):
        notes.append("An action that its step does not allow acts as the cheapest one that it allows.")
    return replace(process, notes=notes), first_states


def _select_outcomes(stage: FlatStage, states: Ints, actions: Ints) -> tuple[Outcomes, Floats]:
    """Return a stage's outcomes and rewards [state, action], indexed by position in `states` and `actions`."""
    transitions = stage.transitions
    executed_actions = np.where(stage.is_allowed[actions], actions, stage.is_allowed.argmax())
    rows = (states[:, None] * len(stage.is_allowed) + executed_actions).ravel()
    lengths = transitions.row_offsets[rows + 1] - transitions.row_offsets[rows]
    check_export_size(int(lengths.sum()), MAX_PROBABILITY_COUNT, "probabilities")
    entries = concatenate_ranges(transitions.row_offsets[rows], lengths)
    state_positions, action_positions = np.divmod(np.arange(len(rows)).repeat(lengths), len(actions))
    outcomes = Outcomes(
        state=state_positions,
        action=action_positions,
        next_state=transitions.next_state[entries],
        observation=transitions.observation[entries],
        probability=transitions.probability[entries],
    )
    return outcomes, stage.rewards[np.ix_(states, executed_actions)]


def _lead_to_state(states: range, action_count: int, next_state: int) -> Outcomes:
    """Return outcomes in which every action leads from `states` to `next_state`, with the first observation."""
    positions, actions = np.divmod(np.arange(len(states) * action_count), action_count)
    count = len(actions)
    return Outcomes(
        states.start + positions, actions, np.full(count, next_state), np.zeros(count, np.int64), np.ones(count)
    )


def _concatenate_outcomes(parts: list[Outcomes]) -> Outcomes:
    return Outcomes._make(np.concatenate(arrays) for arrays in zip(*parts, strict=True))


def _assemble_process(
    flat: FlatModel, actions: Ints, state_labels: list[str], start: Floats, outcomes: Outcomes, rewards: Floats
) -> StationaryProcess:
    """Return the process, with only those observations that occur."""
    observations, observation_indices = np.unique(outcomes.observation, return_inverse=True)
    check_export_size(len(observations), MAX_STATES, "observations")
    return StationaryProcess(
        notes=[],
        discount=flat.discount,
        action_labels=[
            _format_label(flat.describe_action(action), len(flat.model.actions.specs)) for action in actions.tolist()
        ],
        state_labels=state_labels,
        observation_labels=[
            _format_label(flat.describe_observation(index), flat.observations.shape[1])
            for index in observations.tolist()
        ],
        start=start,
        outcomes=outcomes._replace(observation=observation_indices),
        rewards=rewards,
    )


def _prepend_initial_observation(process: StationaryProcess, flat: FlatModel, first_states: Ints) -> StationaryProcess:
    """Return the process with a first step that reveals the `seen: before` nodes of step 1, if they are uncertain.

    Args:
        process: A process that starts before those nodes are observed.
        flat: The flat mission.
        first_states: The flat state of each of the first states of the process.
    """
    model = flat.model
    nodes = [node for node in model.chance_nodes.values() if model.nodes[node].observability == "before"]
    if not nodes:
        return process
    network = get_step_network(model)
    state_columns = [network.shift_column(column, 1) for column in flat.layout.state_columns]
    observed_columns = [network.shift_column(node, 1) for node in nodes]
    given_columns = frozenset([*range(len(model.actions.specs)), *network.interface_columns])
    request = ScheduleRequest(given_columns, frozenset(state_columns + observed_columns), frozenset())
    expansion = Expansion(model.network, JointTable(dict.fromkeys(given_columns, np.zeros(1, np.int16)), np.ones(1)))
    for _ in expansion.apply_schedule(network.get_schedule(0, request), {}):
        pass
    expansion.merge_rows()
    observed_rows = np.column_stack([expansion.columns[column] for column in observed_columns])
    observations, observation_indices = np.unique(observed_rows, axis=0, return_inverse=True)
    if len(observations) == 1:
        return process

    action_count = len(process.action_labels)
    check_export_size(action_count * len(observed_rows), MAX_PROBABILITY_COUNT, "probabilities")
    states = flat.state_index.find_rows([expansion.columns[column] for column in state_columns], len(observed_rows))
    actions, rows = np.divmod(np.arange(action_count * len(observed_rows)), len(observed_rows))
    first_outcomes = Outcomes(
        state=np.full(len(rows), len(process.state_labels)),
        action=actions,
        next_state=first_states.searchsorted(states)[rows],
        observation=len(process.observation_labels) + observation_indices[rows],
        probability=expansion.weights[rows],
    )
    observation_labels = [
        "first_"
        + _format_label(
            {model.nodes[node].name: model.nodes[node].states[state] for node, state in zip(nodes, row, strict=True)}
        )
        for row in observations.tolist()
    ]
    note = (
        "The first step, from the state `begin`, only observes. All rewards are divided by the discount to offset it."
    )
    return replace(
        process,
        notes=[*process.notes, note],
        state_labels=[*process.state_labels, "begin"],
        observation_labels=process.observation_labels + observation_labels,
        start=np.append(np.zeros(len(process.start)), 1),
        outcomes=_concatenate_outcomes([process.outcomes, first_outcomes]),
        rewards=np.vstack((process.rewards / process.discount, np.zeros(action_count))),
    )


def _format_label(states: Mapping[str, str], node_count: int = 1) -> str:
    """Return a label such as `stock-3_open-true`, or only the state's name if that identifies it among `node_count`."""
    if len(states) == node_count == 1:
        (state,) = states.values()
        if is_valid_name(state) and state not in BOOLEAN_STATES:
            return state
    return "_".join(f"{node}-{state}" for node, state in states.items()) or "none"
