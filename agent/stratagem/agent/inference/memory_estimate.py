"""A linear model of the memory for planning on a graph, so that an oversized one is rejected before it is allocated.

The coefficients are fitted to the peak address space of `plan` and `run` with two annealing chains. They cover the
graph, the circuit layout, the circuit states and the evaluators.
"""

import numpy as np

from stratagem.agent.errors import InvalidInput
from stratagem.agent.inference.sampling.circuit_layout import MAX_BOTTOM_UP_STATES, PATH_RESULT_COUNT
from stratagem.agent.model.packed_network import PackedNetwork
from stratagem.agent.model.schema import size_limits
from stratagem.agent.runtime.arrays import Ints
from stratagem.agent.runtime.jit import inline_subroutine

_BYTES_PER_GIBIBYTE = 2**30
# Constant propagation has one byte for each variable and each state of the largest node.
_MAX_PROPAGATED_STATES = 2**30

# The compiled mission.
_BYTES_PER_NETWORK_NODE = 4000  # Python objects.
_BYTES_PER_ACTION = 10_000  # In addition: its specification, and the goals and effects that typically go with it.
_BYTES_PER_STORED_ENTRY = 24

# The unrolled graph.
_BYTES_PER_VARIABLE = 200
_BYTES_PER_STATE = 256
_BYTES_PER_DIAGRAM_NODE = 130
_BYTES_PER_BRANCH = 24
_BYTES_PER_ENTRY = 100
_BYTES_PER_ROWLESS_ENTRY = 40  # Of a deterministic leaf that the circuit evaluates top-down.
_BYTES_PER_OUTCOME = 120  # For each nonzero probability of a leaf beyond two: its Bernoulli mask.
_BYTES_PER_OPERATION = 70


@inline_subroutine
def estimate_variable_bytes(state_count: int) -> int:
    """Return the bytes for one variable, without its diagram."""
    return _BYTES_PER_VARIABLE + _BYTES_PER_STATE * state_count


@inline_subroutine
def estimate_decision_node_bytes(state_count: int, parent_state_count: int) -> int:
    """Return the bytes for a decision node in the diagram of a variable with `state_count` states."""
    result_count = state_count - 1 if state_count <= MAX_BOTTOM_UP_STATES else PATH_RESULT_COUNT
    operation_count = result_count * (parent_state_count - 1)
    return _BYTES_PER_DIAGRAM_NODE + _BYTES_PER_BRANCH * parent_state_count + _BYTES_PER_OPERATION * operation_count


@inline_subroutine
def estimate_leaf_bytes(state_count: int, nonzero_count: int) -> int:
    """Return the bytes for a leaf with `state_count` entries, of which `nonzero_count` are positive."""
    needs_rows = state_count <= MAX_BOTTOM_UP_STATES or nonzero_count > 1
    entry_bytes = _BYTES_PER_ENTRY if needs_rows else _BYTES_PER_ROWLESS_ENTRY
    return _BYTES_PER_DIAGRAM_NODE + entry_bytes * state_count + _BYTES_PER_OUTCOME * max(nonzero_count - 2, 0)


def compute_graph_budget(network: PackedNetwork, action_count: int) -> int:
    """Return the bytes of `size_limits.MAX_PLANNING_BYTES` that the compiled mission leaves for a graph."""
    node_bytes = _BYTES_PER_NETWORK_NODE * len(network.state_counts) + _BYTES_PER_ACTION * action_count
    return size_limits.MAX_PLANNING_BYTES - node_bytes - _BYTES_PER_STORED_ENTRY * len(network.probabilities)


def check_propagation_size(network: PackedNetwork, variable_diagrams: Ints) -> None:
    """Raise `InvalidInput` if constant propagation, which precedes the estimate of a graph, would be too large itself.

    Args:
        network: The network.
        variable_diagrams: [variable] the diagram of each variable that is to be unrolled.
    """
    diagram_node_count = np.diff(network.diagram_offsets)[variable_diagrams].sum()
    max_state_count = network.state_counts.max(initial=0)
    if diagram_node_count > size_limits.MAX_UNROLLED_DIAGRAM_NODES:
        problem = f"the tables have more than {size_limits.MAX_UNROLLED_DIAGRAM_NODES:,} decision nodes and leaves"
    elif len(variable_diagrams) * max_state_count > _MAX_PROPAGATED_STATES:
        problem = f"the nodes × the {max_state_count:,} states of the largest are more than {_MAX_PROPAGATED_STATES:,}"
    else:
        return
    raise InvalidInput(f"{problem} over all steps; shorten the horizon or split the mission", ("horizon",))


def check_graph_size(byte_count: int, budget_bytes: int) -> None:
    """Raise `InvalidInput` if a graph's estimated `byte_count` exceeds the result of `compute_graph_budget`."""
    if byte_count > budget_bytes:
        total_gibibytes = (size_limits.MAX_PLANNING_BYTES - budget_bytes + byte_count) / _BYTES_PER_GIBIBYTE
        max_gibibytes = size_limits.MAX_PLANNING_BYTES / _BYTES_PER_GIBIBYTE
        raise InvalidInput(
            f"the mission needs an estimated {total_gibibytes:,.1f} GiB over all its steps, more than the limit of "
            f"{max_gibibytes:g} GiB; shorten the horizon, or use fewer nodes or states",
            ("horizon",),
        )
