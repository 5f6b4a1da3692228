"""Chooses the clusters of a Boyen-Koller projection, and computes the joint distribution of each.

The hidden nodes of the forward interface are merged greedily, the most strongly coupled pair first (as in Kruskal's
algorithm), up to a limit on a cluster's number of joint states. Different clusters are treated as independent.
"""

import math
from collections import Counter
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.particle_statistics import count_particles, decode_states
from stratagem.agent.inference.belief.particles import Particles
from stratagem.agent.inference.belief.projected_moments import get_probability_floor
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.query import build_predicate_query
from stratagem.agent.model.decision_diagram import Diagram, NodeReference, build_table_diagram, make_fixed_leaf
from stratagem.agent.model.predicates import StatePredicate
from stratagem.agent.runtime.arrays import Floats

MAX_CLUSTER_STATE_COUNT = 256
_CLUSTER_STATE_LIMITS = (4, 8, 16, 64, MAX_CLUSTER_STATE_COUNT)  # Tried in turn, while the joints fit the time.
_JOINT_SAMPLE_COUNT = 32
# Clusters that come from particles.
_MAX_COUNTED_STATE_COUNT = 16  # Larger ones raise the treewidth of the next step, and gain little.
_PARTICLES_PER_JOINT_STATE = 512
_MAX_COUNTED_NODE_COUNT = 512
_MIN_CORRELATION_Z_SCORE = 4
_COUPLING_STEP_COUNT = 2  # The steps before the last completed one in which coupling is measured.
_FITTING_SWEEP_COUNT = 3
_MIN_PROBABILITY = 1e-300

type Cluster = tuple[int, ...]
"""Node indices, in increasing order."""


class ClusterFactorization(NamedTuple):
    """A product of independent cluster distributions.

    Attributes:
        diagrams: Each hidden node, with its distribution given the earlier nodes of its cluster.
        clusters: A partition of the hidden nodes of the forward interface.
    """

    diagrams: list[tuple[int, Diagram]]
    clusters: list[Cluster]


def factorize_into_clusters(
    belief: Belief,
    marginals: dict[int, Floats],
    seconds: float,
    rng: np.random.Generator,
    particles: Particles | None = None,
) -> ClusterFactorization:
    """Return the distribution at the last completed step, with the largest clusters that fit the time.

    Args:
        belief: The belief to project.
        marginals: The marginal [state] of each hidden node at that step, by node index. The result preserves them.
        seconds: A limit on the estimated time for the joint distributions.
        rng: The source of parameter samples and scenarios.
        particles: Independent samples of `belief`. If there is time only for small clusters, the correlations in
            these samples choose them, which is more accurate than the graph's structure.
    """
    interface_nodes = [node for node in belief.model.interface_nodes if node in marginals]
    state_counts = {node: len(marginals[node]) for node in interface_nodes}
    joints = _infer_joints(belief, state_counts, seconds, rng)
    if particles and all(joint.size <= _MAX_COUNTED_STATE_COUNT for joint in joints.values()):
        joints = _count_joints(belief, state_counts, particles) or joints

    diagrams = {
        node: build_table_diagram([], [make_fixed_leaf(tuple(marginal.tolist()))])
        for node, marginal in marginals.items()
    }
    for cluster, joint in joints.items():
        cluster_marginals = [marginals[node] for node in cluster]
        diagrams |= _apply_chain_rule(cluster, _fit_to_marginals(joint, cluster_marginals), cluster_marginals)
    singletons = [(node,) for node in sorted(set(interface_nodes).difference(*joints))]
    return ClusterFactorization(list(diagrams.items()), [*joints, *singletons])


def _infer_joints(
    belief: Belief, state_counts: dict[int, int], seconds: float, rng: np.random.Generator
) -> dict[Cluster, Floats]:
    """Return the joint distributions of the largest clusters of the nodes in `state_counts` that fit in `seconds`."""
    if len(state_counts) <= 1:
        return {}
    engine = belief.history_engine
    fidelity = Fidelity("exact" if engine.schedule else "sampled", _JOINT_SAMPLE_COUNT, replicate_count=1)
    # Each joint state is a conjunction, and costs one pass.
    pass_seconds = engine.estimate_plan_seconds(fidelity, build_predicate_query(engine.pruned, [[]], []))
    if min(_CLUSTER_STATE_LIMITS) * pass_seconds > seconds:
        return {}
    clusters = _choose_clusters(_rank_coupled_pairs(belief, set(state_counts)), state_counts, pass_seconds, seconds)
    return dict(zip(clusters, _compute_joints(belief, clusters, fidelity, rng), strict=True)) if clusters else {}


def _count_joints(belief: Belief, state_counts: dict[int, int], particles: Particles) -> dict[Cluster, Floats]:
    """Return the joint frequencies of small clusters of the nodes in `state_counts`, the most correlated first."""
    max_state_count = min(count_particles(particles) // _PARTICLES_PER_JOINT_STATE, _MAX_COUNTED_STATE_COUNT)
    nodes = [node for node, state_count in state_counts.items() if 2 * state_count <= max_state_count]
    if not 1 < len(nodes) <= _MAX_COUNTED_NODE_COUNT:
        return {}
    first_variable = belief.model.get_variable(belief.history.last_completed_step, 0)
    states = decode_states(particles, [first_variable + node for node in nodes])  # [node, particle]
    deviations = states - states.mean(axis=1, keepdims=True)
    deviations /= np.linalg.norm(deviations, axis=1, keepdims=True).clip(_MIN_PROBABILITY)
    correlations = np.triu(abs(deviations @ deviations.T), 1)
    index_pairs = np.argwhere(correlations > _MIN_CORRELATION_Z_SCORE / math.sqrt(states.shape[1]))
    index_pairs = index_pairs[np.argsort(-correlations[*index_pairs.T], kind="stable")]
    pairs = [(nodes[first], nodes[second]) for first, second in index_pairs.tolist()]
    joints = {}
    for cluster in _merge_pairs(pairs, state_counts, max_state_count):
        shape = [state_counts[node] for node in cluster]
        joint_states = np.ravel_multi_index(tuple(states[nodes.index(node)] for node in cluster), shape)
        frequencies = np.bincount(joint_states, minlength=math.prod(shape)) / states.shape[1]
        joints[cluster] = frequencies.reshape(shape) + get_probability_floor(is_sampled=True)
    return joints


def _rank_coupled_pairs(belief: Belief, interface_nodes: set[int]) -> list[tuple[int, int]]:
    """Return pairs of `interface_nodes`, in decreasing order of the families and parents that they recently shared.

    A variable outside the interface is replaced by its nearest ancestors inside it.
    """
    model = belief.model
    graph = belief.history_engine.graph
    steps, nodes = model.split_variable(graph.network_variable)
    parent_offsets = graph.parent_start.tolist()
    all_parents = graph.parents.tolist()
    couplings: Counter[tuple[int, int]] = Counter()
    interface_ancestors: dict[int, set[int]] = {}  # By graph variable. One in the interface has only its own node.
    interface_children: dict[int, set[int]] = {}
    for variable in np.flatnonzero(steps >= belief.history.last_completed_step - _COUPLING_STEP_COUNT).tolist():
        node = nodes.item(variable)
        parents = all_parents[parent_offsets[variable] : parent_offsets[variable + 1]]
        family = set[int]().union(*(interface_ancestors.get(parent, ()) for parent in parents))
        if node in interface_nodes:
            family.add(node)
            interface_ancestors[variable] = {node}
            for parent in parents:
                interface_children.setdefault(parent, set()).add(node)
        else:
            interface_ancestors[variable] = family
        couplings.update(combinations(sorted(family), 2))
    for siblings in interface_children.values():
        couplings.update(combinations(sorted(siblings), 2))
    return [pair for pair, _ in couplings.most_common()]


def _choose_clusters(
    pairs: list[tuple[int, int]], state_counts: dict[int, int], seconds_per_state: float, seconds: float
) -> list[Cluster]:
    """Return the clusters of two or more nodes under the largest size limit whose joint states fit in `seconds`."""
    affordable_clusters: list[Cluster] = []
    for max_state_count in _CLUSTER_STATE_LIMITS:
        clusters = _merge_pairs(pairs, state_counts, max_state_count)
        if sum(_count_joint_states(cluster, state_counts) for cluster in clusters) * seconds_per_state > seconds:
            break
        affordable_clusters = clusters
    return affordable_clusters


def _merge_pairs(pairs: list[tuple[int, int]], state_counts: dict[int, int], max_state_count: int) -> list[Cluster]:
    """Merge the clusters of each pair in turn if they fit `max_state_count`; return those of two or more nodes."""
    cluster_by_node: dict[int, Cluster] = {node: (node,) for pair in pairs for node in pair}
    joint_state_counts = dict(state_counts)  # Of each node's cluster.
    for first, second in pairs:
        merged_state_count = joint_state_counts[first] * joint_state_counts[second]
        if merged_state_count <= max_state_count and second not in cluster_by_node[first]:
            merged = tuple(sorted(cluster_by_node[first] + cluster_by_node[second]))
            joint_state_counts |= dict.fromkeys(merged, merged_state_count)
            cluster_by_node |= dict.fromkeys(merged, merged)
    return sorted({cluster for cluster in cluster_by_node.values() if len(cluster) > 1})


def _count_joint_states(cluster: Cluster, state_counts: dict[int, int]) -> int:
    return math.prod(state_counts[node] for node in cluster)


def _compute_joints(
    belief: Belief, clusters: list[Cluster], fidelity: Fidelity, rng: np.random.Generator
) -> list[Floats]:
    """Return each cluster's joint distribution, with one axis for each node and with positive entries."""
    model = belief.model
    engine = belief.history_engine
    step = belief.history.last_completed_step
    shapes = [[len(model.nodes[node].states) for node in cluster] for cluster in clusters]
    conjunctions = [
        [
            StatePredicate(model.get_variable(step, node), (state,), model.nodes[node], step)
            for node, state in zip(cluster, states, strict=True)
        ]
        for cluster, shape in zip(clusters, shapes, strict=True)
        for states in product(*map(range, shape))
    ]
    query = build_predicate_query(engine.pruned, conjunctions, [])
    summary = engine.build_evaluator(fidelity, rng)(query, belief.history.executed_actions[None])
    probabilities = summary.mean[0].clip(0) + get_probability_floor(fidelity.method == "sampled")
    joints = np.split(probabilities, np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=np.int64))
    return [joint.reshape(shape) for joint, shape in zip(joints, shapes, strict=True)]


def _fit_to_marginals(joint: Floats, marginals: list[Floats]) -> Floats:
    """Scale `joint`, which comes from few samples, to the precise `marginals` by iterative proportional fitting."""
    for _ in range(_FITTING_SWEEP_COUNT):
        for axis, marginal in enumerate(marginals):
            other_axes = tuple(other for other in range(joint.ndim) if other != axis)
            current = joint.sum(axis=other_axes, keepdims=True)
            joint = joint / current.clip(_MIN_PROBABILITY) * marginal.reshape(current.shape)
    return joint


def _apply_chain_rule(cluster: Cluster, joint: Floats, marginals: list[Floats]) -> dict[int, Diagram]:
    """Return each node's distribution given the earlier nodes of `cluster`; its marginal where they are impossible."""
    parents = [
        NodeReference(node, 0, len(marginal), is_action=False)
        for node, marginal in zip(cluster, marginals, strict=True)
    ]
    diagrams = {}
    for axis in reversed(range(len(cluster))):
        rows = joint.reshape(-1, len(marginals[axis]))
        totals = rows.sum(axis=1, keepdims=True)
        conditionals = np.where(totals > 0, rows / np.where(totals > 0, totals, 1), marginals[axis])
        leaves = [make_fixed_leaf(tuple(row)) for row in conditionals.tolist()]
        diagrams[cluster[axis]] = build_table_diagram(parents[:axis], leaves)
        joint = joint.sum(axis=-1)
    return diagrams
