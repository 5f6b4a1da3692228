"""The measures of a chance constraint's violation agree with each other."""

import numpy as np
import pytest
from pytest import approx

from stratagem.agent.model.chance_constraints import ChanceConstraint, ConstraintBounds
from stratagem.agent.model.nodes import BOOLEAN_STATES, Node
from stratagem.agent.model.predicates import StatePredicate

PREDICATE = StatePredicate(variable=0, states=(1,), node=Node("rain", BOOLEAN_STATES, "event"), step=1)
INTERVALS = [(0.3, 1.0), (0.0, 0.6), (0.2, 0.7), (0.0, 1e-5)]
CONSTRAINTS = [ChanceConstraint(PREDICATE, low, high, index) for index, (low, high) in enumerate(INTERVALS)]
BOUNDS = ConstraintBounds.from_constraints(CONSTRAINTS)

for_each_probability = pytest.mark.parametrize("probability", [0.0, 0.1, 0.3, 0.65, 1.0])


def compute_expected_violations(probability):
    return np.array([max(constraint.compute_signed_violation(probability), 0) for constraint in CONSTRAINTS])


def test_violation_scale_is_below_one_only_for_tight_bound():
    assert BOUNDS.violation_scale == approx([1, 1, 1, 0.01])


@for_each_probability
def test_batch_violations_are_scaled_scalar_violations(probability):
    probabilities = np.full(len(CONSTRAINTS), probability)
    expected = compute_expected_violations(probability) / BOUNDS.violation_scale
    assert BOUNDS.compute_violations(probabilities, probabilities) == approx(expected)


@for_each_probability
def test_negative_slack_is_violation(probability):
    slack = BOUNDS.compute_slack(np.full(len(CONSTRAINTS), probability))
    assert np.maximum(-slack, 0) == approx(compute_expected_violations(probability))


def test_slack_ignores_bounds_that_are_not_binding():
    assert BOUNDS.compute_slack(np.array([1.0, 0.0, 0.3, 0.0])) == approx([0.7, 0.6, 0.1, 1e-5])


@for_each_probability
def test_min_total_violation_is_exact_for_known_probabilities(probability):
    probabilities = np.full((1, len(CONSTRAINTS)), probability)
    total = BOUNDS.compute_min_total_violation(probabilities, probabilities[:, BOUNDS.upper_bounded_indices])
    assert total == approx(BOUNDS.compute_violations(probabilities, probabilities).sum(axis=1))


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_linearized_violations_average_to_violation_of_mean(probability):
    samples = probability + np.array([[-0.1, 0.1]])
    means = [constraint.linearize_violation(samples).mean() for constraint in CONSTRAINTS]
    assert means == approx(compute_expected_violations(probability))
