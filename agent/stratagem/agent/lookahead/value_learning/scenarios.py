"""The memory of a batch of scenarios, and its initial contents: true states and parameters sampled from a belief."""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.particles import Particles
from stratagem.agent.lookahead.value_learning.circuit import CompiledCircuit
from stratagem.agent.lookahead.value_learning.vectors import ALL_LANES, LANE_COUNT, Singles, allocate_rows
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Ints, Words, to_int_array

PARTICLE_COUNT = LANE_COUNT * LANE_COUNT  # A lane keeps one parameter sample, and cycles through its 64 particles.


class InitialStates(NamedTuple):
    """The rows at the start of the current step.

    Attributes:
        current_step: The first step to simulate.
        rows: The rows to set: the earlier steps' planes, those of the given nodes, and the accumulators.
        state_row_count: The number of the earlier steps' planes.
        particles: [index in `rows`, particle] the lanes in which the row is 1 in the true state.
        marginals: [index in `rows`] the row's value in every lane of the belief.
        has_uncertain_known_node: Whether the earlier state of one of `InformationStructure.known_nodes` is uncertain,
            because its observation was omitted or its initial state is random.
        is_given: [node of the layout] whether the current step leaves the node as `rows` sets it.
    """

    current_step: int
    rows: Ints
    state_row_count: int
    particles: Words
    marginals: Singles
    has_uncertain_known_node: bool
    is_given: Bools


class Scenarios(NamedTuple):
    """The arrays [row, lane] of one batch.

    Attributes:
        truth: The true states, as indicators, and the sampled parameters.
        belief: The marginals, and the parameters' means.
        posterior: The updated marginals, during a belief update.
        likelihoods: The likelihood of each state under the observations of a stage, up to a factor.
        adjoints: The derivatives of one node's likelihood with respect to the rows.
        messages: The likelihoods that each node passes to its hidden parents.
        parameter_rows: [parameter row] the rows of `truth` that hold a parameter.
        parameter_samples: [parameter row, lane] the samples for them.
        stream_count: The number of distinct scenarios in a batch, a power of 2. Lanes whose indices are equal modulo
            this number form a *stream*: they have the same particle, parameters and random numbers.
    """

    truth: Singles
    belief: Singles
    posterior: Singles
    likelihoods: Singles
    adjoints: Singles
    messages: Singles
    parameter_rows: Ints
    parameter_samples: Singles
    stream_count: int


def create_scenarios(circuit: CompiledCircuit, particles: Particles) -> Scenarios:
    """Return the memory of one thread, with its constants set. Each lane has its own stream."""
    means, columns = map(np.array, zip(*circuit.probability_rows, strict=True))
    rows = to_int_array(circuit.probability_rows.values())
    is_parameter = columns != UNKNOWN
    samples = particles.parameter_values[columns[is_parameter]]
    truth = allocate_rows(circuit.row_count)
    belief = allocate_rows(circuit.row_count)
    truth[rows] = means[:, None]
    belief[rows] = means[:, None]
    belief[rows[is_parameter]] = samples.mean(axis=1, keepdims=True)
    plane_count = circuit.layout.row_count
    return Scenarios(
        truth=truth,
        belief=belief,
        posterior=allocate_rows(plane_count),
        likelihoods=allocate_rows(plane_count),
        adjoints=allocate_rows(circuit.row_count),
        messages=allocate_rows(circuit.message_row_count),
        parameter_rows=rows[is_parameter],
        parameter_samples=samples.astype(np.float32, order="C"),
        stream_count=LANE_COUNT,
    )


def build_initial_states(
    model: CompiledMission, circuit: CompiledCircuit, history: History, particles: Particles
) -> InitialStates:
    """Return the initial rows for the step after `history`, from `PARTICLE_COUNT` particles of its belief."""
    step = history.last_completed_step + 1
    layout = circuit.layout
    given_nodes = {
        node
        for node in circuit.information.early_nodes.intersection(layout.nodes)
        if history.observations.item(step, node) != UNKNOWN or model.get_variable(step, node) in particles.bit_planes
    }
    state_slots = [(node, lag) for node, lag in layout.planes if lag]
    slots = state_slots + [(node, 0) for node in sorted(given_nodes)]
    rows = to_int_array(row for slot in slots for row in layout.planes[slot])
    words = np.zeros((layout.row_count, LANE_COUNT), np.uint64)  # [row, lane], with a bit for each particle.
    for node, lag in slots:
        planes = layout.planes[node, lag]
        variable = model.get_variable(step - lag, node)
        bit_planes = particles.bit_planes.get(variable)
        if bit_planes is None:
            state = max(particles.known_states.item(variable), 0) if lag <= step else 0
            words[planes[state]] = ALL_LANES
        else:
            words[planes.start] = ~np.bitwise_or.reduce(bit_planes)
            words[planes.start + 1 : planes.stop] = bit_planes
    words = words[rows]
    marginals = np.bitwise_count(words).sum(axis=1) / PARTICLE_COUNT
    is_uncertain = (marginals > 0) & (marginals < 1)
    words[is_uncertain] = _transpose_bits(words[is_uncertain])

    is_known = [slot[0] in circuit.information.known_nodes for slot in state_slots for _ in layout.planes[slot]]
    accumulators = circuit.features.accumulators
    totals = [
        sum(
            amount * (history.executed_actions[:, action] == choice).sum()
            for (action, choice), amount in amounts.items()
        )
        for _, _, amounts in accumulators
    ]
    return InitialStates(
        current_step=step,
        rows=np.append(rows, to_int_array(accumulator.row for accumulator in accumulators)),
        state_row_count=len(is_known),
        particles=np.pad(words, ((0, len(accumulators)), (0, 0))),
        marginals=np.append(marginals, totals).astype(np.float32),
        has_uncertain_known_node=bool(is_uncertain[: len(is_known)].any(where=np.array(is_known, np.bool_))),
        is_given=np.isin(layout.nodes, list(given_nodes)),
    )


def _transpose_bits(words: Words) -> Words:
    """Transpose each row of `words` as a matrix of 64 × 64 bits."""
    bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").reshape(-1, LANE_COUNT, LANE_COUNT)
    transposed = np.packbits(bits.swapaxes(1, 2).reshape(-1, PARTICLE_COUNT), axis=1, bitorder="little")
    return transposed.view(np.uint64)
