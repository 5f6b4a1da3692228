"""Marginal posteriors of the parameters, by conjugate updates and by moment matching.

An observation whose parents are all known adds a count to its parameter's prior: a *conjugate* update. Evidence with
hidden causes is *nonconjugate*. It gives weighted quadrature nodes or importance samples, to which a distribution of
the prior's family is fitted. Only *persistent* parameters have a posterior: those that are not redrawn at every step.

All results are keyed by parameter offset.
"""

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.method_selection import EXACT_TIME_FACTOR, choose_inference_method, try_quadrature
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.fidelity import MAX_SAMPLE_COUNT
from stratagem.agent.inference.parameters.component_quadrature import WeightedValues
from stratagem.agent.inference.parameters.grids import match_moments
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.inference.query import build_predicate_query
from stratagem.agent.model.distributions import Dirichlet, ParameterDistribution
from stratagem.agent.runtime.arrays import Floats


def get_conjugate_posteriors(pruned: PrunedGraph) -> dict[int, ParameterDistribution]:
    """Return each posterior given the checkpoint and the counts. It is discrete for a parameter that is on a grid."""
    model = pruned.model
    offsets = (offset for offset in model.parameter_offsets if not model.parameters[offset].is_redrawn)
    return {offset: pruned.get_distribution(offset) for offset in offsets}


def fit_conjugate_posteriors(pruned: PrunedGraph) -> dict[int, ParameterDistribution]:
    """Return the result of `get_conjugate_posteriors`, with each distribution in the family of its prior."""
    posteriors = get_conjugate_posteriors(pruned)
    for group in pruned.parameter_groups:
        for offset in group.offsets:
            marginal = group.build_marginal_distribution(offset)
            points = WeightedValues(marginal.support_points.T, marginal.weights)
            posteriors[offset] = _match_prior_family(pruned, offset, points)
    return posteriors


def fit_nonconjugate_posteriors(
    pruned: PrunedGraph, parameter_values: Floats, weights: Floats
) -> dict[int, ParameterDistribution]:
    """Return the moment-matched posterior of each parameter with nonconjugate evidence.

    Args:
        pruned: The graph that was sampled.
        parameter_values: [row, sample] importance samples of its parameters.
        weights: [sample] their normalized posterior weights.
    """
    posteriors = {}
    for offset, samples in split_by_parameter(pruned, parameter_values, weights).items():
        if offset in pruned.grouped_rows:
            posteriors[offset] = _match_prior_family(pruned, offset, samples)
        else:
            posteriors[offset] = pruned.get_distribution(offset).fit_to_samples(samples.values, samples.weights)
    return posteriors


def fit_posteriors(
    engine: InferenceEngine, history: History, seconds: float, rng: np.random.Generator
) -> dict[int, ParameterDistribution]:
    """Return each posterior given all evidence of `history`, in the family of its prior.

    Args:
        engine: The belief's `history_engine`.
        history: The belief's history.
        seconds: A limit on the estimated time.
        rng: The source of importance samples, where quadrature is too slow.
    """
    pruned = engine.pruned
    posteriors = fit_conjugate_posteriors(pruned)
    if pruned.has_nonconjugate_evidence:
        exact = try_quadrature(engine, history, set(), seconds / EXACT_TIME_FACTOR)
        parameters = exact.parameters if exact else sample_nonconjugate_posteriors(engine, history, seconds, rng)
        for offset, points in parameters.items():
            posteriors[offset] = _match_prior_family(pruned, offset, points)
    return posteriors


def sample_nonconjugate_posteriors(
    engine: InferenceEngine, history: History, seconds: float, rng: np.random.Generator
) -> dict[int, WeightedValues]:
    """Return importance samples of each parameter with nonconjugate evidence. See `fit_posteriors` for arguments."""
    if not engine.pruned.has_nonconjugate_evidence:
        return {}
    # Only the weights are needed, so the query is the empty conjunction.
    query = build_predicate_query(engine.pruned, [[]], [])
    method = choose_inference_method(engine, history, query, seconds)
    evaluator = engine.build_evaluator(engine.find_max_fidelity(seconds, method, query, MAX_SAMPLE_COUNT), rng)
    weights = evaluator(query, history.executed_actions[None]).weights[0]
    return split_by_parameter(engine.pruned, evaluator.parameter_samples.probabilities, weights)


def split_by_parameter(pruned: PrunedGraph, parameter_values: Floats, weights: Floats) -> dict[int, WeightedValues]:
    """Return the rows of `parameter_values` [row, sample] for each parameter with nonconjugate evidence."""
    sample_count = len(weights)  # The replicates of an enumerated support share one set of weights.
    return {
        offset: WeightedValues(parameter_values[rows, :sample_count], weights)
        for offset, rows in pruned.nonconjugate_rows.items()
    }


def _match_prior_family(pruned: PrunedGraph, offset: int, points: WeightedValues) -> ParameterDistribution:
    """Return the distribution of the prior's family that has the moments of `points`."""
    prior = pruned.model.parameters[offset].prior
    if isinstance(prior, Dirichlet):
        return match_moments(prior, points.values, points.weights)
    return pruned.get_distribution(offset).fit_to_samples(points.values, points.weights)
