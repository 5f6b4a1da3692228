"""Importance sampling of the parameters, by replicated Latin hypercube sampling (McKay, Beckman and Conover, 1979).

Stratification within a hypercube reduces the variance. The spread between independent hypercubes, the *replicates*,
gives the standard error. `sample_layout` defines rows and dimensions.
"""

from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.parameters.proposal import Proposal
from stratagem.agent.inference.parameters.sample_layout import (
    Distributions,
    count_labels,
    get_parameter_rows,
    list_dimensions,
)
from stratagem.agent.inference.parameters.tilting import TiltMixture
from stratagem.agent.model.distributions import (
    MAX_OVERSAMPLING_FRACTION,
    Dirichlet,
    DiscreteMixture,
    ParameterDistribution,
)
from stratagem.agent.runtime.arrays import Floats

REPLICATE_COUNT = 16
_MAX_ENUMERATED_POINT_COUNT = 256
_TOTAL_OVERSAMPLING_FRACTION = 0.25  # Of the samples, for the rare regions of all parameters together.


class ParameterSamples(NamedTuple):
    """Weighted joint values of some parameters.

    Attributes:
        probabilities: [row, sample] the probability of each label of each parameter.
        log_weights: [sample] the log importance weights, up to a constant.
        replicate_count: The samples form this many consecutive, independent replicates of equal length.
        is_exhaustive: Whether each replicate is a deterministic rule, so that there is no sampling error.
    """

    probabilities: Floats
    log_weights: Floats
    replicate_count: int = 1
    is_exhaustive: bool = False


def build_mean_sample(distributions: Distributions) -> ParameterSamples:
    """Return a single sample that has every parameter at its mean."""
    means = [mean for distribution in distributions.values() for mean in distribution.moments.means]
    return ParameterSamples(np.array(means, np.float64).reshape(-1, 1), np.zeros(1), is_exhaustive=True)


def count_support_points(distributions: Distributions) -> float:
    """Return the number of joint values of the parameters; infinite if one is continuous or there are too many."""
    mixtures = _list_mixtures(distributions)
    if len(mixtures) < len(distributions):
        return np.inf
    point_count = prod(len(mixture.weights) for mixture in mixtures)
    return point_count if point_count <= _MAX_ENUMERATED_POINT_COUNT else np.inf


def enumerate_support(distributions: Distributions, replicate_count: int = 1) -> ParameterSamples:
    """Return every joint value of discrete `distributions` with its probability, repeated `replicate_count` times."""
    mixtures = _list_mixtures(distributions)
    combinations = list(product(*(range(len(mixture.weights)) for mixture in mixtures)))
    point_indices = np.array(combinations * replicate_count).T  # [parameter, sample]
    sample_count = point_indices.shape[1]
    rows = [np.empty((0, sample_count))]
    log_weights = np.zeros(sample_count)
    for mixture, indices in zip(mixtures, point_indices, strict=True):
        rows.append(mixture.support_points[indices].T)
        log_weights += mixture.log_weights[indices]
    probabilities = np.ascontiguousarray(np.concatenate(rows))
    return ParameterSamples(probabilities, log_weights, replicate_count, is_exhaustive=True)


def _list_mixtures(distributions: Distributions) -> list[DiscreteMixture]:
    return [distribution for distribution in distributions.values() if isinstance(distribution, DiscreteMixture)]


def sample_parameters(
    distributions: Distributions,
    sample_count: int,
    replicate_count: int,
    proposal: Proposal | None,
    rng: np.random.Generator,
    tilts: TiltMixture | None = None,
) -> ParameterSamples:
    """Return importance samples of `distributions`.

    Args:
        distributions: The target distribution of each parameter.
        sample_count: The total number of samples, a multiple of `replicate_count`.
        replicate_count: The number of independent Latin hypercubes.
        proposal: The importance proposal, or None to sample from `distributions`.
        rng: The source of randomness.
        tilts: A mixture that moves some of the samples into the tails of the proposal.
    """
    dimension_count = sum(distribution.dimension_count for distribution in distributions.values())
    uniforms = sample_latin_hypercube(dimension_count, sample_count, replicate_count, rng)
    if tilts is None:
        probabilities, log_weights = transform_uniform_samples(distributions, uniforms, proposal)
        return ParameterSamples(probabilities, log_weights, replicate_count)
    component_uniforms = sample_latin_hypercube(1, sample_count, replicate_count, rng)[0]
    tilt_powers = tilts.sample_powers(component_uniforms, rng)
    probabilities, log_weights = transform_uniform_samples(distributions, uniforms, proposal, tilt_powers)
    return ParameterSamples(probabilities, log_weights + tilts.compute_log_weights(probabilities), replicate_count)


def sample_latin_hypercube(
    dimension_count: int, sample_count: int, replicate_count: int, rng: np.random.Generator
) -> Floats:
    """Return uniform variates [dimension, sample]. In each replicate and dimension, every stratum has exactly one."""
    stratum_count = sample_count // replicate_count
    uniforms = rng.random((dimension_count, replicate_count, stratum_count))
    uniforms += np.arange(stratum_count)
    uniforms /= stratum_count
    return rng.permuted(uniforms, axis=2, out=uniforms).reshape(dimension_count, sample_count)


def transform_uniform_samples(
    distributions: Distributions, uniforms: Floats, proposal: Proposal | None, tilt_powers: Floats | None = None
) -> tuple[Floats, Floats]:
    """Transform uniform variates into importance samples of `distributions`, by inverse transform sampling.

    Args:
        distributions: The target distribution of each parameter.
        uniforms: [dimension, sample]. The proposal's Gaussian modifies them in place.
        proposal: The importance proposal, or None to sample from `distributions`.
        tilt_powers: [sample, row] pseudo-counts to add to the proposal. The weights do not correct for them.

    Returns:
        The probabilities [row, sample] and their log weights [sample].
    """
    proposal = proposal or Proposal()
    sample_count = uniforms.shape[1]
    if proposal.gaussian:
        log_weights = proposal.gaussian.transform_uniforms(uniforms, list_dimensions(distributions))
    else:
        log_weights = np.zeros(sample_count)
    probabilities = np.empty((sum(map(count_labels, distributions.values())), sample_count))
    oversampling_fraction = _choose_oversampling_fraction(distributions, sample_count)
    rows_by_offset = get_parameter_rows(distributions)
    first_dimension = 0
    for offset, rows in rows_by_offset.items():
        target = distributions[offset]
        marginal_proposal = proposal.marginal_proposals.get(offset)
        source = marginal_proposal or target
        parameter_uniforms = uniforms[first_dimension : first_dimension + target.dimension_count]
        first_dimension += target.dimension_count
        values = probabilities[rows]
        if tilt_powers is not None and tilt_powers[:, rows].any():
            powers = tilt_powers[:, rows]
            log_weights += _transform_with_tilts(source, powers, parameter_uniforms, values, oversampling_fraction)
        else:
            source.transform_uniforms(parameter_uniforms, values, log_weights, oversampling_fraction)
        if marginal_proposal and isinstance(target, Dirichlet):
            log_weights += target.compute_log_density_ratio(marginal_proposal, values)
    if proposal.copula:
        first_labels = {offset: probabilities[rows.start] for offset, rows in rows_by_offset.items()}
        log_weights += proposal.copula.compute_log_density(first_labels)
    return probabilities, log_weights


def _choose_oversampling_fraction(distributions: Distributions, sample_count: int) -> float:
    """Return the fraction of the samples for each region that has little prior mass but may dominate a mean."""
    if sample_count <= 1:  # The weight of a single sample cannot correct for oversampling.
        return 0.0
    region_count = sum(distribution.rare_region_count for distribution in distributions.values())
    return min(MAX_OVERSAMPLING_FRACTION, _TOTAL_OVERSAMPLING_FRACTION / max(1, region_count))


def _transform_with_tilts(
    distribution: ParameterDistribution, powers: Floats, uniforms: Floats, out: Floats, oversampling_fraction: float
) -> Floats:
    """Fill `out` [label, sample] from `distribution` with `powers` [sample, label] added to its counts.

    Returns:
        The log weights [sample] that correct for `oversampling_fraction`.
    """
    label_count = len(out)
    log_weights = np.zeros(len(powers))
    tilt_keys = powers @ np.sqrt(2 + np.pi * np.arange(label_count))  # Incommensurable factors separate distinct rows.
    for tilt_key in np.unique(tilt_keys):
        indices = np.flatnonzero(tilt_keys == tilt_key)
        tilted = distribution.compute_posterior(powers[indices[0]].tolist()) or distribution
        values = np.empty((label_count, len(indices)))
        corrections = np.zeros(len(indices))
        tilted.transform_uniforms(uniforms[:, indices], values, corrections, oversampling_fraction)
        out[:, indices] = values
        log_weights[indices] = corrections
    return log_weights
