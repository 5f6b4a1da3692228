"""Maximum-weight capacitated bipartite matching (the transportation problem with unit supplies).

The graph is an edge list. Each edge joins an item, which is matched at most once, to a bin, which is matched at most
as often as its capacity. Two of the three solvers reduce this to linear assignment by giving a bin one slot for each
unit of capacity.

SciPy is imported on first use, because the import is slow and most missions need no matching.
"""

from importlib import import_module
from typing import Literal, NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Floats, Ints, compute_offsets, concatenate_ranges

_NO_EDGE = -1
# The linear program is the smaller problem once the slots multiply the edges by more than this, plus a constant.
_MAX_MEAN_SLOTS_PER_EDGE = 3
_EXTRA_SLOT_EDGE_COUNT = 10**6
_WEIGHT_LEVEL_COUNT = 2**32
# A sparse matrix reads 0 as no edge, and an edge of weight 0 must still be preferred to no match.
_UNMATCHED_WEIGHT = 1
_EDGE_WEIGHT_OFFSET = 2
_LINEAR_PROGRAM_EDGE_BONUS = 1e-6  # Prefers an edge of weight 0 to no match.
_SELECTION_THRESHOLD = 0.5  # Rounds the linear program's solution, which is integral up to tolerance.


class _Graph(NamedTuple):
    """The arguments of `solve_capacitated_matching`, without negative edges and unusable capacity."""

    items: Ints
    bins: Ints
    weights: Floats
    capacities: Ints


def solve_capacitated_matching(
    items: Ints, bins: Ints, weights: Floats, capacities: Ints, solver: Literal["sparse", "dense"] = "sparse"
) -> Ints:
    """Return the indices of the edges in a matching of maximum total weight.

    Args:
        items: [edge], the index of each edge's item. No two edges may join the same item and bin.
        bins: [edge], the index of each edge's bin.
        weights: [edge]. An edge of negative weight is never selected.
        capacities: [bin], the maximum number of items in each bin.
        solver: "sparse" scales to millions of edges, and resolves weights to 2**-32 of the largest. "dense" needs a
            matrix of slots by items, and compares weights in full precision, as lexicographic objectives require. It
            may leave out an edge of weight 0.

    Returns:
        Edge indices: ascending from the sparse solver, and grouped by ascending bin from the dense one.
    """
    edges = np.flatnonzero(weights >= 0)
    if not len(edges):
        return edges
    degrees = np.bincount(bins[edges], minlength=len(capacities))
    graph = _Graph(items[edges], bins[edges], weights[edges], np.minimum(capacities, degrees))
    if solver == "dense":
        return edges[_solve_dense_assignment(graph)]
    slot_edge_count = graph.capacities[graph.bins].sum()
    if slot_edge_count > _MAX_MEAN_SLOTS_PER_EDGE * len(edges) + _EXTRA_SLOT_EDGE_COUNT:
        return edges[_solve_linear_program(graph)]
    return edges[_solve_sparse_assignment(graph)]


def load_solvers() -> None:
    """Import SciPy's solvers, so that a later matching under a time limit does not pay for the import."""
    import_module("scipy.optimize")


def _solve_dense_assignment(graph: _Graph) -> Ints:
    """Solve the linear assignment of slots to items, in which a missing edge has weight 0."""
    from scipy.optimize import linear_sum_assignment

    shape = (len(graph.capacities), graph.items.max() + 1)
    weight_matrix = np.zeros(shape)
    weight_matrix[graph.bins, graph.items] = graph.weights
    edge_matrix = np.full(shape, _NO_EDGE)
    edge_matrix[graph.bins, graph.items] = np.arange(len(graph.weights))
    bin_by_slot = np.arange(len(graph.capacities)).repeat(graph.capacities)
    slots, items = linear_sum_assignment(weight_matrix[bin_by_slot], maximize=True)
    edge_by_pair = edge_matrix[bin_by_slot[slots], items]
    edges: Ints = edge_by_pair[edge_by_pair != _NO_EDGE]
    return edges


def _solve_sparse_assignment(graph: _Graph) -> Ints:
    """Find a full matching of items to slots, in which each item has a dummy slot that stands for no match."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    all_items = np.arange(graph.items.max() + 1)
    slot_offsets = compute_offsets(graph.capacities)
    slot_counts = graph.capacities[graph.bins]
    rows = np.append(graph.items.repeat(slot_counts), all_items)
    columns = np.append(concatenate_ranges(slot_offsets[graph.bins], slot_counts), slot_offsets[-1] + all_items)
    # The solver can cycle on rounding errors, so it gets integers.
    levels = np.rint(graph.weights / (graph.weights.max() or 1) * _WEIGHT_LEVEL_COUNT)
    weights = np.append(levels.repeat(slot_counts) + _EDGE_WEIGHT_OFFSET, np.full(len(all_items), _UNMATCHED_WEIGHT))
    _, slot_by_item = min_weight_full_bipartite_matching(csr_array((weights, (rows, columns))), maximize=True)
    bin_by_item = slot_offsets.searchsorted(slot_by_item, "right") - 1
    return np.flatnonzero(bin_by_item[graph.items] == graph.bins)


def _solve_linear_program(graph: _Graph) -> Ints:
    """Solve the linear relaxation, whose vertices are integral because its matrix is totally unimodular."""
    from scipy.optimize import linprog
    from scipy.sparse import csr_array

    edges = np.arange(len(graph.weights))
    item_count = graph.items.max() + 1
    rows = np.append(graph.items, item_count + graph.bins)
    columns = np.append(edges, edges)
    shape = (item_count + len(graph.capacities), len(edges))
    incidence_matrix = csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)
    limits = np.append(np.ones(item_count), graph.capacities)
    solution = linprog(-graph.weights - _LINEAR_PROGRAM_EDGE_BONUS, incidence_matrix, limits, method="highs-ipm")
    return np.flatnonzero(solution.x > _SELECTION_THRESHOLD)
