"""Estimates the error of a projection from the multiple correlations that it discards.

If later evidence revealed everything else, the probability p of a state would change by a root mean square of
R sqrt(p (1 - p)), where R is the discarded multiple correlation. The estimate is R / 2, which does not shrink for a
rare state. Errors of successive projections add in quadrature. Those of the hidden nodes decay by the largest
correlation between the hidden nodes at two successive checkpoints.

Correlations come from linear regression on state indicators. The samples are `Particles.bit_planes`: for each network
variable an array [state - 1, word].
"""

from collections.abc import Mapping, Sequence

import numpy as np

from stratagem.agent.inference.sampling.simd import WORD_BITS
from stratagem.agent.runtime.arrays import Floats, Words, compute_offsets

MAX_ERROR = 0.25  # Four times this covers any probability.
_MAX_REGRESSOR_COUNT = 512
_RIDGE = 1e-6
_MIN_NORM = 1e-6
_MIN_VARIANCE = 1e-12


def estimate_parameter_error(probabilities: Floats, standard_deviations: Floats) -> float:
    """Return the error of treating states as independent of the parameters.

    Args:
        probabilities: [state] the posterior probability of each state of some variables.
        standard_deviations: [state] those of the probabilities, over the posterior of the parameters.
    """
    variances = (probabilities * (1 - probabilities)).clip(_MIN_VARIANCE)
    correlations = standard_deviations / np.sqrt(variances)
    return _convert_correlation_to_error(float(correlations.max(initial=0)))


def estimate_cluster_error(planes: Mapping[int, Words], clusters: Sequence[Sequence[int]]) -> float:
    """Return the error of treating `clusters` of network variables as independent, from the samples in `planes`."""
    if len(clusters) < 2:
        return 0.0
    variables = [variable for cluster in clusters for variable in cluster]
    if _count_indicators(planes, variables) > _MAX_REGRESSOR_COUNT:
        return MAX_ERROR
    if not all(has_variation(planes[variable]) for variable in variables):
        return MAX_ERROR  # The samples do not show what depends on a rare state.
    cluster_indicators = [_standardize_indicators(planes, cluster) for cluster in clusters]
    indicators = np.vstack(cluster_indicators)
    residuals_within_cluster = np.concatenate(list(map(_compute_residual_variances, cluster_indicators)))
    explained_variances = residuals_within_cluster - _compute_residual_variances(indicators)
    is_variable = indicators.any(axis=1)
    return _convert_correlation_to_error(float(np.sqrt(explained_variances[is_variable].max(initial=0))))


def estimate_correlations(planes: Mapping[int, Words], variables: Sequence[int], regressors: Sequence[int]) -> Floats:
    """Return, for each of `variables`, the largest multiple correlation of any of its states with the `regressors`."""
    if not (variables and regressors):
        return np.zeros(len(variables))
    if _count_indicators(planes, regressors) > _MAX_REGRESSOR_COUNT:
        return np.ones(len(variables))
    features = _standardize_indicators(planes, regressors)
    feature_count, sample_count = features.shape
    correlations = features @ _standardize_indicators(planes, variables).T
    coefficients = np.linalg.solve(features @ features.T + _RIDGE * np.eye(feature_count), correlations)
    r_squared = (correlations * coefficients).sum(axis=0)
    adjusted_residuals = (1 - r_squared) * sample_count / (sample_count - feature_count)
    first_indicators = compute_offsets(len(planes[variable]) for variable in variables)[:-1]
    explained_variances: Floats = 1 - np.minimum.reduceat(adjusted_residuals, first_indicators).clip(0, 1)
    return np.sqrt(explained_variances)


def has_variation(variable_planes: Words) -> bool:
    """Return whether the samples of a variable, as bit planes [state - 1, word], have different states."""
    counts = np.bitwise_count(variable_planes).sum(axis=1)
    return bool(((counts > 0) & (counts < WORD_BITS * variable_planes.shape[1])).any())


def _convert_correlation_to_error(correlation: float) -> float:
    return min(correlation / 2, MAX_ERROR)


def _count_indicators(planes: Mapping[int, Words], variables: Sequence[int]) -> int:
    return sum(len(planes[variable]) for variable in variables)


def _standardize_indicators(planes: Mapping[int, Words], variables: Sequence[int]) -> Floats:
    """Return the state indicators [indicator, sample] with mean 0 and norm 1. A constant one is 0."""
    words = np.ascontiguousarray(np.vstack([planes[variable] for variable in variables]))
    indicators = np.unpackbits(words.view(np.uint8), axis=1).astype(np.float64)
    indicators -= indicators.mean(axis=1, keepdims=True)
    indicators /= np.linalg.norm(indicators, axis=1, keepdims=True).clip(_MIN_NORM)
    return indicators


def _compute_residual_variances(indicators: Floats) -> Floats:
    """Return 1 minus the adjusted R squared of the regression of each of the `indicators` on all the others."""
    indicator_count, sample_count = indicators.shape
    precision = np.linalg.inv(indicators @ indicators.T + _RIDGE * np.eye(indicator_count))
    variances: Floats = sample_count / (sample_count - indicator_count) / precision.diagonal()
    return variances
