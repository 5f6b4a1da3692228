"""The policy of the whole mission, and its simulation.

At each step the policy solves a knapsack problem: it maximizes the sum of the components' action values within the
remaining capacity. Usage is charged its price only in the slots that a later step can use too.

The simulation samples observations from the beliefs, so it needs no true states. Its return has the value function as a
control variate: it is the first action's value plus, for each later step, the action's value less that of the belief.
"""

from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from stratagem.agent.lookahead.decomposition.belief_points import sample_indices
from stratagem.agent.lookahead.decomposition.filtering import Beliefs, advance_limit_states, create_empty_beliefs
from stratagem.agent.lookahead.decomposition.knapsack import select_options
from stratagem.agent.lookahead.decomposition.relaxation import Relaxation, sum_constant_rewards
from stratagem.agent.lookahead.decomposition.subproblems import RelaxedProblem, Subproblem
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States, compute_offsets
from stratagem.agent.runtime.budget import ComputeBudget

_MAX_BATCH_SIZE = 2**21  # Numbers in the outcome tables of one batch of episodes.


class Episodes(NamedTuple):
    """A batch of episodes at the decision of one step.

    Attributes:
        step: The step.
        beliefs: [subproblem] the beliefs, with one row for each episode and member. The member varies fastest.
        capacity: [episode, slot] the remaining capacity.
    """

    step: int
    beliefs: Sequence[Beliefs]
    capacity: Floats


class ActionValues(NamedTuple):
    """The values [episode, component, local action] at one step.

    Attributes:
        unpriced: Those of `ComponentPolicy.compute_action_values`.
        scores: Those less the price of the usage that lasts beyond the step; minus infinity if it is ruled out.
    """

    unpriced: Floats
    scores: Floats


class JointPolicy:
    """The policy that a `relaxation` of `problem` defines. Components are numbered in the order of the subproblems."""

    def __init__(self, problem: RelaxedProblem, relaxation: Relaxation) -> None:
        self._problem = problem
        self._relaxation = relaxation
        offsets = compute_offsets(len(subproblem.members) for subproblem in problem.subproblems).tolist()
        self._slices = list(starmap(slice, pairwise(offsets)))  # [subproblem]
        self._component_count: int = offsets[-1]
        self._max_action_count = max(subproblem.is_allowed.shape[1] for subproblem in problem.subproblems)

    @property
    def max_batch_size(self) -> int:
        """The most episodes that should be simulated at once."""
        flats = ((subproblem.component_class.flat, subproblem.members) for subproblem in self._problem.subproblems)
        size = sum(len(members) * len(flat.states) * len(flat.observations) for flat, members in flats)
        return max(1, _MAX_BATCH_SIZE // size)

    def start_episodes(self, beliefs: Sequence[Beliefs], episode_count: int) -> Episodes:
        """Return `episode_count` episodes at the current step, all with `beliefs` [subproblem]."""
        repeated = [entry.select_rows(np.tile(np.arange(len(entry.limit_states)), episode_count)) for entry in beliefs]
        return Episodes(self._problem.step, repeated, np.tile(self._problem.capacity, (episode_count, 1)))

    def sample_initial_episodes(self, episode_count: int, rng: np.random.Generator) -> Episodes:
        """Return episodes at step 1, each with its own observations before the first action."""
        beliefs = [
            create_empty_beliefs(entry.component_class, len(entry.members)) for entry in self._problem.subproblems
        ]
        episodes = self.start_episodes(beliefs, episode_count)._replace(step=0)
        return self._advance_episodes(episodes, np.zeros((episode_count, self._component_count), np.int64), rng)

    def evaluate_actions(self, episodes: Episodes) -> ActionValues:
        """Return the value of each local action of each component."""
        problem = self._problem
        step = episodes.step
        shape = (len(episodes.capacity), self._component_count, self._max_action_count)
        values = ActionValues(np.zeros(shape), np.full(shape, -np.inf))
        lasting_prices = self._relaxation.prices * (problem.decomposition.coupling.last_steps > step)
        entries = zip(problem.subproblems, self._relaxation.policies, episodes.beliefs, self._slices, strict=True)
        for subproblem, policy, beliefs, components in entries:
            action_values = policy.compute_action_values(step, beliefs).reshape(shape[0], len(subproblem.members), -1)
            indices = (slice(None), components, slice(action_values.shape[2]))
            values.unpriced[indices] = action_values
            values.scores[indices] = np.where(
                _find_valid_actions(subproblem, step, step == problem.step, beliefs).reshape(action_values.shape),
                action_values - subproblem.usage[step] @ lasting_prices,
                -np.inf,
            )
        return values

    def select_actions(self, episodes: Episodes, scores: Floats) -> Ints:
        """Return the local actions [episode, component], given their `scores` [episode, component, local action]."""
        slots, usage = self._gather_usage(episodes.step)
        return select_options(scores, usage, episodes.capacity[:, slots])

    def count_changes(self, choices: States) -> Floats:
        """Return in how many of the mission's `choices` [action] each [component, local action] differs."""
        counts = np.zeros((self._component_count, self._max_action_count))
        for subproblem, components in zip(self._problem.subproblems, self._slices, strict=True):
            local_actions = subproblem.component_class.flat.actions
            member_choices = choices[subproblem.component_class.actions[subproblem.members]]
            counts[components, : len(local_actions)] = (member_choices[:, None] != local_actions).sum(axis=2)
        return counts

    def build_plan(
        self, episode: Episodes, first_actions: Ints, plan_matrix: States, budget: ComputeBudget | None
    ) -> None:
        """Write an open-loop plan into `plan_matrix` [step, action], for the steps that fit in the budget's time.

        It starts one `episode` with `first_actions` [1, component], and follows the policy without any observation.
        """
        actions = first_actions
        while True:
            for subproblem, components in zip(self._problem.subproblems, self._slices, strict=True):
                component_class = subproblem.component_class
                choices = component_class.flat.actions[actions[0, components]]
                plan_matrix[episode.step, component_class.actions[subproblem.members]] = choices
            if episode.step == len(plan_matrix) - 1 or (budget and not budget.get_remaining_seconds()):
                return
            episode = self._advance_episodes(episode, actions, None)
            actions = self.select_actions(episode, self.evaluate_actions(episode).scores)

    def simulate_returns(
        self, episodes: Episodes, first_actions: Ints | None, rng: np.random.Generator, budget: ComputeBudget | None
    ) -> Floats | None:
        """Return an unbiased estimate [episode] of the remaining return, or None if the budget's time ends before.

        `first_actions` [1, component] replace the policy's own at the first step, if they are given.
        """
        returns = np.full(len(episodes.capacity), sum_constant_rewards(self._problem))
        while True:
            values = self.evaluate_actions(episodes)
            if first_actions is not None and episodes.step == self._problem.step:
                actions = first_actions.repeat(len(returns), axis=0)
            else:
                actions = self.select_actions(episodes, values.scores)
            returns += np.take_along_axis(values.unpriced, actions[:, :, None], axis=2).sum(axis=(1, 2))
            if episodes.step == self._problem.decomposition.model.horizon:
                return returns
            if budget and not budget.get_remaining_seconds():
                return None
            episodes = self._advance_episodes(episodes, actions, rng)
            for policy, beliefs in zip(self._relaxation.policies, episodes.beliefs, strict=True):
                returns -= (
                    policy.evaluate_nodes(episodes.step, beliefs).max(axis=1).reshape(len(returns), -1).sum(axis=1)
                )

    def _gather_usage(self, step: int) -> tuple[Ints, Floats]:
        """Return the slots that a start at `step` can use, and the usage [component, local action, slot] of those."""
        subproblems = self._problem.subproblems
        slots = np.flatnonzero(np.concatenate([subproblem.usage[step] for subproblem in subproblems]).any(axis=0))
        usage = np.zeros((self._component_count, self._max_action_count, len(slots)))
        for subproblem, components in zip(subproblems, self._slices, strict=True):
            usage[components, : subproblem.usage.shape[1]] = subproblem.usage[step][:, slots]
        return slots, usage

    def _advance_episodes(self, episodes: Episodes, actions: Ints, rng: np.random.Generator | None) -> Episodes:
        """Apply `actions` [episode, component], and sample the observations with `rng`. Without it, none is made."""
        step = episodes.step
        capacity = episodes.capacity.copy()
        # The shared components come first, and put their observations here for the others to agree with.
        reports = np.full((len(capacity), 2 * self._problem.decomposition.model.node_count), UNKNOWN, np.int16)
        has_reports = False
        next_beliefs = []
        for subproblem, beliefs, components in zip(
            self._problem.subproblems, episodes.beliefs, self._slices, strict=True
        ):
            component_class = subproblem.component_class
            capacity -= subproblem.usage[step][actions[:, components]].sum(axis=1)
            local_actions = actions[:, components].ravel()
            outcomes = component_class.compute_outcomes(step, beliefs.probabilities, local_actions)
            if rng is None:
                probabilities = outcomes.sum(axis=1)
            else:
                table = component_class.get_observation_table(step)
                weights = outcomes.sum(axis=2)
                if has_reports:
                    weights = _condition_weights(weights, table.match_reports(reports, subproblem.members))
                observations = sample_indices(weights, rng)
                probabilities = outcomes[np.arange(len(outcomes)), observations]
                if component_class.is_shared:
                    reports[:, table.columns[0]] = np.maximum(reports[:, table.columns[0]], table.states[observations])
                    has_reports = True
            probabilities /= probabilities.sum(axis=1, keepdims=True)
            next_beliefs.append(
                Beliefs(probabilities, advance_limit_states(component_class, step, beliefs, local_actions))
            )
        return Episodes(step + 1, next_beliefs, capacity)


def _condition_weights(weights: Floats, is_match: Bools) -> Floats:
    """Return `weights` [row, observation] given the shared observations, or unchanged where those leave none."""
    conditioned = weights * is_match.reshape(weights.shape)
    return np.where(conditioned.any(axis=1, keepdims=True), conditioned, weights)


def _find_valid_actions(subproblem: Subproblem, step: int, is_current_step: bool, beliefs: Beliefs) -> Bools:
    """Return the allowed local actions [row, local action] that are feasible and legal, as far as some are."""
    component_class = subproblem.component_class
    is_valid: Bools = subproblem.is_allowed[step]
    if is_current_step:
        is_valid = np.tile(subproblem.is_allowed_now, (len(beliefs.limit_states) // len(subproblem.members), 1))
    is_feasible = component_class.is_feasible[beliefs.limit_states]
    for is_preferred in (is_feasible, component_class.find_legal_actions(step, beliefs.probabilities)):
        is_remaining = is_valid & is_preferred
        is_valid = np.where(is_remaining.any(axis=1, keepdims=True), is_remaining, is_valid)
    return is_valid
