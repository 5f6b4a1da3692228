"""The rollout algorithm (Bertsekas; Tesauro and Galperin): one step of policy improvement over a base policy.

Each candidate for the current step's joint action, the *root action*, is followed by the base policy and simulated.
Joint actions are too many to list, so the candidates are the neighbors of the base policy's own action.

The result is then compared with the best known open-loop plan, whose action stays unless the gain exceeds the sampling
error, the rollouts' resolution and the change penalty. A root action or a plan is an array of options (see
`ConstraintCounters`), and a policy is a decision list.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.paired_difference import PairedDifference
from stratagem.agent.lookahead.policies.selection import BasePolicySelector
from stratagem.agent.lookahead.rollout.bernoulli_pool import SAMPLE_GROUP_COUNT
from stratagem.agent.lookahead.rollout.decision_list import (
    NO_OP_POLICY,
    JointMode,
    RuleColumn,
    concatenate_rules,
    convert_plan_to_policy,
    create_rules,
    restrict_to_later_steps,
    select_multistep_rules,
)
from stratagem.agent.lookahead.rollout.policy_comparison import (
    MAX_BLOCKS_PER_POLICY,
    PROBABLE_Z_SCORE,
    SIGNIFICANT_Z_SCORE,
    TIE_BREAKING_Z_SCORE,
    estimate_gain,
    estimate_gains,
    estimate_value,
)
from stratagem.agent.lookahead.rollout.policy_evaluator import PolicyEvaluator
from stratagem.agent.lookahead.rollout.successive_halving import run_successive_halving
from stratagem.agent.runtime.arrays import Ints
from stratagem.agent.runtime.budget import ComputeBudget

_CLEAR_ADVANTAGE = 0.3  # Up to this advantage, the open-loop plan counts as nearly as good as the policy.
_NEGLIGIBLE_FRACTION = 0.01  # Of a policy's gain. The rollouts' resolution is ignored if it is less.

# Fractions of the budget that remains at each point.
_ROOT_SEARCH_FRACTION = 0.7
_PLAN_COMPARISON_FRACTION = 0.75
_FINAL_COMPARISON_FRACTION = 0.5  # For a single comparison that other work follows.

# The time that is reserved for the stages after the search, in blocks.
_COMPARISON_BLOCK_COUNT = 4  # The least for the comparison with the plan.
_MAX_RESERVED_VALUE_BLOCK_COUNT = SAMPLE_GROUP_COUNT
_RESERVED_VALUE_FRACTION = 0.1  # Of the affordable blocks, but at least one.
_PLAN_SELECTION_BLOCK_COUNT = 4  # To compute two majority plans and to compare them.

# The local search over root actions.
_MAX_ROUND_COUNT = 3
_MAX_ADDED_OPTION_COUNT = 96  # The options that one round tries to add.
_MIN_BLOCKS_PER_CANDIDATE = 4  # Candidates are dropped until each can have this many blocks.
_MIN_CANDIDATE_COUNT = 2
_EXTRA_POLICY_COUNT = 4  # The block limit allows for this many policies besides the candidates.


class RolloutResult(NamedTuple):
    """The outcome of `RolloutSearch.select_root_action`.

    Attributes:
        root_action: The options to take at the current step.
        base_policy: The policy for the later steps.
        advantage: The fraction of the policy's gain over the no-op policy that the open-loop plan lacks; 0 if the
            difference is not significant, and None if there was no time to measure it.
        value: The expected reward over the remaining steps, or None if the budget did not allow one block.
    """

    root_action: Ints
    base_policy: Ints
    advantage: float | None
    value: PairedDifference[float] | None = None


class RolloutSearch:
    """Selects the action of one decision by rollouts.

    Args:
        evaluator: Simulates policies from the current belief.
        plan: The options of the best known open-loop plan.
        change_penalty: The gain, in units of value, that each change to the plan's options must bring.
        was_recommended: Whether the plan's current action has already been recommended. It may be about to be
            executed, so only a significant gain changes it.
        rng: The source of the search's random choices.

    Attributes:
        planned_action: The options of `plan` at the current step.
    """

    def __init__(
        self,
        evaluator: PolicyEvaluator,
        plan: Ints,
        change_penalty: float,
        was_recommended: bool,
        rng: np.random.Generator,
    ) -> None:
        self._evaluator = evaluator
        self._step = evaluator.current_step
        self._change_penalty = change_penalty
        self._was_recommended = was_recommended
        self._rng = rng
        self._plan_policy = convert_plan_to_policy(evaluator.counters, plan)
        self.planned_action = plan[evaluator.counters.decision_step[plan] == self._step]

    def can_compare_with_plan(self, budget: ComputeBudget) -> bool:
        """Return whether `budget` allows the comparison with the plan, and one more block for the value."""
        return self._evaluator.count_affordable_blocks(budget) >= _COMPARISON_BLOCK_COUNT + 1

    def select_root_action(self, previous_policy: Ints | None, budget: ComputeBudget) -> RolloutResult:
        """Improve the base policy, starting from the previous decision's if there is one, and select the action."""
        evaluator = self._evaluator
        affordable_blocks = evaluator.count_affordable_blocks(budget)
        can_compare = self.can_compare_with_plan(budget)
        value_blocks = float(np.clip(_RESERVED_VALUE_FRACTION * affordable_blocks, 1, _MAX_RESERVED_VALUE_BLOCK_COUNT))
        selection_budget = self._reserve_blocks(budget, value_blocks)
        search_budget = self._reserve_blocks(selection_budget, _COMPARISON_BLOCK_COUNT if can_compare else 0)

        selector = BasePolicySelector(evaluator, self._plan_policy, self._rng)
        policy = selector.select_policy(previous_policy, search_budget)
        base_policy = restrict_to_later_steps(policy, self._step)
        root_action = evaluator.find_majority_options(policy, self._step)
        if can_compare:
            root_budget = search_budget.create_sub_budget(_ROOT_SEARCH_FRACTION)
            root_action = self._search_root_actions(root_action, base_policy, root_budget)
            result = self._compare_with_plan(root_action, base_policy, selection_budget)
        else:
            requires_gain = self._was_recommended or self._change_penalty > 0
            result = RolloutResult(self.planned_action if requires_gain else root_action, base_policy, advantage=None)
        if affordable_blocks < 1:
            return result
        acting_policy = self._prepend_action(result.root_action, result.base_policy)
        value = estimate_value(evaluator, self._plan_policy if result.advantage == 0 else acting_policy, budget)
        return result._replace(value=value)

    def select_plan(self, result: RolloutResult, budget: ComputeBudget) -> Ints:
        """Return the options of an open-loop plan that begins with the root action of `result`.

        The later steps are those of the given plan, unless the base policy's majority actions are significantly better.
        If `budget` does not allow that comparison, the majority actions are used unless changes have a penalty.
        """
        evaluator = self._evaluator
        planned_steps = restrict_to_later_steps(self._plan_policy, self._step)
        if not result.advantage:
            return self._find_majority_plan(result.root_action, planned_steps)
        if budget.get_remaining_seconds() < _PLAN_SELECTION_BLOCK_COUNT * evaluator.estimate_block_seconds():
            continuation = planned_steps if self._change_penalty else result.base_policy
            return self._find_majority_plan(result.root_action, continuation)
        old_plan = self._find_majority_plan(result.root_action, planned_steps)
        new_plan = self._find_majority_plan(result.root_action, result.base_policy)
        gain = estimate_gain(
            evaluator,
            convert_plan_to_policy(evaluator.counters, new_plan),
            convert_plan_to_policy(evaluator.counters, old_plan),
            budget.create_sub_budget(_FINAL_COMPARISON_FRACTION),
        )
        is_better = self._justifies_change(gain, _count_changes(new_plan, old_plan), requires_significance=True)
        return new_plan if is_better else old_plan

    def _reserve_blocks(self, budget: ComputeBudget, block_count: float) -> ComputeBudget:
        """Return a sub-budget that ends the time of `block_count` blocks before `budget`."""
        return budget.create_sub_budget(1.0, overhead_seconds=block_count * self._evaluator.estimate_block_seconds())

    def _find_majority_plan(self, root_action: Ints, continuation: Ints) -> Ints:
        """Return the options of `root_action`, and the majority options of the policy `continuation` after it."""
        policy = self._prepend_action(root_action, continuation)
        return self._evaluator.find_majority_options(policy, self._evaluator.horizon)

    def _compare_with_plan(self, root_action: Ints, base_policy: Ints, budget: ComputeBudget) -> RolloutResult:
        """Measure the policy's advantage over the plan, and keep the planned action unless `root_action` beats it."""
        resolution = self._evaluator.resolution
        change_count = _count_changes(root_action, self.planned_action)
        # The base policy was optimized to follow its own action, so the planned one also gets the plan's later steps.
        continuations = [base_policy]
        if change_count:
            reactive_rules = select_multistep_rules(base_policy)
            planned_steps = restrict_to_later_steps(self._plan_policy, self._step)
            continuations.append(concatenate_rules(reactive_rules, planned_steps))
            continuations.append(concatenate_rules(planned_steps, reactive_rules))
        planned_policies = [self._prepend_action(self.planned_action, policy) for policy in continuations]
        gain_over_no_op, gain_over_plan, *action_gains = estimate_gains(
            self._evaluator,
            self._prepend_action(root_action, base_policy),
            [NO_OP_POLICY, self._plan_policy, *planned_policies],
            budget.create_sub_budget(_PLAN_COMPARISON_FRACTION),
        )
        if not gain_over_plan.exceeds_z_score(SIGNIFICANT_Z_SCORE, resolution):
            return RolloutResult(self.planned_action, base_policy, advantage=0.0)

        advantage = gain_over_plan.mean / max(gain_over_no_op.mean, gain_over_plan.mean)
        is_resolved = resolution <= _NEGLIGIBLE_FRACTION * gain_over_plan.mean
        if not is_resolved:  # The open-loop search, which accounts for rare losses, must go on at later steps.
            advantage = min(advantage, _CLEAR_ADVANTAGE)
        best_index = min(range(len(continuations)), key=lambda index: action_gains[index].mean)
        # A plan that is nearly as good will also be replanned at each step, which its score here does not show.
        requires_significance = advantage <= _CLEAR_ADVANTAGE
        if not self._justifies_change(action_gains[best_index], change_count, requires_significance):
            root_action = self.planned_action
            base_policy = continuations[best_index]
        elif not is_resolved:
            comparison_budget = budget.create_sub_budget(_FINAL_COMPARISON_FRACTION)
            root_action = self._restore_planned_options(root_action, base_policy, comparison_budget)
        return RolloutResult(root_action, base_policy, advantage)

    def _search_root_actions(self, root_action: Ints, base_policy: Ints, budget: ComputeBudget) -> Ints:
        """Improve `root_action` by hill climbing. Each round runs successive halving among its neighbors."""
        for remaining_rounds in range(_MAX_ROUND_COUNT, 0, -1):
            if self._evaluator.count_affordable_blocks(budget) < _MIN_CANDIDATE_COUNT + 1:
                break
            candidates, is_exhaustive = self._list_neighbors(root_action)
            round_budget = budget.create_sub_budget(1.0 if is_exhaustive else 1 / remaining_rounds)
            affordable_blocks = self._evaluator.count_affordable_blocks(round_budget)
            max_candidate_count = max(int(affordable_blocks / _MIN_BLOCKS_PER_CANDIDATE), _MIN_CANDIDATE_COUNT)
            policies = [self._prepend_action(candidate, base_policy) for candidate in candidates[:max_candidate_count]]
            max_block_count = MAX_BLOCKS_PER_POLICY * (len(policies) + _EXTRA_POLICY_COUNT)
            block_count = min(self._evaluator.count_affordable_blocks(round_budget), max_block_count)
            incumbent = self._prepend_action(root_action, base_policy)
            best = run_successive_halving(self._evaluator, incumbent, policies, block_count, round_budget)
            if best is None or not best.gain.exceeds_z_score(PROBABLE_Z_SCORE):
                break
            root_action = self._evaluator.find_majority_options(policies[best.candidate_index], self._step)
            if is_exhaustive or budget.is_exhausted:
                break
        return root_action

    def _list_neighbors(self, root_action: Ints) -> tuple[list[Ints], bool]:
        """Return the planned action, and the actions with one option removed, added or replaced.

        The second result tells whether only one option fits in a step, so that there are no other actions.
        """
        current_options = (self._evaluator.counters.decision_step == self._step).nonzero()[0]
        unused_options = self._rng.permutation(np.setdiff1d(current_options, root_action))
        max_option_count = len(self._drop_infeasible_options(np.append(root_action, unused_options)))
        can_add_option = not len(root_action) or max_option_count > len(root_action)
        reduced_actions = [np.delete(root_action, index) for index in range(len(root_action))]

        neighbors = [self.planned_action] if _count_changes(root_action, self.planned_action) else []
        neighbors += reduced_actions
        for option in unused_options[:_MAX_ADDED_OPTION_COUNT].tolist():
            # The new option comes first, which gives it priority for shared resources.
            if can_add_option:
                neighbors.append(np.append(option, root_action))
            if reduced_actions:
                neighbors.append(np.append(option, reduced_actions[self._rng.integers(len(reduced_actions))]))
        if self._evaluator.has_checked_conditions:
            return self._make_actions_legal(neighbors, root_action), len(current_options) <= 1
        return neighbors, max_option_count <= 1

    def _make_actions_legal(self, actions: list[Ints], root_action: Ints) -> list[Ints]:
        """Return the distinct legal joint actions other than `root_action` that are closest to `actions`.

        Each keeps its first option. It loses the options that conflict with that, and gains those that it needs.
        """
        actions_by_options = {}
        for action in actions:
            ground_actions = self._evaluator.counters.ground_action[action]
            rules = create_rules(np.tile(ground_actions, 2), self._step, self._step)  # One may need a later one.
            rules[:1, RuleColumn.JOINT_MODE] = JointMode.FORCED
            legal_action = self._evaluator.find_legal_options(rules)
            if legal_action is not None and _count_changes(legal_action, root_action):
                actions_by_options[legal_action.tobytes()] = legal_action
        return list(actions_by_options.values())

    def _restore_planned_options(self, root_action: Ints, base_policy: Ints, budget: ComputeBudget) -> Ints:
        """Return `root_action` with the planned options that it drops, unless dropping them has a significant gain.

        Such an option may prevent a loss that is too rare for rollouts to detect.
        """
        dropped_options = np.setdiff1d(self.planned_action, root_action)
        if not len(dropped_options):
            return root_action
        restored_action = self._drop_infeasible_options(np.append(root_action, dropped_options))
        policy = self._prepend_action(root_action, base_policy)
        gain = estimate_gain(self._evaluator, policy, self._prepend_action(restored_action, base_policy), budget)
        return root_action if self._justifies_change(gain, 0, requires_significance=True) else restored_action

    def _justifies_change(self, gain: PairedDifference[float], change_count: int, requires_significance: bool) -> bool:
        """Return whether `gain` exceeds its error, the resolution, and the penalty for `change_count` changes."""
        z_score = SIGNIFICANT_Z_SCORE if requires_significance or self._was_recommended else TIE_BREAKING_Z_SCORE
        return gain.exceeds_z_score(z_score, self._evaluator.resolution + self._change_penalty * change_count)

    def _drop_infeasible_options(self, options: Ints) -> Ints:
        """Return those of the current step's `options` that fit the limits if they are taken in the given order."""
        return self._evaluator.find_majority_options(self._prepend_action(options, NO_OP_POLICY), self._step)

    def _prepend_action(self, root_action: Ints, base_policy: Ints) -> Ints:
        """Return the policy that takes `root_action` at the current step, and then follows `base_policy`."""
        ground_actions = self._evaluator.counters.ground_action[root_action]
        rules = create_rules(ground_actions, self._step, self._step, joint_mode=JointMode.PLANNED)
        return np.concatenate((rules, base_policy))


def _count_changes(options: Ints, other_options: Ints) -> int:
    """Return the number of options that only one of the two arrays has."""
    return len(set(options.tolist()).symmetric_difference(other_options.tolist()))
