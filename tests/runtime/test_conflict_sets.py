"""Feasible subsets and conflict sets, on random knapsack constraints."""

import random

import pytest

from stratagem.agent.runtime.conflict_sets import find_maximal_feasible_subset, find_minimal_conflict

CAPACITY = 20


def generate_weights(seed):
    rng = random.Random(seed)
    return [rng.randint(2, 15) for _ in range(12)]


def fits_capacity(weights):
    return sum(weights) <= CAPACITY


@pytest.mark.parametrize("seed", range(10))
def test_bisection_equals_linear_greedy_selection(seed):
    weights = generate_weights(seed)
    expected = []
    for weight in weights:
        if fits_capacity([*expected, weight]):
            expected.append(weight)
    assert find_maximal_feasible_subset(weights, fits_capacity) == expected


@pytest.mark.parametrize("seed", range(10))
def test_conflict_is_minimal(seed):
    conflict = find_minimal_conflict(generate_weights(seed), fits_capacity)
    assert sum(conflict) - min(conflict) <= CAPACITY < sum(conflict)
