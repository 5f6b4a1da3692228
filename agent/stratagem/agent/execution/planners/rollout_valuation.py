"""The `ActionValuer` of the rollouts: each candidate is followed by a base policy, on common random numbers.

A screening stage selects each candidate's *continuation*, which is the base policy or the rest of the run's plan, and
drops the worst candidates if there are too many. The reported values come from new scenarios, so that selection does
not bias them.
"""

from dataclasses import dataclass

import numpy as np

from stratagem.agent.execution.planners.action_valuation import ActionEstimates
from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.execution.planners.step_options import StepOptions
from stratagem.agent.inference.paired_difference import PairedDifference
from stratagem.agent.lookahead.rollout.bernoulli_pool import PARAMETER_SAMPLE_COUNT, SAMPLE_GROUP_COUNT
from stratagem.agent.lookahead.rollout.decision_list import convert_plan_to_policy, restrict_to_later_steps
from stratagem.agent.lookahead.rollout.policy_comparison import MAX_BLOCKS_PER_POLICY
from stratagem.agent.lookahead.rollout.policy_evaluator import PolicyEvaluator
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, States
from stratagem.agent.runtime.budget import ComputeBudget

_SCREENING_FRACTION = 0.3  # Of the budget.
_MIN_CANDIDATE_COUNT = 16  # These are evaluated even if the budget does not allow it.


@dataclass(frozen=True)
class RolloutActionValuer:
    """Estimates the values of joint actions in the belief of one decision.

    Attributes:
        context: The decision.
        evaluator: Its simulator.
        base_policy: Its decision list for the later steps.
    """

    context: DecisionContext
    evaluator: PolicyEvaluator
    base_policy: Ints

    def __call__(self, candidates: States, budget: ComputeBudget, /) -> ActionEstimates:
        """Return the values of `candidates` [candidate, action], as many as `budget` allows."""
        context = self.context
        counters = self.evaluator.counters
        step = context.current_step
        planned_options = context.plan_space.find_options(context.seed_plan)
        options = StepOptions(context.plan_space, step, planned_options).find_options(candidates)
        means, stderrs, difference_stderrs = np.full((3, len(candidates)), np.nan)
        is_valid = (options != UNKNOWN).all(axis=1)
        if not is_valid[0]:
            return ActionEstimates("rollouts", means, stderrs, difference_stderrs)

        is_decided_now = counters.decision_step == step
        is_decided_now[counters.mandatory_options] = False
        first_rules = [convert_plan_to_policy(counters, row[is_decided_now[row]]) for row in options[is_valid]]
        later_options = planned_options[counters.decision_step[planned_options] <= context.model.horizon]
        planned_steps = restrict_to_later_steps(convert_plan_to_policy(counters, later_options), step)
        selected, policies = self._screen_candidates(first_rules, [planned_steps, self.base_policy], budget)
        samples = self._sample_values(policies, budget)
        values = PairedDifference.from_clustered_samples(samples, PARAMETER_SAMPLE_COUNT)
        differences = PairedDifference.from_clustered_samples(samples - samples[0], PARAMETER_SAMPLE_COUNT)

        indices = np.flatnonzero(is_valid)[selected]
        means[indices] = values.mean
        stderrs[indices] = np.hypot(values.stderr, self.evaluator.resolution)
        difference_stderrs[indices] = np.hypot(differences.stderr, self.evaluator.resolution)
        return ActionEstimates("rollouts", means, stderrs, difference_stderrs, is_lower_bound=True)

    def _screen_candidates(
        self, first_rules: list[Ints], continuations: list[Ints], budget: ComputeBudget
    ) -> tuple[Ints, list[Ints]]:
        """Return the indices of the candidates to evaluate, which begin with 0, and the policy of each."""
        screening_budget = budget.create_sub_budget(_SCREENING_FRACTION)
        screened_count = int(self.evaluator.count_affordable_blocks(screening_budget) / len(continuations))
        policies = [
            np.concatenate((rules, continuation))
            for rules in first_rules[: max(screened_count, _MIN_CANDIDATE_COUNT)]
            for continuation in continuations
        ]
        means = self._sample_values(policies, screening_budget).mean(axis=1).reshape(-1, len(continuations))
        best_means = means.max(axis=1)
        # The advised action and the one after it, which is the no-op, are always kept.
        best_means[:2] = np.inf
        kept_count = max(int(self.evaluator.count_affordable_blocks(budget)), _MIN_CANDIDATE_COUNT)
        selected = np.argsort(-best_means, kind="stable")[:kept_count]
        return selected, [policies[index * len(continuations) + means[index].argmax()] for index in selected.tolist()]

    def _sample_values(self, policies: list[Ints], budget: ComputeBudget) -> Floats:
        """Return the values [policy, sample] on at least one block, in rounds that cover all parameter samples."""
        block_count = int(
            np.clip(self.evaluator.count_affordable_blocks(budget) / len(policies), 1, SAMPLE_GROUP_COUNT)
        )
        rounds = [self.evaluator.sample_values(policies, block_count, budget)]
        while block_count == SAMPLE_GROUP_COUNT and len(rounds) * block_count < MAX_BLOCKS_PER_POLICY:
            if self.evaluator.count_affordable_blocks(budget) < block_count * len(policies):
                break
            rounds.append(self.evaluator.sample_values(policies, block_count, budget))
        return np.concatenate(rounds, axis=1)
