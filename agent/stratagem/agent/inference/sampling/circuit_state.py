"""The mutable state of a bit-sliced circuit: its rows, its compiled operations and its undo logs.

`circuit` holds the kernels that update this state, and `circuit_layout` defines the rows.

Bit planes and operation lists are double-buffered. An update writes to the inactive buffer and then switches to it, so
undoing the update copies nothing. A *logical row* is a row index of the layout, and `physical_row` maps it to the row
that currently holds its value: either of a plane's copies, a mask or a constant row.

A *relaxed* circuit has one float in place of each row of bits. The same operations then multiply marginals as if they
were independent, which gives a smooth mean-field surrogate of the objective.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.inference.graph import Graph
from stratagem.agent.inference.sampling.circuit_layout import SMOOTHED_OFF_ROW, SMOOTHED_ON_ROW, CircuitLayout
from stratagem.agent.inference.sampling.random_bits import create_rng_workspace
from stratagem.agent.inference.sampling.simd import (
    ONES_ROW,
    ONES_WORD,
    VECTOR_WORDS,
    WORD_BITS,
    ZEROS_ROW,
    ZEROS_WORD,
)
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, Rows, Words

RELAXED_WIDTH = 1  # The number of words in a row of a relaxed circuit. Any other row is a multiple of VECTOR_WORDS.

_SMOOTHED_OFF_PROBABILITY = 1e-3
_SMOOTHED_ON_PROBABILITY = 0.9

type Records = NDArray[np.void]

# The logical rows of `out = partial ^ (mask & (selected ^ base))`.
_OPERATION_DTYPE = np.dtype([(name, np.uint32) for name in ("out", "mask", "selected", "base", "partial")], align=True)
# A variable's fields of `CircuitState` before a change.
_VARIABLE_LOG_DTYPE = np.dtype(
    [("variable", np.int64), ("constant_state", np.int64), ("parent_bits", np.uint64), ("active_buffer", np.uint32)],
    align=True,
)
_ROW_LOG_DTYPE = np.dtype([("logical_row", np.uint32), ("old_physical_row", np.uint32)], align=True)
_COUNTERS_DTYPE = np.dtype(
    [("variable_log_length", np.int64), ("row_log_length", np.int64), ("visit_stamp", np.int64)], align=True
)


class CircuitState(NamedTuple):
    """One block of scenarios under the most recent plan.

    Attributes:
        bits: [physical row, word]
        half_words: [physical row, half word] a view of `bits`.
        probabilities: [physical row] a view of `bits` in a relaxed circuit.
        parameter_values: [parameter row, word] the parameter sample of each word.
        rng_workspace: For `sample_leaf_masks`.
        relative_tolerance: In a relaxed circuit, a smaller relative change is not propagated.
        has_action_smoothing: In a relaxed circuit, whether each choice has a probability strictly between 0 and 1. A
            chain of actions then shows some gain before it is complete.
        physical_row: [logical row]
        constant_state: [variable] its state if that is the same in all scenarios by construction, or else UNKNOWN.
        parent_bits: [variable] a Bloom filter of the parents that its operations depend on: bit (parent mod 64).
        is_stale: [variable] whether its operations must be compiled again.
        dirty_bits: A bit set of the variables that must be evaluated again.
        is_sampled: [diagram node] whether a leaf's masks have been sampled, or are not needed.
        active_buffer: [variable] which of its two operation lists is current, 0 or 1.
        operations: [2 × operation + buffer] records of logical rows.
        operation_end: [2 × variable + buffer] the end of that list in `operations`.
        source_row: [2 × logical row + buffer] the logical row in which that list leaves a plane's value.
        result_row: Like `CircuitLayout.result_row`, after the simplifications of the latest compilation.
        visit_stamp: [diagram node] the compilation that last visited it.
        branch_target: [branch] like `Graph.branch_target`, but past any tests of constant parents.
        stack: Scratch memory for depth-first search.
        variable_log: The undo log of the fields that are indexed by variable.
        row_log: The undo log of `physical_row`.
        counters: [1] a record with the lengths of the logs, and the number of compilations.
    """

    bits: Words
    half_words: NDArray[np.uint32]
    probabilities: Floats
    parameter_values: Floats
    rng_workspace: Words
    relative_tolerance: float
    has_action_smoothing: bool
    physical_row: Rows
    constant_state: Ints
    parent_bits: Words
    is_stale: Bools
    dirty_bits: Words
    is_sampled: Bools
    active_buffer: Rows
    operations: Records
    operation_end: Rows
    source_row: Rows
    result_row: Rows
    visit_stamp: Ints
    branch_target: Rows
    stack: Ints
    variable_log: Records
    row_log: Records
    counters: Records


def create_circuit_state(
    graph: Graph, layout: CircuitLayout, parameter_values: Floats, keys: Words, memory: Words | None = None
) -> CircuitState:
    """Create a circuit in which every hidden variable that is not plan-independent is dirty.

    The caller writes the planes of the plan-independent variables.

    Args:
        graph: The graph.
        layout: Its layout.
        parameter_values: [parameter row, word]
        keys: [word] random seeds. Their number is a multiple of VECTOR_WORDS, or RELAXED_WIDTH for a relaxed circuit.
        memory: A buffer for the rows, with VECTOR_WORDS extra words for alignment. By default one is allocated.
    """
    variable_count = len(graph.state_count)
    bits = _allocate_rows(layout.row_count, len(keys), memory)
    probabilities = bits.reshape(-1).view(np.float64)
    if len(keys) == RELAXED_WIDTH:
        probabilities[ZEROS_ROW] = 0
        probabilities[ONES_ROW] = 1
        probabilities[SMOOTHED_OFF_ROW] = _SMOOTHED_OFF_PROBABILITY
        probabilities[SMOOTHED_ON_ROW] = _SMOOTHED_ON_PROBABILITY
    else:
        bits[ZEROS_ROW] = ZEROS_WORD
        bits[ONES_ROW] = ONES_WORD

    # A simulated variable starts as the constant state 0.
    is_simulated = ~graph.is_plan_independent & (graph.observed_state == UNKNOWN)
    is_simulated[: graph.input_count] = False
    physical_row = np.arange(layout.first_plane_row + layout.plane_count, dtype=np.uint32)
    physical_row[layout.first_plane_row :][is_simulated.repeat(graph.state_count - 1)] = ZEROS_ROW
    is_dirty = np.zeros(variable_count + -variable_count % WORD_BITS, np.bool_)
    is_dirty[:variable_count] = is_simulated
    return CircuitState(
        bits=bits,
        half_words=bits.view(np.uint32),
        probabilities=probabilities,
        parameter_values=parameter_values,
        rng_workspace=create_rng_workspace(keys),
        relative_tolerance=0.0,
        has_action_smoothing=False,
        physical_row=physical_row,
        constant_state=np.where(is_simulated, 0, UNKNOWN),
        parent_bits=np.zeros(variable_count, np.uint64),
        is_stale=np.ones(variable_count, np.bool_),
        dirty_bits=np.packbits(is_dirty, bitorder="little").view(np.uint64),
        is_sampled=layout.mask_row == UNKNOWN,
        active_buffer=np.zeros(variable_count, np.uint32),
        operations=np.empty(2 * layout.operation_start[-1], _OPERATION_DTYPE),
        operation_end=np.empty(2 * variable_count, np.uint32),
        source_row=np.empty(2 * len(physical_row), np.uint32),
        result_row=layout.result_row.copy(),
        visit_stamp=np.zeros(len(graph.tested_variable), np.int64),
        branch_target=np.empty(len(graph.branch_target), np.uint32),
        stack=np.empty(len(graph.branch_target) + len(graph.tested_variable) + 1, np.int64),
        variable_log=np.empty(2 * variable_count, _VARIABLE_LOG_DTYPE),
        row_log=np.empty(layout.plane_count, _ROW_LOG_DTYPE),
        counters=np.zeros(1, _COUNTERS_DTYPE),
    )


def _allocate_rows(row_count: int, word_count: int, memory: Words | None) -> Words:
    """Return an uninitialized array [row, word], aligned so that no vector straddles two cache lines."""
    if memory is None:
        memory = np.empty(row_count * word_count + VECTOR_WORDS, np.uint64)
    padding = -memory.ctypes.data // memory.itemsize % VECTOR_WORDS
    return memory[padding : padding + row_count * word_count].reshape(row_count, word_count)
