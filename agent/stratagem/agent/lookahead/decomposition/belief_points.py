"""Selects the beliefs at which a class is backed up.

They are each reachable state as a certain belief, which makes the solution exact if the state is observed, and a
sample of the beliefs on trajectories with ε-greedy actions, thinned by k-means++ seeding.
"""

import numpy as np

from stratagem.agent.lookahead.decomposition.backups import BeliefPoints
from stratagem.agent.lookahead.decomposition.classes import ComponentClass
from stratagem.agent.lookahead.decomposition.filtering import Beliefs, advance_limit_states, create_empty_beliefs
from stratagem.agent.lookahead.decomposition.subproblems import ComponentPolicy, Subproblem
from stratagem.agent.runtime.arrays import Floats, Ints

_MAX_EXPLORATION_RATE = 0.4  # Of the last trajectory. The first has the rate 0.
_CANDIDATES_PER_POINT = 16
_MIN_TRAJECTORY_COUNT = 16
_MIN_DISTANCE = 1e-9  # In the L1 norm. Closer beliefs are equal.
_MAX_DISTANCE = 2.0


def sample_indices(weights: Floats, rng: np.random.Generator) -> Ints:
    """Return one index [row] for each row of `weights` [row, index], with a probability in proportion to its weight."""
    cumulative = weights.cumsum(axis=1)
    thresholds = rng.random((len(weights), 1)) * cumulative[:, -1:]
    indices: Ints = (cumulative > thresholds).argmax(axis=1)
    return indices


def sort_points(beliefs: Beliefs) -> BeliefPoints:
    """Return `beliefs` as points. They must include each limit state."""
    probabilities, limit_states = beliefs.select_rows(beliefs.limit_states.argsort(kind="stable"))
    return BeliefPoints(probabilities, limit_states, limit_states.searchsorted(np.arange(limit_states[-1] + 2)))


def list_certain_beliefs(component_class: ComponentClass) -> Beliefs:
    """Return each pair of a state and a limit state that feasible actions reach, and one for any other limit state."""
    dynamics = component_class.dynamics
    state_count, action_count = dynamics.rewards.shape[1:]
    row_count = state_count * action_count
    rows = np.tile(np.arange(row_count), len(dynamics.row_offsets)).repeat(np.diff(dynamics.row_offsets).ravel())
    states, actions = np.divmod(rows, action_count)  # [entry]
    is_reached = np.zeros((len(component_class.is_feasible), state_count), np.bool_)
    is_reached[0] = component_class.flat.initial_probabilities > 0
    reached_count = 0
    while reached_count < is_reached.sum():
        reached_count = int(is_reached.sum())
        limit_states, entries = (is_reached[:, states] & component_class.is_feasible[:, actions]).nonzero()
        is_reached[dynamics.next_limit_states[limit_states, actions[entries]], dynamics.next_state[entries]] = True
    is_reached[~is_reached.any(axis=1), 0] = True
    limit_states, states = is_reached.nonzero()
    return Beliefs(np.eye(state_count)[states], np.ascontiguousarray(limit_states))


def select_points(
    subproblem: Subproblem, policy: ComponentPolicy | None, prices: Floats, sample_count: int, rng: np.random.Generator
) -> BeliefPoints:
    """Return the certain beliefs, and at most `sample_count` that follow `policy` under `prices`, or else idling."""
    component_class = subproblem.component_class
    certain = list_certain_beliefs(component_class)
    trajectory_count = _CANDIDATES_PER_POINT * sample_count // len(subproblem.is_allowed) + _MIN_TRAJECTORY_COUNT
    candidates = _sample_trajectories(subproblem, policy, prices, trajectory_count, rng)
    distances = _MAX_DISTANCE * (1 - candidates.probabilities.max(axis=1))  # From the nearest certain belief.
    selected: list[int] = []
    while len(selected) < sample_count and distances.max() > _MIN_DISTANCE:
        selected.append(sample_indices(distances[None] ** 2, rng).item())
        differences = np.abs(candidates.probabilities - candidates.probabilities[selected[-1]]).sum(axis=1)
        is_comparable = candidates.limit_states == candidates.limit_states[selected[-1]]
        np.minimum(distances, differences, out=distances, where=is_comparable)
    sampled = candidates.select_rows(np.array(selected, np.int64))
    return sort_points(Beliefs._make(map(np.concatenate, zip(certain, sampled, strict=True))))


def _sample_trajectories(
    subproblem: Subproblem, policy: ComponentPolicy | None, prices: Floats, count: int, rng: np.random.Generator
) -> Beliefs:
    """Return the beliefs of all steps of `count` trajectories of one component."""
    component_class = subproblem.component_class
    exploration_rates = np.linspace(0, _MAX_EXPLORATION_RATE, count)
    beliefs = create_empty_beliefs(component_class, count)
    actions = np.zeros(count, np.int64)
    visited = []
    for step in range(1, len(subproblem.is_allowed)):
        outcomes = component_class.compute_outcomes(step - 1, beliefs.probabilities, actions)
        probabilities = outcomes[np.arange(count), sample_indices(outcomes.sum(axis=2), rng)]
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        beliefs = Beliefs(probabilities, advance_limit_states(component_class, step - 1, beliefs, actions))
        visited.append(beliefs)

        values = -subproblem.limit_penalties[step, beliefs.limit_states]
        random_actions = sample_indices(np.isfinite(values).astype(np.float64), rng)
        if policy:
            values += policy.compute_action_values(step, beliefs) - subproblem.usage[step] @ prices
        actions = np.where(rng.random(count) < exploration_rates, random_actions, values.argmax(axis=1))
    return Beliefs._make(map(np.concatenate, zip(*visited, strict=True)))
