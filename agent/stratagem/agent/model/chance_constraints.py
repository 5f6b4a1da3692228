"""Chance constraints: bounds on the probability of a predicate, and the measures of their violation.

The violation of a constraint is the distance of the probability from the allowed interval. A minimum of 0 or a maximum
of 1 is not *binding*: no probability can violate it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.errors import FieldPath
from stratagem.agent.model.predicates import StatePredicate
from stratagem.agent.runtime.arrays import Floats, Ints

# A bound that is closer than this to 0 or 1 is beyond the resolution of a search's scenarios.
TIGHT_CONSTRAINT_MARGIN = 1e-3

_MIN_VIOLATION_SCALE = 1e-5
_MAX_MARGIN = 0.5  # No probability is farther from both 0 and 1.


class ChanceConstraint(NamedTuple):
    """Inclusive bounds on the mean probability of a predicate.

    Attributes:
        predicate: The event whose probability is bounded.
        min_probability: The lower bound.
        max_probability: The upper bound.
        entry_index: The index in the mission's `constraints`. An entry has one constraint for each of its steps.
    """

    predicate: StatePredicate
    min_probability: float
    max_probability: float
    entry_index: int

    @property
    def field_path(self) -> FieldPath:
        """The path of the constraint's entry in the mission."""
        return "constraints", self.entry_index

    @property
    def margin(self) -> float:
        """The smallest distance of a binding bound from 0 or 1; 0.5 if neither bound is binding."""
        binding_bounds = []
        if self.min_probability > 0:
            binding_bounds.append(self.min_probability)
        if self.max_probability < 1:
            binding_bounds.append(self.max_probability)
        return min((min(bound, 1 - bound) for bound in binding_bounds), default=_MAX_MARGIN)

    @property
    def violation_scale(self) -> float:
        """The unit of a violation. It is below 1 for a tight bound, so that rounding tolerances shrink with it."""
        return min(max(self.margin / TIGHT_CONSTRAINT_MARGIN, _MIN_VIOLATION_SCALE), 1.0)

    def compute_signed_violation(self, probability: float) -> float:
        """Return the distance of `probability` from the allowed interval; negative inside the interval."""
        return max(self.min_probability - probability, probability - self.max_probability)

    def linearize_violation(self, samples: Floats) -> Floats:
        """Return per-sample terms [plan, sample] whose mean is the unscaled violation of the mean of `samples`.

        Args:
            samples: [plan, sample] unbiased estimates of the predicate's probability.
        """
        mean = samples.mean(axis=1, keepdims=True)
        below_minimum = np.where(mean < self.min_probability, self.min_probability - samples, 0.0)
        above_maximum = np.where(mean > self.max_probability, samples - self.max_probability, 0.0)
        violations: Floats = below_minimum + above_maximum
        return violations


class ConstraintBounds(NamedTuple):
    """The bounds of several chance constraints as arrays, to measure violations in batches.

    The last axis of every argument and result is the constraint, unless a method says otherwise.

    Attributes:
        min_probability: [constraint] the lower bounds.
        max_probability: [constraint] the upper bounds.
        violation_scale: [constraint] the unit of each violation.
    """

    min_probability: Floats
    max_probability: Floats
    violation_scale: Floats

    @classmethod
    def from_constraints(cls, constraints: Sequence[ChanceConstraint]) -> ConstraintBounds:
        """Collect the bounds of `constraints`, which may be empty."""
        return cls(
            min_probability=np.array([constraint.min_probability for constraint in constraints], np.float64),
            max_probability=np.array([constraint.max_probability for constraint in constraints], np.float64),
            violation_scale=np.array([constraint.violation_scale for constraint in constraints], np.float64),
        )

    @property
    def upper_bounded_indices(self) -> Ints:
        """The indices of the constraints whose maximum is binding."""
        return np.flatnonzero(self.max_probability < 1)

    def compute_slack(self, probabilities: Floats) -> Floats:
        """Return the unscaled distance from the nearer binding bound; negative outside, and 1 if neither binds."""
        above_minimum = np.where(self.min_probability > 0, probabilities - self.min_probability, 1.0)
        below_maximum = np.where(self.max_probability < 1, self.max_probability - probabilities, 1.0)
        slack: Floats = np.minimum(above_minimum, below_maximum)
        return slack

    def compute_violations(self, tested_against_minimum: Floats, tested_against_maximum: Floats) -> Floats:
        """Return the violation of each constraint in units of `violation_scale`; 0 if it is satisfied.

        Pass a point estimate as both arguments. The upper and the lower confidence limit, in that order, give an
        optimistic violation, and the reverse order a pessimistic one.
        """
        signed = np.maximum(
            self.min_probability - tested_against_minimum, tested_against_maximum - self.max_probability
        )
        violations: Floats = np.maximum(signed, 0) / self.violation_scale
        return violations

    def compute_min_total_violation(self, upper_bounds: Floats, lower_bounds: Floats) -> Floats:
        """Return a lower bound [plan] on the sum of the scaled violations, for branch and bound.

        Args:
            upper_bounds: [plan, constraint] upper bounds on the probabilities.
            lower_bounds: [plan, upper-bounded constraint] lower bounds for those in `upper_bounded_indices`.
        """
        inverse_scale = 1 / self.violation_scale
        indices = self.upper_bounded_indices
        total: Floats = np.maximum(self.min_probability - upper_bounds, 0) @ inverse_scale
        total += np.maximum(lower_bounds - self.max_probability[indices], 0) @ inverse_scale[indices]
        return total
