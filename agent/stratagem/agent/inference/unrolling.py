"""Unrolls a dynamic Bayesian network over its steps, and prunes it to the `Graph` that a query needs.

`constant_propagation` simplifies the diagrams, and `variable_selection` chooses the variables. This module runs both,
then renumbers the chosen variables and copies their diagrams into the graph's arrays.

In this module `variable` is an index into the packed network, step × nodes per step + node, and `index` is the same
variable's index in the graph. A *column* is one component of an uncertain parameter.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference import memory_estimate
from stratagem.agent.inference.constant_propagation import PropagationState, get_parameter_column, propagate_constants
from stratagem.agent.inference.graph import LEAF, OPEN, Graph
from stratagem.agent.inference.variable_selection import VariableSelection, select_variables
from stratagem.agent.model.packed_network import PackedNetwork
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States
from stratagem.agent.runtime.jit import allocating_kernel, subroutine


class PropagationResult(NamedTuple):
    """What constant propagation has proved, indexed by the variables of the packed network.

    Attributes:
        has_contradiction: Whether some observation has probability 0.
        is_possible: [variable, state] False only if the state is proved impossible.
        known_state: [variable] its only possible state, or UNKNOWN.
        graph_index: [variable] its index in the graph, or UNKNOWN if it was pruned.
        observation_counts: [column] how often the outcome was observed while its leaf was known. These are the
            sufficient statistics of a conjugate update.
        parameter_columns: [row] the column of each parameter row of the graph.
        has_nonconjugate_evidence: [column] whether plan-independent evidence depends on it beyond those counts.
        byte_count: The estimated memory for planning on the graph.
    """

    has_contradiction: bool
    is_possible: Bools
    known_state: Ints
    graph_index: Ints
    observation_counts: Floats
    parameter_columns: Ints
    has_nonconjugate_evidence: Bools
    byte_count: int


class _GraphSize(NamedTuple):
    """The array lengths of a graph, and the estimated memory for planning on it."""

    variable_count: int
    node_count: int
    branch_count: int
    entry_count: int
    byte_count: int


@subroutine
def _measure_graph(network: PackedNetwork, propagation: PropagationState, is_kept: Bools) -> _GraphSize:
    """Return the size of the graph that holds the variables with `is_kept`."""
    nodes_per_step = len(network.state_counts)
    variable_count = 0
    node_count = 0
    branch_count = 0
    entry_count = 0
    byte_count = propagation.is_possible.size
    for variable in range(len(is_kept)):
        if not is_kept[variable]:
            continue
        variable_count += 1
        state_count = network.state_counts[variable % nodes_per_step]
        byte_count += memory_estimate.estimate_variable_bytes(state_count)
        start = propagation.node_start[variable]
        for node in range(propagation.node_start[variable + 1] - start):
            if not propagation.is_reachable[start + node]:
                continue
            node_count += 1
            network_node = propagation.network_start[variable] + node
            if network.parent_distances[network_node]:
                parent = variable - network.parent_distances[network_node]
                parent_state_count = network.state_counts[parent % nodes_per_step]
                branch_count += parent_state_count
                byte_count += memory_estimate.estimate_decision_node_bytes(state_count, parent_state_count)
                continue
            entry_count += state_count
            byte_count += memory_estimate.estimate_leaf_bytes(state_count, network.entry_counts[network_node])
    return _GraphSize(variable_count, node_count, branch_count, entry_count, byte_count)


@subroutine
def _renumber_variables(given_states: States, is_kept: Bools, graph_index: Ints, network_variable: Ints) -> int:
    """Fill the two index maps with the inputs first, and return the number of inputs."""
    index = 0
    input_count = 0
    for is_input_pass in (True, False):
        input_count = index
        for variable in range(len(given_states)):
            if is_kept[variable] and (given_states[variable] == OPEN) == is_input_pass:
                graph_index[variable] = index
                network_variable[index] = variable
                index += 1
    return input_count


@subroutine
def _copy_diagrams(  # noqa: C901
    network: PackedNetwork,
    propagation: PropagationState,
    graph_index: Ints,
    graph: Graph,
    new_node: Ints,
    last_child: Ints,
    has_nonconjugate_evidence: Bools,
) -> None:
    """Write the simplified diagrams and the parent lists to `graph`, with columns in `graph.parameter_row`.

    `new_node` [node] and `last_child` [index] are scratch memory. The latter must hold UNKNOWN.
    """
    node_count = 0
    branch_count = 0
    entry_count = 0
    edge_count = 0
    for index in range(graph.input_count, len(graph.network_variable)):
        variable = graph.network_variable[index]
        start = propagation.node_start[variable]
        if graph.evidence_action[index] != UNKNOWN:
            graph.parents[edge_count] = graph.evidence_action[index]
            last_child[graph.evidence_action[index]] = index
            edge_count += 1
        for node in range(propagation.node_start[variable + 1] - start):
            if not propagation.is_reachable[start + node]:
                continue
            network_node = propagation.network_start[variable] + node
            offset = network.data_offsets[network_node]
            new_node[start + node] = node_count
            if network.parent_distances[network_node]:
                parent = variable - network.parent_distances[network_node]
                parent_index = graph_index[parent]
                graph.tested_variable[node_count] = parent_index
                graph.node_offset[node_count] = branch_count
                if last_child[parent_index] != index:
                    graph.parents[edge_count] = parent_index
                    last_child[parent_index] = index
                    edge_count += 1
                # The branch of an impossible state may lead to a removed node, so it copies a possible state's.
                default_state = 0
                while not propagation.is_possible[parent, default_state]:
                    default_state += 1
                for state in range(graph.state_count[parent_index]):
                    source_state = state if propagation.is_possible[parent, state] else default_state
                    target = propagation.replacement[start + network.branches[offset + source_state]]
                    graph.branch_target[branch_count] = new_node[start + target]
                    branch_count += 1
            else:
                graph.tested_variable[node_count] = LEAF
                graph.node_offset[node_count] = entry_count
                for entry in range(offset, offset + network.entry_counts[network_node]):
                    column = get_parameter_column(network, entry, variable)
                    graph.probability[entry_count + network.entry_states[entry]] = network.probabilities[entry]
                    graph.parameter_row[entry_count + network.entry_states[entry]] = column
                    if column != UNKNOWN:
                        has_nonconjugate_evidence[column] |= graph.is_plan_independent[index]
                entry_count += graph.state_count[index]
            node_count += 1
        graph.diagram_start[index + 1] = node_count
        graph.parent_start[index + 1] = edge_count


@subroutine
def _assign_parameter_rows(parameter_row: Ints, row_by_column: Ints, column_by_row: Ints) -> int:
    """Replace the columns in `parameter_row` by consecutive rows, fill both maps, and return the number of rows.

    `row_by_column` must hold UNKNOWN.
    """
    for column in parameter_row:
        if column != UNKNOWN:
            row_by_column[column] = 0
    row_count = 0
    for column in range(len(row_by_column)):
        if row_by_column[column] != UNKNOWN:
            row_by_column[column] = row_count
            column_by_row[row_count] = column
            row_count += 1
    for entry in range(len(parameter_row)):
        if parameter_row[entry] != UNKNOWN:
            parameter_row[entry] = row_by_column[parameter_row[entry]]
    return row_count


@allocating_kernel
def _allocate_ints(length: int, value: int) -> Ints:
    """Return `np.full(length, value)`. One shared kernel compiles faster than NumPy's function at each call site."""
    array = np.empty(length, np.int64)
    for index in range(length):
        array[index] = value
    return array


@allocating_kernel
def _allocate_flags(length: int) -> Bools:
    return np.zeros(length, np.bool_)


@allocating_kernel
def unroll_network(
    network: PackedNetwork,
    action_count: int,
    variable_diagrams: Ints,
    given_states: States,
    evidence_actions: Ints,
    query_variables: Ints,
    keep_all_evidence: bool,
    max_bytes: int,
) -> tuple[Graph, PropagationResult]:
    """Build the graph that `query_variables` depend on.

    Args:
        network: The dynamic Bayesian network.
        action_count: The number of action nodes, which come first in each step.
        variable_diagrams: [variable] its diagram in `network`.
        given_states: [variable] its observed or chosen state, UNKNOWN, or OPEN for an input.
        evidence_actions: [variable] the open action variable that can observe it, or UNKNOWN.
        query_variables: The variables whose posterior is needed.
        keep_all_evidence: Whether to keep evidence that is connected to no query variable and no input.
        max_bytes: The limit for `PropagationResult.byte_count`.

    Returns:
        The graph and the results of constant propagation. The graph is empty if there is a contradiction or the limit
        is exceeded. The caller raises the error, because an exception in a kernel leaks its arrays.
    """
    nodes_per_step = len(network.state_counts)
    variable_count = len(given_states)
    column_count = len(network.parameter_offsets)

    network_start = _allocate_ints(variable_count, 0)
    node_start = _allocate_ints(variable_count + 1, 0)
    max_state_count = 0
    for variable in range(variable_count):
        diagram = variable_diagrams[variable]
        network_start[variable] = network.diagram_offsets[diagram]
        node_start[variable + 1] = node_start[variable] + network.diagram_offsets[diagram + 1] - network_start[variable]
        max_state_count = max(max_state_count, network.state_counts[variable % nodes_per_step])
    propagation = PropagationState(
        network_start=network_start,
        node_start=node_start,
        replacement=np.empty(node_start[-1], np.int64),
        is_reachable=_allocate_flags(node_start[-1]),
        is_possible=_allocate_flags(variable_count * max_state_count).reshape((variable_count, max_state_count)),
        known_state=_allocate_ints(variable_count, UNKNOWN),
        is_evidence=_allocate_flags(variable_count),
        depends_on_plan=_allocate_flags(variable_count),
    )
    observation_counts = np.zeros(column_count)
    is_consistent = propagate_constants(
        network, propagation, action_count, given_states, evidence_actions, observation_counts
    )

    selection = VariableSelection(
        is_kept=_allocate_flags(variable_count),
        is_plan_independent=_allocate_flags(variable_count),
        components=_allocate_ints(variable_count + column_count, 0),
        is_relevant=_allocate_flags(variable_count + column_count),
    )
    if is_consistent:
        select_variables(
            network, propagation, given_states, evidence_actions, query_variables, keep_all_evidence, selection
        )
    is_kept = selection.is_kept
    size = _measure_graph(network, propagation, is_kept)
    if size.byte_count > max_bytes:
        is_kept = _allocate_flags(variable_count)
        size = _GraphSize(0, 0, 0, 0, size.byte_count)

    graph_index = _allocate_ints(variable_count, UNKNOWN)
    network_variable = _allocate_ints(size.variable_count, 0)
    input_count = _renumber_variables(given_states, is_kept, graph_index, network_variable)
    graph = Graph(
        input_count=input_count,
        network_variable=network_variable,
        plan_offset=_allocate_ints(input_count, 0),
        state_count=_allocate_ints(size.variable_count, 0),
        slot_start=_allocate_ints(size.variable_count + 1, 0),
        observed_state=_allocate_ints(size.variable_count, UNKNOWN),
        evidence_action=_allocate_ints(size.variable_count, UNKNOWN),
        is_plan_independent=_allocate_flags(size.variable_count),
        parent_start=_allocate_ints(size.variable_count + 1, 0),
        parents=_allocate_ints(size.node_count + size.variable_count, 0),
        diagram_start=_allocate_ints(size.variable_count + 1, 0),
        tested_variable=_allocate_ints(size.node_count, 0),
        node_offset=_allocate_ints(size.node_count, 0),
        branch_target=_allocate_ints(size.branch_count, 0),
        probability=np.zeros(size.entry_count),
        parameter_row=_allocate_ints(size.entry_count, UNKNOWN),
    )
    for index in range(size.variable_count):
        variable = network_variable[index]
        graph.state_count[index] = network.state_counts[variable % nodes_per_step]
        graph.is_plan_independent[index] = selection.is_plan_independent[variable]
        graph.slot_start[index + 1] = graph.slot_start[index] + graph.state_count[index]
        graph.observed_state[index] = max(given_states[variable], UNKNOWN)
        if index < input_count:
            graph.plan_offset[index] = variable // nodes_per_step * action_count + variable % nodes_per_step
        elif evidence_actions[variable] != UNKNOWN:
            graph.evidence_action[index] = graph_index[evidence_actions[variable]]
    has_nonconjugate_evidence = _allocate_flags(column_count)
    new_node = np.empty(node_start[-1], np.int64)
    last_child = _allocate_ints(size.variable_count, UNKNOWN)
    _copy_diagrams(network, propagation, graph_index, graph, new_node, last_child, has_nonconjugate_evidence)

    column_by_row = _allocate_ints(column_count, 0)
    row_count = _assign_parameter_rows(graph.parameter_row, _allocate_ints(column_count, UNKNOWN), column_by_row)
    return graph, PropagationResult(
        has_contradiction=not is_consistent,
        is_possible=propagation.is_possible,
        known_state=propagation.known_state,
        graph_index=graph_index,
        observation_counts=observation_counts,
        parameter_columns=column_by_row[:row_count],
        has_nonconjugate_evidence=has_nonconjugate_evidence,
        byte_count=size.byte_count,
    )
