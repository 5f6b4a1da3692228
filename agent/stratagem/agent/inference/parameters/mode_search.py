"""Multi-start search for the modes of a parameter posterior, and a mixture proposal that covers them.

A fit that starts from the prior finds only the nearest mode, and its weights do not reveal the others. Further fits
therefore start from samples of the Jeffreys prior (the *survey*) that no known mode covers. A mode is represented by
the last trial of its local fit.

A parameter is identified by its *offset* in the model, and has one *row* of sampled values for each of its labels.
"""

import math
from dataclasses import replace

import numpy as np

from stratagem.agent.inference.parameters.importance_trials import Trial, TrialSampler
from stratagem.agent.inference.parameters.proposal import GaussianProposal, Proposal, compute_normal_scores
from stratagem.agent.inference.parameters.proposal_updates import fit_gaussian, refine_marginals
from stratagem.agent.inference.statistics import compute_relative_weights
from stratagem.agent.model.distributions import Dirichlet
from stratagem.agent.runtime.arrays import Floats

_MAX_MODE_COUNT = 4
_JEFFREYS_COUNT = 0.5
_START_COUNT = 20.0  # The total pseudo-count of the distribution from which a local fit starts.
_MIN_COVERAGE_GAP = 3.0  # Nats by which a start's importance weight must exceed the mean under every known mode.
_MAX_CANDIDATE_GAP = 14.0  # Nats by which a start's estimate of its mode's mass may be below the best mode's.
_MAX_MODE_GAP = 12.0  # Nats below the best mode, beyond which a mode is negligible.
_MIN_MODE_DISTANCE = 2.0  # Standard deviations.
_COUNT_TEMPERING = 0.25  # The factor on the fitted pseudo-counts in the mixture.
_DEFENSIVE_VARIANCE_FACTOR = 4.0
_MIN_VARIANCE = 1e-12
_MIN_PROBABILITY = 1e-300


def find_modes(sampler: TrialSampler, first_mode: Trial) -> list[Trial]:
    """Return a local fit for each mode with a considerable posterior mass, given the fit from the prior."""
    jeffreys_priors = {
        offset: replace(prior, counts=(_JEFFREYS_COUNT,) * len(prior.counts))
        for offset, prior in sampler.continuous_priors.items()
    }
    survey = sampler.run_trial(Proposal(jeffreys_priors))
    log_normalizer = _compute_log_normalizer(sampler, survey.proposal)
    start_log_masses = survey.log_weights + log_normalizer - math.log(sampler.sample_count)
    modes = [first_mode]
    log_masses = [_estimate_log_mass(sampler, first_mode)]
    while len(modes) < _MAX_MODE_COUNT:
        start_log_masses[_compute_coverage_gaps(sampler, survey, modes[-1]) < _MIN_COVERAGE_GAP] = -np.inf
        start = int(start_log_masses.argmax())
        if start_log_masses[start] < max(log_masses) - _MAX_CANDIDATE_GAP:
            break
        mode = _fit_from_start(sampler, survey.probabilities[:, start])
        if not mode.ess_ratio or any(_compute_distance(sampler, mode, known) < _MIN_MODE_DISTANCE for known in modes):
            break
        modes.append(mode)
        log_masses.append(_estimate_log_mass(sampler, mode))
    min_log_mass = max(log_masses) - _MAX_MODE_GAP
    return [mode for mode, log_mass in zip(modes, log_masses, strict=True) if log_mass >= min_log_mass]


def _fit_from_start(sampler: TrialSampler, start: Floats) -> Trial:
    """Return the local fit that starts from a proposal around the parameter values `start` [row]."""
    marginals = {
        offset: replace(prior, counts=tuple((1 + _START_COUNT * start[sampler.persistent_rows[offset]]).tolist()))
        for offset, prior in sampler.continuous_priors.items()
    }
    return refine_marginals(sampler, sampler.run_trial(Proposal(marginals)))


def _compute_log_normalizer(sampler: TrialSampler, proposal: Proposal) -> float:
    """Return the constant that the log weights of samples from `proposal` omit."""
    priors = sampler.continuous_priors
    return sum(
        priors[offset].compute_log_moment(np.subtract(marginal.counts, priors[offset].counts).tolist())
        for offset, marginal in proposal.marginal_proposals.items()
    )


def _estimate_log_mass(sampler: TrialSampler, trial: Trial) -> float:
    """Return the log marginal likelihood of the part of the posterior that the samples of `trial` cover."""
    log_mean_weight = float(np.logaddexp.reduce(trial.log_weights)) - math.log(sampler.sample_count)
    return log_mean_weight + _compute_log_normalizer(sampler, trial.proposal)


def _compute_coverage_gaps(sampler: TrialSampler, survey: Trial, mode: Trial) -> Floats:
    """Return the log weight [sample] that each sample of `survey` would have in `mode`, minus the log mean weight."""
    gaps = survey.log_evidence + _compute_log_normalizer(sampler, mode.proposal) - _estimate_log_mass(sampler, mode)
    for offset, marginal in mode.proposal.marginal_proposals.items():
        values = survey.probabilities[sampler.persistent_rows[offset]]
        gaps += sampler.continuous_priors[offset].compute_log_density_ratio(marginal, values)
    return gaps


def _compute_distance(sampler: TrialSampler, first: Trial, second: Trial) -> float:
    """Return the largest difference of a posterior mean between two trials, in standard deviations."""
    rows = np.concatenate([sampler.persistent_rows[offset] for offset in sampler.continuous_priors])
    means = []
    total_variance = np.full(len(rows), _MIN_VARIANCE)
    for trial in (first, second):
        weights = compute_relative_weights(trial.log_weights)
        values = trial.probabilities[rows]
        mean = np.average(values, axis=1, weights=weights)
        total_variance += np.average((values - mean[:, None]) ** 2, axis=1, weights=weights)
        means.append(mean)
    return float((abs(means[0] - means[1]) / np.sqrt(total_variance)).max())


def build_mixture_proposal(sampler: TrialSampler, modes: list[Trial]) -> Proposal:
    """Return marginals that are wide enough for all `modes`, with a Gaussian over their normal scores for each mode."""
    marginals = {offset: _widen_marginal(prior, offset, modes) for offset, prior in sampler.continuous_priors.items()}
    gaussians = [_fit_mode_gaussian(sampler, mode, marginals) for mode in modes]
    proposal = Proposal(marginals, replace(gaussians[0], other_modes=gaussians[1:]))
    # One round of population Monte Carlo adds a fit to the entire posterior, and a wider copy of that.
    trial = sampler.run_trial(proposal)
    if not trial.ess_ratio:
        return proposal
    overall = fit_gaussian(sampler.dimensions, compute_normal_scores(trial.uniforms), trial.log_weights)
    defensive = replace(overall, covariance=overall.covariance * _DEFENSIVE_VARIANCE_FACTOR)
    return Proposal(marginals, replace(overall, other_modes=[defensive, *gaussians]))


def _widen_marginal(prior: Dirichlet, offset: int, modes: list[Trial]) -> Dirichlet:
    """Return a proposal for the parameter at `offset` with heavier tails than its fit in any of the `modes`."""
    counts = np.min([mode.proposal.marginal_proposals.get(offset, prior).counts for mode in modes], axis=0)
    # A fit has lighter tails than the posterior, which would give the weights a heavy tail. Where the prior has a
    # pole, only its own count keeps the weights bounded.
    tempered = counts * _COUNT_TEMPERING
    return replace(prior, counts=tuple(np.where(tempered > 1, tempered, np.minimum(prior.counts, 1)).tolist()))


def _fit_mode_gaussian(sampler: TrialSampler, mode: Trial, marginals: dict[int, Dirichlet]) -> GaussianProposal:
    """Return the Gaussian of the normal scores that the samples of `mode` have under `marginals`."""
    uniforms = mode.uniforms.copy()
    for offset, marginal in marginals.items():
        values = mode.probabilities[sampler.persistent_rows[offset]]
        # Inverts the stick-breaking construction, in which each dimension has a Beta distribution.
        for label, beta_counts in enumerate(marginal.stick_counts):
            fractions = values[label] / values[label:].sum(axis=0).clip(_MIN_PROBABILITY)
            beta = replace(marginal, counts=beta_counts)
            uniforms[sampler.dimensions.index(offset + label)] = beta.compute_cdf(fractions)
    return fit_gaussian(sampler.dimensions, compute_normal_scores(uniforms), mode.log_weights)
