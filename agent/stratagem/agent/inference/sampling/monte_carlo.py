"""Monte Carlo evaluation of plans with common random numbers (`--method sampled`).

All plans are simulated on the same scenarios. Evidence that depends on the plan is handled by likelihood weighting. If
a plan's weights are unreliable, it is evaluated again on scenarios that are conditioned on all evidence under its
choices.
"""

from functools import cached_property

import numpy as np

from stratagem.agent.inference.exact.elimination_schedule import EliminationSchedule
from stratagem.agent.inference.graph import Graph
from stratagem.agent.inference.query import Query, compute_output_ranges
from stratagem.agent.inference.sampling.backward_sampling import compute_log_evidence, select_evidence_schedule
from stratagem.agent.inference.sampling.circuit_layout import CircuitLayout
from stratagem.agent.inference.sampling.plan_dependent_evidence import PlanDependentEvidence
from stratagem.agent.inference.sampling.scenario_blocks import MAX_BLOCK_BYTES, ScenarioAverages, ScenarioSampler
from stratagem.agent.inference.sampling.simd import WORD_BITS
from stratagem.agent.inference.statistics import pool_moments
from stratagem.agent.inference.summary import SampleOutputs, ScenarioWeighting
from stratagem.agent.runtime.arrays import Floats, Ints, States
from stratagem.agent.runtime.lru_cache import WeightedLruCache

MAX_WORDS_PER_SAMPLE = 64
_MIN_ESS = 32  # Scenarios. Below this effective sample size, likelihood weighting is unreliable.
_MAX_CHECKED_CONFIGURATIONS = 64  # Of the inputs that affect evidence. With more, only collapsed weights count.
_MAX_CONDITIONED_MULTIPLICATIONS = 100_000  # In one elimination pass over all evidence.


class MonteCarloEvaluator:
    """Evaluates queries on the same scenarios at every call. The arguments are those of `ScenarioSampler`."""

    def __init__(
        self,
        graph: Graph,
        layout: CircuitLayout,
        evidence_schedule: EliminationSchedule | None,
        parameter_values: Floats,
        words_per_sample: int,
        rng: np.random.Generator,
    ) -> None:
        self._graph = graph
        self._layout = layout
        self._parameter_values = parameter_values
        self._words_per_sample = words_per_sample
        self._sampler = ScenarioSampler(graph, layout, evidence_schedule, parameter_values, words_per_sample, rng)
        self._conditioned_samplers: WeightedLruCache[bytes, ScenarioSampler] = WeightedLruCache(MAX_BLOCK_BYTES)

    def __call__(self, query: Query, plans: States) -> SampleOutputs:
        """Return the outputs of `query` for the flat `plans`, under each parameter sample."""
        averages = self._sampler.compute_averages(query, plans)
        population_count = self._sampler.population_count
        if self._sampler.has_likelihood_weights:
            population_count = self._replace_unreliable_plans(query, plans, averages)
        weighting = None
        if self._sampler.has_likelihood_weights or self._sampler.has_particle_weights:
            output_ranges = compute_output_ranges(self._graph, query)
            weighting = ScenarioWeighting(averages.effective_sizes, output_ranges, population_count)
        return SampleOutputs(averages.values, averages.log_evidence, averages.sampling_variance, weighting)

    def sample_hidden_states(
        self, sample_log_weights: Floats, rng: np.random.Generator
    ) -> tuple[int, dict[int, int]] | None:
        """Select one scenario in proportion to its weight; see `ScenarioSampler.sample_hidden_states`."""
        return self._sampler.sample_hidden_states(sample_log_weights, rng)

    @cached_property
    def _evidence(self) -> PlanDependentEvidence:
        return PlanDependentEvidence(self._graph)

    @cached_property
    def _max_log_likelihood(self) -> float:
        return self._evidence.bound_log_likelihood(self._parameter_values)

    def _replace_unreliable_plans(self, query: Query, plans: States, averages: ScenarioAverages) -> int:
        """Where likelihood weighting is unreliable, overwrite `averages` with those of conditioned scenarios.

        Returns:
            The least number of independent populations among the plans.
        """
        population_count = self._sampler.population_count
        unreliable_plans = self._find_unreliable_plans(averages)
        choices = plans[unreliable_plans][:, self._graph.plan_offset[self._evidence.inputs]]
        for configuration in np.unique(choices, axis=0):
            matching_plans = unreliable_plans[(choices == configuration).all(axis=1)]
            sampler = self._get_conditioned_sampler(configuration)
            if sampler is None:
                averages.log_evidence[matching_plans] = -np.inf
                continue
            replacements = sampler.compute_averages(query, plans[matching_plans])
            for array, replacement in zip(averages, replacements, strict=True):
                array[matching_plans] = replacement
            population_count = min(population_count, sampler.population_count)
        return population_count

    def _find_unreliable_plans(self, averages: ScenarioAverages) -> Ints:
        """Return the plans whose likelihood weights have collapsed, or may have missed most of the posterior."""
        plan_count, sample_count = averages.log_evidence.shape
        pooled = pool_moments(np.empty((plan_count, 0, sample_count)), averages.log_evidence, 1)
        log_totals = pooled.log_weight[:, 0]
        inverse_sizes = (pooled.weights**2 / averages.effective_sizes).sum(axis=1)
        is_unreliable = ~(log_totals > -np.inf) | (inverse_sizes > 1 / _MIN_ESS)
        if self._evidence.configuration_count <= _MAX_CHECKED_CONFIGURATIONS:
            # Even weights do not rule out a rare scenario with a far greater likelihood. This bound does.
            scenario_count = self._words_per_sample * WORD_BITS * sample_count
            log_max_totals = np.logaddexp.reduce(averages.log_independent_evidence, axis=1) + self._max_log_likelihood
            is_unreliable |= log_totals + np.log(scenario_count / _MIN_ESS) < log_max_totals
        return np.flatnonzero(is_unreliable)

    def _get_conditioned_sampler(self, choices: States) -> ScenarioSampler | None:
        """Return scenarios given all evidence under `choices`, or None if these make the evidence impossible."""
        key = choices.tobytes()
        sampler = self._conditioned_samplers.get(key)
        if sampler is not None:
            return sampler
        graph = self._evidence.fix_inputs(choices)
        parameter_means = self._parameter_values.mean(axis=1, keepdims=True)
        schedule = select_evidence_schedule(graph, 0, _MAX_CONDITIONED_MULTIPLICATIONS, parameter_means)
        if compute_log_evidence(graph, schedule, parameter_means)[0] == -np.inf:
            return None
        rng = np.random.default_rng(self._sampler.seed)
        sampler = ScenarioSampler(graph, self._layout, schedule, self._parameter_values, self._words_per_sample, rng)
        self._conditioned_samplers.put(key, sampler, {key: sampler.byte_count + schedule.loop_axes.nbytes})
        return sampler
