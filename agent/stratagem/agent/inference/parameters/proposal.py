"""Importance proposals for the parameters, and the Gaussian copula that correlates their priors.

Evidence with hidden causes has no conjugate update, so it weights the parameter samples. With much evidence, a few
samples from the prior would get nearly all the weight. A proposal moves the samples toward the posterior, and the
importance weights keep the estimates consistent however poor the proposal is.

The *normal score* of a uniform variate is its standard normal quantile.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from stratagem.agent.model.distributions import Dirichlet, ParameterDistribution
from stratagem.agent.runtime.arrays import Floats

_DEFENSIVE_PERIOD = 8  # One sample in this many is not moved by the Gaussian, which bounds the weights.
_DEFENSIVE_COMPONENT = -1
_MAX_NORMAL_SCORE = 7
_NORMAL_TABLE_LENGTH = 8193


class _NormalTable(NamedTuple):
    scores: Floats
    cdf: Floats


@cache
def _get_normal_table() -> _NormalTable:
    """Return the standard normal CDF on a regular grid, for linear interpolation in both directions."""
    scores = np.linspace(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE, _NORMAL_TABLE_LENGTH)
    return _NormalTable(scores, np.array([math.erfc(-score / math.sqrt(2)) / 2 for score in scores.tolist()]))


def compute_normal_scores(quantile_levels: Floats) -> Floats:
    """Return the standard normal quantiles at `quantile_levels`, an array of any shape, clipped to [-7, 7]."""
    table = _get_normal_table()
    return np.interp(quantile_levels, table.cdf, table.scores)


@dataclass(frozen=True)
class GaussianProposal:
    """A defensive Gaussian mixture over normal scores, which without it are independent and standard normal.

    Attributes:
        dimensions: The identifiers of the dimensions that it covers; see `sample_layout.list_dimensions`.
        mean: [dimension] the mean of the first component.
        covariance: [dimension, dimension] the covariance of the first component.
        other_modes: Further components over the same dimensions.
    """

    dimensions: list[int]
    mean: Floats
    covariance: Floats
    other_modes: Sequence[GaussianProposal] = ()

    def transform_uniforms(self, uniforms: Floats, dimensions: list[int]) -> Floats:
        """Move uniform variates in place so that their normal scores follow the mixture.

        Samples are assigned to the components in rotation (deterministic mixture sampling).

        Args:
            uniforms: [dimension, sample].
            dimensions: The identifier of each row of `uniforms`. Absent dimensions are marginalized out.

        Returns:
            The log importance weights [sample].
        """
        row_by_dimension = {dimension: row for row, dimension in enumerate(dimensions)}
        present = [index for index, dimension in enumerate(self.dimensions) if dimension in row_by_dimension]
        rows = [row_by_dimension[self.dimensions[index]] for index in present]
        components = [
            (mode.mean[present, None], np.linalg.cholesky(mode.covariance[np.ix_(present, present)]))
            for mode in (self, *self.other_modes)
        ]
        sample_count = uniforms.shape[1]
        rotation = np.append(_DEFENSIVE_COMPONENT, np.arange(_DEFENSIVE_PERIOD - 1) % len(components))
        sample_components = np.resize(rotation, sample_count)

        scores = compute_normal_scores(uniforms[rows])
        for index, (mean, cholesky_factor) in enumerate(components):
            is_member = sample_components == index
            scores[:, is_member] = mean + cholesky_factor @ scores[:, is_member]
        table = _get_normal_table()
        uniforms[rows] = np.interp(scores, table.scores, table.cdf)

        # Densities are relative to the standard normal one, which is that of the defensive component.
        log_density = np.full(sample_count, -np.log(_DEFENSIVE_PERIOD))
        for index, (mean, cholesky_factor) in enumerate(components):
            whitened = np.linalg.solve(cholesky_factor, scores - mean)
            exponent = ((scores**2).sum(axis=0) - (whitened**2).sum(axis=0)) / 2
            log_ratio = exponent - np.log(cholesky_factor.diagonal()).sum()
            log_density = np.logaddexp(log_density, np.log(np.mean(rotation == index)) + log_ratio)
        return -log_density


@dataclass(frozen=True)
class GaussianCopula:
    """A joint prior that correlates some parameters with two labels each, and keeps their marginals.

    Attributes:
        distributions: The marginal distributions, by parameter offset.
        correlation: [parameter, parameter] the correlation matrix of the normal scores.
    """

    distributions: dict[int, ParameterDistribution]
    correlation: Floats

    def compute_log_density(self, probabilities: Mapping[int, Floats]) -> Floats | float:
        """Return the log ratio [sample] of the joint density to the product of the marginals, up to a constant.

        Args:
            probabilities: [sample] the probability of the first label, by parameter offset. Absent parameters are
                marginalized out.
        """
        quantile_levels = {
            index: distribution.compute_cdf(probabilities[offset])
            for index, (offset, distribution) in enumerate(self.distributions.items())
            if offset in probabilities and isinstance(distribution, Dirichlet)
        }
        if len(quantile_levels) < 2:
            return 0.0
        present = list(quantile_levels)
        scores = compute_normal_scores(np.array(list(quantile_levels.values())))
        excess_precision = np.linalg.inv(self.correlation[np.ix_(present, present)]) - np.eye(len(present))
        log_density: Floats = -(scores * (excess_precision @ scores)).sum(axis=0) / 2
        return log_density


@dataclass(frozen=True)
class Proposal:
    """An importance proposal for all parameters. The default one samples from their own distributions.

    Attributes:
        marginal_proposals: By parameter offset, a distribution to sample from instead of the parameter's own.
        gaussian: Covers what the marginal proposals cannot: discrete mixtures, and correlations between parameters.
        copula: Part of the target rather than of the proposal. The importance weights include its density.
    """

    marginal_proposals: dict[int, Dirichlet] = field(default_factory=dict)
    gaussian: GaussianProposal | None = None
    copula: GaussianCopula | None = None

    @classmethod
    def from_copula(cls, copula: GaussianCopula | None) -> Proposal:
        """Return the proposal that samples from the prior with `copula`, or from independent priors without one."""
        if copula is None:
            return cls()
        offsets = list(copula.distributions)
        return cls(gaussian=GaussianProposal(offsets, np.zeros(len(offsets)), copula.correlation), copula=copula)
