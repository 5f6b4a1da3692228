"""Every solver of capacitated matching finds the optimum that enumeration finds."""

from itertools import product

import numpy as np
import pytest
from pytest import approx

from stratagem.agent.runtime.matching import solve_capacitated_matching

ITEM_COUNT = 4
BIN_COUNT = 3


def compute_optimal_weight(items, bins, weights, capacities):
    """Return the maximum total weight, by trying each edge, or none, for each item."""
    edge_options = [[None, *np.flatnonzero(items == item)] for item in range(ITEM_COUNT)]
    totals = []
    for choice in product(*edge_options):
        edges = [edge for edge in choice if edge is not None]
        if (np.bincount(bins[edges], minlength=BIN_COUNT) <= capacities).all():
            totals.append(weights[edges].sum())
    return max(totals)


@pytest.mark.parametrize("solver", ["sparse", "dense"])
@pytest.mark.parametrize("seed", range(10))
def test_matching_is_feasible_and_optimal(seed, solver):
    rng = np.random.default_rng(seed)
    items, bins = np.nonzero(rng.random((ITEM_COUNT, BIN_COUNT)) < 0.7)
    weights = rng.normal(0.5, 1, len(items))
    capacities = rng.integers(3, size=BIN_COUNT)
    edges = solve_capacitated_matching(items, bins, weights, capacities, solver)
    assert len(set(items[edges])) == len(edges)
    assert (np.bincount(bins[edges], minlength=BIN_COUNT) <= capacities).all()
    assert weights[edges].sum() == approx(compute_optimal_weight(items, bins, weights, capacities))


def test_bin_of_large_capacity_gets_the_heaviest_items():
    # 2,000 edges with 1,000 slots each select the linear program.
    weights = np.random.default_rng(0).permutation(2000).astype(float)
    edges = solve_capacitated_matching(np.arange(2000), np.zeros(2000, int), weights, np.array([1000]))
    assert sorted(weights[edges]) == list(range(1000, 2000))


def test_dense_solver_resolves_small_differences_between_large_weights():
    weights = 1e11 + np.array([0.001, 0.002, 0.0])
    edges = solve_capacitated_matching(np.arange(3), np.zeros(3, int), weights, np.array([1]), "dense")
    assert edges.tolist() == [1]


@pytest.mark.parametrize("solver", ["sparse", "dense"])
def test_negative_edges_are_never_selected(solver):
    edges = solve_capacitated_matching(np.arange(2), np.zeros(2, int), np.array([-1.0, -2.0]), np.array([2]), solver)
    assert edges.tolist() == []
