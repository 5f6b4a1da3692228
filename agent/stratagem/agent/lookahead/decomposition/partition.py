"""Splits a mission's network into components that are independent given their actions and the public nodes.

A node is *public* if no action affects it and the reports determine it, like observed weather. The components are the
connected parts of the relevant graph, without the edges that leave a public node. Each has a copy of the parts whose
public nodes it reads.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.lowering.legality_groups import DisjointSets
from stratagem.agent.model.relevance import find_ancestors
from stratagem.agent.model.step_structure import find_step_ancestors
from stratagem.agent.runtime.graph_search import find_reachable
from stratagem.agent.tabular.layout import find_hidden_nodes, list_given_nodes, list_measured_nodes
from stratagem.agent.tabular.step_network import StepNetwork, get_step_network

type _Edge = tuple[int, int]


class Component(NamedTuple):
    """A part of a mission's network.

    Attributes:
        nodes: Its nodes with all their ancestors, in ascending order, so that its actions come first.
        own_nodes: Those that are not copies. Only their rewards and goals count for it.
        action_count: The number of its actions.
        is_shared: Whether several other components have a copy of it. It then has no actions.
    """

    nodes: list[int]
    own_nodes: frozenset[int]
    action_count: int
    is_shared: bool


def find_components(model: CompiledMission) -> list[Component]:
    """Return the components that have an action or a reward, or are shared. A shared one precedes its readers."""
    action_count = len(model.actions.specs)
    measured_nodes = list_measured_nodes(model)
    nodes, parts, public_edges = _connect_nodes(model, measured_nodes)
    members: dict[int, set[int]] = {}
    for node in sorted(nodes):
        members.setdefault(parts.find_root(node), set()).add(node)
    sources: dict[int, set[int]] = {root: set() for root in members}
    for parent, child in public_edges:
        sources[parts.find_root(child)].add(parts.find_root(parent))

    # A part's root is its lowest node, which is an action if it has one.
    active_roots = {root for root in members if root < action_count or not measured_nodes.isdisjoint(members[root])}
    copy_counts = Counter(source for root in active_roots for source in find_reachable([root], sources.__getitem__))
    components = []
    for root, own_nodes in members.items():
        if root in active_roots or copy_counts[root] > 1:
            all_nodes = sorted(
                node for source in find_reachable([root], sources.__getitem__) for node in members[source]
            )
            own_action_count = sum(node < action_count for node in own_nodes)
            components.append(Component(all_nodes, frozenset(own_nodes), own_action_count, copy_counts[root] > 1))
    return sorted(components, key=lambda component: (not component.is_shared, len(component.nodes)))


def _connect_nodes(
    model: CompiledMission, measured_nodes: Collection[int]
) -> tuple[set[int], DisjointSets, list[_Edge]]:
    """Return the relevant nodes, their connected parts, and the (parent, child) edges that those do not follow."""
    network = get_step_network(model)
    action_count = len(model.actions.specs)
    hidden_nodes = find_hidden_nodes(network, list_given_nodes(model))
    sensor_edges = _list_sensor_edges(network, hidden_nodes)
    sensor_nodes = {node for edge in sensor_edges for node in edge}
    nodes = find_ancestors(model, {*range(action_count), *measured_nodes, *sensor_nodes})
    children: dict[int, set[int]] = {node: set() for node in nodes}
    for child in nodes:
        for parent, _ in model.lagged_parents[child]:
            children[parent].add(child)
    private_nodes = hidden_nodes | find_reachable(range(action_count), children.__getitem__)
    before_nodes = {node for node in nodes if model.nodes[node].observability == "before"}
    early_nodes = find_step_ancestors(model, before_nodes)

    edges = [*sensor_edges, *_list_precedence_edges(model)]
    public_edges: list[_Edge] = []
    for child in nodes:
        for parent, lag in model.lagged_parents[child]:
            # A forecast reveals something about its parent before that parent's own report does.
            is_forecast = lag == 0 and child in early_nodes and parent not in before_nodes
            (edges if parent in private_nodes or is_forecast else public_edges).append((parent, child))
    # A public node may be the sensor of a hidden one that is connected to an action. Its readers then join that part.
    while True:
        parts = DisjointSets(edges)
        joining_edges = {edge for edge in public_edges if parts.find_root(edge[0]) < action_count}
        if not joining_edges:
            return nodes, parts, public_edges
        edges += joining_edges
        public_edges = [edge for edge in public_edges if edge not in joining_edges]


def _list_sensor_edges(network: StepNetwork, hidden_nodes: Collection[int]) -> list[_Edge]:
    """Return each observed node that can reveal something about another, paired with its `seen` condition or itself."""
    model = network.model
    has_uncertain_start = network.outcome_counts[0] > 1
    edges = []
    for name, node in model.observation_nodes.items():
        observability = model.nodes[node].observability
        has_unknown_parent = any(
            parent in hidden_nodes or (lag and has_uncertain_start[parent])
            for parent, lag in model.lagged_parents[node]
        )
        if observability != "never" and (observability == "before" or has_unknown_parent or node in hidden_nodes):
            edges.append((node, model.observation_condition_nodes.get(name, node)))
    return edges


def _list_precedence_edges(model: CompiledMission) -> list[_Edge]:
    """Return the pairs of actions of which one must wait for the other."""
    specs = enumerate(model.actions.specs)
    return [(predecessor, action) for action, spec in specs for predecessor in spec.predecessors]
