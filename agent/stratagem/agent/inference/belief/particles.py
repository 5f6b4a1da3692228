"""Samples particles from a belief: parameters by sampling importance resampling, then states by backward sampling.

A *particle* is a joint sample of the parameters and the hidden states. `sample_particles` gives a bit-sliced batch for
rollouts. `sample_particle` gives the single ground truth of a simulation, which also needs a value for each step of a
redrawn parameter.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.parameter_posteriors import get_conjugate_posteriors
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.exact.elimination_schedule import EliminationSchedule
from stratagem.agent.inference.exact.variable_elimination import estimate_exact_seconds
from stratagem.agent.inference.parameters.proposal import Proposal
from stratagem.agent.inference.parameters.sampling import ParameterSamples, sample_parameters
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.inference.sampling.backward_sampling import compute_log_evidence
from stratagem.agent.inference.sampling.monte_carlo import MonteCarloEvaluator
from stratagem.agent.inference.sampling.scenario_blocks import sample_unweighted_scenarios
from stratagem.agent.inference.statistics import resample_systematically
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, Words

_CANDIDATE_COUNT = 128  # The importance samples of the parameters from which particles are resampled.
_LARGE_CANDIDATE_COUNT = 512
_MAX_CHEAP_WEIGHTING_SECONDS = 5e-4  # If weighting `_CANDIDATE_COUNT` samples takes less, the large count is used.


class Particle(NamedTuple):
    """One sample of a belief.

    Attributes:
        parameter_values: [column] the value of each parameter column of the network.
        hidden_states: By network variable, the state of each hidden ancestor of the evidence.
    """

    parameter_values: Floats
    hidden_states: dict[int, int]


class Particles(NamedTuple):
    """Equally weighted samples of a belief, in words of 64 that share their parameter values.

    Attributes:
        parameter_values: [column, word] the value of each parameter column. Redrawn parameters are at their means.
        known_states: [variable up to the current step] the state where it is certain, else `UNKNOWN`.
        bit_planes: By network variable, for the hidden ones that the belief's graph has: [state - 1, word] a bit for
            each particle that has the state. State 0 has no plane.
    """

    parameter_values: Floats
    known_states: Ints
    bit_planes: dict[int, Words]


def sample_particle(engine: InferenceEngine, rng: np.random.Generator) -> Particle:
    """Sample one particle from the belief whose `history_engine` is `engine`."""
    pruned = engine.pruned
    distributions = {offset: pruned.get_distribution(offset) for offset in pruned.model.parameters}
    parameter_values = sample_parameters(distributions, 1, 1, None, rng).probabilities[:, 0]
    if not pruned.has_plan_independent_evidence:
        return Particle(parameter_values, {})
    candidates = _sample_candidates(engine, _CANDIDATE_COUNT, rng)
    evaluator = MonteCarloEvaluator(
        pruned.graph, engine.layout, engine.evidence_schedule, candidates.probabilities, 1, rng
    )
    index, hidden_states = evaluator.sample_hidden_states(candidates.log_weights, rng) or (0, {})
    parameter_values[pruned.propagation.parameter_columns] = candidates.probabilities[:, index]
    return Particle(parameter_values, hidden_states)


def sample_particles(engine: InferenceEngine, word_count: int, rng: np.random.Generator) -> Particles:
    """Sample `word_count` words of particles from the belief whose `history_engine` is `engine`."""
    pruned = engine.pruned
    propagation = pruned.propagation
    column_values = _sample_conjugate_posteriors(engine, word_count, rng)
    group_values = _sample_parameter_groups(pruned, column_values, rng)
    if not len(pruned.graph.state_count):
        return Particles(column_values, propagation.known_state, {})

    if engine.evidence_schedule and pruned.has_nonconjugate_evidence:
        row_values = _resample_given_evidence(engine, engine.evidence_schedule, word_count, rng)
        for offset, first_row in pruned.first_rows.items():
            label_count = pruned.model.parameters[offset].label_count
            column_values[offset : offset + label_count] = row_values[first_row : first_row + label_count]
    else:
        row_values = column_values[propagation.parameter_columns]
        for offset in pruned.joint_distributions:
            row_values[propagation.parameter_columns == offset] = group_values[offset]
    sample_indices, planes = sample_unweighted_scenarios(
        pruned.graph, engine.layout, engine.evidence_schedule, row_values, rng
    )
    return Particles(column_values[:, sample_indices], propagation.known_state, _reindex_planes(pruned, planes))


def _sample_conjugate_posteriors(engine: InferenceEngine, sample_count: int, rng: np.random.Generator) -> Floats:
    """Return equally weighted parameter values [column, sample] that ignore the nonconjugate evidence."""
    model = engine.pruned.model
    posteriors = get_conjugate_posteriors(engine.pruned)
    proposal = Proposal.from_copula(engine.proposal.copula if engine.proposal else None)
    samples = sample_parameters(posteriors, sample_count, 1, proposal, rng)
    indices = resample_systematically(samples.log_weights, sample_count, rng)
    column_values = np.empty((len(model.network.parameter_offsets), sample_count))
    column_values[np.isin(model.network.parameter_offsets, list(posteriors))] = samples.probabilities[:, indices]
    for offset in set(model.parameter_offsets).difference(posteriors):  # A redrawn one has columns for every step.
        means = np.tile(model.parameters[offset].prior.moments.means, model.horizon + 1)
        column_values[offset : offset + len(means)] = means[:, None]
    return column_values


def _sample_parameter_groups(pruned: PrunedGraph, column_values: Floats, rng: np.random.Generator) -> dict[int, Floats]:
    """Overwrite the columns of each group of dependent parameters in `column_values` with joint samples.

    Returns:
        The samples [row of the group, sample], with the message's table entries, by the group's first offset.
    """
    sample_count = column_values.shape[1]
    group_values = {}
    for group in pruned.parameter_groups:
        first_offset = group.offsets[0]
        joint = pruned.joint_distributions.get(first_offset) or group.build_joint_distribution()
        values = joint.support_points[resample_systematically(joint.log_weights, sample_count, rng)].T
        columns = group.list_columns()
        column_values[columns] = values[: len(columns)]
        group_values[first_offset] = values
    return group_values


def _resample_given_evidence(
    engine: InferenceEngine, schedule: EliminationSchedule, sample_count: int, rng: np.random.Generator
) -> Floats:
    """Return equally weighted posterior samples [row, sample] of the graph's parameters."""
    is_cheap = estimate_exact_seconds(schedule, _CANDIDATE_COUNT) < _MAX_CHEAP_WEIGHTING_SECONDS
    candidates = _sample_candidates(engine, _LARGE_CANDIDATE_COUNT if is_cheap else _CANDIDATE_COUNT, rng)
    log_weights = candidates.log_weights + compute_log_evidence(engine.graph, schedule, candidates.probabilities)
    return candidates.probabilities[:, resample_systematically(log_weights, sample_count, rng)]


def _sample_candidates(engine: InferenceEngine, sample_count: int, rng: np.random.Generator) -> ParameterSamples:
    return sample_parameters(engine.pruned.distributions, sample_count, 1, engine.proposal, rng)


def _reindex_planes(pruned: PrunedGraph, planes: dict[int, Words]) -> dict[int, Words]:
    """Key `planes` by true network variable. The graph has substitute indices for those of a forward message."""
    graph = pruned.graph
    graph_indices = pruned.propagation.graph_index
    variables = np.flatnonzero(graph_indices != UNKNOWN)
    variables = variables[graph.observed_state[graph_indices[variables]] == UNKNOWN]
    old_keys = graph.network_variable[graph_indices[variables]]
    return {variable: planes[key] for variable, key in zip(variables.tolist(), old_keys.tolist(), strict=True)}
