"""Finite-horizon point-based value iteration (Pineau et al., 2003) on a fixed set of beliefs, with its forward pass.

A price search solves each component under many reward functions, and needs each policy's expected resource usage. One
backward sweep over fixed points gives a policy graph in about a millisecond, and the forward pass gives that usage.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Bools, Floats, Ints
from stratagem.agent.runtime.jit import kernel, subroutine

RELATIVE_TIE_TOLERANCE = 1e-11  # A later local action, which costs at least as much, must be better by more.
_ILLEGAL_VALUE = -1e300  # Above minus infinity, so that a belief without a legal action still gets one.


class Dynamics(NamedTuple):
    """A component's flat model. A *phase* is a distinct transition function.

    Attributes:
        phases: [step] its phase.
        row_offsets: [phase, row + 1] the first entry of the row `state * local action count + local action`.
        next_state: [entry] the next state.
        observation: [entry] the observation.
        probability: [entry] the probability.
        is_legal: [phase, state, local action] whether it is executed unchanged.
        rewards: [step, state, local action] the expected reward.
        next_limit_states: [limit state, local action] the next limit state.
    """

    phases: Ints
    row_offsets: Ints
    next_state: Ints
    observation: Ints
    probability: Floats
    is_legal: Bools
    rewards: Floats
    next_limit_states: Ints


class BeliefPoints(NamedTuple):
    """The beliefs at which every step is backed up, sorted by limit state. Each limit state has at least one.

    Attributes:
        beliefs: [point, state] the probabilities.
        limit_states: [point] the limit state.
        offsets: [limit state + 1] its first point.
    """

    beliefs: Floats
    limit_states: Ints
    offsets: Ints


class PolicyGraph(NamedTuple):
    """A policy with one node for each step and point.

    Attributes:
        vectors: [step up to the horizon + 1, state, point] the node's alpha vector, net of the prices.
        actions: [step, point] its local action.
        successors: [step, point, observation] the next step's node.
    """

    vectors: Floats
    actions: Ints
    successors: Ints


class Workspace(NamedTuple):
    """The scratch arrays of a backup.

    Attributes:
        scores: [observation, point] the next vector's value, times the observation's probability.
        is_possible: [observation] whether it can occur. It is all False between backups.
        successors: [local action, observation] the point with the best next vector.
    """

    scores: Floats
    is_possible: Bools
    successors: Ints


def create_workspace(action_count: int, observation_count: int, point_count: int) -> Workspace:
    """Return the scratch arrays for that many local actions, observations and points."""
    return Workspace(
        scores=np.empty((observation_count, point_count)),
        is_possible=np.zeros(observation_count, np.bool_),
        successors=np.zeros((action_count, observation_count), np.int64),
    )


@kernel
def back_up_steps(
    dynamics: Dynamics, points: BeliefPoints, bonuses: Floats, first_step: int, workspace: Workspace, graph: PolicyGraph
) -> None:
    """Fill `graph` from the horizon back to `first_step`. Its vectors after the horizon must be 0.

    `bonuses` [step, limit state, local action] are added to the rewards. Minus infinity rules an action out.
    """
    for step in range(len(dynamics.phases) - 1, first_step - 1, -1):
        for point in range(len(points.beliefs)):
            belief = points.beliefs[point]
            limit_state = points.limit_states[point]
            best_action = -1
            best_value = 0.0
            for action in range(bonuses.shape[2]):
                value = bonuses[step, limit_state, action]
                if value == -np.inf:
                    continue
                value += _back_up_action(dynamics, points, graph.vectors, step, belief, limit_state, action, workspace)
                if not _is_legal(dynamics, step, belief, action):
                    value = _ILLEGAL_VALUE
                if best_action < 0 or value > best_value + RELATIVE_TIE_TOLERANCE * abs(best_value):
                    best_action = action
                    best_value = value
            graph.actions[step, point] = best_action
            for observation in range(graph.successors.shape[2]):
                graph.successors[step, point, observation] = workspace.successors[best_action, observation]
            _fill_vector(dynamics, graph, step, point, bonuses[step, limit_state, best_action])


@kernel
def fill_action_values(
    dynamics: Dynamics,
    points: BeliefPoints,
    vectors: Floats,
    step: int,
    beliefs: Floats,
    limit_states: Ints,
    workspace: Workspace,
    values: Floats,
) -> None:
    """Fill `values` [row, local action] for `beliefs` [row, state] and `limit_states` [row], by one backup.

    The values are net of the prices of all later steps' actions, but not of the action's own.
    """
    for row in range(len(beliefs)):
        for action in range(values.shape[1]):
            values[row, action] = _back_up_action(
                dynamics, points, vectors, step, beliefs[row], limit_states[row], action, workspace
            )


@kernel
def count_actions(dynamics: Dynamics, graph: PolicyGraph, first_step: int, masses: Floats, counts: Floats) -> None:
    """Add the expected number of components that take each local action to `counts` [step, local action].

    `masses` [step, point, state] has the expected number in each node and state at `first_step`, and is 0 later.
    """
    action_count = counts.shape[1]
    for step in range(first_step, len(dynamics.phases)):
        row_offsets = dynamics.row_offsets[dynamics.phases[step]]
        for point in range(masses.shape[1]):
            action = graph.actions[step, point]
            for state in range(masses.shape[2]):
                mass = masses[step, point, state]
                if mass == 0:
                    continue
                counts[step, action] += mass
                row = state * action_count + action
                for entry in range(row_offsets[row], row_offsets[row + 1]):
                    successor = graph.successors[step, point, dynamics.observation[entry]]
                    masses[step + 1, successor, dynamics.next_state[entry]] += mass * dynamics.probability[entry]


@kernel
def add_outcomes(dynamics: Dynamics, step: int, beliefs: Floats, actions: Ints, outcomes: Floats) -> None:
    """Add the probabilities [row, observation, next state] that follow `beliefs` and `actions` to `outcomes`."""
    row_offsets = dynamics.row_offsets[dynamics.phases[step]]
    for index in range(len(beliefs)):
        for state in range(beliefs.shape[1]):
            mass = beliefs[index, state]
            if mass == 0:
                continue
            row = state * dynamics.rewards.shape[2] + actions[index]
            for entry in range(row_offsets[row], row_offsets[row + 1]):
                probability = mass * dynamics.probability[entry]
                outcomes[index, dynamics.observation[entry], dynamics.next_state[entry]] += probability


@subroutine
def _back_up_action(
    dynamics: Dynamics,
    points: BeliefPoints,
    vectors: Floats,
    step: int,
    belief: Floats,
    limit_state: int,
    action: int,
    workspace: Workspace,
) -> float:
    """Return the value of `action` in `belief` [state], and set its row of `workspace.successors`."""
    next_limit_state = dynamics.next_limit_states[limit_state, action]
    first_point = np.uint64(points.offsets[next_limit_state])
    end_point = np.uint64(points.offsets[next_limit_state + 1])
    row_offsets = dynamics.row_offsets[dynamics.phases[step]]
    scores = workspace.scores
    value = 0.0
    for state in range(len(belief)):
        if belief[state] == 0:
            continue
        value += belief[state] * dynamics.rewards[step, state, action]
        row = state * dynamics.rewards.shape[2] + action
        for entry in range(row_offsets[row], row_offsets[row + 1]):
            observation = dynamics.observation[entry]
            if not workspace.is_possible[observation]:
                workspace.is_possible[observation] = True
                for point in range(first_point, end_point):
                    scores[observation, point] = 0.0
            weight = belief[state] * dynamics.probability[entry]
            next_values = vectors[step + 1, dynamics.next_state[entry]]
            for point in range(first_point, end_point):
                scores[observation, point] += weight * next_values[point]
    return value + _select_successors(workspace, action, first_point, end_point)


@subroutine
def _select_successors(workspace: Workspace, action: int, first_point: np.uint64, end_point: np.uint64) -> float:
    """Set the best successor in that range of points for each possible observation, and return the sum of the scores.

    An impossible observation keeps the successor of an earlier backup if that is in the range.
    """
    total_score = 0.0
    for observation in range(len(workspace.is_possible)):
        if not first_point <= workspace.successors[action, observation] < end_point:
            workspace.successors[action, observation] = first_point
        if workspace.is_possible[observation]:
            workspace.is_possible[observation] = False
            best_score = -np.inf
            for point in range(first_point, end_point):
                if workspace.scores[observation, point] > best_score:
                    best_score = workspace.scores[observation, point]
                    workspace.successors[action, observation] = point
            total_score += best_score
    return total_score


@subroutine
def _is_legal(dynamics: Dynamics, step: int, belief: Floats, action: int) -> bool:
    """Return whether `action` is legal in every state that `belief` leaves possible."""
    is_legal = True
    for state in range(len(belief)):
        is_legal &= belief[state] == 0 or dynamics.is_legal[dynamics.phases[step], state, action]
    return is_legal


@subroutine
def _fill_vector(dynamics: Dynamics, graph: PolicyGraph, step: int, point: int, bonus: float) -> None:
    """Compute the alpha vector of a node whose action, with that `bonus`, and whose successors are set."""
    action = graph.actions[step, point]
    row_offsets = dynamics.row_offsets[dynamics.phases[step]]
    for state in range(graph.vectors.shape[1]):
        value = dynamics.rewards[step, state, action] + bonus
        row = state * dynamics.rewards.shape[2] + action
        for entry in range(row_offsets[row], row_offsets[row + 1]):
            successor = graph.successors[step, point, dynamics.observation[entry]]
            value += dynamics.probability[entry] * graph.vectors[step + 1, dynamics.next_state[entry], successor]
        graph.vectors[step, state, point] = value
