"""Trials of adaptive importance sampling: batches of weighted samples, by which a proposal is assessed and updated.

A parameter is *adapted* if it has evidence without a conjugate update. It is *persistent* unless it is redrawn at
every step; a redrawn one has the evidence of a single step, so its posterior stays near its prior.

A parameter is identified by its *offset* in the model, and has one *row* of sampled values for each of its labels.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.parameters.proposal import Proposal
from stratagem.agent.inference.parameters.sample_layout import list_dimensions
from stratagem.agent.inference.parameters.sampling import sample_latin_hypercube, transform_uniform_samples
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.inference.statistics import compute_ess_ratio
from stratagem.agent.model.distributions import Dirichlet
from stratagem.agent.runtime.arrays import Floats, Ints

_MIN_SAMPLE_COUNT = 128
_DEFAULT_SAMPLE_COUNT = 512
_MAX_SAMPLE_COUNT = 4096
_SAMPLES_PER_ROW = 4  # Keeps a regression on all rows overdetermined.


class Trial(NamedTuple):
    """A batch of samples from one proposal, weighted for the posterior.

    Attributes:
        proposal: The proposal that was sampled.
        uniforms: [adapted dimension, sample] the uniform variates, after the proposal's Gaussian moved them.
        probabilities: [row, sample] the parameter values.
        log_evidence: [sample] the log likelihood of the evidence.
        log_weights: [sample] the log importance weights, including `log_evidence`.
        ess_ratio: The effective sample size divided by the sample count; 0 if all weights are 0.
    """

    proposal: Proposal
    uniforms: Floats
    probabilities: Floats
    log_evidence: Floats
    log_weights: Floats
    ess_ratio: float


class TrialSampler:
    """Runs trials for the parameters of one graph.

    Args:
        pruned: The graph, with the distributions of its parameters.
        compute_log_evidence: Maps parameter values [row, sample] to the log likelihood [sample] of the evidence.
        can_continue: Returns whether there is time for another round of fitting. Each call counts as a round.
        rng: The source of the samples.
        affordable_count: The number of samples that one trial has the time to weight. It may be infinite.

    Attributes:
        dimensions: The identifiers of the dimensions of the adapted parameters.
        persistent_rows: The rows of each adapted, persistent parameter, by offset.
        continuous_priors: The distributions of those that are continuous, before the evidence, by offset.
        sample_count: The number of samples in a trial.
    """

    def __init__(
        self,
        pruned: PrunedGraph,
        compute_log_evidence: Callable[[Floats], Floats],
        can_continue: Callable[[], bool],
        rng: np.random.Generator,
        affordable_count: float,
    ) -> None:
        self.can_continue = can_continue
        self._distributions = pruned.distributions
        self._compute_log_evidence = compute_log_evidence
        self._rng = rng

        adapted = {
            offset: distribution
            for offset, distribution in pruned.distributions.items()
            if pruned.propagation.has_nonconjugate_evidence[offset]
        }
        all_dimensions = list_dimensions(pruned.distributions)
        self.dimensions = list_dimensions(adapted)
        self._dimension_count = len(all_dimensions)
        self._adapted_dimension_indices = np.searchsorted(all_dimensions, self.dimensions)

        self.persistent_rows: dict[int, Ints] = {}
        self.continuous_priors: dict[int, Dirichlet] = {}
        for offset, distribution in adapted.items():
            parameter = pruned.model.parameters[offset]
            if parameter.is_redrawn:
                continue
            self.persistent_rows[offset] = pruned.first_rows[offset] + np.arange(parameter.label_count)
            if isinstance(distribution, Dirichlet):
                self.continuous_priors[offset] = distribution
        row_count = sum(map(len, self.persistent_rows.values()))
        preferred_count = int(min(affordable_count, _DEFAULT_SAMPLE_COUNT))
        self.sample_count = min(
            max(_MIN_SAMPLE_COUNT, preferred_count, _SAMPLES_PER_ROW * row_count), _MAX_SAMPLE_COUNT
        )

    def run_trial(self, proposal: Proposal) -> Trial:
        """Sample from `proposal`, and weight the samples by the evidence."""
        uniforms = sample_latin_hypercube(self._dimension_count, self.sample_count, 1, self._rng)
        probabilities, log_weights = transform_uniform_samples(self._distributions, uniforms, proposal)
        log_evidence = self._compute_log_evidence(probabilities)
        log_weights += log_evidence
        return Trial(
            proposal=proposal,
            uniforms=uniforms[self._adapted_dimension_indices],
            probabilities=probabilities,
            log_evidence=log_evidence,
            log_weights=log_weights,
            ess_ratio=compute_ess_ratio(log_weights),
        )
