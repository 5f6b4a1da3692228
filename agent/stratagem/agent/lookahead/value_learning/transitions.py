"""Simulates the steps of a batch, apart from the choice of actions.

A kernel calls `reset_scenarios`, and then for each step `begin_step`, its policy, and `finish_step`. The policy sets
the actions' planes in the belief. Random numbers depend only on the seed, the step, the node and the stream, so that
policies can be compared on common random numbers.
"""

import numpy as np

from stratagem.agent.inference.sampling.random_bits import GOLDEN_GAMMA, mix_bits
from stratagem.agent.lookahead.value_learning.filtering import update_beliefs
from stratagem.agent.lookahead.value_learning.interpreter import copy_rows, execute_routine, fill_rows
from stratagem.agent.lookahead.value_learning.scenarios import InitialStates, Scenarios
from stratagem.agent.lookahead.value_learning.tables import Circuit, Code, NodeColumn, Stage
from stratagem.agent.lookahead.value_learning.vectors import (
    ALL_LANES,
    LANE_COUNT,
    Singles,
    Vector,
    broadcast_number,
    find_greater,
    load_row,
    sample_uniform,
    select_lanes,
    store_row,
)
from stratagem.agent.runtime.arrays import Bools, Rows
from stratagem.agent.runtime.jit import inline_subroutine, subroutine


@inline_subroutine
def derive_seed(seed: np.uint64, index: int) -> np.uint64:
    """Return the seed of the independent stream number `index` of `seed`."""
    return mix_bits(seed + np.uint64(index + 1) * GOLDEN_GAMMA)


@inline_subroutine
def reset_scenarios(initial: InitialStates, scenarios: Scenarios, seed: np.uint64) -> None:
    """Set the batch to the start of the current step, with the particles and parameters that `seed` selects."""
    stream_count = scenarios.stream_count
    particle = np.int64(seed % np.uint64(LANE_COUNT))
    first_sample = np.int64(seed // np.uint64(LANE_COUNT) % np.uint64(LANE_COUNT)) // stream_count * stream_count
    stream_lanes = ALL_LANES >> np.uint64(LANE_COUNT - stream_count)
    replicator = ALL_LANES // stream_lanes  # A product with it copies the first lanes to the rest of their streams.
    for index in range(len(initial.rows)):
        lanes = (initial.particles[index, particle] >> np.uint64(first_sample) & stream_lanes) * replicator
        store_row(scenarios.truth, initial.rows[index], select_lanes(lanes, 1.0, 0.0))
        store_row(scenarios.belief, initial.rows[index], initial.marginals[index])
    for index in range(len(scenarios.parameter_rows)):
        for lane in range(LANE_COUNT):
            sample = scenarios.parameter_samples[index, first_sample + (lane & (stream_count - 1))]
            scenarios.truth[scenarios.parameter_rows[index], lane] = sample


@inline_subroutine
def _sample_planes(rows: Singles, first_plane: int, end_plane: int, uniforms: Vector) -> None:
    """Replace the distribution in the given planes by the indicators of the sample that `uniforms` select."""
    remainder = uniforms
    undecided = ALL_LANES
    for plane in range(end_plane - 1, first_plane, -1):
        probability = load_row(rows, plane)
        selected = undecided & find_greater(probability, remainder)
        store_row(rows, plane, select_lanes(selected, 1.0, 0.0))
        undecided &= ~selected
        remainder -= probability
    store_row(rows, first_plane, select_lanes(undecided, 1.0, 0.0))


@inline_subroutine
def _update_known_nodes(code: Code, routines: Rows, stage: Stage, scenarios: Scenarios) -> None:
    """Set the beliefs of the known nodes of `stage`, whose true states have been sampled."""
    for slot in range(len(stage.known)):
        first_plane = stage.known[slot, NodeColumn.FIRST_PLANE.value]
        copy_rows(scenarios.truth, scenarios.belief, first_plane, stage.known[slot, NodeColumn.END_PLANE.value])
    for slot in range(len(stage.derived)):
        execute_routine(code, routines[stage.derived[slot, NodeColumn.NODE.value]], scenarios.belief)


@subroutine
def _simulate_stage(
    code: Code,
    routines: Rows,
    stage: Stage,
    scenarios: Scenarios,
    is_given: Bools,
    is_predicted: np.bool_,
    seed: np.uint64,
) -> None:
    """Sample the true states of `stage`, and update the beliefs.

    If `is_given` [node] is not empty, the beliefs already include the observations of the nodes that it marks. If
    `is_predicted`, the beliefs hold the afterstate of the actions.
    """
    has_given_nodes = False
    for slot in range(len(stage.sampled)):
        node = stage.sampled[slot, NodeColumn.NODE.value]
        if len(is_given) and is_given[node]:
            has_given_nodes = True
            continue
        first_plane = stage.sampled[slot, NodeColumn.FIRST_PLANE.value]
        end_plane = stage.sampled[slot, NodeColumn.END_PLANE.value]
        if is_predicted and stage.sampled[slot, NodeColumn.IS_PREDICTED_EXACTLY.value]:
            copy_rows(scenarios.belief, scenarios.truth, first_plane, end_plane)
        else:
            execute_routine(code, routines[node], scenarios.truth)
        if stage.sampled[slot, NodeColumn.IS_RANDOM.value]:
            uniforms = sample_uniform(derive_seed(seed, node), scenarios.stream_count)
            _sample_planes(scenarios.truth, first_plane, end_plane, uniforms)
    _update_known_nodes(code, routines, stage, scenarios)
    if not has_given_nodes:
        update_beliefs(code, routines, stage.filtered, stage.edges, scenarios)
        return
    for slot in range(len(stage.sampled)):
        node = stage.sampled[slot, NodeColumn.NODE.value]
        if not (is_given[node] or stage.sampled[slot, NodeColumn.IS_KNOWN.value]):
            execute_routine(code, routines[node], scenarios.belief)


@inline_subroutine
def begin_step(circuit: Circuit, initial: InitialStates, scenarios: Scenarios, step: int, seed: np.uint64) -> None:
    """Simulate what precedes the action at `step`, and set all actions to idle in the belief."""
    routines = circuit.node_routines[circuit.program_by_step[step]]
    is_given = initial.is_given[: len(initial.is_given) if step == initial.current_step else 0]
    _simulate_stage(
        circuit.code, routines, circuit.early, scenarios, is_given, np.bool_(False), derive_seed(seed, step)
    )
    for slot in range(len(circuit.action_planes)):
        fill_rows(scenarios.belief, circuit.action_planes[slot, 0] + 1, circuit.action_planes[slot, 1], 0.0)
        store_row(scenarios.belief, circuit.action_planes[slot, 0], 1.0)


@inline_subroutine
def predict_afterstate(circuit: Circuit, scenarios: Scenarios, step: int) -> None:
    """Set the belief to the afterstate of doing nothing."""
    execute_routine(circuit.code, circuit.idle_routines[circuit.program_by_step[step]], scenarios.belief)
    for index in range(len(circuit.time_rows)):
        store_row(scenarios.belief, circuit.time_rows[index], circuit.time_values[step, index])


@inline_subroutine
def sum_rewards(circuit: Circuit, rows: Singles, step: int) -> Vector:
    """Return the undiscounted reward of `step` for the states or marginals in `rows`, without constants and costs."""
    total = broadcast_number(0.0)
    for index in range(len(circuit.reward_outputs)):
        output = circuit.reward_outputs[index]
        total += load_row(rows, circuit.output_rows[output]) * circuit.reward_weights[step, output]
    return total


@inline_subroutine
def finish_step(
    circuit: Circuit,
    initial: InitialStates,
    scenarios: Scenarios,
    step: int,
    seed: np.uint64,
    is_predicted: bool = False,
) -> Vector:
    """Execute the actions in the belief's planes, advance to the next step, and return the true `sum_rewards`.

    If `is_predicted`, the beliefs hold the afterstate of those actions, which saves work.
    """
    routines = circuit.node_routines[circuit.program_by_step[step]]
    for slot in range(len(circuit.action_planes)):
        copy_rows(scenarios.belief, scenarios.truth, circuit.action_planes[slot, 0], circuit.action_planes[slot, 1])
    _simulate_stage(
        circuit.code,
        routines,
        circuit.late,
        scenarios,
        initial.is_given[:0],
        np.bool_(is_predicted),
        derive_seed(seed, step),
    )
    reward = sum_rewards(circuit, scenarios.truth, step)
    for index in range(len(circuit.shifts)):
        target = circuit.shifts[index, 0]
        source = circuit.shifts[index, 1]
        store_row(scenarios.truth, target, load_row(scenarios.truth, source))
        store_row(scenarios.belief, target, load_row(scenarios.belief, source))
    return reward
