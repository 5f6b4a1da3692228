"""Rejection sampling (logic sampling; Henrion, 1988) on a bit-sliced circuit.

It gives independent samples of the exact posterior, and its cost does not depend on the treewidth. It suits evidence
that is wide but not improbable.
"""

from collections.abc import Iterator

import numpy as np

from stratagem.agent.inference.graph import Graph
from stratagem.agent.inference.sampling.circuit_layout import build_circuit_layout
from stratagem.agent.inference.sampling.scenario_blocks import sample_scenario_block, simulate_planes
from stratagem.agent.inference.sampling.simd import VECTOR_WORDS
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Ints, Words, concatenate_ranges
from stratagem.agent.runtime.cancellation import raise_if_cancelled

_BLOCK_WORD_COUNT = 128


def iterate_accepted_scenarios(graph: Graph, variables: Ints, rng: np.random.Generator) -> Iterator[Bools]:
    """Simulate one block of scenarios after another, and yield those of each block that agree with the evidence.

    Args:
        graph: A graph without inputs or parameters.
        variables: The graph variables to return.
        rng: The random generator.

    Yields:
        [plane, scenario] the bit planes of `variables`, concatenated. There may be no scenario.
    """
    prior_graph = graph._replace(
        observed_state=np.full_like(graph.observed_state, UNKNOWN),
        is_plan_independent=np.zeros_like(graph.is_plan_independent),
    )
    layout = build_circuit_layout(prior_graph)
    plane_start = layout.plane_start.astype(np.int64)
    plane_counts = graph.state_count - 1
    result_rows = concatenate_ranges(plane_start[variables], plane_counts[variables])
    observed = np.flatnonzero(graph.observed_state != UNKNOWN)
    evidence_rows = concatenate_ranges(plane_start[observed], plane_counts[observed])
    evidence_states = concatenate_ranges(np.ones_like(observed), plane_counts[observed])
    must_be_set = evidence_states == graph.observed_state[observed].repeat(plane_counts[observed])  # [evidence row]
    memory = np.empty(layout.row_count * _BLOCK_WORD_COUNT + VECTOR_WORDS, np.uint64)
    while True:
        raise_if_cancelled()
        block = sample_scenario_block(prior_graph, layout, None, np.empty((0, _BLOCK_WORD_COUNT)), rng, memory)
        simulate_planes(prior_graph, layout, block)
        circuit = block.circuit
        evidence_planes = circuit.bits[circuit.physical_row[evidence_rows]]
        mismatches = np.bitwise_or.reduce(np.where(must_be_set[:, None], ~evidence_planes, evidence_planes), axis=0)
        yield _unpack_words(circuit.bits[circuit.physical_row[result_rows]])[:, ~_unpack_words(mismatches)]


def _unpack_words(words: Words) -> Bools:
    """Return one element for each bit of `words`, along the last axis."""
    return np.unpackbits(words.view(np.uint8), axis=-1).astype(np.bool_)
