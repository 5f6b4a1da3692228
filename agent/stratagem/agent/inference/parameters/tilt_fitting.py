"""Fits a `TiltMixture` to the rare outcomes of a query, by population Monte Carlo (Cappé et al., 2004).

A product f of small probabilities has its mean in the tails of their priors, which plain samples seldom reach. Its
*elasticities*, d log f / d log p, are the powers of the tilt under which its estimator has zero variance. A sum of such
products has different elasticities at different parameter values, so each of several *points* contributes a component.

A *target* is a function f that the mixture must resolve: the expected magnitude of the rare outcomes of some outputs.
"""

from collections.abc import Callable, Sequence
from math import log, log1p
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.parameters.sample_layout import get_parameter_rows
from stratagem.agent.inference.parameters.sampling import ParameterSamples, build_mean_sample, sample_parameters
from stratagem.agent.inference.parameters.tilting import TiltMixture, compute_log_moments
from stratagem.agent.inference.query import Query, build_slot_query, get_terms
from stratagem.agent.inference.rare_events.deviations import compute_deviations
from stratagem.agent.inference.statistics import resample_systematically
from stratagem.agent.model.distributions import DiscreteMixture
from stratagem.agent.runtime.arrays import Floats, Ints, States

_MAX_RARE_PROBABILITY = 0.01
_MIN_LOG_DISPERSION = log(4)  # log(E[f^2] / E[f]^2) from which plain sampling is inadequate.
_MATERIAL_Z_SCORE = 3.0  # Under sampling, a rare outcome matters if it exceeds this many deviations of the others.
_MIN_RELATIVE_EXPECTATION = 1e-290  # Dividing by less would overflow.
_MAX_TARGET_COUNT = 8
_MAX_SCREENING_DEGREE = 3  # The power of a parameter that `has_dispersed_priors` assumes at most.
_MAX_POINT_COUNT = 32  # In each round.
_ROUND_COUNT = 3
_POPULATION_SIZE = 256  # The samples from which a round's points are resampled.
_JITTER_STD = 1.0  # Of the log probabilities at the initial points.
_TAIL_FRACTION = 0.25  # Of the probabilities at the initial points, which start in the tail of their prior.
_LOG_STEP = 0.01  # Of the finite differences.
_MIN_STEP_FACTOR = 1e-6
_POWER_RESOLUTION = 0.05
_DISPERSION_TEST_RESOLUTION = 0.5  # Coarser powers share their cached normalizers.
_SECONDS_PER_SUPPORT_VALUE = 1e-7  # For the moments of one point's tilts. A filter's grid has thousands of values.
_MIN_SECONDS = 0.01  # A small mission is fitted whatever the time limit.


def fit_tilts(
    engine: InferenceEngine,
    query: Query,
    output_indices: Sequence[int],
    plan_matrices: States,
    seconds: float,
    rng: np.random.Generator,
    can_continue: Callable[[], bool] = lambda: True,
) -> TiltMixture | None:
    """Return a proposal that resolves the rare outcomes of some outputs, or None if plain sampling does.

    Args:
        engine: Holds the graph and the distributions of the parameters.
        query: Defines the outputs.
        output_indices: The distinct outputs that must have a small relative error, in increasing order.
        plan_matrices: [plan, step, action]. The proposal covers each plan.
        seconds: A limit on the estimated time of the fit.
        rng: The source of the points.
        can_continue: Returns whether there is time for another plan. The proposal covers only the plans until then.
    """
    if not (output_indices and has_dispersed_priors(engine)):
        return None
    seconds_per_plan = max(seconds, _MIN_SECONDS) / len(plan_matrices)
    powers = [
        _TiltFitter(engine, query, output_indices, plan_matrix, seconds_per_plan, rng).find_powers()
        for index, plan_matrix in enumerate(plan_matrices)
        if index == 0 or can_continue()
    ]
    if not any(map(len, powers)):
        return None
    return TiltMixture.from_powers(engine.sampling_distributions, np.concatenate(powers))


def has_dispersed_priors(engine: InferenceEngine) -> bool:
    """Return whether any product of the parameters could be heavy-tailed, by a cheap log-normal approximation."""
    if engine.can_enumerate_parameters:
        return False
    log_dispersion = 0.0
    for offset, distribution in engine.sampling_distributions.items():
        variation = max((std / mean for mean, std in zip(*distribution.moments, strict=True) if mean), default=0.0)
        degree = min(engine.parameter_uses[offset], _MAX_SCREENING_DEGREE)
        log_dispersion += log1p(variation * variation) * degree**2
    return log_dispersion > _MIN_LOG_DISPERSION


class _Targets(NamedTuple):
    """Target i is the absolute difference between output i of `query` and `baselines[i]`."""

    query: Query
    baselines: Floats


class _TiltFitter:
    """The fit for one plan. The arguments are those of `fit_tilts`."""

    def __init__(
        self,
        engine: InferenceEngine,
        query: Query,
        output_indices: Sequence[int],
        plan_matrix: States,
        seconds: float,
        rng: np.random.Generator,
    ) -> None:
        self._engine = engine
        self._query = query
        self._output_indices = output_indices
        self._flat_plan = plan_matrix.reshape(1, -1)
        self._rng = rng
        self._distributions = engine.sampling_distributions
        self._rows = get_parameter_rows(self._distributions)
        self._means = build_mean_sample(self._distributions).probabilities  # [row, 1]
        self._round_seconds = seconds / _ROUND_COUNT

        # The finite differences at one point need one evaluation for each row, and one at the point itself.
        evaluation_count = len(self._means) + 1
        exact = Fidelity("exact", evaluation_count)
        exact_seconds = engine.estimate_plan_seconds(exact, query) if engine.can_schedule_within(seconds) else np.inf
        self._is_exact_affordable = exact_seconds < seconds
        is_exact_cheap = _MAX_POINT_COUNT * exact_seconds < self._round_seconds
        self._fidelity = exact if is_exact_cheap else Fidelity("factored", evaluation_count)

    def find_powers(self) -> Floats:
        """Return the tilts [component, row] of the targets; none unless some target is heavy-tailed."""
        no_powers = np.empty((0, len(self._means)))
        mixtures = (value for value in self._distributions.values() if isinstance(value, DiscreteMixture))
        moment_seconds = _SECONDS_PER_SUPPORT_VALUE * sum(mixture.support_points.size for mixture in mixtures)
        seconds_per_point = self._engine.estimate_plan_seconds(self._fidelity, self._query) + moment_seconds
        if seconds_per_point > _ROUND_COUNT * self._round_seconds:
            return no_powers
        targets = self._build_targets()
        if targets is None:
            return no_powers
        point_count = int(np.clip(self._round_seconds / seconds_per_point, 1, _MAX_POINT_COUNT))
        points = self._sample_initial_points(point_count)
        powers = no_powers
        for round_index in range(_ROUND_COUNT if point_count > 1 else 1):
            if round_index > 0:
                points = self._resample_points(targets, powers, point_count)
            elasticities = self._compute_elasticities(targets, points)
            powers = np.concatenate((powers, elasticities[elasticities.any(axis=1)]))
            if not self._is_heavy_tailed(powers):
                return no_powers
        return powers

    def _build_targets(self) -> _Targets | None:
        """Return the targets of the selected outputs, or None if no outcome is rare."""
        graph = self._engine.graph
        conjunctions = []
        baselines = []
        sums = []
        for output in self._output_indices:
            slots, weights = get_terms(graph, self._query, output)
            if not len(slots):
                continue
            if output >= self._query.conjunction_count:
                sums.append((slots, weights))
                continue
            probability = self._evaluate_at_means(build_slot_query(graph, [slots], [])).item()
            if 0 < min(probability, 1 - probability) < _MAX_RARE_PROBABILITY:
                conjunctions.append(slots)
                baselines.append(round(probability))
        rare_sums = self._find_rare_outcomes(build_slot_query(graph, [], sums)) if sums else []
        if not (conjunctions or rare_sums):
            return None
        query = build_slot_query(graph, conjunctions, rare_sums)
        return _Targets(query, np.append(baselines, np.zeros(len(rare_sums))))

    def _find_rare_outcomes(self, sums: Query) -> list[tuple[Ints, Floats]]:
        """Return a few targets as slots and weights, scaled so that each sum's rare outcomes have expectation 1."""
        deviations = compute_deviations(self._engine.graph, sums, self._evaluate_at_means)
        outputs = np.arange(len(sums.constant)).repeat(np.diff(deviations.entry_start))
        magnitudes = abs(deviations.weights[0])
        probabilities = deviations.probabilities[0]
        is_rare = probabilities < _MAX_RARE_PROBABILITY
        if not self._is_exact_affordable:
            common_variances = deviations.sum_by_output(np.where(is_rare, 0, magnitudes**2 * probabilities))
            is_rare &= magnitudes > _MATERIAL_Z_SCORE * np.sqrt(common_variances[outputs])
        contributions = magnitudes * probabilities
        expectations = deviations.sum_by_output(np.where(is_rare, contributions, 0))[outputs]
        is_rare &= (contributions > 0) & (expectations > _MIN_RELATIVE_EXPECTATION * magnitudes)
        _, output_ranks = np.unique(outputs[is_rare], return_inverse=True)
        targets = output_ranks % _MAX_TARGET_COUNT
        slots = deviations.slots[is_rare]
        weights = magnitudes[is_rare] / expectations[is_rare]
        return [(slots[targets == target], weights[targets == target]) for target in np.unique(targets)]

    def _sample_initial_points(self, count: int) -> Floats:
        """Return points [row, point]: the means, then random points at which some probabilities lie in their tails."""
        stds = np.array([[std] for distribution in self._distributions.values() for std in distribution.moments.stds])
        # The mean under a tilt of power 1, E[p^2] / E[p].
        tail_means = self._means + stds**2 / np.where(self._means > 0, self._means, 1)
        shape = (len(self._means), count - 1)
        centers = np.where(self._rng.random(shape) < _TAIL_FRACTION, tail_means, self._means)
        points = centers * np.exp(_JITTER_STD * self._rng.normal(size=shape))
        return self._normalize_in_place(np.hstack((self._means, points)))

    def _resample_points(self, targets: _Targets, powers: Floats, count: int) -> Floats:
        """Return points [row, point] whose density is proportional to the posterior times the normalized targets."""
        mixture = TiltMixture.from_powers(self._distributions, powers)
        population = sample_parameters(
            self._engine.pruned.distributions, _POPULATION_SIZE, 1, self._engine.proposal, self._rng, mixture
        )
        log_targets, log_evidence = self._compute_log_targets(targets, population.probabilities)
        log_weights = log_targets + log_evidence + population.log_weights
        log_totals = np.logaddexp.reduce(log_weights, axis=1, keepdims=True)
        pooled_log_weights = np.logaddexp.reduce(log_weights - np.where(log_totals > -np.inf, log_totals, 0), axis=0)
        return population.probabilities[:, resample_systematically(pooled_log_weights, count, self._rng)]

    def _compute_elasticities(self, targets: _Targets, points: Floats) -> Floats:
        """Return rounded, non-negative elasticities [target and point, row], by forward differences."""
        row_count, point_count = points.shape
        factors = np.exp(_LOG_STEP * np.eye(row_count, row_count + 1, 1))  # Column 0 leaves the point unchanged.
        perturbed = self._normalize_in_place((points[:, :, None] * factors[:, None]).reshape(row_count, -1))
        log_targets, _ = self._compute_log_targets(targets, perturbed)
        log_targets = log_targets.reshape(-1, point_count, row_count + 1)
        # Normalization shortens the step in log p by the factor 1 - p.
        log_steps = _LOG_STEP * (1 - points.T).clip(_MIN_STEP_FACTOR)
        with np.errstate(invalid="ignore"):
            slopes = (log_targets[..., 1:] - log_targets[..., :1]) / log_steps
        max_powers = np.empty(row_count)
        for offset, rows in self._rows.items():
            max_powers[rows] = self._engine.parameter_uses[offset]
        powers = np.nan_to_num(slopes).reshape(-1, row_count).clip(0, max_powers)
        return _round_to_multiple(powers, _POWER_RESOLUTION)

    def _is_heavy_tailed(self, powers: Floats) -> bool:
        """Return whether the product with any of `powers` [component, row] is too dispersed for plain sampling."""
        distinct = np.unique(_round_to_multiple(powers, _DISPERSION_TEST_RESOLUTION), axis=0)
        log_second_moments = compute_log_moments(self._distributions, 2 * distinct)
        log_means = compute_log_moments(self._distributions, distinct)
        return bool((log_second_moments - 2 * log_means > _MIN_LOG_DISPERSION).any())

    def _compute_log_targets(self, targets: _Targets, points: Floats) -> tuple[Floats, Floats]:
        """Return the log targets [target, point] and the log evidence [point] at `points` [row, point]."""
        values, log_evidence = self._evaluate_query(targets.query, points)
        with np.errstate(divide="ignore"):
            return np.log(abs(values - targets.baselines[:, None])), log_evidence

    def _evaluate_at_means(self, query: Query) -> Floats:
        """Return the outputs [1, output] at the means of the parameters."""
        values, _ = self._evaluate_query(query, self._means)
        return values.T

    def _evaluate_query(self, query: Query, points: Floats) -> tuple[Floats, Floats]:
        """Return the outputs [output, point] and the log evidence [point] at `points` [row, point]."""
        samples = ParameterSamples(points, np.zeros(points.shape[1]))
        evaluator = self._engine.build_evaluator_for_samples(self._fidelity, samples)
        outputs = evaluator.compute_outputs(query, self._flat_plan)
        return outputs.values[0], outputs.log_evidence[0]

    def _normalize_in_place(self, points: Floats) -> Floats:
        """Scale each parameter's labels in `points` [row, point] to sum to 1, and return `points`."""
        for rows in self._rows.values():
            points[rows] /= points[rows].sum(axis=0)
        return points


def _round_to_multiple(values: Floats, resolution: float) -> Floats:
    return (values / resolution).round() * resolution
