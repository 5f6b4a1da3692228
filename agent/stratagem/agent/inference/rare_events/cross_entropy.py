"""Rare-event simulation by forward importance sampling, with a proposal fitted by the cross-entropy method.

The proposal multiplies each unlikely entry of the graph by a factor, and normalizes the leaf. Entries of similar
magnitude form a *class* that shares a factor, so that a few samples can fit them all. Class 0 holds the likely entries,
and its factor stays 1. Every scenario stays possible, and every class occurs with some minimum frequency.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.graph import Graph, find_leaf, get_entry_probability
from stratagem.agent.inference.query import Query
from stratagem.agent.inference.sampling.random_bits import GOLDEN_GAMMA, mix_bits
from stratagem.agent.inference.sampling.simd import WORD_BITS
from stratagem.agent.inference.statistics import compute_ess_ratio, compute_relative_weights
from stratagem.agent.runtime import cost_model
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, States
from stratagem.agent.runtime.jit import allocating_kernel

# Classes.
_MAX_UNLIKELY_PROBABILITY = 0.4
_CLASS_WIDTH_NATS = 1.0
_MAX_CLASS_COUNT = 48

# Fitting.
# There is one initial batch of half size for each floor. It scales each class's greatest probability up to the floor.
_INITIAL_FLOORS = (0.0, 3e-4, 2e-3, 8e-3, 0.025, 0.07, 0.2)
_ITERATION_COUNT = 4
_STEP_SIZE = 0.8  # The weight of a new factor against the previous one, in log space.
_MIN_CLASS_FREQUENCY = 0.03  # Expected occurrences of each class in one scenario.
_MAX_EXPOSURE_DIVISOR = 10  # A class's exposure counts as at least its greatest probability divided by this.
_MAX_FACTOR = 1e200
_FITTING_FRACTION = 0.5  # Of the scenarios.

# Estimation.
_MIN_SCENARIO_COUNT = 4096
_MAX_SCENARIO_COUNT = 2**15
_MAX_STORED_VALUES = 2**23
_MIN_EFFECTIVE_SAMPLE_SIZE = 25.0
_MAX_LOG_WEIGHT = 300  # Keeps the square of a weight finite.
_STDERR_INFLATION = 2.0  # Importance weights are right-skewed, so a low estimate comes with too small an error.

# A running product of likelihood ratios moves into the log weight when it leaves this range.
_MIN_RUNNING_RATIO = 1e-100
_MAX_RUNNING_RATIO = 1e100
_MANTISSA_BITS = 53
_UNIFORM_STEP = 2.0**-_MANTISSA_BITS
_TINY = np.finfo(float).tiny


class WeightedScenarios(NamedTuple):
    """Scenarios from the proposal, with the sufficient statistics of the cross-entropy update.

    Attributes:
        states: [scenario, recorded variable]
        log_weights: [scenario] the log of the likelihood ratio times the probability of the evidence.
        counts: [scenario, class] how often an entry of the class was sampled.
        exposures: [scenario, class] the expectation of that count, divided by the class's factor.
    """

    states: States
    log_weights: Floats
    counts: Floats
    exposures: Floats


class _Batch(NamedTuple):
    scenarios: WeightedScenarios
    values: Floats  # [scenario, output]


@allocating_kernel
def sample_scenarios(
    graph: Graph,
    plan: States,
    parameter_values: Floats,
    entry_classes: Ints,
    factors: Floats,
    recorded_variables: Ints,
    seed: int,
) -> WeightedScenarios:
    """Sample one scenario from the proposal for each parameter sample, with likelihood weighting for the evidence.

    Args:
        graph: A graph without evidence actions.
        plan: A flat plan.
        parameter_values: [row, scenario]
        entry_classes: [entry] its class.
        factors: [class] the multiplier of the class's probabilities.
        recorded_variables: The variables whose states are returned.
        seed: The initial counter of the random generator.
    """
    scenario_count = parameter_values.shape[1]
    scenarios = WeightedScenarios(
        states=np.zeros((scenario_count, len(recorded_variables)), np.int16),
        log_weights=np.zeros(scenario_count),
        counts=np.zeros((scenario_count, len(factors))),
        exposures=np.zeros((scenario_count, len(factors))),
    )
    states = np.zeros(len(graph.state_count), np.int64)
    for variable in range(graph.input_count):
        states[variable] = plan[graph.plan_offset[variable]]
    counter = np.uint64(seed)
    for scenario in range(scenario_count):
        ratio = 1.0
        for variable in range(graph.input_count, len(graph.state_count)):
            first_entry = graph.node_offset[find_leaf(graph, variable, states)]
            end_entry = first_entry + graph.state_count[variable]
            if graph.observed_state[variable] != UNKNOWN:
                states[variable] = graph.observed_state[variable]
                likelihood = get_entry_probability(graph, parameter_values, first_entry + states[variable], scenario)
                scenarios.log_weights[scenario] += np.log(likelihood)
                continue
            total = 0.0
            for entry in range(first_entry, end_entry):
                total += get_entry_probability(graph, parameter_values, entry, scenario) * factors[entry_classes[entry]]
            counter += GOLDEN_GAMMA
            remainder = total * float(mix_bits(counter) >> np.uint64(WORD_BITS - _MANTISSA_BITS)) * _UNIFORM_STEP
            for entry in range(first_entry, end_entry):
                probability = get_entry_probability(graph, parameter_values, entry, scenario)
                scenarios.exposures[scenario, entry_classes[entry]] += probability / total
                if remainder >= 0 and probability > 0:
                    states[variable] = entry - first_entry
                remainder -= probability * factors[entry_classes[entry]]
            sampled_class = entry_classes[first_entry + states[variable]]
            scenarios.counts[scenario, sampled_class] += 1
            ratio *= total / factors[sampled_class]
            if not _MIN_RUNNING_RATIO < ratio < _MAX_RUNNING_RATIO:
                scenarios.log_weights[scenario] += np.log(ratio)
                ratio = 1.0
        scenarios.log_weights[scenario] += np.log(ratio)
        for index in range(len(recorded_variables)):
            scenarios.states[scenario, index] = states[recorded_variables[index]]
    return scenarios


def estimate_min_seconds(graph: Graph) -> float:
    """Return the least time in which `estimate_rare_outputs` gives an estimate."""
    edge_count = graph.parent_start.item(-1)
    return cost_model.estimate_cross_entropy_seconds(_MIN_SCENARIO_COUNT, len(graph.state_count), edge_count)


def estimate_rare_outputs(
    engine: InferenceEngine, query: Query, plan: States, seconds: float, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Estimate outputs that are 0 in most scenarios.

    Args:
        engine: The engine for the graph.
        query: Each output needs at least one term, and a sum must have no constant.
        plan: A flat plan.
        seconds: The limit on the estimated time.
        rng: The random generator.

    Returns:
        The means [output] and their standard errors. An error is infinite if the effective sample size is too small,
        `seconds` is too short, or the graph has an evidence action.
    """
    graph = engine.graph
    output_count = len(query.constant)
    values_per_scenario = max(len(query.variable), len(engine.pruned.propagation.parameter_columns))
    scenario_count = min(
        _MIN_SCENARIO_COUNT * seconds / estimate_min_seconds(graph),
        _MAX_SCENARIO_COUNT,
        _MAX_STORED_VALUES / values_per_scenario,
    )
    if scenario_count < _MIN_SCENARIO_COUNT or (graph.evidence_action != UNKNOWN).any():
        return np.zeros(output_count), np.full(output_count, np.inf)
    sampler = _ProposalSampler(engine, query, plan, rng)
    batch_size = int(scenario_count * _FITTING_FRACTION / (len(_INITIAL_FLOORS) / 2 + _ITERATION_COUNT))
    factors = sampler.fit_factors(batch_size)
    batch = sampler.sample_batch(factors, int(scenario_count * (1 - _FITTING_FRACTION)))

    # The evidence is likely under the original probabilities, so a batch without factors estimates its probability.
    evidence_log_weights = sampler.sample_batch(np.ones(len(factors)), batch_size).scenarios.log_weights
    evidence_ess = compute_ess_ratio(evidence_log_weights) * batch_size
    if evidence_ess < _MIN_EFFECTIVE_SAMPLE_SIZE:
        return np.zeros(output_count), np.full(output_count, np.inf)
    log_evidence = np.logaddexp.reduce(evidence_log_weights) - np.log(batch_size)
    weights = np.exp((batch.scenarios.log_weights - log_evidence).clip(max=_MAX_LOG_WEIGHT))
    terms = batch.values * weights[:, None]

    means = terms.mean(axis=0)
    relative_evidence_variance = max(1 / evidence_ess - 1 / batch_size, 0)
    variances = terms.var(axis=0) / len(terms) + means**2 * relative_evidence_variance
    magnitudes = abs(terms) / np.maximum(abs(terms).max(axis=0), _TINY)
    effective_sizes = magnitudes.sum(axis=0) ** 2 / np.maximum((magnitudes**2).sum(axis=0), 1)
    return means, np.where(effective_sizes < _MIN_EFFECTIVE_SAMPLE_SIZE, np.inf, _STDERR_INFLATION * np.sqrt(variances))


class _ProposalSampler:
    """Assigns the entries of a graph to classes, and samples and fits the proposal for one query and one plan."""

    def __init__(self, engine: InferenceEngine, query: Query, plan: States, rng: np.random.Generator) -> None:
        self._engine = engine
        self._query = query
        self._plan = plan
        self._rng = rng
        probabilities = engine.graph.probability
        is_unlikely = (probabilities > 0) & (probabilities < _MAX_UNLIKELY_PROBABILITY)
        surprisals = -np.log(np.where(is_unlikely, probabilities, 1))
        bins = np.ceil(surprisals / _CLASS_WIDTH_NATS).clip(max=_MAX_CLASS_COUNT - 1)
        distinct_bins, classes = np.unique(np.append(0, bins), return_inverse=True)  # Class 0 exists even if empty.
        self._entry_classes = classes[1:]
        self._max_probabilities = np.zeros(len(distinct_bins))  # [class]
        np.maximum.at(self._max_probabilities, self._entry_classes, probabilities)
        self._max_probabilities[0] = 1

    def sample_batch(self, factors: Floats, scenario_count: int) -> _Batch:
        """Sample scenarios under `factors` [class], and evaluate the query in each."""
        query = self._query
        samples = self._engine.sample_parameters(scenario_count, 1, self._rng)
        seed = int(self._rng.integers(2**63))
        scenarios = sample_scenarios(
            self._engine.graph, self._plan, samples.probabilities, self._entry_classes, factors, query.variable, seed
        )
        scenarios.log_weights[:] += samples.log_weights
        term_values = (scenarios.states == query.state) * query.weight
        values = np.add.reduceat(term_values, query.term_start[:-1], axis=1)
        values[:, : query.conjunction_count] = values[:, : query.conjunction_count] == 0
        return _Batch(scenarios, values)

    def fit_factors(self, batch_size: int) -> Floats:
        """Return the factors [class] under which scenarios resemble those that contribute to the outputs."""
        initial_factors = [np.maximum(floor / self._max_probabilities, 1) for floor in _INITIAL_FLOORS]
        batches = [self.sample_batch(factors, batch_size // 2) for factors in initial_factors]
        factors = self._solve_factors(batches, initial_factors[-1])
        for _ in range(_ITERATION_COUNT):
            target = self._solve_factors([self.sample_batch(factors, batch_size)], factors)
            factors = factors ** (1 - _STEP_SIZE) * target**_STEP_SIZE
        return factors

    def _solve_factors(self, batches: list[_Batch], default: Floats) -> Floats:
        """Match each class's expected count to its weighted count; return `default` if all outputs were always 0."""
        log_weights = np.concatenate([batch.scenarios.log_weights for batch in batches])
        magnitudes = np.concatenate([abs(batch.values) for batch in batches])
        is_hit = magnitudes.any(axis=1) & (log_weights > -np.inf)
        if not is_hit.any():
            return default
        terms = magnitudes[is_hit] * compute_relative_weights(log_weights[is_hit])[:, None]
        weights = (terms / np.maximum(terms.sum(axis=0), _TINY)).sum(axis=1)  # Each output has the same total weight.
        weights /= weights.sum()
        counts = weights @ np.concatenate([batch.scenarios.counts for batch in batches])[is_hit]
        exposures = weights @ np.concatenate([batch.scenarios.exposures for batch in batches])[is_hit]
        min_exposures = self._max_probabilities / _MAX_EXPOSURE_DIVISOR
        factors: Floats = np.maximum(counts, _MIN_CLASS_FREQUENCY) / np.maximum(exposures, min_exposures)
        factors[0] = 1
        return factors.clip(1, _MAX_FACTOR)
