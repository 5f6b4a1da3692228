"""Conjugate distributions of one parameter: `Dirichlet` (or a truncated Beta), and `DiscreteMixture` of point masses.

A parameter is a vector of probabilities over its labels. A single probability has two labels: true, then false. Both
classes have the methods that inference needs of any prior. Only `Dirichlet` has those of a continuous distribution.

A *rare region* is a part of the support with so little prior mass that a small sample would miss it, although it may
dominate a plan's value. `transform_uniforms` oversamples such regions and corrects by importance weights.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.model.beta_fitting import fit_truncated_beta
from stratagem.agent.model.beta_quadrature import compute_log_normalizer, tabulate_beta
from stratagem.agent.runtime.arrays import Floats

# The largest fraction of the samples that one rare region gets. A region with more prior mass is not rare.
MAX_OVERSAMPLING_FRACTION = 1 / 32

# With a pseudo-count c far below 1, the probability is negligible except in a tail whose mass is about 10 c.
_TAIL_MASS_PER_COUNT = 10.0
_MIN_TAIL_MASS = 1e-12
_MIN_PROBABILITY = 1e-300  # Keeps logarithms finite.

# Floors for moment matching, so that a fit to a few weighted samples cannot degenerate.
_MIN_BESSEL_DIVISOR = 0.1
_MIN_STD_RATIO = 0.02  # Of the standard deviation before the fit.
_MAX_CONCENTRATION_REDUCTION = 10  # A factor on the sum of the pseudo-counts.
_MIN_COUNT = 1e-9


class LabelMoments(NamedTuple):
    """The first two moments of a parameter.

    Attributes:
        means: [label] the mean of the probability.
        stds: [label] its standard deviation.
    """

    means: list[float]
    stds: list[float]


@dataclass(frozen=True)
class Dirichlet:
    """A Dirichlet distribution. With two labels it is a Beta distribution, which may be truncated.

    Attributes:
        counts: [label] the pseudo-counts (concentration parameters).
        low: The lower bound of the first label's probability.
        high: Its upper bound.
    """

    counts: tuple[float, ...]
    low: float = 0.0
    high: float = 1.0

    @property
    def is_truncated(self) -> bool:
        """Whether the support is narrower than [0, 1]."""
        return (self.low, self.high) != (0, 1)

    @property
    def dimension_count(self) -> int:
        """The number of uniform variates that one sample needs."""
        return len(self.counts) - 1

    @cached_property
    def moments(self) -> LabelMoments:
        """The mean and standard deviation of each label's probability."""
        if self.is_truncated:
            table = tabulate_beta(*self.counts, self.low, self.high)
            return LabelMoments([table.mean, 1 - table.mean], [table.std, table.std])
        total = sum(self.counts)
        means = [count / total for count in self.counts]
        return LabelMoments(means, [(mean * (1 - mean) / (total + 1)) ** 0.5 for mean in means])

    @cached_property
    def stick_counts(self) -> list[tuple[float, float]]:
        """The (alpha, beta) of each independent Beta variable in the stick-breaking construction."""
        return [(self.counts[label], sum(self.counts[label + 1 :])) for label in range(self.dimension_count)]

    @cached_property
    def rare_region_count(self) -> int:
        """The number of stick-breaking variables that have a rare tail."""
        return sum(_TAIL_MASS_PER_COUNT * min(counts) < MAX_OVERSAMPLING_FRACTION for counts in self.stick_counts)

    def compute_posterior(self, counts: list[float]) -> Dirichlet:
        """Return the posterior after observing each label `counts[label]` times."""
        posterior_counts = tuple(old + new for old, new in zip(self.counts, counts, strict=True))
        return Dirichlet(posterior_counts, self.low, self.high)

    def shrink_to_prior(self, prior: Dirichlet, fraction: float) -> Dirichlet:
        """Return the distribution whose counts have moved `fraction` of the distance to those of `prior`."""
        count_pairs = zip(self.counts, prior.counts, strict=True)
        return self.compute_posterior([fraction * (prior_count - count) for count, prior_count in count_pairs])

    def transform_uniforms(
        self, uniforms: Floats, out: Floats, log_weights: Floats, oversampling_fraction: float
    ) -> None:
        """Sample by stick breaking with the inverse distribution function.

        Args:
            uniforms: [dimension, sample] uniform variates in [0, 1).
            out: [label, sample] receives the probabilities.
            log_weights: [sample] the log importance weights are added to it.
            oversampling_fraction: The fraction of the samples to put in each rare region.
        """
        remainder: Floats | float = 1.0
        for label, (alpha, beta) in enumerate(self.stick_counts):
            table = tabulate_beta(alpha, beta, self.low, self.high)
            quantiles = uniforms[label]
            tail_mass = max(_TAIL_MASS_PER_COUNT * min(alpha, beta), _MIN_TAIL_MASS)
            if tail_mass < oversampling_fraction:
                is_upper_tail = alpha < beta
                quantiles = _oversample_tail(quantiles, log_weights, tail_mass, oversampling_fraction, is_upper_tail)
            out[label] = remainder * np.interp(quantiles, table.cumulative, table.values)
            remainder = remainder - out[label]
        out[-1] = remainder

    def compute_cdf(self, probabilities: Floats) -> Floats:
        """Return the distribution function of the first label at `probabilities`. It requires two labels."""
        table = tabulate_beta(*self.counts, self.low, self.high)
        return np.interp(probabilities, table.values, table.cumulative)

    def fit_to_samples(self, samples: Floats, weights: Floats) -> Dirichlet:
        """Return a distribution with the same bounds that matches the mean and variance of weighted samples.

        Args:
            samples: [label, sample] probabilities.
            weights: [sample], summing to 1.
        """
        mean = (samples @ weights).clip(_MIN_PROBABILITY)
        # Uneven weights bias the variance downward, which this form of Bessel's correction offsets.
        bessel_divisor = max(1 - weights @ weights + 1 / len(weights), _MIN_BESSEL_DIVISOR)
        variance = (samples - mean[:, None]) ** 2 @ weights / bessel_divisor
        variance = np.maximum(variance, np.square(self.moments.stds) * _MIN_STD_RATIO**2 + _MIN_PROBABILITY)
        if self.is_truncated:
            return self._fit_truncated(mean.item(0), variance.item(0) ** 0.5)
        # A Dirichlet has variance = mean (1 - mean) / (concentration + 1) for each label.
        concentration = (mean * (1 - mean)).sum() / variance.sum() - 1
        concentration = max(concentration, sum(self.counts) / _MAX_CONCENTRATION_REDUCTION)
        return Dirichlet(tuple((concentration * mean).clip(_MIN_COUNT).tolist()))

    def _fit_truncated(self, mean: float, std: float) -> Dirichlet:
        """Return the Beta distribution with the same bounds whose first label has `mean` and `std`."""
        initial_counts = np.array(self.counts)
        if std < self.moments.stds[0] / 2:  # The bounds matter less, so start from the untruncated solution.
            initial_counts = np.array([mean, 1 - mean]) * mean * (1 - mean) / std**2
        return Dirichlet(fit_truncated_beta(mean, std, self.low, self.high, initial_counts), self.low, self.high)

    def compute_log_moment(self, powers: list[float]) -> float:
        """Return log E[prod(p[label] ** powers[label])]."""
        tilted = self.compute_posterior(powers)
        return sum(
            compute_log_normalizer(*tilted_counts, self.low, self.high)
            - compute_log_normalizer(*counts, self.low, self.high)
            for counts, tilted_counts in zip(self.stick_counts, tilted.stick_counts, strict=True)
        )

    def compute_log_density_ratio(self, other: Dirichlet, samples: Floats) -> Floats:
        """Return log(this density / that of `other`) at `samples` [label, sample], up to an additive constant."""
        log_ratios: Floats = np.subtract(self.counts, other.counts) @ np.log(samples.clip(_MIN_PROBABILITY))
        return log_ratios


def _oversample_tail(
    uniforms: Floats, log_weights: Floats, tail_mass: float, sample_fraction: float, is_upper_tail: bool
) -> Floats:
    """Return quantiles of which `sample_fraction` lie in a tail, and add their log importance weights.

    The map from `uniforms` is piecewise linear with one knot, and the weight is its slope.
    """
    if is_upper_tail:
        input_knots = [0, 1 - sample_fraction, 1]
        output_knots = [0, 1 - tail_mass, 1]
    else:
        input_knots = [0, sample_fraction, 1]
        output_knots = [0, tail_mass, 1]
    segments = (uniforms > input_knots[1]).astype(int)
    log_weights += np.log(np.diff(output_knots) / np.diff(input_knots))[segments]
    return np.interp(uniforms, input_knots, output_knots)


@dataclass(frozen=True)
class DiscreteMixture:
    """A finite mixture of point masses: the `experts` prior of a mission.

    Attributes:
        support_points: [point, label] the values that the parameter can take.
        log_weights: [point] their unnormalized log probabilities.
        dimension_count: The number of uniform variates that one sample needs.
    """

    support_points: Floats
    log_weights: Floats

    dimension_count = 1

    @cached_property
    def weights(self) -> Floats:
        """The normalized probability of each support point."""
        weights: Floats = np.exp(self.log_weights - self.log_weights.max())
        weights /= weights.sum()
        return weights

    @cached_property
    def moments(self) -> LabelMoments:
        """The mean and standard deviation of each label's probability."""
        mean = self.weights @ self.support_points
        std = np.sqrt(self.weights @ (self.support_points - mean) ** 2)
        return LabelMoments(mean.tolist(), std.tolist())

    @cached_property
    def rare_region_count(self) -> int:
        """The number of rare support points."""
        return int((self.weights < MAX_OVERSAMPLING_FRACTION).sum())

    def compute_posterior(self, counts: list[float]) -> DiscreteMixture | None:
        """Return the posterior after observing each label `counts[label]` times; None if that has probability 0."""
        count_array = np.array(counts)
        is_observed = count_array > 0
        is_consistent = (self.support_points[:, is_observed] > 0).all(axis=1)
        if not is_consistent.any():
            return None
        support_points = self.support_points[is_consistent]
        log_likelihoods = np.log(support_points[:, is_observed]) @ count_array[is_observed]
        return DiscreteMixture(support_points, self.log_weights[is_consistent] + log_likelihoods)

    def shrink_to_prior(self, prior: DiscreteMixture, fraction: float) -> DiscreteMixture:
        """Return the distribution after the parameter is resampled from `prior` with probability `fraction`."""
        is_same_point = (prior.support_points[:, None] == self.support_points).all(axis=2)  # [prior's point, point]
        assignment = is_same_point / is_same_point.sum(axis=0)  # Duplicate points divide the weight equally.
        weights = (1 - fraction) * assignment @ self.weights + fraction * prior.weights
        return replace(prior, log_weights=np.log(weights.clip(_MIN_PROBABILITY)))

    def transform_uniforms(
        self, uniforms: Floats, out: Floats, log_weights: Floats, oversampling_fraction: float
    ) -> None:
        """Sample support points with the inverse distribution function. See `Dirichlet.transform_uniforms`."""
        proposal = np.maximum(self.weights, oversampling_fraction)
        point_indices = np.searchsorted(proposal.cumsum()[:-1], uniforms[0] * proposal.sum())
        out[:] = self.support_points[point_indices].T
        if self.rare_region_count:
            log_probabilities = self.log_weights - np.logaddexp.reduce(self.log_weights)
            log_weights += log_probabilities[point_indices] - np.log(proposal[point_indices] / proposal.sum())

    def fit_to_samples(self, samples: Floats, weights: Floats) -> DiscreteMixture:
        """Return the mixture in which each support point has the total weight of the samples that equal it.

        Args:
            samples: [label, sample] probabilities.
            weights: [sample], summing to 1.
        """
        is_match = (self.support_points[:, :, None] == samples).all(axis=1)  # [point, sample]
        assignment = is_match / is_match.sum(axis=0).clip(1)
        return replace(self, log_weights=np.log((assignment @ weights).clip(_MIN_PROBABILITY)))

    def compute_log_moment(self, powers: list[float]) -> float:
        """Return log E[prod(p[label] ** powers[label])]."""
        tilted = self.compute_posterior(powers)
        if tilted is None:
            return -np.inf
        return float(np.logaddexp.reduce(tilted.log_weights) - np.logaddexp.reduce(self.log_weights))


ParameterDistribution = Dirichlet | DiscreteMixture
