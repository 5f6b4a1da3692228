"""Samples the hidden ancestors of plan-independent evidence, by a backward pass through an elimination schedule.

The evidence is built into the proposal, so improbable evidence costs nothing extra. With an exact schedule this is
forward filtering, backward sampling, and the samples come from the posterior. With mini-buckets they are weighted
populations of `sequential_monte_carlo`; short trial runs then select the elimination order and the compensation.
"""

import hashlib
from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.exact.compensation import iterate_compensation
from stratagem.agent.inference.exact.elimination_schedule import EliminationSchedule
from stratagem.agent.inference.exact.schedule_selection import iterate_evidence_schedules
from stratagem.agent.inference.exact.variable_elimination import (
    NO_SLOTS,
    choose_lane_count,
    compute_evidence_tables,
    compute_log_root,
    get_log_root,
)
from stratagem.agent.inference.graph import LEAF, Graph, find_entry_variables
from stratagem.agent.inference.sampling.sequential_monte_carlo import MIN_CONSISTENT_LOG_WEIGHT, sample_populations
from stratagem.agent.inference.satisfiability import prove_impossible
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, Rows, Words, concatenate_ranges
from stratagem.agent.runtime.cancellation import raise_if_cancelled
from stratagem.agent.runtime.lru_cache import WeightedLruCache

_TRIAL_VARIABLE_WORDS = 1500  # Variables × words, for the trial run of one candidate.
_MIN_TRIAL_WORDS = 6
_MAX_TRIAL_WORDS = 16
_ITERATIONS_BETWEEN_TRIALS = (2, 4, 8)  # Of belief propagation.
_MIN_SCORE_GAIN = 0.3  # Nats.
_GOOD_LOG_WEIGHT_STD = 0.5  # Nats. No further elimination order is tried below this.
_CACHE_BYTES = 2**23
_CACHE_ENTRY_BYTES = 1000  # Besides the compensation.


class _Selection(NamedTuple):
    """The outcome of the trial runs, from which the schedule can be rebuilt."""

    candidate_index: int
    compensation: Floats


# One decision builds several graphs around the same evidence. The key is the arguments of `select_evidence_schedule`.
_selections: WeightedLruCache[tuple[int, int, bytes], _Selection] = WeightedLruCache(_CACHE_BYTES)


class WordWeights(NamedTuple):
    """The importance weights of sampled words. The scenarios within a word have equal weights.

    Attributes:
        log_weights: [word] the log of an unbiased estimate of P(evidence). It is below `MIN_CONSISTENT_LOG_WEIGHT` if
            the scenarios contradict the evidence, and -inf if the evidence is proved impossible under the word's
            parameter sample.
        ess_ratios: [word] the effective sample size divided by the number of scenarios.
    """

    log_weights: Floats
    ess_ratios: Floats


class _Trial(NamedTuple):
    """The quality of a schedule as a proposal."""

    schedule: EliminationSchedule
    score: float  # The mean log weight. Variance and missed modes both lower it from log P(evidence).
    log_weight_std: float
    is_consistent: bool  # Some scenario satisfied the evidence.


def compute_log_evidence(graph: Graph, schedule: EliminationSchedule, parameter_values: Floats) -> Floats:
    """Return the log probability [sample] of the plan-independent evidence under `parameter_values` [row, sample].

    With mini-buckets the result is an approximation, which is -inf only if the true value is.
    """
    log_evidence: Floats = compute_log_root(graph, schedule, parameter_values)[0]
    return log_evidence


def select_evidence_schedule(
    graph: Graph,
    nodes_per_step: int,
    max_multiplications: int,
    parameter_means: Floats,
    excluded_slots: Ints = NO_SLOTS,
) -> EliminationSchedule:
    """Return an exact schedule for the plan-independent evidence, or else the best mini-bucket schedule in trial runs.

    If the evidence is proved impossible, the schedule's root is 0 for all parameter samples.

    Args:
        graph: The graph.
        nodes_per_step: The number of network nodes in one step, or 0 to ignore the steps in ordering.
        max_multiplications: The work that one pass should take.
        parameter_means: [row, 1] the parameter values for the trial runs.
        excluded_slots: The states that are ruled out in addition to the evidence.
    """
    remaining = iterate_evidence_schedules(graph, nodes_per_step, max_multiplications)
    first = next(remaining)
    if first.is_exact:
        return first
    candidates = chain([first], remaining)
    key = nodes_per_step, max_multiplications, _hash_evidence_subgraph(graph, parameter_means, excluded_slots)
    selection = _selections.get(key)
    if selection is not None:
        return next(islice(candidates, selection.candidate_index, None))._replace(compensation=selection.compensation)
    schedule, index = _select_by_trials(graph, candidates, parameter_means, excluded_slots)
    byte_count = schedule.compensation.nbytes + _CACHE_ENTRY_BYTES
    _selections.put(key, _Selection(index, schedule.compensation), {key: byte_count})
    return schedule


def _hash_evidence_subgraph(graph: Graph, parameter_means: Floats, excluded_slots: Ints) -> bytes:
    """Return a digest of the plan-independent variables and their diagrams, whatever the rest of the graph is."""
    variables = np.flatnonzero(graph.is_plan_independent)
    node_counts = np.diff(graph.diagram_start)[variables]
    nodes = concatenate_ranges(graph.diagram_start[variables], node_counts)
    decision_nodes = nodes[graph.tested_variable[nodes] != LEAF]
    branch_counts = graph.state_count[graph.tested_variable[decision_nodes]]
    branches = concatenate_ranges(graph.node_offset[decision_nodes], branch_counts)
    is_evidence_entry = graph.is_plan_independent[find_entry_variables(graph)]
    is_excluded = np.zeros(graph.slot_start[-1], np.bool_)
    is_excluded[excluded_slots] = True
    arrays = (
        graph.network_variable[variables],
        graph.state_count[variables],
        graph.observed_state[variables],
        node_counts,
        np.where(graph.tested_variable == LEAF, LEAF, graph.network_variable[graph.tested_variable])[nodes],
        graph.branch_target[branches] - decision_nodes.repeat(branch_counts),
        graph.probability[is_evidence_entry],
        np.append(parameter_means[:, 0], UNKNOWN)[graph.parameter_row[is_evidence_entry]],
        is_excluded[graph.is_plan_independent.repeat(graph.state_count)],
    )
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()


def _select_by_trials(
    graph: Graph, candidates: Iterable[EliminationSchedule], parameter_means: Floats, excluded_slots: Ints
) -> tuple[EliminationSchedule, int]:
    """Return the candidate with the best trial run, with its compensation set, and its index."""
    best: _Trial | None = None
    best_index = 0
    is_consistent = False
    for index, schedule in enumerate(candidates):
        if schedule.is_exact:
            return schedule, index
        trials = _run_trials(graph, schedule, parameter_means, excluded_slots)
        if trials[0].score == -np.inf:
            return schedule, index
        is_consistent |= any(trial.is_consistent for trial in trials)
        # Belief propagation can concentrate on one mode, so more iterations must be clearly better.
        max_score = max(trial.score for trial in trials)
        chosen = next(trial for trial in trials if trial.score >= max_score - _MIN_SCORE_GAIN)
        # The first order has the lighter tails, so another must be better beyond the noise.
        if best is None or chosen.score > best.score + _MIN_SCORE_GAIN + chosen.log_weight_std:
            best = chosen
            best_index = index
        if best.is_consistent and best.log_weight_std <= _GOOD_LOG_WEIGHT_STD:
            break
    assert best is not None
    if not is_consistent and prove_impossible(graph):
        return best.schedule._replace(compensation=np.zeros_like(best.schedule.compensation)), best_index
    return best.schedule, best_index


def _run_trials(
    graph: Graph, schedule: EliminationSchedule, parameter_means: Floats, excluded_slots: Ints
) -> list[_Trial]:
    """Return a trial run without compensation, then runs after more and more iterations for as long as they improve."""
    trials = [_run_trial(graph, schedule, parameter_means, excluded_slots)]
    if trials[0].score == -np.inf:
        return trials
    iterates = iterate_compensation(graph, schedule, parameter_means, excluded_slots)
    for iteration_count in _ITERATIONS_BETWEEN_TRIALS:
        raise_if_cancelled()
        compensated = next(islice(iterates, iteration_count - 1, None))
        trials.append(_run_trial(graph, compensated, parameter_means, excluded_slots))
        if len(trials) > 2 and trials[-1].score <= trials[-2].score + _MIN_SCORE_GAIN:
            break
    return trials


def _run_trial(graph: Graph, schedule: EliminationSchedule, parameter_means: Floats, excluded_slots: Ints) -> _Trial:
    """Sample a few words with a fixed seed, and summarize their weights."""
    word_count = int(np.clip(_TRIAL_VARIABLE_WORDS // len(schedule.order), _MIN_TRIAL_WORDS, _MAX_TRIAL_WORDS))
    parameter_values = parameter_means.repeat(word_count, axis=1)
    log_weights = _sample_raw_log_weights(graph, schedule, parameter_values, np.random.default_rng(0), excluded_slots)
    if log_weights.max() == -np.inf:
        return _Trial(schedule, score=-np.inf, log_weight_std=0.0, is_consistent=False)
    is_consistent = bool(log_weights.max() > MIN_CONSISTENT_LOG_WEIGHT)
    return _Trial(schedule, float(log_weights.mean()), float(log_weights.std()), is_consistent)


def sample_log_weights(
    graph: Graph,
    schedule: EliminationSchedule,
    parameter_values: Floats,
    rng: np.random.Generator,
    excluded_slots: Ints = NO_SLOTS,
) -> Floats:
    """Return the log of an unbiased estimate [sample] of P(evidence and no excluded slot).

    Each estimate is the importance weight of one word of scenarios, under a column of `parameter_values` [row, sample].
    """
    log_weights = _sample_raw_log_weights(graph, schedule, parameter_values, rng, excluded_slots)
    return np.where(log_weights > MIN_CONSISTENT_LOG_WEIGHT, log_weights, -np.inf)


def _sample_raw_log_weights(
    graph: Graph,
    schedule: EliminationSchedule,
    parameter_values: Floats,
    rng: np.random.Generator,
    excluded_slots: Ints,
) -> Floats:
    """Return `WordWeights.log_weights` for one word for each parameter sample, and discard the scenarios."""
    plane_start = (graph.slot_start - np.arange(len(graph.slot_start))).astype(np.uint32)
    bits = np.empty((plane_start[-1], parameter_values.shape[1]), np.uint64)
    return sample_posterior(graph, schedule, parameter_values, bits, plane_start, rng, excluded_slots).log_weights


def sample_posterior(
    graph: Graph,
    schedule: EliminationSchedule,
    parameter_values: Floats,
    bits: Words,
    plane_start: Rows,
    rng: np.random.Generator,
    excluded_slots: Ints = NO_SLOTS,
    population_words: int = 1,
) -> WordWeights:
    """Sample one word of scenarios of the hidden plan-independent variables for each parameter sample.

    Args:
        graph: The graph.
        schedule: The result of `select_evidence_schedule`.
        parameter_values: [row, word]
        bits: [row, word] receives the bit planes.
        plane_start: [variable] its first row in `bits`.
        rng: The random generator.
        excluded_slots: The states that are ruled out in addition to the evidence.
        population_words: How many consecutive words are resampled together. It must divide the number of words, and
            the words of a population must agree on the parameters of the plan-independent variables.

    Returns:
        The weights of the words.
    """
    population_values = parameter_values[:, ::population_words]
    population_count = population_values.shape[1]
    shares_tables = has_equal_evidence_parameters(graph, population_values)
    batch_size = population_count if shares_tables else choose_lane_count(schedule, population_count)
    log_weights = np.empty(population_count)
    ess_ratios = np.empty(population_count)
    for start in range(0, population_count, batch_size):
        end = min(start + batch_size, population_count)
        lane_values = population_values[:, :1] if shares_tables else population_values[:, start:end]
        workspace = compute_evidence_tables(graph, schedule, lane_values.copy(), excluded_slots)
        seed = int(rng.integers(2**32))
        log_corrections, ess_ratios[start:end] = sample_populations(
            graph, schedule, workspace, bits, plane_start, start * population_words, end - start, population_words, seed
        )
        log_weights[start:end] = get_log_root(schedule, workspace)[0] + log_corrections
    return WordWeights(log_weights.repeat(population_words), ess_ratios.repeat(population_words))


def has_equal_evidence_parameters(graph: Graph, parameter_values: Floats) -> bool:
    """Return whether all of `parameter_values` [row, sample] agree on the tables of the plan-independent variables."""
    # The appended element is for the row UNKNOWN of a constant entry.
    is_varying = np.append((parameter_values != parameter_values[:, :1]).any(axis=1), False)
    if not is_varying.any():
        return True
    evidence_rows = graph.parameter_row[graph.is_plan_independent[find_entry_variables(graph)]]
    return not is_varying[evidence_rows].any()
