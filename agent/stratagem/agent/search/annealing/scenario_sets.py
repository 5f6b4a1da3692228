"""The circuits that a chain anneals on: tiers of Monte Carlo scenarios, or the mean-field relaxation.

Scenarios are counted in *words* of 64, and each word has one parameter sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.parameters.sampling import build_mean_sample
from stratagem.agent.inference.sampling.circuit_state import RELAXED_WIDTH, CircuitState, create_circuit_state
from stratagem.agent.inference.sampling.scenario_blocks import sample_scenario_block
from stratagem.agent.inference.sampling.simd import HALF_WORD_BITS, VECTOR_WORDS, WORD_BYTES
from stratagem.agent.inference.statistics import compute_relative_weights
from stratagem.agent.runtime.arrays import Floats, Words
from stratagem.agent.search.annealing.kernel import MAX_TIER_COUNT

_MEAN_FIELD_TOLERANCE = 1e-5  # A smaller relative change in a probability is not propagated.
_MAX_WORD_COUNT = 4096
_MAX_BYTES = 2**30  # For all chains together.
_TIER_GROWTH = 4  # The target ratio between the cumulative sizes of successive tiers.
_MIN_WORD_SECONDS = 1e-9
_CEILING_TOLERANCE = 1e-9  # Keeps rounding error from adding a vector to a tier.


class WeightedCircuit(NamedTuple):
    """The circuit of one tier, with the logarithm of each half word's importance weight."""

    circuit: CircuitState
    log_weights: Floats


type ScenarioSet = Sequence[WeightedCircuit]
"""The tiers of a chain, the smallest first."""


class ScenarioSetFactory:
    """Creates scenario sets for the chains of one search. Several threads may use it.

    Args:
        engine: The inference engine of the search.
        chain_count: The number of chains that share the memory limit.
        rng: The source of the samples that estimate the posterior means, if there is evidence.
    """

    def __init__(self, engine: InferenceEngine, chain_count: int, rng: np.random.Generator) -> None:
        self._engine = engine
        self._max_word_count = min(_MAX_WORD_COUNT, _MAX_BYTES // chain_count // (WORD_BYTES * engine.layout.row_count))
        self._parameter_means, self._plane_probabilities = self._estimate_posterior_means(rng)

    def count_affordable_words(self, seconds: float) -> int:
        """Return how many words can be sampled in `seconds`, rounded down to whole vectors."""
        word_seconds = max(self._engine.estimate_setup_seconds(Fidelity("sampled", 1)), _MIN_WORD_SECONDS)
        word_count = int(min(seconds / word_seconds, self._max_word_count))
        return word_count - word_count % VECTOR_WORDS

    def create_mean_field_set(self, has_action_smoothing: bool = False) -> ScenarioSet:
        """Return the mean-field relaxation at the parameters' means, which has a probability in place of each row.

        Args:
            has_action_smoothing: Whether an action that is not planned still occurs with a small probability. That
                gives each action of a prerequisite chain a gain before the chain is complete.
        """
        engine = self._engine
        circuit = create_circuit_state(
            engine.graph, engine.layout, self._parameter_means, np.zeros(RELAXED_WIDTH, np.uint64)
        )
        circuit.probabilities[self._plane_rows] = self._plane_probabilities
        circuit = circuit._replace(relative_tolerance=_MEAN_FIELD_TOLERANCE, has_action_smoothing=has_action_smoothing)
        return [WeightedCircuit(circuit, log_weights=np.zeros(1))]

    def allocate_buffer(self, word_count: int) -> Words:
        """Return memory for a set of up to `word_count` words.

        A chain reuses its buffer, because the page faults of a new one cost ten times as much as the sampling.
        """
        padded_size = self._engine.layout.row_count * (word_count + VECTOR_WORDS)
        return np.empty(padded_size + MAX_TIER_COUNT * VECTOR_WORDS, np.uint64)

    def sample_scenario_set(
        self, word_count: int, first_tier_word_count: int, buffer: Words, rng: np.random.Generator
    ) -> ScenarioSet:
        """Sample scenarios from the belief, in tiers whose cumulative sizes grow geometrically.

        Args:
            word_count: The size of all tiers together, which is rounded up to whole vectors.
            first_tier_word_count: The target size of the first tier.
            buffer: The result of `allocate_buffer`, which is overwritten.
            rng: The source of the samples.
        """
        engine = self._engine
        growth_steps = np.log(word_count / first_tier_word_count) / np.log(_TIER_GROWTH)
        tier_count = int(np.clip(growth_steps + 1.5, 1, MAX_TIER_COUNT))  # The nearest integer, plus the first tier.
        cumulative_sizes = np.geomspace(word_count, min(first_tier_word_count, word_count), tier_count)
        tier_ends = np.unique(np.ceil(cumulative_sizes / VECTOR_WORDS - _CEILING_TOLERANCE).astype(int)) * VECTOR_WORDS
        samples = engine.sample_parameters(int(tier_ends[-1]), 1, rng)
        tier_values = np.split(samples.probabilities, tier_ends[:-1], axis=1)
        tier_log_weights = np.split(samples.log_weights, tier_ends[:-1])
        tiers = []
        for values, log_weights in zip(tier_values, tier_log_weights, strict=True):
            block = sample_scenario_block(engine.graph, engine.layout, engine.evidence_schedule, values, rng, buffer)
            buffer = buffer[block.circuit.bits.size + VECTOR_WORDS :]
            tiers.append(WeightedCircuit(block.circuit, (log_weights + block.log_weight).repeat(2)))
        return tiers

    @property
    def _plane_rows(self) -> slice:
        """The rows of the circuit that hold the variables' bit planes."""
        layout = self._engine.layout
        return slice(layout.first_plane_row, layout.first_plane_row + layout.plane_count)

    def _estimate_posterior_means(self, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Return the parameters' means [column, 1], and the probability [plane] of the planes that evidence fixes."""
        engine = self._engine
        if not engine.evidence_schedule:
            return build_mean_sample(engine.pruned.distributions).probabilities, np.zeros(engine.layout.plane_count)
        (tier,) = self.sample_scenario_set(VECTOR_WORDS, VECTOR_WORDS, self.allocate_buffer(VECTOR_WORDS), rng)
        weights = compute_relative_weights(tier.log_weights)
        weights /= weights.sum()
        plane_probabilities = np.bitwise_count(tier.circuit.half_words[self._plane_rows]) @ weights / HALF_WORD_BITS
        parameter_means = tier.circuit.parameter_values @ weights[::2, None] * 2  # A word's halves have equal weights.
        return parameter_means, plane_probabilities
