"""The statistics that every projection preserves: state marginals, and the parameters' first and second moments.

Each parameter's posterior is moment-matched within the family of its prior. Where the evidence identifies only a
function of several parameters, independent posteriors would become overconfident in each, so a few strong
correlations are kept for a Gaussian copula.
"""

import math
from itertools import compress
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.checkpoint import ParameterCorrelation
from stratagem.agent.inference.belief.parameter_posteriors import fit_conjugate_posteriors, fit_nonconjugate_posteriors
from stratagem.agent.inference.belief.particle_statistics import compute_state_frequencies, count_particles
from stratagem.agent.inference.belief.particles import Particles
from stratagem.agent.inference.belief.projection_error import MAX_ERROR, estimate_parameter_error
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.exact.variable_elimination import estimate_exact_seconds
from stratagem.agent.inference.marginals import Marginals, build_marginal_query, compute_marginals
from stratagem.agent.inference.parameters.proposal import compute_normal_scores
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.model.distributions import Dirichlet, ParameterDistribution
from stratagem.agent.runtime import cost_model
from stratagem.agent.runtime.arrays import Floats

_MAX_SAMPLE_COUNT = 4096
_MIN_SAMPLED_PROBABILITY = 1e-5  # For a possible state that no scenario contains.
_MIN_EXACT_PROBABILITY = 1e-100  # For a possible state whose probability underflows.
_MOMENT_MATCHING_ERROR = 0.25  # In standard deviations of the parameter.
_MIN_STEADY_STEP_COUNT = 8  # A window of this many steps has the treewidth of a longer one.

_MAX_CORRELATED_PARAMETER_COUNT = 12
_MIN_CORRELATION = 0.1
_CORRELATION_Z_SCORE = 3
_CORRELATION_SHRINKAGE = 0.998  # Keeps the correlation matrix positive definite.
_MIN_VARIANCE = 1e-30


class ProjectedMoments(NamedTuple):
    """The result of `estimate_projected_moments`.

    Attributes:
        marginals: The marginal [state] of each requested network variable. Every possible state is positive.
        distributions: The moment-matched posterior of each persistent parameter, by offset.
        correlation: The correlations between parameters that are kept.
        stderr: The largest standard error in `marginals`.
        parameter_error: The error of separating the parameters from the states, here and at earlier checkpoints.
        seconds_per_step: See `Checkpoint.seconds_per_step`.
    """

    marginals: dict[int, Floats]
    distributions: dict[int, ParameterDistribution]
    correlation: ParameterCorrelation | None
    stderr: float
    parameter_error: float
    seconds_per_step: float


def get_probability_floor(is_sampled: bool) -> float:
    """Return the smallest probability that a projection gives to a state that is not proved impossible."""
    return _MIN_SAMPLED_PROBABILITY if is_sampled else _MIN_EXACT_PROBABILITY


def estimate_projected_moments(
    belief: Belief, variables: list[int], seconds: float, rng: np.random.Generator, particles: Particles | None = None
) -> ProjectedMoments:
    """Return the marginals of the hidden network `variables` and the parameters' posteriors, in about `seconds`.

    A belief without parameters may come with independent `particles`, which then replace any new scenarios.
    """
    history = belief.history
    engine = belief.history_engine
    pruned = engine.pruned
    previous = history.checkpoint
    distributions = fit_conjugate_posteriors(pruned)
    correlation = previous.parameter_correlation if previous else None
    if not len(engine.graph.state_count):
        error = _accumulate_parameter_error(belief, distributions, 0.0, [])
        return ProjectedMoments({}, distributions, correlation, 0.0, error, math.inf)

    query = build_marginal_query(pruned, variables)
    fidelity = engine.find_max_fidelity(seconds, "auto", query.outputs, _MAX_SAMPLE_COUNT)
    if particles and fidelity.method == "sampled":
        return summarize_particles(pruned, particles, variables)
    marginals = compute_marginals(query, engine.build_evaluator(fidelity, rng), history.executed_actions)
    parameter_values = marginals.evaluator.parameter_samples.probabilities
    fitted = fit_nonconjugate_posteriors(pruned, parameter_values, marginals.sample_weights)
    seconds_per_step = math.inf
    if fitted:
        distributions |= fitted
        correlation = _estimate_correlation(pruned, fitted, parameter_values, marginals.sample_weights)
        seconds_per_step = _estimate_seconds_per_step(engine, marginals, history.window_step_count)
    separation_error = _estimate_separation_error(belief, marginals)
    return ProjectedMoments(
        marginals=_apply_probability_floor(pruned, marginals.probabilities, marginals.is_sampled),
        distributions=distributions,
        correlation=correlation,
        stderr=marginals.max_stderr,
        parameter_error=_accumulate_parameter_error(belief, distributions, separation_error, list(fitted)),
        seconds_per_step=seconds_per_step,
    )


def summarize_particles(pruned: PrunedGraph, particles: Particles, variables: list[int]) -> ProjectedMoments:
    """Return the moments of a belief without parameters from independent `particles`."""
    frequencies = [by_word.mean(axis=1) for by_word in compute_state_frequencies(particles, variables)]
    probabilities = np.concatenate([np.zeros(1), *frequencies])
    particle_count = count_particles(particles)
    stderr = max(math.sqrt((probabilities * (1 - probabilities)).max() / particle_count), 1 / particle_count)
    marginals = _apply_probability_floor(pruned, dict(zip(variables, frequencies, strict=True)), is_sampled=True)
    return ProjectedMoments(marginals, {}, None, stderr, parameter_error=0.0, seconds_per_step=math.inf)


def _apply_probability_floor(pruned: PrunedGraph, marginals: dict[int, Floats], is_sampled: bool) -> dict[int, Floats]:
    """Return normalized marginals in which every state that constant propagation allows is positive."""
    floor = get_probability_floor(is_sampled)
    floored = {}
    for variable, probabilities in marginals.items():
        is_possible = pruned.propagation.is_possible[variable, : len(probabilities)]
        raised = np.maximum(probabilities, np.where(is_possible, floor, 0.0))
        floored[variable] = raised / raised.sum()
    return floored


def _estimate_separation_error(belief: Belief, marginals: Marginals) -> float:
    """Return the error of treating the states at the last completed step as independent of the parameters."""
    first_variable = belief.model.get_variable(belief.history.last_completed_step, 0)
    variables = [variable for variable in marginals.query.variables if variable >= first_variable]
    if not (variables and belief.history_engine.pruned.distributions):
        return 0.0
    stds = marginals.standard_deviations
    return estimate_parameter_error(
        np.concatenate([marginals.probabilities[variable] for variable in variables]),
        np.concatenate([stds[variable] for variable in variables]),
    )


def _accumulate_parameter_error(
    belief: Belief, distributions: dict[int, ParameterDistribution], separation_error: float, fitted_offsets: list[int]
) -> float:
    """Return the root sum of squares of the inherited error, `separation_error`, and the error of moment matching."""
    history = belief.history
    inherited_error = 0.0
    if history.checkpoint:
        retained_fraction = (1 - belief.model.max_forgetting_rate) ** history.window_step_count
        inherited_error = history.checkpoint.parameter_error * retained_fraction
    grid_offsets = [offset for group in belief.history_engine.pruned.parameter_groups for offset in group.offsets]
    max_std = max((max(distributions[offset].moments.stds) for offset in grid_offsets + fitted_offsets), default=0)
    return min(math.hypot(inherited_error, separation_error, _MOMENT_MATCHING_ERROR * max_std), MAX_ERROR)


def _estimate_seconds_per_step(engine: InferenceEngine, marginals: Marginals, step_count: int) -> float:
    """Return the time per step of this projection, or infinity if it does not predict that of a longer window."""
    schedule = engine.evidence_schedule
    if not (schedule and schedule.is_exact and step_count >= _MIN_STEADY_STEP_COUNT):
        return math.inf
    pass_seconds = estimate_exact_seconds(schedule, cost_model.PROJECTION_SAMPLE_COUNT)
    output_count = len(marginals.query.outputs.constant)
    return (
        cost_model.estimate_projection_seconds(pass_seconds, len(engine.graph.state_count), output_count) / step_count
    )


def _estimate_correlation(
    pruned: PrunedGraph, posteriors: dict[int, ParameterDistribution], parameter_values: Floats, weights: Floats
) -> ParameterCorrelation | None:
    """Return the significant correlations between the normal scores of the Beta distributions in `posteriors`.

    `parameter_values` [row, sample] are importance samples with the normalized `weights` [sample].
    """
    betas = {
        offset: posterior
        for offset, posterior in posteriors.items()
        if isinstance(posterior, Dirichlet) and posterior.dimension_count == 1
    }
    if not 1 < len(betas) <= _MAX_CORRELATED_PARAMETER_COUNT:
        return None
    quantile_levels = [beta.compute_cdf(parameter_values[pruned.first_rows[offset]]) for offset, beta in betas.items()]
    scores = compute_normal_scores(np.array(quantile_levels))
    scores -= (scores @ weights)[:, None]
    scores /= np.sqrt(scores**2 @ weights + _MIN_VARIANCE)[:, None]
    off_diagonal = (scores * weights) @ scores.T * _CORRELATION_SHRINKAGE
    np.fill_diagonal(off_diagonal, 0)
    correlation_stderr = float((weights @ weights) ** 0.5)
    is_correlated = abs(off_diagonal).max(axis=1) > max(_MIN_CORRELATION, _CORRELATION_Z_SCORE * correlation_stderr)
    names = [pruned.model.parameters[offset].name for offset in compress(betas, is_correlated)]
    if not names:
        return None
    return ParameterCorrelation(names, off_diagonal[np.ix_(is_correlated, is_correlated)] + np.eye(len(names)))
