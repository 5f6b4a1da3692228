"""The two updates of adaptive importance sampling, each of which moves a proposal toward the posterior.

- Dirichlet marginals are fitted by efficient importance sampling (Richard and Zhang, 2007): a least-squares regression
  of the log likelihood on the log probabilities gives the pseudo-counts that are equivalent to the evidence.
- A Gaussian over the normal scores is fitted by moment matching, with tempered weights while they are degenerate.

A parameter is identified by its *offset* in the model, and has one *row* of sampled values for each of its labels.
"""

import math
from dataclasses import replace

import numpy as np

from stratagem.agent.inference.parameters.importance_trials import Trial, TrialSampler
from stratagem.agent.inference.parameters.proposal import GaussianProposal, Proposal, compute_normal_scores
from stratagem.agent.inference.statistics import compute_ess_ratio, compute_relative_weights
from stratagem.agent.model.distributions import Dirichlet
from stratagem.agent.runtime.arrays import Floats

_MAX_ROUND_COUNT = 12
_MIN_ROUND_COUNT = 3  # Run regardless of time. With fewer, the standard errors can be wrong rather than only large.
_TARGET_ESS_RATIO = 0.5
_MIN_ESS_RATIO = 0.15  # For fitting a Gaussian.

# The regression.
_DEGENERATE_ESS = 8  # Samples. Below this, the ESS does not rank proposals.
_STALLED_MIN_ESS_RATIO = _MIN_ESS_RATIO / 4
_MIN_ESS_GROWTH = 1.1  # The factor by which a round must raise the ESS, once it exceeds the ratio above.
_MAX_COUNT_DECREASE = 0.75  # The fraction of a pseudo-count that one round may remove.
_RIDGE = 1e-12
_MIN_PROBABILITY = 1e-300
_MIN_NORM = 1e-30

# The Gaussian.
_TEMPERING_FACTOR = 0.7
_MIN_INVERSE_TEMPERATURE = 1e-6
_STD_INFLATION = 1.25  # For one dimension. It shrinks with more, since the loss of ESS multiplies over them.
_MIN_CORRELATION_TO_NOISE = 1.5
_MIN_EIGENVALUE = 1e-3
_MIN_REPAIRED_EIGENVALUE = 0.3  # Where thresholding has made the correlation matrix indefinite.


def refine_marginals(sampler: TrialSampler, trial: Trial) -> Trial:
    """Refit the Dirichlet marginals repeatedly, starting from `trial`, and return the best trial.

    Each regression is local to the previous proposal, so a few rounds reach a posterior far in the prior's tail.
    """
    if not sampler.continuous_priors:
        return trial
    best = trial
    for round_index in range(_MAX_ROUND_COUNT):
        if best.ess_ratio >= _TARGET_ESS_RATIO or not trial.ess_ratio:
            break
        if round_index >= _MIN_ROUND_COUNT and not sampler.can_continue():
            break
        previous_ess_ratio = trial.ess_ratio
        trial = sampler.run_trial(Proposal(_update_marginals(sampler, trial), trial.proposal.gaussian))
        # While the weights are degenerate, a later proposal is presumably closer to the posterior.
        is_best_degenerate = best.ess_ratio < _DEGENERATE_ESS / sampler.sample_count
        if trial.ess_ratio > best.ess_ratio or (trial.ess_ratio and is_best_degenerate):
            best = trial
        if _STALLED_MIN_ESS_RATIO < trial.ess_ratio < _MIN_ESS_GROWTH * previous_ess_ratio:
            break
    return best


def _update_marginals(sampler: TrialSampler, trial: Trial) -> dict[int, Dirichlet]:
    """Return marginal proposals after a damped step toward the prior counts plus the evidence's equivalent counts."""
    equivalent_counts = _regress_log_evidence(sampler, trial)
    marginals = {}
    for offset, prior in sampler.continuous_priors.items():
        counts = np.array(trial.proposal.marginal_proposals.get(offset, prior).counts)
        change = prior.counts + equivalent_counts[sampler.persistent_rows[offset]] - counts
        step_size = 1 / max(1, (-change / (_MAX_COUNT_DECREASE * counts)).max())
        marginals[offset] = Dirichlet(tuple((counts + step_size * change).tolist()), prior.low, prior.high)
    return marginals


def _regress_log_evidence(sampler: TrialSampler, trial: Trial) -> Floats:
    """Return the coefficients [row] of a ridge regression of the log evidence on the log probabilities."""
    rows = np.concatenate(list(sampler.persistent_rows.values()))
    is_possible = np.isfinite(trial.log_evidence)
    features = np.log(trial.probabilities[rows][:, is_possible].clip(_MIN_PROBABILITY))
    features -= features.mean(axis=1, keepdims=True)
    norms = np.sqrt((features**2).sum(axis=1)) + _MIN_NORM
    features /= norms[:, None]
    targets = trial.log_evidence[is_possible] - trial.log_evidence[is_possible].mean()
    gram_matrix = features @ features.T + _RIDGE * np.eye(len(rows))
    coefficients = np.zeros(len(trial.probabilities))
    coefficients[rows] = np.linalg.solve(gram_matrix, features @ targets) / norms
    return coefficients


def refine_gaussian(sampler: TrialSampler, trial: Trial) -> Proposal:
    """Return the proposal of `trial`, which has a positive ESS, with a Gaussian fitted to the posterior if needed."""
    for _ in range(_MAX_ROUND_COUNT):
        if trial.ess_ratio >= _TARGET_ESS_RATIO:
            break
        scores = compute_normal_scores(trial.uniforms)
        gaussian = fit_gaussian(sampler.dimensions, scores, _temper_log_weights(trial.log_weights))
        proposal = replace(trial.proposal, gaussian=gaussian)
        if trial.ess_ratio >= _MIN_ESS_RATIO or not sampler.can_continue():
            return proposal
        next_trial = sampler.run_trial(proposal)
        if next_trial.ess_ratio > 0:
            trial = next_trial
    return trial.proposal


def _temper_log_weights(log_weights: Floats) -> Floats:
    """Return `log_weights` times an inverse temperature at which their ESS suffices for a fit."""
    inverse_temperature = 1.0
    while (
        inverse_temperature > _MIN_INVERSE_TEMPERATURE
        and compute_ess_ratio(inverse_temperature * log_weights) < _MIN_ESS_RATIO
    ):
        inverse_temperature *= _TEMPERING_FACTOR
    return inverse_temperature * log_weights


def fit_gaussian(dimensions: list[int], scores: Floats, log_weights: Floats) -> GaussianProposal:
    """Return a slightly inflated Gaussian with the weighted moments of normal scores.

    A moment that differs from the standard normal's by less than its sampling noise is reset to it (hard thresholding
    at the universal threshold). With many dimensions, fitting the noise would lose more ESS than the fit gains.

    Args:
        dimensions: The identifier of each row of `scores`.
        scores: [dimension, sample] the normal scores.
        log_weights: [sample] their log importance weights.
    """
    weights = compute_relative_weights(log_weights)
    weights /= weights.sum()
    ess = 1 / (weights @ weights)
    means = scores @ weights
    centered = scores - means[:, None]
    stds = np.sqrt(centered**2 @ weights + 1 / ess**2)
    correlation = (centered * weights) @ centered.T / np.outer(stds, stds)

    noise_level = math.sqrt(2 * math.log(len(dimensions) + 1) / ess)
    correlation[abs(correlation) < _MIN_CORRELATION_TO_NOISE * noise_level] = 0
    np.fill_diagonal(correlation, 1)
    is_standard = (abs(means) < noise_level) & (abs(stds - 1) < noise_level)
    means = np.where(is_standard, 0, means)
    stds = np.where(is_standard, 1, stds * _STD_INFLATION ** (1 / len(dimensions) ** 0.5))

    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    min_eigenvalue = _MIN_REPAIRED_EIGENVALUE if eigenvalues[0] < 0 else _MIN_EIGENVALUE
    correlation = (eigenvectors * np.maximum(eigenvalues, min_eigenvalue)) @ eigenvectors.T
    return GaussianProposal(dimensions, means, correlation * np.outer(stds, stds))
