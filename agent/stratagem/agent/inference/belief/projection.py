"""Assumed-density filtering: projects a belief onto a simpler family, where the exact forward message is too large.

The parameters become independent of the states, and keep their moments (`projected_moments`). The hidden nodes keep
their forward message at the parameter means or, if that is too large as well, their joint distribution within clusters
(`clustering`; Boyen and Koller, 1998). `projection_error` estimates the error from the discarded dependencies.
"""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.checkpoint import Checkpoint
from stratagem.agent.inference.belief.clustering import MAX_CLUSTER_STATE_COUNT, factorize_into_clusters
from stratagem.agent.inference.belief.completed_rewards import (
    compute_completed_rewards,
    has_completed_rewards,
    list_window_reward_variables,
)
from stratagem.agent.inference.belief.conditioning import list_state_variables
from stratagem.agent.inference.belief.forward_message import IntractableError
from stratagem.agent.inference.belief.message_checkpoint import compute_message_checkpoint
from stratagem.agent.inference.belief.particles import Particles
from stratagem.agent.inference.belief.projected_moments import ProjectedMoments, estimate_projected_moments
from stratagem.agent.inference.belief.projection_error import (
    MAX_ERROR,
    estimate_cluster_error,
    estimate_correlations,
    has_variation,
)
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.pruning import prune_network
from stratagem.agent.model.objective import Objective
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, States, Words, to_int_array

_MAX_SECONDS = 1.0  # A longer time limit counts as this one.
_MOMENTS_TIME_FRACTION = 0.06
_CLUSTERS_TIME_FRACTION = 0.04
_ERROR_SAMPLE_WORD_COUNT = 32
_MAX_SHARED_WORD_COUNT = 1024
_MAX_MEASURED_GOAL_COUNT = 512


def project_belief(
    belief: Belief,
    seconds: float,
    rng: np.random.Generator,
    kept_nodes: Collection[int] | None = None,
    size_fraction: float = 1.0,
) -> Checkpoint:
    """Return the projection of `belief` at its last completed step, with an estimate of the error.

    Args:
        belief: A belief that was computed with `for_checkpoint`.
        seconds: The nominal time limit of a decision, of which the projection uses a fraction.
        rng: The source of parameter samples and scenarios.
        kept_nodes: If given, the result holds only these named or interface nodes at that step, and no goal.
        size_fraction: The fraction of the size limits that a forward message may use.
    """
    model = belief.model
    history = belief.history
    seconds = min(seconds, _MAX_SECONDS)
    known_states = history.extend_known_states(belief.history_engine.pruned.propagation.known_state)
    state_variables = list_state_variables(model, history.last_completed_step)
    objective_variables = model.objective.predicate_variables
    if kept_nodes is not None:
        state_variables = [model.get_variable(history.last_completed_step, node) for node in sorted(kept_nodes)]
        objective_variables = to_int_array(())
    hidden_variables = [variable for variable in state_variables if known_states[variable] == UNKNOWN]
    goal_variables = np.unique(objective_variables[objective_variables < len(known_states)])
    goal_variables = goal_variables[known_states[goal_variables] == UNKNOWN]

    moments = None
    if _prefers_message(belief, known_states, len(goal_variables)):
        moments = estimate_projected_moments(belief, hidden_variables, seconds * _MOMENTS_TIME_FRACTION, rng)
        with suppress(IntractableError):
            checkpoint = compute_message_checkpoint(model, history, moments.distributions, kept_nodes, size_fraction)
            if checkpoint:
                return replace(
                    checkpoint,
                    is_projection=True,
                    parameter_correlation=moments.correlation,
                    parameter_error=moments.parameter_error,
                )
    return _project_onto_clusters(belief, known_states, hidden_variables, goal_variables, moments, seconds, rng)


def _prefers_message(belief: Belief, known_states: States, hidden_goal_count: int) -> bool:
    """Return whether to try the forward message at the parameter means, before clusters."""
    model = belief.model
    previous = belief.history.checkpoint
    if not model.parameters or (previous and previous.has_clusters):
        return False
    # Clusters keep the marginals exact, so they are preferred if a single one can hold every dependency.
    first_variable = model.get_variable(belief.history.last_completed_step, 0)
    hidden_nodes = [node for node in model.interface_nodes if known_states[first_variable + node] == UNKNOWN]
    joint_state_count = math.prod(len(model.nodes[node].states) for node in hidden_nodes)
    has_dependent_goals = model.objective.is_conjunctive and hidden_goal_count > 1
    return joint_state_count > MAX_CLUSTER_STATE_COUNT or has_dependent_goals


def _project_onto_clusters(
    belief: Belief,
    known_states: States,
    hidden_variables: list[int],
    goal_variables: Ints,
    moments: ProjectedMoments | None,
    seconds: float,
    rng: np.random.Generator,
) -> Checkpoint:
    """Return a checkpoint with clusters of the `hidden_variables`, and with independent past `goal_variables`.

    `moments` is an earlier estimate for `belief`, if there is one. It is reused if it has all of those variables.
    """
    model = belief.model
    history = belief.history
    step = history.last_completed_step
    previous = history.checkpoint
    inherited_roots = to_int_array(())
    inherited_probabilities = np.zeros(0)
    if previous and previous.has_clusters:  # Its goals are independent of everything, so their marginals are final.
        inherited_roots = previous.root_variables
        inherited_probabilities = previous.root_probabilities
        goal_variables = goal_variables[goal_variables >= len(previous.known_states)]
    new_roots: list[int] = goal_variables.tolist()
    variables = sorted({*new_roots, *hidden_variables})
    if previous and not previous.has_clusters:  # The goals in its message are projected too, so the graph needs them.
        queries = variables + ([] if model.parameters else list_window_reward_variables(model, history))
        pruned = prune_network(model, history, history.executed_actions[: step + 1], queries, keep_all_evidence=True)
        belief = replace(belief, history_engine=InferenceEngine(pruned, belief.history_engine.proposal))

    particles = _sample_shared_particles(belief, seconds * _MOMENTS_TIME_FRACTION, rng)
    if moments is None or moments.marginals.keys() != set(variables):
        moments = estimate_projected_moments(belief, variables, seconds * _MOMENTS_TIME_FRACTION, rng, particles)
    first_variable = model.get_variable(step, 0)
    node_marginals = {variable - first_variable: moments.marginals[variable] for variable in hidden_variables}
    factorization = factorize_into_clusters(belief, node_marginals, seconds * _CLUSTERS_TIME_FRACTION, rng, particles)
    distributions = {
        model.parameters[offset].name: model.parameters[offset].apply_forgetting(posterior, history.window_step_count)
        for offset, posterior in moments.distributions.items()
    }
    term_count = 1 if model.objective.is_conjunctive else max(len(model.objective.predicates), 1)
    checkpoint = Checkpoint(
        step=step,
        nodes=model.nodes,
        known_states=known_states,
        distributions=distributions,
        root_variables=np.append(inherited_roots, goal_variables),
        root_probabilities=np.concatenate([inherited_probabilities, *(moments.marginals[root] for root in new_roots)]),
        parameter_error=moments.parameter_error,
        is_projection=True,
        has_clusters=True,
        cluster_diagrams=factorization.diagrams,
        parameter_correlation=moments.correlation,
        cluster_error=moments.stderr,
        goal_error=moments.stderr * len(new_roots) / term_count,  # No later step corrects their estimates.
        seconds_per_step=moments.seconds_per_step,
    )
    clusters = [[first_variable + node for node in cluster] for cluster in factorization.clusters]
    if particles and has_completed_rewards(model):
        checkpoint = replace(checkpoint, reward_totals=compute_completed_rewards(belief, seconds, rng, particles))
    return _add_independence_errors(checkpoint, belief, clusters, new_roots, particles, rng)


def _sample_shared_particles(belief: Belief, seconds: float, rng: np.random.Generator) -> Particles | None:
    """Return independent particles for the marginals, the rewards and the errors; None if they would need weights."""
    engine = belief.history_engine
    schedule = engine.evidence_schedule
    if belief.model.parameters or (schedule and not schedule.is_exact):
        return None
    word_seconds = engine.estimate_setup_seconds(Fidelity("sampled", sample_count=1))
    word_count = min(seconds / word_seconds, _MAX_SHARED_WORD_COUNT) if word_seconds else 0
    return belief.sample_particles(max(int(word_count), _ERROR_SAMPLE_WORD_COUNT), rng)


def _add_independence_errors(
    checkpoint: Checkpoint,
    belief: Belief,
    clusters: list[list[int]],
    goal_variables: list[int],
    particles: Particles | None,
    rng: np.random.Generator,
) -> Checkpoint:
    """Add the inherited errors, and those of treating the `clusters` and the `goal_variables` as independent."""
    previous = belief.history.checkpoint
    inherited_error = previous.cluster_error if previous else 0.0
    goal_error = min(checkpoint.goal_error + (previous.goal_error if previous else 0.0), MAX_ERROR)
    interface = [variable for cluster in clusters for variable in cluster]
    past_goals = sorted(set(goal_variables).difference(interface))
    has_error = len(clusters) > 1 or past_goals or inherited_error
    if checkpoint.parameter_error == MAX_ERROR or not has_error:
        return replace(checkpoint, goal_error=goal_error)

    particles = particles or belief.sample_particles(_ERROR_SAMPLE_WORD_COUNT, rng)
    planes = {variable: words[:, :_ERROR_SAMPLE_WORD_COUNT] for variable, words in particles.bit_planes.items()}
    # The inherited error decays as the process mixes. A variable that is constant in all samples may be persistent.
    if inherited_error and previous and all(has_variation(planes[variable]) for variable in interface):
        previous_interface = [variable for variable in planes if variable < len(previous.known_states)]
        inherited_error *= estimate_correlations(planes, interface, previous_interface).max(initial=0)
    cluster_error = math.hypot(checkpoint.cluster_error, inherited_error, estimate_cluster_error(planes, clusters))
    goal_error += _estimate_goal_error(belief.model.objective, planes, interface, past_goals)
    return replace(checkpoint, cluster_error=min(cluster_error, MAX_ERROR), goal_error=min(goal_error, MAX_ERROR))


def _estimate_goal_error(
    objective: Objective, planes: dict[int, Words], interface: list[int], past_goals: list[int]
) -> float:
    """Return the objective's relative error from treating the variables `past_goals` as independent roots."""
    if objective.is_conjunctive:  # A conjunction also depends on the correlations between its goals.
        groups = [interface, *([variable] for variable in past_goals)]
        return estimate_cluster_error(planes, [group for group in groups if group])
    if not past_goals:
        return 0.0
    correlations = estimate_correlations(planes, past_goals[-_MAX_MEASURED_GOAL_COUNT:], interface)
    # Each past goal has an error of half its correlation (see `projection_error`), and is one term of the sum.
    return float(correlations.mean()) / 2 * len(past_goals) / len(objective.predicates)
