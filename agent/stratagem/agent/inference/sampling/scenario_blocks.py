"""Samples scenarios for a circuit, in blocks that fit in the processor's cache.

Each word of 64 scenarios belongs to one parameter sample. Backward sampling fills in the hidden ancestors of the
plan-independent evidence, and the circuit simulates all other variables.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.exact.elimination_schedule import EliminationSchedule
from stratagem.agent.inference.graph import Graph
from stratagem.agent.inference.query import Query, build_sum_query
from stratagem.agent.inference.sampling.backward_sampling import (
    compute_log_evidence,
    has_equal_evidence_parameters,
    sample_posterior,
)
from stratagem.agent.inference.sampling.circuit_layout import CircuitLayout
from stratagem.agent.inference.sampling.circuit_state import CircuitState, create_circuit_state
from stratagem.agent.inference.sampling.plan_dependent_evidence import count_plan_dependent_evidence
from stratagem.agent.inference.sampling.query_kernels import PlaneWeights, build_plane_weights, evaluate_scenarios
from stratagem.agent.inference.sampling.sequential_monte_carlo import MIN_CONSISTENT_LOG_WEIGHT
from stratagem.agent.inference.sampling.simd import HALF_WORD_BITS, VECTOR_WORDS, WORD_BITS, WORD_BYTES
from stratagem.agent.inference.statistics import pool_moments, resample_systematically
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, States, Words, to_int_array
from stratagem.agent.runtime.cancellation import raise_if_cancelled

MAX_BLOCK_BYTES = 2**26
_MAX_BLOCK_WORDS = 256
_POPULATION_COUNT = 32  # Independent replicates of sequential Monte Carlo, whose spread gives the standard error.


class ScenarioBlock(NamedTuple):
    """A circuit, and the weights of its words given the plan-independent evidence.

    Attributes:
        circuit: The scenarios.
        log_weight: [word] see `WordWeights.log_weights`.
        ess_ratio: [word] the effective sample size divided by the number of scenarios.
    """

    circuit: CircuitState
    log_weight: Floats
    ess_ratio: Floats


class ScenarioAverages(NamedTuple):
    """The outputs of some plans, averaged over the scenarios of each parameter sample.

    Attributes:
        values: [plan, output, sample]
        log_evidence: [plan, sample] the log of the total weight of the scenarios' half words.
        sampling_variance: [plan, output, sample] the variance of `values` due to the scenarios.
        effective_sizes: [plan, sample] the effective number of scenarios.
        log_independent_evidence: [plan, sample] `log_evidence` for the plan-independent evidence alone.
    """

    values: Floats
    log_evidence: Floats
    sampling_variance: Floats
    effective_sizes: Floats
    log_independent_evidence: Floats


def sample_scenario_block(
    graph: Graph,
    layout: CircuitLayout,
    evidence_schedule: EliminationSchedule | None,
    parameter_values: Floats,
    rng: np.random.Generator,
    memory: Words | None = None,
    population_words: int = 1,
) -> ScenarioBlock:
    """Sample one word of scenarios for each parameter sample. The last sample is repeated to fill a vector.

    Args:
        graph: The graph.
        layout: Its layout.
        evidence_schedule: The schedule for its plan-independent evidence, if it has any.
        parameter_values: [row, word]
        rng: The random generator.
        memory: See `create_circuit_state`.
        population_words: See `sample_posterior`.
    """
    word_count = _round_up_to_vectors(parameter_values.shape[1])
    padded_values = parameter_values.take(np.arange(word_count), axis=1, mode="clip")
    keys = rng.integers(2**WORD_BITS, size=(word_count,), dtype=np.uint64)
    circuit = create_circuit_state(graph, layout, padded_values, keys, memory)
    if not evidence_schedule:
        return ScenarioBlock(circuit, np.zeros(word_count), np.ones(word_count))
    log_weights, ess_ratios = sample_posterior(
        graph,
        evidence_schedule,
        padded_values,
        circuit.bits,
        layout.plane_start,
        rng,
        population_words=population_words,
    )
    # If every word contradicts the evidence, their average is a less extreme estimate than any single one.
    is_inconsistent = np.isfinite(log_weights) & (log_weights < MIN_CONSISTENT_LOG_WEIGHT)
    return ScenarioBlock(circuit, np.where(is_inconsistent, 2 * MIN_CONSISTENT_LOG_WEIGHT, log_weights), ess_ratios)


def _round_up_to_vectors(word_count: int) -> int:
    return word_count + -word_count % VECTOR_WORDS


def sample_unweighted_scenarios(
    graph: Graph,
    layout: CircuitLayout,
    evidence_schedule: EliminationSchedule | None,
    parameter_values: Floats,
    rng: np.random.Generator,
) -> tuple[Ints, dict[int, Words]]:
    """Sample equally weighted words from the posterior of a graph without inputs.

    `parameter_values` [row, word] must be samples of the parameters' posterior, as `compute_log_evidence` defines it.

    Returns:
        The index of each word's parameter sample, and the bit planes [state - 1, word] of each hidden variable by its
        index in the network.
    """
    word_count = parameter_values.shape[1]
    block = sample_scenario_block(graph, layout, evidence_schedule, parameter_values, rng)
    words = np.arange(word_count)
    if evidence_schedule and not evidence_schedule.is_exact:
        log_approximation = compute_log_evidence(graph, evidence_schedule, parameter_values)
        log_weights = block.log_weight[:word_count] - np.where(log_approximation > -np.inf, log_approximation, 0)
        words = resample_systematically(log_weights, word_count, rng)
    simulate_planes(graph, layout, block)
    planes = block.circuit.bits[block.circuit.physical_row[layout.first_plane_row :]][:, words]
    plane_start = (layout.plane_start - layout.first_plane_row).tolist()
    return words, {
        graph.network_variable.item(variable): planes[plane_start[variable] : plane_start[variable + 1]]
        for variable in np.flatnonzero(graph.observed_state == UNKNOWN).tolist()
    }


def simulate_planes(graph: Graph, layout: CircuitLayout, block: ScenarioBlock) -> None:
    """Compute all bit planes of a graph without inputs, by evaluating an empty query."""
    query = build_sum_query(to_int_array([0]), to_int_array(()), to_int_array(()), np.zeros(0))
    half_word_count = 2 * len(block.log_weight)
    evaluate_scenarios(
        graph,
        layout,
        block.circuit,
        query,
        build_plane_weights(graph, layout, query),
        plans=np.zeros((1, 0), np.int16),
        weight_workspace=np.empty((2, 0, HALF_WORD_BITS)),
        values=np.empty((1, 0, half_word_count)),
        log_weights=np.empty((1, half_word_count)),
    )


class ScenarioSampler:
    """A fixed set of scenarios, regenerated block by block from one seed. Only the latest block is kept in memory.

    Args:
        graph: The graph.
        layout: Its layout.
        evidence_schedule: The schedule for its plan-independent evidence, if it has any.
        parameter_values: [row, sample]
        words_per_sample: The number of words of scenarios for each parameter sample.
        rng: Supplies the seed.

    Attributes:
        seed: The seed of the scenarios.
        has_likelihood_weights: Whether some evidence depends on the plan.
        has_particle_weights: Whether backward sampling uses mini-buckets, and so is not exact.
        population_count: The number of independent groups of consecutive parameter samples.
    """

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
        self._evidence_schedule = evidence_schedule
        self._parameter_values = parameter_values
        self._sample_count: int = parameter_values.shape[1]
        self._words_per_sample = words_per_sample
        self.seed = int(rng.integers(2**63))
        self.has_likelihood_weights = count_plan_dependent_evidence(graph) > 0
        self.has_particle_weights = evidence_schedule is not None and not evidence_schedule.is_exact

        # A block is a power of two of samples. It would be padded if it had less than one vector.
        max_block_words = max(VECTOR_WORDS, min(_MAX_BLOCK_WORDS, MAX_BLOCK_BYTES // (WORD_BYTES * layout.row_count)))
        self._samples_per_block: int = 2 ** (max(1, max_block_words // words_per_sample).bit_length() - 1)
        block_words = _round_up_to_vectors(min(self._samples_per_block, self._sample_count) * words_per_sample)
        self._memory = np.empty(layout.row_count * block_words + VECTOR_WORDS, np.uint64)
        self._samples_per_population = min(self._count_samples_per_population(), self._samples_per_block)
        self.population_count: int = self._sample_count // self._samples_per_population

        self._cached_block: tuple[int, ScenarioBlock] | None = None  # With its first sample.
        self._cached_weights: tuple[Query, PlaneWeights] | None = None

    @property
    def byte_count(self) -> int:
        """The memory of the block's rows."""
        return self._memory.nbytes

    def _count_samples_per_population(self) -> int:
        """Return how many consecutive parameter samples share one population of sequential Monte Carlo.

        A few large populations are more accurate than many small ones, but only samples that agree on the parameters
        of the plan-independent variables can share one.
        """
        if not self.has_particle_weights or self._sample_count.bit_count() != 1:
            return 1
        if not has_equal_evidence_parameters(self._graph, self._parameter_values):
            return 1
        return max(1, self._sample_count // _POPULATION_COUNT)

    def _load_block(self, first_sample: int) -> ScenarioBlock:
        """Return the block that begins at `first_sample`. This invalidates any other block."""
        raise_if_cancelled()
        if self._cached_block is None or self._cached_block[0] != first_sample:
            sample_values = self._parameter_values[:, first_sample : first_sample + self._samples_per_block]
            population_words = self._samples_per_population * self._words_per_sample if self.has_particle_weights else 1
            block = sample_scenario_block(
                self._graph,
                self._layout,
                self._evidence_schedule,
                sample_values.repeat(self._words_per_sample, axis=1),
                np.random.default_rng([self.seed, first_sample]),
                self._memory,
                population_words,
            )
            self._cached_block = first_sample, block
        return self._cached_block[1]

    def compute_averages(self, query: Query, plans: States) -> ScenarioAverages:
        """Evaluate `query` for the flat `plans` on all scenarios."""
        if self._cached_weights is None or self._cached_weights[0] is not query:
            self._cached_weights = query, build_plane_weights(self._graph, self._layout, query)
        _, plane_weights = self._cached_weights
        block_averages = [
            self._evaluate_block(first_sample, query, plane_weights, plans)
            for first_sample in range(0, self._sample_count, self._samples_per_block)
        ]
        return ScenarioAverages._make(np.concatenate(arrays, axis=-1) for arrays in zip(*block_averages, strict=True))

    def _evaluate_block(
        self, first_sample: int, query: Query, plane_weights: PlaneWeights, plans: States
    ) -> ScenarioAverages:
        """Evaluate one block, and pool the half words of each parameter sample."""
        block = self._load_block(first_sample)
        half_word_count = 2 * len(block.log_weight)
        output_count = len(query.constant)
        is_weighted = self.has_likelihood_weights
        workspace = np.empty((2, half_word_count if is_weighted else 0, HALF_WORD_BITS))
        values = np.empty((len(plans), output_count + 1 if is_weighted else output_count, half_word_count))
        block_log_weights = block.log_weight.repeat(2)
        log_weights = np.tile(block_log_weights, (len(plans), 1))
        evaluate_scenarios(
            self._graph, self._layout, block.circuit, query, plane_weights, plans, workspace, values, log_weights
        )

        sample_count = min(self._samples_per_block, self._sample_count - first_sample)
        unpadded = slice(2 * sample_count * self._words_per_sample)
        pooled = pool_moments(
            np.ascontiguousarray(values[:, :output_count, unpadded]),
            np.ascontiguousarray(log_weights[:, unpadded]),
            sample_count,
        )
        effective_sizes = np.full(pooled.log_weight.shape, float(self._words_per_sample * WORD_BITS))
        if is_weighted or self.has_particle_weights:
            half_word_sizes = block.ess_ratio.repeat(2) * (values[:, output_count] if is_weighted else HALF_WORD_BITS)
            terms = pooled.weights**2 / half_word_sizes[..., unpadded]
            inverse_sizes = terms.reshape(len(plans), sample_count, -1).sum(axis=2)
            effective_sizes = 1 / np.where(inverse_sizes > 0, inverse_sizes, 1)
        log_independent_evidence = pooled.log_weight
        if is_weighted:
            log_totals = np.logaddexp.reduce(block_log_weights[unpadded].reshape(sample_count, -1), axis=1)
            log_independent_evidence = np.tile(log_totals, (len(plans), 1))
        return ScenarioAverages(
            pooled.mean, pooled.log_weight, pooled.mean_variance, effective_sizes, log_independent_evidence
        )

    def sample_hidden_states(
        self, sample_log_weights: Floats, rng: np.random.Generator
    ) -> tuple[int, dict[int, int]] | None:
        """Select one scenario in proportion to its weight, by the Gumbel-max trick.

        Args:
            sample_log_weights: [sample] the log weights of the parameter samples, before the evidence.
            rng: The random generator.

        Returns:
            The scenario's parameter sample, and the state of each hidden plan-independent variable by its index in the
            network. None if all weights are 0.
        """
        selected = None
        max_key = -np.inf
        for first_sample in range(0, self._sample_count, self._samples_per_block):
            block = self._load_block(first_sample)
            prior_log_weights = sample_log_weights[first_sample : first_sample + self._samples_per_block, None]
            word_log_weights = block.log_weight[: len(prior_log_weights) * self._words_per_sample]
            log_weights = word_log_weights.repeat(WORD_BITS).reshape(len(prior_log_weights), -1)  # [sample, scenario]
            keys = log_weights + prior_log_weights + rng.gumbel(size=log_weights.shape)
            if keys.max() > max_key:
                max_key = keys.max()
                scenario = int(keys.argmax())
                selected = first_sample + scenario // keys.shape[1], self._decode_hidden_states(block, scenario)
        return selected

    def _decode_hidden_states(self, block: ScenarioBlock, scenario: int) -> dict[int, int]:
        """Return the state of each hidden plan-independent variable in one scenario, by its index in the network."""
        graph = self._graph
        plane_start = self._layout.plane_start
        row_bits = block.circuit.half_words[:, scenario // HALF_WORD_BITS] >> scenario % HALF_WORD_BITS & 1
        states = {}
        for variable in np.flatnonzero(graph.is_plan_independent & (graph.observed_state == UNKNOWN)).tolist():
            plane_bits = row_bits[plane_start[variable] : plane_start[variable + 1]]
            states[graph.network_variable.item(variable)] = int(plane_bits @ np.arange(1, graph.state_count[variable]))
        return states
