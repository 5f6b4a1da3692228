"""Selects, in each lane, the joint action that maximizes the expected reward plus the value of the afterstate.

The maximization is lazy greedy: it computes each candidate's *gain* over doing nothing, and adds candidates in
descending order of gain while they are feasible, each only if it still gains after those before it. A candidate that
changes no feature and earns nothing is never taken.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.sampling.simd import find_lowest_bit
from stratagem.agent.lookahead.value_learning.interpreter import execute_routine
from stratagem.agent.lookahead.value_learning.limits import (
    ActionLimits,
    clear_starts,
    find_feasible_lanes,
    record_start,
)
from stratagem.agent.lookahead.value_learning.network import (
    BIAS_ROW,
    FIRST_FEATURE_ROW,
    OUTPUT_ROW,
    ValueNetwork,
    add_feature,
    compute_output,
    find_nonzero_lanes,
)
from stratagem.agent.lookahead.value_learning.tables import Circuit
from stratagem.agent.lookahead.value_learning.transitions import derive_seed
from stratagem.agent.lookahead.value_learning.vectors import (
    ALL_LANES,
    FIRST_LANE,
    LANE_COUNT,
    NO_LANES,
    Mask,
    Singles,
    Vector,
    add_to_row,
    allocate_rows,
    broadcast_number,
    find_greater,
    load_row,
    sample_uniform,
    select_lanes,
    store_row,
    take_magnitude,
    take_maximum,
)
from stratagem.agent.runtime.arrays import Words
from stratagem.agent.runtime.jit import inline_subroutine, subroutine

_MIN_CHANGE = 1e-4  # A candidate that changes a probability by less has no effect on it.
# When these lanes explore, they add nothing to the random candidate. The gains compare the afterstates of single
# candidates, which training would otherwise never reach where the policy starts several actions.
_SINGLE_CANDIDATE_LANES = np.uint64(0xFFFFFFFF00000000)


class PolicyMemory(NamedTuple):
    """The state of the policy in one batch.

    Attributes:
        inputs: [feature, lane] the features that `preactivations` reflects.
        preactivations: [lane, unit] those of the hidden layer for the joint action so far.
        values: [lane] the network's output for them.
        trial_preactivations: The same as `preactivations`, with the last evaluated candidate.
        trial_values: The same as `values`, with that candidate.
        differences: [lane] the change of one feature.
        gains: [candidate, lane] the gain of the candidate alone.
        trial_gains: [lane] the gain of the last evaluated candidate, after the joint action so far.
        open_lanes: [candidate] the lanes in which it has an effect and may still be added.
        required_lanes: [candidate] the lanes in which it may be added without a gain.
        leading_lanes: [candidate] the lanes in which it beats all earlier candidates.
        costs: [lane] the cost of the joint action so far.
    """

    inputs: Singles
    preactivations: Singles
    values: Singles
    trial_preactivations: Singles
    trial_values: Singles
    differences: Singles
    gains: Singles
    trial_gains: Singles
    open_lanes: Words
    required_lanes: Words
    leading_lanes: Words
    costs: Singles


class DecisionPoint(NamedTuple):
    """What the policy reads and writes at one step.

    Attributes:
        circuit: The circuit.
        limits: The limits on actions.
        network: The value function.
        memory: The policy's state.
        belief: [row, lane] the beliefs, with the afterstate of the joint action so far.
        step: The step.
        discount: The weight of the network's output.
    """

    circuit: Circuit
    limits: ActionLimits
    network: ValueNetwork
    memory: PolicyMemory
    belief: Singles
    step: int
    discount: float


def create_policy_memory(circuit: Circuit) -> PolicyMemory:
    """Return the memory for one thread."""
    candidate_count = len(circuit.candidate_plane)
    return PolicyMemory(
        inputs=allocate_rows(circuit.feature_count),
        preactivations=allocate_rows(LANE_COUNT),
        values=allocate_rows(),
        trial_preactivations=allocate_rows(LANE_COUNT),
        trial_values=allocate_rows(),
        differences=allocate_rows(),
        gains=allocate_rows(candidate_count),
        trial_gains=allocate_rows(),
        open_lanes=np.zeros(candidate_count, np.uint64),
        required_lanes=np.zeros(candidate_count, np.uint64),
        leading_lanes=np.zeros(candidate_count, np.uint64),
        costs=allocate_rows(),
    )


@inline_subroutine
def reset_policy(network: ValueNetwork, memory: PolicyMemory) -> None:
    """Set the hidden layer to that for features at their centers."""
    for feature in range(len(network.centers)):
        store_row(memory.inputs, feature, network.centers[feature])
    for lane in range(LANE_COUNT):
        store_row(memory.preactivations, lane, load_row(network.weights, BIAS_ROW))


@inline_subroutine
def _evaluate_idle_action(point: DecisionPoint) -> None:
    """Update the hidden layer and the values to the afterstate in the belief."""
    memory = point.memory
    weights = point.network.weights
    for feature in range(point.circuit.feature_count):
        differences = load_row(point.belief, point.circuit.output_rows[feature]) - load_row(memory.inputs, feature)
        lanes = find_nonzero_lanes(differences)
        if lanes:
            store_row(memory.differences, 0, differences)
            add_to_row(memory.inputs, feature, select_lanes(lanes, differences, 0.0))
            add_feature(
                memory.preactivations, load_row(weights, FIRST_FEATURE_ROW + feature), memory.differences, lanes
            )
    output_weights = load_row(weights, OUTPUT_ROW)
    for lane in range(LANE_COUNT):
        memory.values[lane] = compute_output(load_row(memory.preactivations, lane), output_weights)


@inline_subroutine
def _find_changed_lanes(change: Vector) -> Mask:
    lanes: Mask = find_greater(take_magnitude(change), _MIN_CHANGE)
    return lanes


@inline_subroutine
def _load_change(point: DecisionPoint, output: int) -> Vector:
    """Return the amount by which the trial row of `output` exceeds its row."""
    row = point.circuit.output_rows[output]
    return load_row(point.belief, row + point.circuit.trial_offset) - load_row(point.belief, row)


@inline_subroutine
def _probe_candidate(point: DecisionPoint, candidate: int) -> Mask:
    """Return the lanes in which `candidate` may have an effect."""
    circuit = point.circuit
    routine = circuit.probe_routines[circuit.program_by_step[point.step], candidate]
    if not routine:
        return ALL_LANES
    execute_routine(circuit.code, routine, point.belief)
    lanes = NO_LANES
    for index in range(circuit.changed_offsets[routine], circuit.changed_offsets[routine + 1]):
        row = circuit.changed_rows[index]
        lanes |= _find_changed_lanes(load_row(point.belief, row + circuit.trial_offset) - load_row(point.belief, row))
    return lanes


@inline_subroutine
def _evaluate_candidate(point: DecisionPoint, candidate: int, lanes: Mask) -> tuple[Mask, Mask]:
    """Compute the trial rows and the gain of `candidate` in `lanes`.

    Returns:
        The lanes in which it changes a feature, and those in which its immediate reward exceeds its cost.
    """
    circuit = point.circuit
    memory = point.memory
    weights = point.network.weights
    routine = circuit.cone_routines[circuit.program_by_step[point.step], candidate]
    outputs = circuit.changed_outputs[circuit.output_offsets[routine] : circuit.output_offsets[routine + 1]]
    execute_routine(circuit.code, routine, point.belief)
    gains = broadcast_number(-point.limits.costs[point.limits.options[point.step, candidate]])
    changed_lanes = NO_LANES
    for index in range(len(outputs)):
        change = _load_change(point, outputs[index])
        gains += change * circuit.reward_weights[point.step, outputs[index]]
        if outputs[index] < circuit.feature_count:
            changed_lanes |= lanes & _find_changed_lanes(change)
    rewarded_lanes = lanes & find_greater(gains, 0.0)
    if changed_lanes:
        pending = changed_lanes
        while pending:
            lane = find_lowest_bit(pending)
            store_row(memory.trial_preactivations, lane, load_row(memory.preactivations, lane))
            pending &= pending - FIRST_LANE
        for index in range(len(outputs)):
            if outputs[index] < circuit.feature_count:
                change = _load_change(point, outputs[index])
                store_row(memory.differences, 0, change)
                feature_weights = load_row(weights, FIRST_FEATURE_ROW + outputs[index])
                nonzero_lanes = changed_lanes & _find_changed_lanes(change)
                add_feature(memory.trial_preactivations, feature_weights, memory.differences, nonzero_lanes)
        output_weights = load_row(weights, OUTPUT_ROW)
        pending = changed_lanes
        while pending:
            lane = find_lowest_bit(pending)
            memory.trial_values[lane] = compute_output(load_row(memory.trial_preactivations, lane), output_weights)
            pending &= pending - FIRST_LANE
        value_changes = load_row(memory.trial_values, 0) - load_row(memory.values, 0)
        gains += select_lanes(changed_lanes, value_changes * point.discount, 0.0)
    store_row(memory.trial_gains, 0, gains)
    return changed_lanes, rewarded_lanes


@inline_subroutine
def _add_candidate(point: DecisionPoint, candidate: int, lanes: Mask, changed_lanes: Mask) -> None:
    """Add the last evaluated `candidate` to the joint action of `lanes`. It changes features in `changed_lanes`."""
    circuit = point.circuit
    memory = point.memory
    routine = circuit.cone_routines[circuit.program_by_step[point.step], candidate]
    for index in range(circuit.output_offsets[routine], circuit.output_offsets[routine + 1]):
        output = circuit.changed_outputs[index]
        if output < circuit.feature_count:
            change = _load_change(point, output)
            add_to_row(memory.inputs, output, select_lanes(lanes & _find_changed_lanes(change), change, 0.0))
    for index in range(circuit.changed_offsets[routine], circuit.changed_offsets[routine + 1]):
        row = circuit.changed_rows[index]
        trial = load_row(point.belief, row + circuit.trial_offset)
        store_row(point.belief, row, select_lanes(lanes, trial, load_row(point.belief, row)))
    pending = lanes & changed_lanes
    store_row(memory.values, 0, select_lanes(pending, load_row(memory.trial_values, 0), load_row(memory.values, 0)))
    while pending:
        lane = find_lowest_bit(pending)
        store_row(memory.preactivations, lane, load_row(memory.trial_preactivations, lane))
        pending &= pending - FIRST_LANE
    record_start(point.limits, point.step, candidate, lanes)
    cost = point.limits.costs[point.limits.options[point.step, candidate]]
    add_to_row(memory.costs, 0, select_lanes(lanes, cost, 0.0))


@inline_subroutine
def _find_leaders(point: DecisionPoint, active_lanes: Mask, exploring_lanes: Mask, seed: np.uint64) -> Vector:
    """Set `leading_lanes` by gain or, in `exploring_lanes`, at random. Return the best eligible gain, or 0."""
    memory = point.memory
    best_gains = broadcast_number(-np.inf)
    best_scores = select_lanes(
        exploring_lanes, sample_uniform(seed, LANE_COUNT), -np.inf
    )  # Doing nothing may be drawn too.
    for candidate in range(len(memory.open_lanes)):
        lanes = memory.open_lanes[candidate] & (active_lanes | memory.required_lanes[candidate])
        if lanes:
            lanes = find_feasible_lanes(point.limits, point.step, candidate, lanes)
        if lanes:
            scores = load_row(memory.gains, candidate)
            eligible_lanes = lanes & (memory.required_lanes[candidate] | find_greater(scores, 0.0))
            best_gains = take_maximum(select_lanes(eligible_lanes, scores, -np.inf), best_gains)
            if lanes & exploring_lanes:
                scores = select_lanes(exploring_lanes, sample_uniform(derive_seed(seed, candidate), LANE_COUNT), scores)
            lanes &= (eligible_lanes | exploring_lanes) & find_greater(scores, best_scores)
            best_scores = select_lanes(lanes, scores, best_scores)
        memory.leading_lanes[candidate] = lanes
    return select_lanes(find_greater(best_gains, -np.inf), best_gains, 0.0)


@subroutine
def select_actions(point: DecisionPoint, forced: Words, exploring_lanes: Mask, seed: np.uint64, taken: Words) -> Vector:
    """Select each lane's joint action, and leave its afterstate in the belief and its value and cost in the memory.

    Args:
        point: The step. Its belief holds the afterstate of doing nothing.
        forced: [candidate] the lanes that take the candidate. If it is not empty, no other candidate is taken.
        exploring_lanes: The lanes whose first candidate is random.
        seed: The seed of that choice.
        taken: [candidate] receives the lanes that take it.

    Returns:
        The regret of exploration: a lower bound on what the greedy joint action would have gained over the selected.
    """
    memory = point.memory
    limits = point.limits
    clear_starts(limits)
    store_row(memory.costs, 0, 0.0)
    _evaluate_idle_action(point)
    for candidate in range(len(taken)):
        lanes = find_feasible_lanes(limits, point.step, candidate, forced[candidate] if len(forced) else ALL_LANES)
        is_required = len(forced) or limits.is_required[point.step, limits.candidate_slot[candidate]]
        memory.required_lanes[candidate] = lanes if is_required else NO_LANES
        if lanes and not is_required:
            lanes &= _probe_candidate(point, candidate)
        if lanes:
            changed_lanes, rewarded_lanes = _evaluate_candidate(point, candidate, lanes)
            store_row(memory.gains, candidate, load_row(memory.trial_gains, 0))
            lanes = changed_lanes | rewarded_lanes | memory.required_lanes[candidate]
        memory.open_lanes[candidate] = lanes
        taken[candidate] = NO_LANES

    total_gains = broadcast_number(0.0)
    greedy_gains = broadcast_number(-np.inf)
    exploration_losses = broadcast_number(0.0)
    active_lanes = ALL_LANES
    is_finished = False
    while not is_finished:
        best_gains = _find_leaders(point, active_lanes, exploring_lanes, seed)
        greedy_gains = select_lanes(exploring_lanes, best_gains, greedy_gains)
        active_lanes = NO_LANES
        for candidate in range(len(taken) - 1, -1, -1):
            lanes = memory.leading_lanes[candidate] & ~active_lanes
            if lanes:
                active_lanes |= lanes
                memory.open_lanes[candidate] &= ~lanes
                changed_lanes, _ = _evaluate_candidate(point, candidate, lanes)
                gains = load_row(memory.trial_gains, 0)
                is_justified = memory.required_lanes[candidate] | find_greater(gains, 0.0)
                lanes &= is_justified | exploring_lanes
                _add_candidate(point, candidate, lanes, changed_lanes)
                taken[candidate] |= lanes
                total_gains += select_lanes(lanes, gains, 0.0)
                exploration_losses -= select_lanes(lanes & ~is_justified, gains, 0.0)
        is_finished = not (active_lanes | exploring_lanes)  # A lane that drew no candidate may have required ones.
        active_lanes &= ~(exploring_lanes & _SINGLE_CANDIDATE_LANES)
        exploring_lanes = NO_LANES
    return take_maximum(greedy_gains - total_gains, exploration_losses)
