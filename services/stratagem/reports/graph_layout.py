"""Layered drawing of a directed graph (Sugiyama, Tagawa and Toda, 1981).

Cycles are broken greedily, nodes are assigned to layers by their longest path to a sink, and the barycenter heuristic
orders each layer to reduce crossings. Layers are columns, and parents are to the left of their children.
"""

from statistics import fmean
from typing import NamedTuple

import networkx as nx

_SWEEP_COUNT = 5
# With many columns, long names would overlap. So such a graph gets more rows, and alternate columns are offset.
_MAX_ADDED_ROW_COUNT = 12
_MAX_UNSTAGGERED_LAYERS = 7
_STAGGERED_OFFSETS = (0.3, 0.7)  # For even and odd layers, as fractions of a node's vertical slot.
_CENTERED_OFFSET = 0.5


class Position(NamedTuple):
    """The coordinates of a node, counted from the top left."""

    column: int
    row: float


def compute_layered_layout(graph: nx.DiGraph) -> dict[str, Position]:
    """Return the position of each node.

    Args:
        graph: A non-empty graph whose arcs have the attribute `lag`. Arcs with a larger lag are the first to be
            ignored where they close a cycle.
    """
    layers = _assign_layers(graph)
    row_count = max(max(map(len, layers)), min(len(layers), _MAX_ADDED_ROW_COUNT))
    is_staggered = len(layers) > _MAX_UNSTAGGERED_LAYERS
    row_by_node: dict[str, float] = {}

    def compute_barycenter(node: str) -> float:
        rows = [row_by_node[neighbor] for neighbor in nx.all_neighbors(graph, node) if neighbor in row_by_node]
        return fmean(rows) if rows else row_count / 2

    columns = list(range(len(layers)))
    for _ in range(_SWEEP_COUNT):
        columns.reverse()  # The first sweep runs from right to left, and the direction alternates.
        for column in columns:
            layer = layers[column]
            layer.sort(key=compute_barycenter)
            offset = _STAGGERED_OFFSETS[column % 2] if is_staggered else _CENTERED_OFFSET
            for rank, node in enumerate(layer):
                row_by_node[node] = (rank + offset) * row_count / len(layer) - 0.5
    return {node: Position(column, row_by_node[node]) for column, layer in enumerate(layers) for node in layer}


def _assign_layers(graph: nx.DiGraph) -> list[list[str]]:
    """Return the nodes of each column from left to right, with each node as far right as its children allow."""
    acyclic = nx.DiGraph()
    acyclic.add_nodes_from(sorted(graph))
    for _, parent, child in sorted((lag, parent, child) for parent, child, lag in graph.edges(data="lag")):
        if not nx.has_path(acyclic, child, parent):
            acyclic.add_edge(parent, child)
    layers = [sorted(generation) for generation in nx.topological_generations(acyclic.reverse())]
    return layers[::-1]
