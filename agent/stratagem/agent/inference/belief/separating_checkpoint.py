"""The checkpoint at a step whose forward interface is known, and so d-separates all earlier steps from all later ones.

Later steps then need no message, however wide the window's hidden noise is. What remains is to confirm that the
evidence is possible, and to estimate the hidden rewards and the hidden named nodes of that step. Rejection sampling
does all three, without an elimination schedule.
"""

from itertools import islice

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.checkpoint import Checkpoint
from stratagem.agent.inference.belief.clustering import factorize_into_clusters
from stratagem.agent.inference.belief.completed_rewards import (
    compute_completed_rewards,
    has_completed_rewards,
    list_window_reward_variables,
)
from stratagem.agent.inference.belief.conditioning import list_state_variables
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.particles import Particles
from stratagem.agent.inference.belief.projected_moments import summarize_particles
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.pruning import PrunedGraph, prune_network
from stratagem.agent.inference.sampling.rejection_sampling import iterate_accepted_scenarios
from stratagem.agent.inference.sampling.simd import WORD_BITS
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.arrays import UNKNOWN, States, compute_offsets, to_int_array

_TARGET_PARTICLE_COUNT = 4096
_MIN_PARTICLE_COUNT = 512  # The spread between their words gives the rewards' standard errors.
_MAX_BLOCK_COUNT = 32


def compute_separating_checkpoint(
    model: CompiledMission, window: History, rng: np.random.Generator
) -> Checkpoint | None:
    """Return the checkpoint at the last completed step of `window`, with its reward totals.

    Returns:
        None if the mission has parameters, if a past goal or the interface at either end of `window` is hidden, or if
        too few scenarios agree with the evidence.
    """
    previous = window.checkpoint
    if model.parameters or (previous and not _is_separating(model, previous.step, previous.known_states)):
        return None
    step = window.last_completed_step
    state_variables = list_state_variables(model, step)
    queries = sorted({*state_variables, *list_window_reward_variables(model, window)})
    pruned = prune_network(model, window, window.executed_actions[: step + 1], queries, keep_all_evidence=True)
    known_states = window.extend_known_states(pruned.propagation.known_state)
    if not (pruned.is_consistent and _is_separating(model, step, known_states)):
        return None
    particles = _sample_particles(pruned, [variable for variable in queries if known_states[variable] == UNKNOWN], rng)
    if particles is None:
        return None

    belief = Belief(model, window, InferenceEngine(pruned, None))
    totals = compute_completed_rewards(belief, 0.0, rng, particles) if has_completed_rewards(model) else None
    diagrams = []
    stderr = 0.0
    if hidden_variables := [variable for variable in state_variables if known_states[variable] == UNKNOWN]:
        moments = summarize_particles(pruned, particles, hidden_variables)
        first_variable = model.get_variable(step, 0)
        marginals = {variable - first_variable: marginal for variable, marginal in moments.marginals.items()}
        diagrams = factorize_into_clusters(belief, marginals, 0.0, rng).diagrams
        stderr = moments.stderr
    return Checkpoint(
        step=step,
        nodes=model.nodes,
        known_states=known_states,
        distributions={},
        root_variables=to_int_array(()),
        root_probabilities=np.zeros(0),
        reward_totals=totals,
        cluster_diagrams=diagrams,
        sampling_error=stderr,
    )


def _is_separating(model: CompiledMission, step: int, known_states: States) -> bool:
    """Return whether `known_states` [variable up to `step`] has the interface at `step`, and all past predicates."""
    predicate_variables = model.objective.predicate_variables
    interface = model.get_variable(step, to_int_array(model.interface_nodes))
    variables = np.append(interface, predicate_variables[predicate_variables < len(known_states)])
    return bool((known_states[variables] != UNKNOWN).all())


def _sample_particles(pruned: PrunedGraph, variables: list[int], rng: np.random.Generator) -> Particles | None:
    """Return independent particles of the hidden network `variables`, or None if the evidence is too improbable."""
    known_states = pruned.propagation.known_state
    if not len(pruned.graph.state_count):
        return Particles(np.empty((0, 0)), known_states, {})
    # Without `variables`, one scenario is enough to prove the evidence possible.
    min_count, target_count = (_MIN_PARTICLE_COUNT, _TARGET_PARTICLE_COUNT) if variables else (1, 1)
    graph_variables = pruned.propagation.graph_index[variables]
    blocks = []
    accepted_count = 0
    for block in islice(iterate_accepted_scenarios(pruned.graph, graph_variables, rng), _MAX_BLOCK_COUNT):
        blocks.append(block)
        accepted_count += block.shape[1]
        if accepted_count >= target_count:
            break
    if accepted_count < min_count:
        return None
    word_count = accepted_count // WORD_BITS
    bits = np.hstack(blocks)[:, : word_count * WORD_BITS]
    words = np.ascontiguousarray(np.packbits(bits, axis=1)).view(np.uint64)  # [plane, word]
    offsets = compute_offsets(pruned.graph.state_count[graph_variables] - 1)
    planes = {variable: words[offsets[index] : offsets[index + 1]] for index, variable in enumerate(variables)}
    return Particles(np.empty((0, word_count)), known_states, planes)
