"""Turns the summary of a plan's objective and constraints into the statistics that responses report.

docs/figures.md defines each field. The statistics describe the distribution of the plan's expected value over the
parameter samples.
"""

from math import hypot, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.statistics import OutputSummary, compute_cvar_stderr, compute_quantiles
from stratagem.agent.model.chance_constraints import ChanceConstraint
from stratagem.agent.model.criteria import compute_snr
from stratagem.agent.model.objective import Objective
from stratagem.agent.model.tolerance import ROUNDING_TOLERANCE
from stratagem.agent.requests import Requirement
from stratagem.agent.responses import RequirementResult, Value
from stratagem.agent.runtime.arrays import Floats

VIOLATION_Z_SCORE = 3.5
_MAX_RELATIVE_EXCESS = 0.01  # Of a constraint's margin: the most that noise can excuse.

# The 95% central interval and the 95% lower bound.
_INTERVAL_START_LEVEL = 0.025
_LOWER_BOUND_LEVEL = 0.05
_INTERVAL_END_LEVEL = 0.975
_TWO_SIDED_Z_SCORE = NormalDist().inv_cdf(0.975)
_ONE_SIDED_Z_SCORE = NormalDist().inv_cdf(0.95)


class ValueDistribution(NamedTuple):
    """The distribution of one plan's value, net of its cost.

    Attributes:
        mean: The mean.
        std: The standard deviation over the parameters.
        stderr: The standard error of `mean`, including the error of an approximate belief.
        sorted_values: [sample] in ascending order.
        weights: [sample] the normalized weights of `sorted_values`.
        tail_mean: The CVaR, if that is the criterion.
        tail_stderr: The standard error of `tail_mean`.
    """

    mean: float
    std: float
    stderr: float
    sorted_values: Floats
    weights: Floats
    tail_mean: float | None
    tail_stderr: float | None


def compute_value_distribution(
    summary: OutputSummary, output: int, objective: Objective, cost: float, belief_error: float, is_exhaustive: bool
) -> ValueDistribution:
    """Extract the distribution of a plan's value.

    Args:
        summary: The outputs of one plan.
        output: The index of the objective among them.
        objective: The objective.
        cost: The plan's cost, before `objective.cost_weight`.
        belief_error: The error of a probability due to an approximate belief.
        is_exhaustive: Whether the samples enumerate every value of the parameters.
    """
    penalty = objective.cost_weight * cost
    values, weights = summary.compute_distribution(output)
    if objective.is_conjunctive:
        values = values.clip(0, 1)
    values -= penalty
    stderr = hypot(summary.stderr.item(0, output), belief_error * objective.value_range)
    tail_mean = objective.criterion.compute_tail_mean(values, weights)
    tail_stderr = None
    if tail_mean is not None:
        # The error of selecting the tail, combined with that of the values within it.
        alpha = objective.criterion.tail_fraction
        gross_values, gross_weights = summary.compute_distribution(output)
        selection_stderr = 0.0 if is_exhaustive else compute_cvar_stderr(gross_values[0], gross_weights[0], alpha)
        tail_stderr = hypot(selection_stderr, stderr / sqrt(alpha))
    return ValueDistribution(
        mean=summary.mean.item(0, output) - penalty,
        std=summary.std.item(0, output),
        stderr=stderr,
        sorted_values=values[0],
        weights=weights[0],
        tail_mean=tail_mean,
        tail_stderr=tail_stderr,
    )


def describe_value(distribution: ValueDistribution, weighted_snr: float | None) -> Value:
    """Return the response's statistics of `distribution`."""
    mean = distribution.mean
    std = distribution.std
    interval_start, lower_bound, interval_end = compute_quantiles(
        distribution.sorted_values,
        distribution.weights,
        [_INTERVAL_START_LEVEL, _LOWER_BOUND_LEVEL, _INTERVAL_END_LEVEL],
    )
    return Value(
        mean=mean,
        std=std,
        stderr=distribution.stderr,
        snr=compute_finite_snr(np.array([mean]), np.array([std]), np.ones(1)),
        weighted_snr=weighted_snr,
        cvar=distribution.tail_mean,
        cvar_stderr=distribution.tail_stderr,
        interval=[interval_start, interval_end],
        lower_bound=lower_bound,
        normal_interval=[mean - _TWO_SIDED_Z_SCORE * std, mean + _TWO_SIDED_Z_SCORE * std],
        normal_lower_bound=mean - _ONE_SIDED_Z_SCORE * std,
    )


def compute_finite_snr(mean: Floats, std: Floats, weights: Floats | None) -> float | None:
    """Return the weighted SNR in decibels, from arrays [output]; None if it is undefined or `weights` is None."""
    if weights is None:
        return None
    decibels = compute_snr(mean[None], std[None], weights).item()
    return decibels if decibels > -np.inf else None


def check_requirement(requirement: Requirement, distribution: ValueDistribution) -> RequirementResult:
    """Test whether the value exceeds the required level with the required confidence.

    The decision counts parameter samples, which is valid for a distribution of any shape. The z-test of Tu et al.,
    which assumes a Gaussian, is reported beside it.
    """
    critical_z_score = NormalDist().inv_cdf(requirement.confidence)
    threshold = requirement.level + max(critical_z_score, 0) * distribution.stderr
    fraction = min(1.0, float(distribution.weights[distribution.sorted_values > threshold].sum()))
    total_std = hypot(distribution.std, distribution.stderr)
    return RequirementResult(
        level=requirement.level,
        confidence=requirement.confidence,
        met=fraction >= requirement.confidence - ROUNDING_TOLERANCE,
        share=fraction,
        z=(distribution.mean - requirement.level) / total_std if total_std else None,
        z_needed=critical_z_score,
    )


def is_bound_violated(constraint: ChanceConstraint, probability: float, stderr: float) -> bool:
    """Return whether the estimate `probability` violates `constraint`. One on the bound may exceed it by some noise."""
    noise_tolerance = min(VIOLATION_Z_SCORE * stderr, _MAX_RELATIVE_EXCESS * constraint.margin)
    rounding_tolerance = ROUNDING_TOLERANCE * constraint.violation_scale
    return constraint.compute_signed_violation(probability) > noise_tolerance + rounding_tolerance


def compute_constraint_confidence(constraint: ChanceConstraint, probability: float, stderr: float) -> float:
    """Return the probability that `constraint` holds, if the error of the estimate `probability` is Gaussian."""
    rounding_tolerance = ROUNDING_TOLERANCE * constraint.violation_scale
    if stderr <= rounding_tolerance:
        return float(constraint.compute_signed_violation(probability) <= rounding_tolerance)
    estimate = NormalDist(probability, stderr)
    below_maximum = estimate.cdf(constraint.max_probability) if constraint.max_probability < 1 else 1
    below_minimum = estimate.cdf(constraint.min_probability) if constraint.min_probability > 0 else 0
    return below_maximum - below_minimum
