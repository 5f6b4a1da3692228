"""The kernel that simulates batches of episodes under a decision list, with one episode in each lane.

A *ground rule* is a rule for one member and one amount. Rules read only the belief. The `legal` conditions are
evaluated on the true state, which is sound because they read only what the agent knows.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.lookahead.value_learning.interpreter import execute_routine, fill_rows
from stratagem.agent.lookahead.value_learning.limits import (
    ActionLimits,
    clear_starts,
    find_feasible_lanes,
    record_start,
    reset_limits,
)
from stratagem.agent.lookahead.value_learning.scenarios import InitialStates, Scenarios
from stratagem.agent.lookahead.value_learning.tables import Circuit
from stratagem.agent.lookahead.value_learning.transitions import begin_step, finish_step, reset_scenarios
from stratagem.agent.lookahead.value_learning.vectors import (
    ALL_LANES,
    NO_LANES,
    Mask,
    Singles,
    add_to_row,
    broadcast_number,
    find_greater,
    load_row,
    select_lanes,
    store_row,
)
from stratagem.agent.policy.rules.command_tables import CommandTable, LegalityTable
from stratagem.agent.policy.rules.language import THRESHOLD_TOLERANCE
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, Words
from stratagem.agent.runtime.jit import inline_subroutine, kernel, subroutine

_TRUE_THRESHOLD = 0.5


class QuantityTable(NamedTuple):
    """The quantities, as sparse linear functions of the belief's rows.

    Attributes:
        offsets: [quantity + 1] offsets into `rows` and `weights`.
        rows: The rows.
        weights: Their coefficients.
        step_weights: [quantity] the coefficient of the step's number.
        values: [quantity, lane] the values at the current step.
    """

    offsets: Ints
    rows: Ints
    weights: Singles
    step_weights: Singles
    values: Singles


class GroundRules(NamedTuple):
    """Ground rules in order. A test holds where its sign times its quantity exceeds its threshold.

    Attributes:
        commands: [ground rule] the command.
        quantities: [ground rule, test] the quantity; `UNKNOWN` for an unused test.
        signs: [ground rule, test] 1 or -1.
        thresholds: [ground rule, test] the threshold.
        priority_quantities: [ground rule] the quantity that orders the ground rules of one rule, or `UNKNOWN`.
        priority_signs: [ground rule] 1 if its highest value comes first, else -1.
    """

    commands: Ints
    quantities: Ints
    signs: Singles
    thresholds: Singles
    priority_quantities: Ints
    priority_signs: Singles


class RuleProgram(NamedTuple):
    """A decision list in the kernel's form.

    Attributes:
        ground_rules: Those of all rules.
        offsets: [rule + 1] the range of each rule's ground rules.
        quantities: The distinct quantities that they read.
        open_lanes: [ground rule] scratch space for the lanes in which it may still fire.
        leading_lanes: [ground rule] scratch space for the lanes in which it beats all earlier ones in priority.
    """

    ground_rules: GroundRules
    offsets: Ints
    quantities: Ints
    open_lanes: Words
    leading_lanes: Words


class RuleSimulation(NamedTuple):
    """What one thread needs to simulate. The candidates of `limits` are the commands.

    Attributes:
        discounts: [step] the weight of its reward.
        scheduled_lanes: [step, command] the lanes in which the command starts.
        costs: [lane] the undiscounted cost so far, in units of value.
    """

    circuit: Circuit
    initial: InitialStates
    scenarios: Scenarios
    limits: ActionLimits
    commands: CommandTable
    legality: LegalityTable
    quantities: QuantityTable
    discounts: Singles
    scheduled_lanes: Words
    costs: Singles


@inline_subroutine
def _set_choice(simulation: RuleSimulation, rows: Singles, command: int, lanes: Mask, value: float) -> None:
    """In `lanes`, set the plane of `command` to `value`, and the idle plane of its action to the complement."""
    plane = simulation.commands.planes[command]
    idle_plane = simulation.circuit.action_planes[simulation.limits.candidate_slot[command], 0]
    store_row(rows, plane, select_lanes(lanes, value, load_row(rows, plane)))
    store_row(rows, idle_plane, select_lanes(lanes, 1.0 - value, load_row(rows, idle_plane)))


@subroutine
def _evaluate_nodes(simulation: RuleSimulation, step: int, nodes: Ints) -> None:
    """Compute the true states of the deterministic `nodes`."""
    circuit = simulation.circuit
    for index in range(len(nodes)):
        routine = circuit.node_routines[circuit.program_by_step[step], nodes[index]]
        execute_routine(circuit.code, routine, simulation.scenarios.truth)


@inline_subroutine
def _find_violating_lanes(simulation: RuleSimulation, condition: int) -> Mask:
    """Return the lanes in which `condition` applies to the commands so far, and is false."""
    truth = simulation.scenarios.truth
    exemption_row = simulation.legality.exemption_rows[condition]
    lanes: Mask = find_greater(_TRUE_THRESHOLD, load_row(truth, simulation.legality.condition_rows[condition]))
    applicable_lanes: Mask = find_greater(_TRUE_THRESHOLD, load_row(truth, exemption_row))
    return lanes & applicable_lanes


@inline_subroutine
def _add_if_legal(simulation: RuleSimulation, step: int, command: int, lanes: Mask) -> Mask:
    """Add `command` to the true state in those of `lanes` in which it falsifies no condition, and return them."""
    legality = simulation.legality
    slot = simulation.limits.candidate_slot[command]
    nodes = legality.affected_nodes[legality.affected_offsets[slot] : legality.affected_offsets[slot + 1]]
    conditions = legality.conditions[legality.condition_offsets[slot] : legality.condition_offsets[slot + 1]]
    for index in range(len(conditions)):
        legality.violating_lanes[conditions[index]] = _find_violating_lanes(simulation, conditions[index])
    _set_choice(simulation, simulation.scenarios.truth, command, lanes, 1.0)
    _evaluate_nodes(simulation, step, nodes)
    rejected_lanes = NO_LANES
    for index in range(len(conditions)):
        new_lanes = _find_violating_lanes(simulation, conditions[index]) & ~legality.violating_lanes[conditions[index]]
        rejected_lanes |= lanes & new_lanes
    if rejected_lanes:
        _set_choice(simulation, simulation.scenarios.truth, command, rejected_lanes, 0.0)
        _evaluate_nodes(simulation, step, nodes)
    return lanes & ~rejected_lanes


@subroutine
def _try_command(simulation: RuleSimulation, step: int, command: int, lanes: Mask) -> None:
    """Start `command` in those of `lanes` in which the limits and `legal` allow it."""
    limits = simulation.limits
    commands = simulation.commands
    lanes = find_feasible_lanes(limits, step, command, lanes)
    if not lanes:
        return
    option = limits.options[step, command]
    if commands.steps[commands.step_offsets[option]] == step:
        lanes = _add_if_legal(simulation, step, command, lanes)
    record_start(limits, step, command, lanes)
    add_to_row(simulation.costs, 0, select_lanes(lanes, limits.costs[option], 0.0))
    for index in range(commands.step_offsets[option], commands.step_offsets[option + 1]):
        simulation.scheduled_lanes[commands.steps[index], command] |= lanes


@inline_subroutine
def _compute_quantities(table: QuantityTable, quantities: Ints, belief: Singles, step: int) -> None:
    for index in range(len(quantities)):
        quantity = quantities[index]
        value = broadcast_number(table.step_weights[quantity] * step)
        for entry in range(table.offsets[quantity], table.offsets[quantity + 1]):
            value += load_row(belief, table.rows[entry]) * table.weights[entry]
        store_row(table.values, quantity, value)


@inline_subroutine
def _find_matching_lanes(rules: GroundRules, rule: int, values: Singles) -> Mask:
    lanes = ALL_LANES
    for test in range(rules.quantities.shape[1]):
        if rules.quantities[rule, test] != UNKNOWN:
            signed_values = load_row(values, rules.quantities[rule, test]) * rules.signs[rule, test]
            lanes &= find_greater(signed_values, rules.thresholds[rule, test])
    return lanes


@inline_subroutine
def _fire_leaders(simulation: RuleSimulation, program: RuleProgram, step: int, first: int, end: int) -> bool:
    """Try each lane's open ground rule of the highest priority among `first:end`. Return whether there was one."""
    rules = program.ground_rules
    best_keys = broadcast_number(-np.inf)
    for rule in range(first, end):
        lanes = program.open_lanes[rule]
        if lanes:
            lanes = find_feasible_lanes(simulation.limits, step, rules.commands[rule], lanes)
            program.open_lanes[rule] = lanes
            keys = load_row(simulation.quantities.values, rules.priority_quantities[rule]) * rules.priority_signs[rule]
            lanes &= find_greater(keys, best_keys + THRESHOLD_TOLERANCE)
            best_keys = select_lanes(lanes, keys, best_keys)
        program.leading_lanes[rule] = lanes
    served_lanes = NO_LANES
    for rule in range(end - 1, first - 1, -1):
        lanes = program.leading_lanes[rule] & ~served_lanes
        if lanes:
            served_lanes |= lanes
            program.open_lanes[rule] &= ~lanes
            _try_command(simulation, step, rules.commands[rule], lanes)
    return bool(served_lanes)


@inline_subroutine
def _apply_rule(simulation: RuleSimulation, program: RuleProgram, step: int, first: int, end: int) -> None:
    """Fire the ground rules `first:end` of one rule."""
    rules = program.ground_rules
    has_open_rules = False
    for rule in range(first, end):
        lanes = _find_matching_lanes(rules, rule, simulation.quantities.values)
        program.open_lanes[rule] = lanes
        if rules.priority_quantities[rule] != UNKNOWN:
            has_open_rules = True
        elif lanes:
            _try_command(simulation, step, rules.commands[rule], lanes)
    while has_open_rules:
        has_open_rules = _fire_leaders(simulation, program, step, first, end)


@inline_subroutine
def _prepare_decision(simulation: RuleSimulation, step: int) -> None:
    """Set the true actions to the starts of earlier schedules, and evaluate the `legal` conditions for them."""
    truth = simulation.scenarios.truth
    action_planes = simulation.circuit.action_planes
    clear_starts(simulation.limits)
    for slot in range(len(action_planes)):
        fill_rows(truth, action_planes[slot, 0] + 1, action_planes[slot, 1], 0.0)
        store_row(truth, action_planes[slot, 0], 1.0)
    _write_commands(simulation, truth, step)
    _evaluate_nodes(simulation, step, simulation.legality.nodes)


@subroutine
def _write_commands(simulation: RuleSimulation, rows: Singles, step: int) -> None:
    for command in range(len(simulation.commands.planes)):
        if simulation.scheduled_lanes[step, command]:
            _set_choice(simulation, rows, command, simulation.scheduled_lanes[step, command], 1.0)


@kernel
def simulate_rules(
    simulation: RuleSimulation, program: RuleProgram, first_seed: np.uint64, rewards: Singles, costs: Singles
) -> None:
    """Simulate whole episodes, in batches with consecutive seeds.

    Args:
        simulation: The mission and the memory.
        program: The decision list.
        first_seed: The seed of the first batch.
        rewards: [batch, lane] receives the discounted reward, without its constant part.
        costs: [batch, lane] receives the nominal cost, in units of value.
    """
    circuit = simulation.circuit
    scenarios = simulation.scenarios
    commands = simulation.commands
    for batch in range(len(rewards)):
        seed = first_seed + np.uint64(batch)
        reset_scenarios(simulation.initial, scenarios, seed)
        reset_limits(simulation.limits)
        store_row(simulation.costs, 0, 0.0)
        total_rewards = broadcast_number(0.0)
        for step in range(1, len(simulation.discounts)):
            begin_step(circuit, simulation.initial, scenarios, step, seed)
            _prepare_decision(simulation, step)
            _compute_quantities(simulation.quantities, program.quantities, scenarios.belief, step)
            for rule in range(len(program.offsets) - 1):
                _apply_rule(simulation, program, step, program.offsets[rule], program.offsets[rule + 1])
            for index in range(commands.mandatory_offsets[step], commands.mandatory_offsets[step + 1]):
                _try_command(simulation, step, commands.mandatory_commands[index], ALL_LANES)
            _write_commands(simulation, scenarios.belief, step)
            for command in range(len(commands.planes)):
                simulation.scheduled_lanes[step, command] = NO_LANES
            total_rewards += (
                finish_step(circuit, simulation.initial, scenarios, step, seed) * simulation.discounts[step]
            )
        store_row(rewards, batch, total_rewards)
        store_row(costs, batch, load_row(simulation.costs, 0))
