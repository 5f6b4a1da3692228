"""Extracts the requisite subgraph of some variables: the part of a `Graph` that their posterior depends on.

A subgraph reads the same flat plans and the same parameter rows as the graph that it comes from.
"""

import numpy as np

from stratagem.agent.inference.graph import LEAF, Graph, list_parents
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Ints, compute_offsets, concatenate_ranges


def extract_subgraph(graph: Graph, targets: Ints) -> tuple[Graph, Ints]:
    """Keep the variables that the posterior of the variables `targets` depends on, given the parameters.

    Returns:
        The subgraph, and the new index of each variable of `graph` (UNKNOWN if it was dropped).
    """
    is_kept = _find_requisite_variables(graph, targets)
    variables = np.flatnonzero(is_kept)
    # The extra element maps the index -1, which is both UNKNOWN and LEAF, to itself.
    new_variable = np.append(np.where(is_kept, is_kept.cumsum() - 1, UNKNOWN), UNKNOWN)
    state_counts = graph.state_count[variables]
    parent_counts = np.diff(graph.parent_start)[variables]
    edges = concatenate_ranges(graph.parent_start[variables], parent_counts)

    node_counts = np.diff(graph.diagram_start)[variables]
    nodes = concatenate_ranges(graph.diagram_start[variables], node_counts)
    tested_variables = graph.tested_variable[nodes]
    is_leaf = tested_variables == LEAF
    entry_counts = np.where(is_leaf, state_counts.repeat(node_counts), 0)
    branch_counts = np.where(is_leaf, 0, graph.state_count[tested_variables])
    entries = concatenate_ranges(graph.node_offset[nodes], entry_counts)
    branches = concatenate_ranges(graph.node_offset[nodes], branch_counts)

    subgraph = Graph(
        input_count=int(is_kept[: graph.input_count].sum()),
        network_variable=graph.network_variable[variables],
        plan_offset=graph.plan_offset[is_kept[: graph.input_count]],
        state_count=state_counts,
        slot_start=compute_offsets(state_counts),
        observed_state=graph.observed_state[variables],
        evidence_action=new_variable[graph.evidence_action[variables]],
        is_plan_independent=graph.is_plan_independent[variables],
        parent_start=compute_offsets(parent_counts),
        parents=new_variable[graph.parents[edges]],
        diagram_start=compute_offsets(node_counts),
        tested_variable=new_variable[tested_variables],
        node_offset=np.where(is_leaf, compute_offsets(entry_counts)[:-1], compute_offsets(branch_counts)[:-1]),
        branch_target=nodes.searchsorted(graph.branch_target[branches]),
        probability=graph.probability[entries],
        parameter_row=graph.parameter_row[entries],
    )
    return subgraph, new_variable[:-1]


def _find_requisite_variables(graph: Graph, targets: Ints) -> Bools:
    """Mark the ancestors of `targets`, and those of all evidence that shares a chance ancestor with what is marked."""
    parents = list_parents(graph)
    leads_to_evidence = ((graph.observed_state != UNKNOWN) | (graph.evidence_action != UNKNOWN)).tolist()
    children_toward_evidence: list[list[int]] = [[] for _ in parents]
    for variable in reversed(range(len(parents))):
        if leads_to_evidence[variable]:
            for parent in parents[variable]:
                if parent >= graph.input_count:
                    leads_to_evidence[parent] = True
                    children_toward_evidence[parent].append(variable)

    is_requisite = [False] * len(parents)
    pending = targets.tolist()
    while pending:
        variable = pending.pop()
        if not is_requisite[variable]:
            is_requisite[variable] = True
            pending += parents[variable]
            pending += children_toward_evidence[variable]
    return np.array(is_requisite)
