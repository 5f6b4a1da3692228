"""Compiles the commands of a vocabulary, with their limits and their `legal` conditions, to the kernel's tables.

A *slot* is an index in `RowLayout.actions`, and a node is given by its index in `RowLayout.nodes`.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.sampling.simd import ZEROS_ROW
from stratagem.agent.lookahead.value_learning.circuit import CompiledCircuit
from stratagem.agent.lookahead.value_learning.limits import ActionLimits, build_action_limits
from stratagem.agent.model.action_set import NEVER_STEP
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.constraint_counters import ConstraintCounters
from stratagem.agent.model.step_structure import find_step_ancestors
from stratagem.agent.policy.rules.language import Command
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, Words, compute_offsets, to_int_array


class CommandTable(NamedTuple):
    """What the commands do.

    Attributes:
        planes: [command] the plane of its choice.
        step_offsets: [option + 1] offsets into `steps`.
        steps: The steps at which each option starts its action.
        mandatory_offsets: [step + 1] offsets into `mandatory_commands`.
        mandatory_commands: The commands that are tried at each step after all rules.
    """

    planes: Ints
    step_offsets: Ints
    steps: Ints
    mandatory_offsets: Ints
    mandatory_commands: Ints


class LegalityTable(NamedTuple):
    """The `legal` conditions.

    Attributes:
        nodes: The nodes after the early stage that the conditions depend on, in topological order.
        affected_offsets: [slot + 1] offsets into `affected_nodes`.
        affected_nodes: Those of `nodes` that depend on each action.
        condition_offsets: [slot + 1] offsets into `conditions`.
        conditions: The conditions that depend on each action, or belong to it.
        condition_rows: [condition] the row that is 1 where it is true.
        exemption_rows: [condition] the row that is 1 where it does not apply, because its owner is idle.
        violating_lanes: [condition] scratch space.
    """

    nodes: Ints
    affected_offsets: Ints
    affected_nodes: Ints
    condition_offsets: Ints
    conditions: Ints
    condition_rows: Ints
    exemption_rows: Ints
    violating_lanes: Words


def build_command_tables(
    model: CompiledMission, circuit: CompiledCircuit, counters: ConstraintCounters, commands: Sequence[Command]
) -> tuple[CommandTable, ActionLimits]:
    """Return the table of `commands`, and the limits whose candidates they are."""
    actions = model.actions
    index_by_command = {command: index for index, command in enumerate(commands)}
    command_actions = to_int_array(actions.index_by_name[command.name] for command in commands)
    durations = to_int_array(
        actions.specs[action].durations[command.choice]
        for action, command in zip(command_actions, commands, strict=True)
    )
    options = np.full((model.horizon + 1, len(commands)), UNKNOWN)
    mandatory_commands: list[list[int]] = [[] for _ in options]
    mandatory_options = set(counters.mandatory_options.tolist())
    cheapest_last = np.flatnonzero(counters.decision_step < NEVER_STEP)[::-1]
    for option in cheapest_last.tolist():
        action = counters.action.item(option)
        decision_step = counters.decision_step.item(option)
        steps = counters.step[counters.step_offsets[option] : counters.step_offsets[option + 1]].tolist()
        schedule = tuple(steps) if actions.specs[action].schedules else ()
        index = index_by_command.get(Command(actions.names[action], counters.choice.item(option), schedule))
        if index is None:  # The action affects nothing.
            continue
        options[decision_step, index] = option
        if schedule:  # Its duration counts from the step at which it is decided.
            durations[index] = actions.specs[action].durations[commands[index].choice] + steps[0] - decision_step
        if option in mandatory_options:
            mandatory_commands[decision_step].append(index)
    planes = circuit.layout.planes
    table = CommandTable(
        planes=to_int_array(planes[actions.index_by_name[name], 0][choice] for name, choice, _ in commands),
        step_offsets=counters.step_offsets,
        steps=counters.step,
        mandatory_offsets=compute_offsets(map(len, mandatory_commands)),
        mandatory_commands=to_int_array(chain(*mandatory_commands)),
    )
    slots = np.searchsorted(circuit.layout.actions, command_actions)
    limits = build_action_limits(actions, circuit, counters)
    return table, limits._replace(options=options, candidate_slot=slots, durations=durations)


def build_legality_table(model: CompiledMission, circuit: CompiledCircuit) -> LegalityTable:
    """Return the tests of the actions. A condition that the layout lacks affects nothing, and is left out."""
    layout = circuit.layout
    conditions = [
        condition
        for condition in (model.legality.conditions if model.legality else ())
        if (condition.node, 0) in layout.planes and (condition.owner is None or (condition.owner, 0) in layout.planes)
    ]
    needed_nodes = find_step_ancestors(model, (condition.node for condition in conditions))
    nodes = sorted(needed_nodes.difference(layout.actions, circuit.information.early_nodes))
    affected_nodes = _list_descendants(model, layout.actions, nodes)
    slot_conditions = [
        [index for index, condition in enumerate(conditions) if condition.owner == action or condition.node in affected]
        for action, affected in zip(layout.actions, map(set, affected_nodes), strict=True)
    ]
    return LegalityTable(
        nodes=np.searchsorted(layout.nodes, nodes),
        affected_offsets=compute_offsets(map(len, affected_nodes)),
        affected_nodes=np.searchsorted(layout.nodes, list(chain(*affected_nodes))),
        condition_offsets=compute_offsets(map(len, slot_conditions)),
        conditions=to_int_array(chain(*slot_conditions)),
        condition_rows=to_int_array(layout.planes[condition.node, 0][1] for condition in conditions),
        exemption_rows=to_int_array(
            ZEROS_ROW if condition.owner is None else layout.planes[condition.owner, 0][0] for condition in conditions
        ),
        violating_lanes=np.zeros(len(conditions), np.uint64),
    )


def _list_descendants(model: CompiledMission, actions: Sequence[int], nodes: Sequence[int]) -> list[list[int]]:
    """Return, for each of `actions`, those of the topologically ordered `nodes` that depend on it within the step."""
    actions_by_node = {action: {action} for action in actions}
    descendants: dict[int, list[int]] = {action: [] for action in actions}
    for node in nodes:
        parents = (parent for parent, lag in model.lagged_parents[node] if not lag)
        actions_by_node[node] = {action for parent in parents for action in actions_by_node.get(parent, ())}
        for action in actions_by_node[node]:
            descendants[action].append(node)
    return list(descendants.values())
