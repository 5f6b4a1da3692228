"""Finite grids of parameter values, on which the filter stores its forward message (a point-mass filter).

In the factors of a message, a parameter is an *axis*: a negative member of the scope, with one index for each *point*
of its grid.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.log_factors import Factor, Scope
from stratagem.agent.model.beta_quadrature import MAX_NODE_COUNT, compute_gauss_rule
from stratagem.agent.model.distributions import Dirichlet, DiscreteMixture, ParameterDistribution
from stratagem.agent.runtime.arrays import Floats, Ints

_NEGLIGIBLE_ERROR = 1e-7  # Of a probability.
_MIN_COPY_COUNT = 2**14  # Of all points together, in `match_moments`.
_FITTING_ROUND_COUNT = 2


@dataclass(frozen=True, eq=False)
class ParameterGrid:
    """The values that one parameter can take in a forward message.

    Attributes:
        name: The name of the parameter, which unlike its offset survives an amendment.
        values: [point, label] the probabilities at each point.
        is_quadrature: Whether the points are the Gauss nodes of a Beta prior, as opposed to a discrete prior's support.
    """

    name: str
    values: Floats
    is_quadrature: bool

    @cached_property
    def log_values(self) -> Floats:
        """The logarithm [point, label] of `values`."""
        with np.errstate(divide="ignore"):
            return np.log(self.values)

    def compute_log_likelihood(self, counts: Floats) -> Floats:
        """Return the log probability [point] of observing each label `counts` [label] times."""
        is_observed = counts > 0
        log_likelihood: Floats = self.log_values[:, is_observed] @ counts[is_observed]
        return log_likelihood


type Grids = Mapping[int, ParameterGrid]
"""The grid of each parameter axis of a forward message."""


class WeightedGrid(NamedTuple):
    """A grid with the unnormalized log prior weight [point] of each point."""

    grid: ParameterGrid
    log_weights: Floats


def build_grid(name: str, distribution: ParameterDistribution) -> WeightedGrid | None:
    """Return a grid for the parameter `name`, or None if `distribution` is a Dirichlet with more than two labels."""
    if isinstance(distribution, DiscreteMixture):
        grid = ParameterGrid(name, distribution.support_points, is_quadrature=False)
        return WeightedGrid(grid, distribution.log_weights)
    if distribution.dimension_count != 1:
        return None
    low = distribution.low
    high = distribution.high
    # The rule's weight function absorbs the density's singularities at 0 and 1. The rest of the density is smooth.
    rule_counts = np.where([low == 0, high == 1], distribution.counts, 1.0)
    alpha, beta = rule_counts.tolist()
    nodes, log_weights = compute_gauss_rule(alpha, beta, 0.0, 1.0, MAX_NODE_COUNT)
    grid = ParameterGrid(name, np.array([low, 1 - high]) + (high - low) * nodes.T, is_quadrature=True)
    return WeightedGrid(grid, log_weights + grid.log_values @ (distribution.counts - rule_counts))


def project_points(joint_weights: Factor, scope: Scope) -> Ints:
    """Return, for each point of the grid of `joint_weights`, the flat index of its projection onto `scope`."""
    shape = joint_weights.log_values.shape
    lengths = [length if axis in scope else 1 for axis, length in zip(joint_weights.scope, shape, strict=True)]
    return np.broadcast_to(np.arange(np.prod(lengths)).reshape(lengths), shape).ravel()


def compute_marginal_weights(joint_weights: Factor, axis: int) -> Floats:
    """Return the log weights [point] of the parameter `axis`, by summing `joint_weights` over its other axes."""
    other_dimensions = tuple(index for index, member in enumerate(joint_weights.scope) if member != axis)
    log_weights: Floats = np.logaddexp.reduce(joint_weights.log_values, axis=other_dimensions)
    return log_weights


def estimate_quadrature_error(grids: Grids, joint_weights: Sequence[Factor]) -> float:
    """Return the error of a probability due to posteriors that are narrow relative to the spacing of their nodes.

    On a Gaussian whose standard deviation is s nodes, the trapezoidal rule has a relative error of
    2 exp(-2 pi^2 s^2). That is multiplied by the change of the log odds from one node to the next.

    Args:
        grids: The grid of each axis.
        joint_weights: The normalized posterior weights of each group of axes.
    """
    error = 0.0
    for factor in joint_weights:
        for axis in factor.scope:
            if not grids[axis].is_quadrature:
                continue
            weights = np.exp(compute_marginal_weights(factor, axis))
            indices = np.arange(len(weights))
            index_variance = weights @ (indices - weights @ indices) ** 2
            log_odds = grids[axis].log_values @ [1.0, -1.0]
            spacing = weights @ abs(np.gradient(log_odds))
            error += 2 * np.exp(-2 * np.pi**2 * index_variance) * spacing
    return float(error) if error > _NEGLIGIBLE_ERROR else 0.0


def match_moments(prior: Dirichlet, values: Floats, weights: Floats) -> Dirichlet:
    """Return the distribution within the bounds of `prior` that has the mean and the variance of weighted points.

    Args:
        prior: Gives the bounds, and the starting point of the fit.
        values: [label, point] the points.
        weights: [point] their normalized weights.
    """
    # `fit_to_samples` expects random samples. Copies cancel its small-sample correction, and a second round its lower
    # limit on the variance.
    repeats = 1 + (weights * _MIN_COPY_COUNT).astype(np.int64)
    copies = values.repeat(repeats, axis=1)
    copy_weights = (weights / repeats).repeat(repeats)
    distribution = prior
    for _ in range(_FITTING_ROUND_COUNT):
        distribution = distribution.fit_to_samples(copies, copy_weights)
    return distribution
