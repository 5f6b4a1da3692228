"""Adaptive importance sampling: fits a proposal to the posterior of parameters whose evidence has hidden causes.

This module chooses the method. `proposal_updates` has the local fits, and `mode_search` the multi-start search.
"""

from dataclasses import replace

import numpy as np

from stratagem.agent.inference.parameters.importance_trials import Trial, TrialSampler
from stratagem.agent.inference.parameters.mode_search import build_mixture_proposal, find_modes
from stratagem.agent.inference.parameters.proposal import GaussianProposal, Proposal
from stratagem.agent.inference.parameters.proposal_updates import refine_gaussian, refine_marginals

_FALLBACK_STDS = (2.5, 5.0)  # Of the normal scores, tried in turn while every sample has weight 0.
_MAX_MODE_SEARCH_DIMENSION_COUNT = 12


def fit_proposal(sampler: TrialSampler, prior_proposal: Proposal) -> Proposal | None:
    """Return a proposal close to the posterior, or None if the evidence has probability 0 under every sample.

    Args:
        sampler: Defines the posterior and the time limit.
        prior_proposal: The proposal that samples from the prior.
    """
    trial = _run_initial_trial(sampler, prior_proposal)
    if not trial.ess_ratio:
        return None
    if prior_proposal.copula:  # Independent marginals cannot follow the correlations of the prior.
        return refine_gaussian(sampler, trial)
    trial = refine_marginals(sampler, trial)
    if not sampler.continuous_priors or len(sampler.dimensions) > _MAX_MODE_SEARCH_DIMENSION_COUNT:
        return refine_gaussian(sampler, trial)
    return build_mixture_proposal(sampler, find_modes(sampler, trial))


def _run_initial_trial(sampler: TrialSampler, prior_proposal: Proposal) -> Trial:
    """Return a trial from the prior or, if all its weights are 0, from an overdispersed proposal."""
    trial = sampler.run_trial(prior_proposal)
    dimension_count = len(sampler.dimensions)
    for std in _FALLBACK_STDS:
        if trial.ess_ratio:
            break
        gaussian = GaussianProposal(sampler.dimensions, np.zeros(dimension_count), np.eye(dimension_count) * std**2)
        trial = sampler.run_trial(replace(prior_proposal, gaussian=gaussian))
    return trial
