"""Constant propagation on a dynamic Bayesian network: the states that remain possible, given some known states.

One pass in topological order simplifies each variable's decision diagram by its parents' possible states. The leaves
that remain give the variable's own possible states. An observation whose diagram reduces to one leaf needs no
inference: it only adds a count to that leaf's parameter.

A `variable` is an index into the packed network, step × nodes per step + node. A `node` without qualification is a node
of a decision diagram. A *column* is one component of an uncertain parameter.
"""

from typing import NamedTuple

from stratagem.agent.inference.graph import OPEN
from stratagem.agent.model.packed_network import PackedNetwork
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States
from stratagem.agent.runtime.jit import inline_subroutine, subroutine


class PropagationState(NamedTuple):
    """The state of constant propagation. Variables share diagrams in the network, but each has its own copy here."""

    network_start: Ints  # [variable] the first node of its diagram in the network
    node_start: Ints  # [variable + 1] offsets into the next two arrays
    replacement: Ints  # [node] the equivalent node after simplification, counted from the diagram's first
    is_reachable: Bools  # [node]
    is_possible: Bools  # [variable, state]
    known_state: Ints  # [variable]
    is_evidence: Bools  # [variable] it is observed, and its likelihood is not constant
    depends_on_plan: Bools  # [variable]


@inline_subroutine
def get_parameter_column(network: PackedNetwork, entry: int, variable: int) -> int:
    """Return the column that a leaf's `entry` reads at the step of `variable`, or UNKNOWN for a constant."""
    step = variable // len(network.state_counts)
    column: int = network.parameter_columns[entry] + step * network.column_strides[entry]
    return column


@inline_subroutine
def _simplify_diagram(network: PackedNetwork, propagation: PropagationState, variable: int) -> int:
    """Bypass each decision node whose possible branches agree; return the new root, counted from the first node."""
    network_start = propagation.network_start[variable]
    start = propagation.node_start[variable]
    root: int = propagation.node_start[variable + 1] - start - 1
    # Known parents are followed from the root first. In a fully observed step, that leaves nothing to simplify.
    while network.parent_distances[network_start + root]:
        state = propagation.known_state[variable - network.parent_distances[network_start + root]]
        if state == UNKNOWN:
            break
        root = network.branches[network.data_offsets[network_start + root] + state]
    if not network.parent_distances[network_start + root]:
        return root
    for node in range(root + 1):
        propagation.replacement[start + node] = node
        if network.parent_distances[network_start + node]:
            parent = variable - network.parent_distances[network_start + node]
            first_branch = network.data_offsets[network_start + node]
            replacement = UNKNOWN
            for state in range(network.state_counts[parent % len(network.state_counts)]):
                if propagation.is_possible[parent, state]:
                    target = propagation.replacement[start + network.branches[first_branch + state]]
                    replacement = target if replacement in (UNKNOWN, target) else node
            propagation.replacement[start + node] = replacement
    new_root: int = propagation.replacement[start + root]
    return new_root


@inline_subroutine
def _mark_reachable_nodes(network: PackedNetwork, propagation: PropagationState, variable: int, root: int) -> None:
    """Mark the diagram nodes that `root` can reach, and the states that their leaves make possible."""
    network_start = propagation.network_start[variable]
    start = propagation.node_start[variable]
    nodes_per_step = len(network.state_counts)
    propagation.is_reachable[start + root] = True
    last_node = 0 if network.parent_distances[network_start + root] else root
    for node in range(root, last_node - 1, -1):
        if not propagation.is_reachable[start + node]:
            continue
        offset = network.data_offsets[network_start + node]
        if network.parent_distances[network_start + node]:
            parent = variable - network.parent_distances[network_start + node]
            propagation.depends_on_plan[variable] |= propagation.depends_on_plan[parent]
            for state in range(network.state_counts[parent % nodes_per_step]):
                if propagation.is_possible[parent, state]:
                    target = propagation.replacement[start + network.branches[offset + state]]
                    propagation.is_reachable[start + target] = True
        else:
            for entry in range(offset, offset + network.entry_counts[network_start + node]):
                propagation.is_possible[variable, network.entry_states[entry]] |= network.probabilities[entry] > 0


@subroutine
def propagate_constants(  # noqa: C901
    network: PackedNetwork,
    propagation: PropagationState,
    action_count: int,
    given_states: States,
    evidence_actions: Ints,
    observation_counts: Floats,
) -> bool:
    """Fill `propagation` and `observation_counts` [column]; return False at the first observation with probability 0.

    The other arguments are those of `unrolling.unroll_network`.
    """
    nodes_per_step = len(network.state_counts)
    for variable in range(len(given_states)):
        state_count = network.state_counts[variable % nodes_per_step]
        given_state = given_states[variable]
        # A given action is an intervention, so its diagram does not apply.
        if variable % nodes_per_step >= action_count or given_state == UNKNOWN:
            root = _simplify_diagram(network, propagation, variable)
            _mark_reachable_nodes(network, propagation, variable, root)
            possible_count = 0
            for state in range(state_count):
                if propagation.is_possible[variable, state]:
                    possible_count += 1
                    propagation.known_state[variable] = state if possible_count == 1 else UNKNOWN
            if evidence_actions[variable] != UNKNOWN:
                propagation.is_evidence[variable] = True
                propagation.depends_on_plan[variable] = True
            if given_state == UNKNOWN:
                continue
            if not propagation.is_possible[variable, given_state]:
                return False
            network_root = propagation.network_start[variable] + root
            if network.parent_distances[network_root]:
                propagation.is_evidence[variable] |= possible_count > 1
            elif not propagation.is_evidence[variable]:
                entry = network.data_offsets[network_root]
                while network.entry_states[entry] != given_state:
                    entry += 1
                if network.parameter_columns[entry] != UNKNOWN:
                    observation_counts[get_parameter_column(network, entry, variable)] += 1
        propagation.depends_on_plan[variable] |= given_state == OPEN
        propagation.known_state[variable] = max(given_state, UNKNOWN)
        for state in range(state_count):
            propagation.is_possible[variable, state] = given_state in (OPEN, state)
    return True
