"""Selects the current action by truncated rollouts of the greedy policy: one step of policy improvement.

The alternatives are the greedy joint action and its most promising neighbors. Successive halving compares them on
common random numbers. A rollout's score is a λ-return, so the network stands in for most of the noisy later rewards.
"""

from collections.abc import Iterator, Sequence
from math import ceil, log2

import numpy as np

from stratagem.agent.inference.paired_difference import PairedDifference
from stratagem.agent.lookahead.value_learning.network import ValueNetwork
from stratagem.agent.lookahead.value_learning.simulator import BatchSimulator, draw_seed
from stratagem.agent.runtime.arrays import Bools, Floats
from stratagem.agent.runtime.budget import ComputeBudget

_ROLLOUT_STEP_COUNT = 12
_TRACE_DECAY = 0.9  # The λ of a rollout's score.
_MAX_ALTERNATIVE_COUNT = 16
_MIN_BATCHES_PER_ALTERNATIVE = 5
_MIN_Z_SCORE = 0.5  # To overrule the network, whose estimate also carries information.
_MAX_BATCHES_PER_ROUND = 2000


class RootSearch:
    """Compares joint actions for the current step of one simulator.

    Attributes:
        greedy_action: [candidate] the joint action that the network selects.
    """

    def __init__(
        self, simulator: BatchSimulator, network: ValueNetwork, budget: ComputeBudget, rng: np.random.Generator
    ) -> None:
        self._simulator = simulator
        self._network = network
        self._rng = rng
        step = simulator.current_step
        limits = simulator.simulation.limits
        memory = simulator.simulation.memory
        self._last_step = min(step + _ROLLOUT_STEP_COUNT - 1, simulator.horizon)
        self._slots = limits.candidate_slot
        self._is_required: Bools = limits.is_required[step]

        simulator.simulate_batch(network, draw_seed(rng), step, budget)
        self.greedy_action: Bools = simulator.find_typical_actions(step)[0]
        self._gains = memory.gains.mean(axis=1)
        self._is_scored = (memory.open_lanes != 0) | self.greedy_action

        # A score is linear in the rollout's rewards and values.
        discount = simulator.simulation.discount
        self._reward_weights = (discount * _TRACE_DECAY) ** np.arange(self._last_step + 1 - step)
        self._value_weights = discount * self._reward_weights
        self._value_weights[:-1] *= 1 - _TRACE_DECAY

    def select_action(self, budget: ComputeBudget) -> Bools:
        """Return the best joint action that `budget` finds."""
        batch_count = self._simulator.count_affordable_batches(budget, self._last_step)
        max_count = min(int(batch_count / _MIN_BATCHES_PER_ALTERNATIVE), _MAX_ALTERNATIVE_COUNT)
        actions = self._list_alternatives(max_count, budget)
        scores = np.zeros((len(actions), 0))  # [alternative, sample]
        while len(actions) > 1:
            round_count = ceil(log2(len(actions)))
            scores = np.hstack((scores, self.sample_scores(actions, budget.create_sub_budget(1 / round_count))))
            if not scores.size:
                break
            advantages = PairedDifference.from_samples(scores - scores[0])
            # Of equal alternatives, the one with the fewest starts wins.
            order = np.lexsort((np.sum(actions, axis=1), _MIN_Z_SCORE * advantages.stderr - advantages.mean))
            if round_count == 1:
                return actions[int(order[0])]
            kept = [0, *order[order != 0][: (len(actions) - 1) // 2]]
            actions = [actions[index] for index in kept]
            scores = scores[kept]
        return actions[0]

    def rank_actions(self, actions: Bools, kept_count: int) -> list[int]:
        """Return the indices of `actions` [action, candidate]: the first `kept_count`, then by their summed gains."""
        gains = np.where(actions & self._is_scored, self._gains, 0.0).sum(axis=1)
        gains[:kept_count] = np.inf
        indices: list[int] = (-gains).argsort(kind="stable").tolist()
        return indices

    def estimate_gain(self, action: Bools, baseline: Bools, budget: ComputeBudget) -> PairedDifference[float] | None:
        """Return what `action` gains over `baseline`, or None without the time for one batch of each."""
        scores = self.sample_scores([action, baseline], budget)
        return PairedDifference.from_samples(scores[:1] - scores[1]).split_alternatives()[0] if scores.size else None

    def is_feasible(self, action: Bools, budget: ComputeBudget) -> bool:
        """Return whether `action` meets the limits, and starts every action that is required."""
        simulator = self._simulator
        if not np.isin(self._is_required.nonzero()[0], self._slots[action]).all():
            return False
        simulator.simulate_batch(self._network, np.uint64(0), simulator.current_step, budget, action)
        return np.array_equal(simulator.simulation.episodes.taken[simulator.current_step] != 0, action)

    def sample_scores(self, actions: Sequence[Bools], budget: ComputeBudget) -> Floats:
        """Return the scores [action, sample] on as many common batches as `budget` allows, which may be none."""
        simulator = self._simulator
        episodes = simulator.simulation.episodes
        steps = slice(simulator.current_step, self._last_step + 1)
        batches = [np.zeros((len(actions), 0))]
        while simulator.count_affordable_batches(budget, self._last_step) >= len(actions):
            seed = draw_seed(self._rng)
            scores = []
            for action in actions:
                simulator.simulate_batch(self._network, seed, self._last_step, budget, action)
                scores.append(
                    self._reward_weights @ episodes.expected_rewards[steps]
                    + self._value_weights @ episodes.values[steps]
                )
            batches.append(np.array(scores))
            if len(batches) > _MAX_BATCHES_PER_ROUND:
                break
        return np.hstack(batches)

    def _list_alternatives(self, max_count: int, budget: ComputeBudget) -> list[Bools]:
        """Return the greedy action, and other feasible ones up to a total of `max_count`."""
        actions = {self.greedy_action.tobytes(): self.greedy_action}
        neighbors = sorted(self._iterate_neighbors(), key=lambda action: -self._gains[action].sum())
        for action in neighbors[: 3 * max(max_count, 0)]:
            if len(actions) < max_count and action.tobytes() not in actions and self.is_feasible(action, budget):
                actions[action.tobytes()] = action
        return list(actions.values())

    def _iterate_neighbors(self) -> Iterator[Bools]:
        """Yield the joint actions with one candidate removed from the greedy one, added to it, or replaced."""
        taken = self.greedy_action.nonzero()[0]
        taken = taken[self._gains[taken].argsort()]
        untaken = (self._is_scored & ~self.greedy_action).nonzero()[0]
        untaken = untaken[(-self._gains[untaken]).argsort()][:_MAX_ALTERNATIVE_COUNT]
        changes = [[candidate] for candidate in taken]
        for candidate in untaken:
            same_action = taken[self._slots[taken] == self._slots[candidate]]
            if not (len(same_action) or (len(taken) and self._simulator.problem.circuit.is_exclusive)):
                changes.append([candidate])
            changes += [[candidate, other] for other in (same_action if len(same_action) else taken[:2])]
        for flipped in changes:
            action = self.greedy_action.copy()
            action[flipped] ^= True
            yield action
