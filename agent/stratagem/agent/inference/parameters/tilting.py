"""A defensive mixture (Hesterberg, 1995) of exponential tilts: an importance proposal for the tails of the priors.

A *tilt* multiplies a prior by prod(p[label] ** power[label]), which adds the powers to its pseudo-counts. Within a
component of the mixture, each parameter independently takes one of a few tilts with integer powers. Component 0 is
untilted, which bounds the weights. Component 1 is the average of the remaining ones.

A parameter is identified by its *offset* in the model, and has one *row* of sampled values for each of its labels.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from stratagem.agent.inference.parameters.sample_layout import Distributions, get_parameter_rows
from stratagem.agent.model.distributions import ParameterDistribution
from stratagem.agent.runtime.arrays import Floats

DEFENSIVE_FRACTION = 0.5  # Of the samples, from the untilted component.
_POOLED_FRACTION = 0.15  # Of the samples, from the average of the tilted components.
_SMOOTHING_FRACTION = 0.25  # Each tilted component is moved this far toward that average.
_MAX_LOG_RATIO = 300.0  # Prevents overflow. A sample with this density ratio has a negligible weight anyway.
_MIN_PROBABILITY = 1e-300


def compute_log_moments(distributions: Distributions, powers: Floats) -> Floats:
    """Return log E[prod(p ** powers)] [component] under `distributions`, for `powers` [component, row]."""
    log_moments = np.zeros(len(powers))
    for offset, rows in get_parameter_rows(distributions).items():
        for component in np.flatnonzero(powers[:, rows].any(axis=1)):
            log_moments[component] += distributions[offset].compute_log_moment(powers[component, rows].tolist())
    return log_moments


class _ParameterTilts(NamedTuple):
    """The tilts of one parameter, and the probability with which each component selects each tilt."""

    rows: slice
    powers: Floats  # [tilt, label]
    log_normalizers: Floats  # [tilt]
    selection_probabilities: Floats  # [component, tilt]


@dataclass(frozen=True)
class TiltMixture:
    """A mixture of tilted priors.

    Attributes:
        fractions: [component] the mixture weights.
        parameters: The tilts of each parameter that some component tilts.
        row_count: The number of rows in a matrix of parameter samples.
    """

    fractions: Floats
    parameters: list[_ParameterTilts]
    row_count: int

    @classmethod
    def from_powers(cls, distributions: Distributions, powers: Floats) -> Self:
        """Mix the untilted `distributions` with one component for each tilt in `powers` [component, row]."""
        component_count, row_count = powers.shape
        tilted_fraction = (1 - DEFENSIVE_FRACTION - _POOLED_FRACTION) / component_count
        fractions = np.append([DEFENSIVE_FRACTION, _POOLED_FRACTION], np.full(component_count, tilted_fraction))
        parameters = [
            _build_parameter_tilts(distributions[offset], rows, powers[:, rows])
            for offset, rows in get_parameter_rows(distributions).items()
            if powers[:, rows].any()
        ]
        return cls(fractions, parameters, row_count)

    def sample_powers(self, uniforms: Floats, rng: np.random.Generator) -> Floats:
        """Return the powers [sample, row] of tilts from the components that `uniforms` [sample] select."""
        components = self.fractions.cumsum()[:-1].searchsorted(uniforms)
        powers = np.zeros((len(components), self.row_count))
        for parameter in self.parameters:
            thresholds = parameter.selection_probabilities.cumsum(axis=1)[components, :-1]
            tilts = (rng.random((len(components), 1)) >= thresholds).sum(axis=1)
            powers[:, parameter.rows] = parameter.powers[tilts]
        return powers

    def compute_log_weights(self, probabilities: Floats) -> Floats:
        """Return the log ratio [sample] of the untilted density to the mixture's, at `probabilities` [row, sample]."""
        component_ratios = np.ones((len(self.fractions), probabilities.shape[1]))
        for parameter in self.parameters:
            log_probabilities = np.log(probabilities[parameter.rows].clip(_MIN_PROBABILITY))
            log_ratios = parameter.powers @ log_probabilities - parameter.log_normalizers[:, None]
            component_ratios *= parameter.selection_probabilities @ np.exp(log_ratios.clip(max=_MAX_LOG_RATIO))
            np.minimum(component_ratios, np.exp(_MAX_LOG_RATIO), out=component_ratios)
        log_weights: Floats = -np.log(self.fractions @ component_ratios)
        return log_weights


def _build_parameter_tilts(distribution: ParameterDistribution, rows: slice, powers: Floats) -> _ParameterTilts:
    """Replace fractional `powers` [component, label] by a random choice between their floor and their ceiling.

    A fractional elasticity means that only that fraction of the outcome's probability depends on the parameter.
    """
    component_count, label_count = powers.shape
    candidates = np.vstack((np.zeros(label_count), np.floor(powers), np.ceil(powers)))
    tilts, tilt_indices = np.unique(candidates, axis=0, return_inverse=True)  # The zeros sort first.
    floor_tilts = tilt_indices[1 : 1 + component_count]
    ceiling_tilts = tilt_indices[1 + component_count :]
    ceiling_probabilities = (powers % 1).max(axis=1)
    probabilities = np.zeros((component_count, len(tilts)))
    probabilities[np.arange(component_count), floor_tilts] = 1 - ceiling_probabilities
    probabilities[np.arange(component_count), ceiling_tilts] += ceiling_probabilities

    log_normalizers = np.array([distribution.compute_log_moment(tilt) for tilt in tilts.tolist()])
    # A discrete mixture can give a combination of labels probability 0. Such a tilt is replaced by the untilted prior.
    is_impossible = log_normalizers == -np.inf
    tilts[is_impossible] = 0
    log_normalizers[is_impossible] = 0

    untilted = np.eye(1, len(tilts))
    pooled = probabilities.mean(axis=0)
    smoothed = (1 - _SMOOTHING_FRACTION) * probabilities + _SMOOTHING_FRACTION * pooled
    return _ParameterTilts(rows, tilts, log_normalizers, np.vstack((untilted, pooled, smoothed)))
