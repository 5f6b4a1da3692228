"""Chooses the base policy of one decision: a start by successive halving, then local search with restarts.

A *review* tries all templates, and restarts. It happens at a run's first rollouts and every
`REVIEW_INTERVAL` steps. Other decisions continue from the previous policy, and try only a few templates.
"""

import numpy as np

from stratagem.agent.lookahead.policies.policy_search import optimize_policy
from stratagem.agent.lookahead.policies.templates import build_initial_policies
from stratagem.agent.lookahead.rollout.decision_list import (
    GUARD_LENGTH,
    NO_OP_POLICY,
    RuleColumn,
    concatenate_rules,
    select_multistep_rules,
)
from stratagem.agent.lookahead.rollout.policy_comparison import PROBABLE_Z_SCORE, SIGNIFICANT_Z_SCORE, estimate_gain
from stratagem.agent.lookahead.rollout.policy_evaluator import PolicyEvaluator
from stratagem.agent.lookahead.rollout.successive_halving import run_successive_halving
from stratagem.agent.runtime.arrays import Ints
from stratagem.agent.runtime.budget import ComputeBudget

REVIEW_INTERVAL = 10  # Steps.

# Fractions of the budget that remains at each point.
_REVIEW_START_FRACTION = 0.25  # To choose the starting policy in a review.
_START_FRACTION = 0.08  # To choose it in another decision.
_SEARCH_FRACTION = 0.55  # For local search with its restarts.
_EMPTY_START_FRACTION = 0.2  # Of that, for a first search that must start from the no-op policy.
_RESTART_FRACTION = 0.4
_RESTART_COMPARISON_FRACTION = 0.1

# The choice of the starting policy.
_SAMPLED_TEMPLATE_COUNT = 6  # Outside a review.
_MIN_CANDIDATE_COUNT = 3
_MIN_BLOCKS_PER_CANDIDATE = 2
_MAX_BLOCKS_PER_CANDIDATE = 32

# Restarts.
_MAX_RESTART_COUNT = 4
_MAX_PROGRESS_FOR_RESTARTS = 0.6  # The fraction of the search's budget after which there are none.
_MAX_PROGRESS_FOR_NEXT_RESTART = 0.8
_BLOCKS_PER_RESTART_CANDIDATE = 6  # The budget needed for each starting point that is screened.
_MIN_DIFFERENT_FRACTION = 0.9  # Of the samples, in which a starting point must score differently from the incumbent.


class BasePolicySelector:
    """Searches for the base policy of one decision.

    Args:
        evaluator: Simulates policies from the current belief.
        plan_policy: The best known open-loop plan, as a decision list.
        rng: The source of the search's random choices.
    """

    def __init__(self, evaluator: PolicyEvaluator, plan_policy: Ints, rng: np.random.Generator) -> None:
        self._evaluator = evaluator
        self._plan_policy = plan_policy
        self._rng = rng

    def select_policy(self, previous_policy: Ints | None, budget: ComputeBudget) -> Ints:
        """Return a policy for all remaining steps, using part of `budget`. `previous_policy` is the last decision's."""
        evaluator = self._evaluator
        is_review = previous_policy is None or evaluator.absolute_step % REVIEW_INTERVAL == 0
        policy = NO_OP_POLICY if previous_policy is None else self._drop_stale_rules(previous_policy)
        if previous_policy is not None and evaluator.count_affordable_blocks(budget) < _MIN_CANDIDATE_COUNT + 1:
            return policy if len(policy) else self._plan_policy
        start_budget = budget.create_sub_budget(_REVIEW_START_FRACTION if is_review else _START_FRACTION)
        policy = self._select_starting_policy(policy, is_review, start_budget)

        search_budget = budget.create_sub_budget(_SEARCH_FRACTION)
        first_fraction = _EMPTY_START_FRACTION if is_review and not len(policy) else 1.0
        policy = optimize_policy(evaluator, policy, search_budget.create_sub_budget(first_fraction), self._rng)
        return self._search_with_restarts(policy, search_budget) if is_review else policy

    def _drop_stale_rules(self, policy: Ints) -> Ints:
        """Remove the rules for completed steps, and those for schedules, whose indices change at each decision."""
        ground_action_count = self._evaluator.rollout_model.rule_initialization.ground_action_count
        is_unexpired = policy[:, RuleColumn.LAST_STEP] >= self._evaluator.current_step
        rules: Ints = policy[is_unexpired & (policy[:, RuleColumn.GROUND_ACTION] < ground_action_count)]
        return rules

    def _select_starting_policy(self, previous_policy: Ints, is_review: bool, budget: ComputeBudget) -> Ints:
        """Return the best of the previous policy, the plan and the templates."""
        evaluator = self._evaluator
        plan_policy = self._plan_policy
        if is_review:
            candidates = build_initial_policies(evaluator, plan_policy)
        else:
            templates = build_initial_policies(evaluator, plan_policy, [1 + evaluator.absolute_step % GUARD_LENGTH])
            candidates = [templates[index] for index in self._rng.permutation(len(templates))[:_SAMPLED_TEMPLATE_COUNT]]
        incumbent = plan_policy
        if len(previous_policy):
            incumbent = previous_policy
            # The plan may have improved, so it is tried instead of the policy's rules for single steps.
            reactive_rules = select_multistep_rules(previous_policy)
            hybrids = [concatenate_rules(reactive_rules, plan_policy), concatenate_rules(plan_policy, reactive_rules)]
            candidates = [*hybrids, plan_policy, *candidates]
        affordable_blocks = evaluator.count_affordable_blocks(budget)
        candidates = candidates[: int(max(affordable_blocks / _MIN_BLOCKS_PER_CANDIDATE, _MIN_CANDIDATE_COUNT))]
        block_count = min(affordable_blocks, _MAX_BLOCKS_PER_CANDIDATE * len(candidates))
        best = run_successive_halving(evaluator, incumbent, candidates, block_count, budget)
        if best is not None and best.gain.exceeds_z_score(PROBABLE_Z_SCORE):
            return candidates[best.candidate_index]
        return incumbent

    def _search_with_restarts(self, policy: Ints, budget: ComputeBudget) -> Ints:
        """If the first search has stalled early, search from the best templates that behave differently from it."""
        evaluator = self._evaluator
        if budget.progress >= _MAX_PROGRESS_FOR_RESTARTS:
            return policy
        templates = build_initial_policies(evaluator, self._plan_policy)
        templates = templates[: int(evaluator.count_affordable_blocks(budget) / _BLOCKS_PER_RESTART_CANDIDATE)]
        if not templates:
            return policy
        scores = evaluator.sample_scores([policy, *templates], 1, budget)
        is_different = (scores[1:] != scores[0]).mean(axis=1) > _MIN_DIFFERENT_FRACTION
        # Templates with equal scores are taken to be the same policy.
        _, best_first = np.unique(-scores[1:].mean(axis=1)[is_different], return_index=True)
        for index in is_different.nonzero()[0][best_first[:_MAX_RESTART_COUNT]]:
            if budget.progress > _MAX_PROGRESS_FOR_NEXT_RESTART:
                break
            candidate = optimize_policy(
                evaluator, templates[index], budget.create_sub_budget(_RESTART_FRACTION), self._rng
            )
            comparison_budget = budget.create_sub_budget(_RESTART_COMPARISON_FRACTION)
            if estimate_gain(evaluator, candidate, policy, comparison_budget).exceeds_z_score(SIGNIFICANT_Z_SCORE):
                policy = candidate
        return policy
