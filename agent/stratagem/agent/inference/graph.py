"""An unrolled, pruned Bayesian network in flat arrays: the input of every inference kernel.

The package uses these terms:

- variable: a node of the mission at one step. An *input* is an action variable that each plan sets. The inputs come
  first, and the chance variables follow in topological order.
- slot: a variable together with one of its states.
- diagram: the decision diagram that holds a chance variable's conditional distribution. A decision node tests a parent
  and has one *branch* for each of its states. A leaf has one *entry*, a probability, for each state of the variable.
- parameter sample: one joint value of the uncertain parameters. A batch is an array `parameter_values` [row, sample].
- flat plan: a plan matrix [step, action] in row-major order.

An array named `*_start` holds offsets, as in the compressed sparse row format: the elements of `i` are those from
`start[i]` up to `start[i + 1]`.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, Rows, States, compute_offsets
from stratagem.agent.runtime.jit import inline_subroutine

OPEN = -2  # In a plan matrix that defines a graph: this action becomes an input.
LEAF = -1  # In `Graph.tested_variable`: this diagram node is a leaf.
VIRTUAL_EVIDENCE_STATE = 1  # The observed state of an auxiliary child whose table holds a likelihood.


class Graph(NamedTuple):
    """The variables of a mission that a query depends on, with all known states substituted into their diagrams.

    Attributes:
        input_count: The number of inputs.
        network_variable: [variable] its index in the packed network.
        plan_offset: [input] its index in a flat plan.
        state_count: [variable] the number of its states.
        slot_start: [variable + 1] the slot of its state 0.
        observed_state: [variable] its observed state, or UNKNOWN.
        evidence_action: [variable] the input that can observe it (`as: evidence`), or UNKNOWN. That input's choice
            c > 0 observes state c - 1.
        is_plan_independent: [variable] whether it is evidence that no plan affects, or an ancestor of such evidence.
        parent_start: [variable + 1] offsets into `parents`.
        parents: The variables that each diagram tests, and the evidence action. The array may have unused capacity.
        diagram_start: [variable + 1] its first diagram node. Nodes follow their successors, so the root is last.
        tested_variable: [diagram node] the parent that it tests, or LEAF.
        node_offset: [diagram node] its first branch or, for a leaf, its first entry.
        branch_target: [branch] the diagram node that it leads to.
        probability: [entry] its value, or its prior mean if it depends on a parameter.
        parameter_row: [entry] the row of `parameter_values` that replaces `probability`, or UNKNOWN.
    """

    input_count: int
    network_variable: Ints
    plan_offset: Ints
    state_count: Ints
    slot_start: Ints
    observed_state: Ints
    evidence_action: Ints
    is_plan_independent: Bools
    parent_start: Ints
    parents: Ints
    diagram_start: Ints
    tested_variable: Ints
    node_offset: Ints
    branch_target: Ints
    probability: Floats
    parameter_row: Ints


@inline_subroutine
def find_leaf(graph: Graph, variable: int, states: Ints | States) -> int:
    """Return the leaf of a chance variable's diagram that its parents' `states` [variable] lead to."""
    node: int = graph.diagram_start[variable + 1] - 1
    while graph.tested_variable[node] != LEAF:
        node = graph.branch_target[graph.node_offset[node] + states[graph.tested_variable[node]]]
    return node


@inline_subroutine
def get_entry_probability(graph: Graph, parameter_values: Floats, entry: int, sample: int) -> float:
    """Return the probability of a leaf's `entry` under column `sample` of `parameter_values` [row, sample]."""
    row = graph.parameter_row[entry]
    return float(graph.probability[entry] if row == UNKNOWN else parameter_values[row, sample])


def list_edges(graph: Graph) -> tuple[Ints, Ints]:
    """Return the parent [edge] and the child [edge] of each edge, in the order of `graph.parents`."""
    edge_children = np.arange(len(graph.state_count)).repeat(np.diff(graph.parent_start))
    return graph.parents[: graph.parent_start[-1]], edge_children


def find_children(graph: Graph) -> tuple[Rows, Rows]:
    """Return the reversed edges: offsets [variable + 1], and each variable's children in ascending order."""
    variable_count = len(graph.state_count)
    edge_parents, edge_children = list_edges(graph)
    child_start = compute_offsets(np.bincount(edge_parents, minlength=variable_count))
    children = edge_children[edge_parents.argsort(kind="stable")]
    return child_start.astype(np.uint32), children.astype(np.uint32)


def find_node_variables(graph: Graph) -> Ints:
    """Return the variable [diagram node] whose diagram holds each node."""
    return np.arange(len(graph.state_count)).repeat(np.diff(graph.diagram_start))


def find_entry_variables(graph: Graph) -> Ints:
    """Return the variable [entry] whose diagram holds each entry."""
    leaf_variables = find_node_variables(graph)[graph.tested_variable == LEAF]
    entry_variables: Ints = leaf_variables.repeat(graph.state_count[leaf_variables])
    return entry_variables


def find_entry_states(graph: Graph, entry_variables: Ints) -> Ints:
    """Return the state [entry] whose probability each entry is, given the result of `find_entry_variables`."""
    first_entries = compute_offsets(np.bincount(entry_variables))[entry_variables]
    entry_states: Ints = (np.arange(len(entry_variables)) - first_entries) % graph.state_count[entry_variables]
    return entry_states


def list_parents(graph: Graph) -> list[list[int]]:
    """Return each variable's parents as a Python list, for traversals outside kernels."""
    parents = graph.parents.tolist()
    return [parents[start:end] for start, end in pairwise(graph.parent_start.tolist())]
