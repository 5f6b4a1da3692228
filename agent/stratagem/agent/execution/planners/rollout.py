"""The online planner that selects the action by Monte Carlo rollouts (see `lookahead.policy_improvement`).

A decision has three stages:

1. Search for the best open-loop plan, the baseline. Its time shrinks as the policy's advantage over it grows.
2. Improve the base policy, and select the current action by rollouts.
3. Complete that action to an open-loop plan, and check that plan against the chance constraints.
"""

from dataclasses import replace
from math import hypot
from typing import override

import numpy as np

from stratagem.agent.execution.planners.candidate_plan import CandidatePlan, are_all_goals_lost, list_other_goals
from stratagem.agent.execution.planners.interface import PlannerOutput
from stratagem.agent.execution.planners.lookahead_base import (
    DEFAULT_SEARCH_FRACTION,
    DecisionContext,
    LookaheadPlanner,
    PolicyValue,
)
from stratagem.agent.execution.planners.open_loop import search_open_loop_plan
from stratagem.agent.execution.planners.rollout_valuation import RolloutActionValuer
from stratagem.agent.inference.belief.filtering import WindowFilter
from stratagem.agent.lookahead.policies.selection import REVIEW_INTERVAL
from stratagem.agent.lookahead.policy_improvement import RolloutResult, RolloutSearch
from stratagem.agent.lookahead.resolution import has_dominant_weight
from stratagem.agent.lookahead.rollout.inputs import PARTICLE_COUNT
from stratagem.agent.lookahead.rollout.policy_evaluator import PolicyEvaluator
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cpu import count_cpus

# The baseline search's fraction of the time, interpolated by the policy's advantage (see `WarmStart`).
_SEARCH_FRACTION_BY_ADVANTAGE = {0.0: 0.8, 0.03: 0.6, 0.3: 0.3}
_DECISIVE_ADVANTAGE = 0.4  # From here on, the baseline is searched for only every `REVIEW_INTERVAL` steps.
_COMPLETION_TIME_FRACTION = 0.13  # Left for the search of stage 3.
_MAX_COMPLETION_OVERHEAD_FRACTION = 0.08  # No time is left for that search if the searches' fixed costs take more.
_ACTION_SELECTION_FRACTION = 0.94  # Of the rollouts' budget. The rest selects the plan that stage 3 starts from.
_MIN_BLOCK_COUNT = 256  # Under an evaluation limit. Fewer blocks of scenarios cannot compare the current actions.
_MIN_RESOLVABLE_RISK = 0.01  # Rollouts cannot tell whether a policy meets a smaller bound.
_METHOD = "rollouts"


class RolloutPlanner(LookaheadPlanner):
    """An `OnlinePlanner` that uses rollouts, even where a belief tree would fit."""

    @override
    def plan_closed_loop(self, context: DecisionContext) -> PlannerOutput:
        return plan_with_rollouts(context)


def plan_with_rollouts(context: DecisionContext) -> PlannerOutput:
    """Decide by rollouts with the remaining budget, or by open-loop feedback where they cannot be trusted."""
    lacks_required_search = context.requires_search and not (context.baseline or context.has_time_to_search)
    if not context.has_feasible_choice or lacks_required_search:
        return context.plan_open_loop()
    if context.baseline is None:
        search_fraction = _choose_search_fraction(context)
        if search_fraction is not None and context.has_time_to_search:
            context.search_baseline(search_fraction)
    lost_goals = _find_lost_goals(context)
    is_time_exhausted = context.baseline is not None and not context.budget.get_remaining_seconds()
    if is_time_exhausted or are_all_goals_lost(context.objective, lost_goals):
        return context.plan_open_loop()
    return _RolloutDecision(context, lost_goals).compute_output()


def _was_already_decided(context: DecisionContext) -> bool:
    """Return whether the previous decision recommended an action for this same step, and not provisionally."""
    return context.warm_start.decided_step == context.current_step


def _choose_search_fraction(context: DecisionContext) -> float | None:
    """Return the baseline search's fraction of the time, or None to skip it because the policy is far ahead."""
    advantage = context.warm_start.policy_advantage
    if _was_already_decided(context) and advantage and not context.requires_search:
        return None
    if context.warm_start.comparison_record.streak > 0 and not context.model.objective.rewards.is_empty:
        return None  # The value function leads, and a search for rewards may overrun its short part of a comparison.
    fractions = list(_SEARCH_FRACTION_BY_ADVANTAGE.values())
    if has_dominant_weight(context.model):
        return max(fractions)
    absolute_step = context.belief.history.step_offset + context.current_step
    if advantage is None or absolute_step % REVIEW_INTERVAL == 0:
        return DEFAULT_SEARCH_FRACTION
    if context.requires_search or advantage < _DECISIVE_ADVANTAGE:
        return float(np.interp(advantage, list(_SEARCH_FRACTION_BY_ADVANTAGE), fractions))
    return None


def _find_lost_goals(context: DecisionContext) -> list[int]:
    """Return the goals that the rollouts must ignore, since one of them would make all policies score alike."""
    objective = context.objective
    baseline = context.baseline
    if baseline and objective.is_conjunctive:
        return baseline.lost_goals
    if not objective.requires_all_goals_reachable:
        return []
    pruned = baseline.pruned if baseline and baseline.pruned else context.pruned
    missed_goals = context.planner_input.missed_goals
    return sorted(missed_goals.union(context.warm_start.lost_goals, pruned.find_unreachable_goals()))


class _RolloutDecision:
    """Stages 2 and 3 of one decision."""

    def __init__(self, context: DecisionContext, lost_goals: list[int]) -> None:
        planner_input = context.planner_input
        objective = context.objective
        self._context = context
        self._baseline = context.baseline
        self._reported_lost_goals = lost_goals if objective.is_conjunctive else []
        self._reference_plan = self._baseline.plan_matrix if self._baseline else context.seed_plan
        belief_updater = WindowFilter(context.model, planner_input.settings.seed)
        self._evaluator = PolicyEvaluator(
            context.belief,
            belief_updater.sample_states(context.belief, PARTICLE_COUNT, planner_input.rng),
            context.constraint_counters,
            list_other_goals(objective, lost_goals),
            objective,
            planner_input.settings.cores or count_cpus(),
            planner_input.rng,
        )
        self._search = RolloutSearch(
            self._evaluator,
            context.plan_space.find_options(self._reference_plan),
            planner_input.settings.change_penalty,
            _was_already_decided(context) and not self._baseline,
            planner_input.rng,
        )

    def compute_output(self) -> PlannerOutput:
        """Run the rollouts, and return their action with a plan.

        Return the baseline instead if that plan is too risky, or if there is no time to compare the two.
        """
        context = self._context
        budget = self._create_rollout_budget()
        selection_budget = budget.create_sub_budget(_ACTION_SELECTION_FRACTION)
        if self._baseline and not self._search.can_compare_with_plan(selection_budget):
            return context.plan_open_loop()
        result = self._search.select_root_action(context.warm_start.base_policy, selection_budget)
        context.update_warm_start(
            context.warm_start._replace(
                base_policy=result.base_policy, policy_advantage=result.advantage, belief_tree=None
            )
        )

        overrules = set(result.root_action.tolist()) != set(self._search.planned_action.tolist())
        candidate = self._build_candidate(result, budget, overrules=overrules)
        output = None if candidate is None else context.evaluate_candidate(candidate)
        if output is None or (self._baseline and overrules and _violates_chance_constraint(output)):
            return context.add_lookahead_summary(context.plan_open_loop(), _METHOD, None, overrules=False)

        # A run meets its chance constraints with a fixed plan at each step, so it may be unable to follow the policy.
        is_value_valid = output.lost_goals == self._reported_lost_goals and not context.objective.constraints
        if is_value_valid:
            output = output._replace(action_valuer=RolloutActionValuer(context, self._evaluator, result.base_policy))
        policy_value = None
        if result.value is not None and is_value_valid:
            policy_value = PolicyValue(result.value.mean, hypot(result.value.stderr, self._evaluator.resolution))
        return context.add_lookahead_summary(output, _METHOD, policy_value, overrules=overrules)

    def _create_rollout_budget(self) -> ComputeBudget:
        """Return the budget of the rollouts, whose evaluations are blocks of scenarios."""
        context = self._context
        seconds = context.budget.get_remaining_seconds()
        search_count = 2 if self._baseline else 1
        max_overhead_seconds = _MAX_COMPLETION_OVERHEAD_FRACTION / search_count * context.budget.seconds
        if context.search_overhead_seconds <= max_overhead_seconds:
            seconds *= 1 - context.adjust_search_fraction(_COMPLETION_TIME_FRACTION)
        return context.budget.create_stage_budget(seconds, max(context.budget.max_evaluations, _MIN_BLOCK_COUNT))

    def _build_candidate(
        self, result: RolloutResult, rollout_budget: ComputeBudget, *, overrules: bool
    ) -> CandidatePlan | None:
        """Return the open-loop plan to report, or None if the rollouts' action must yield to the baseline."""
        context = self._context
        baseline = self._baseline
        has_time_to_search = context.has_time_to_search
        should_resume_search = has_time_to_search and result.advantage == 0  # Feedback gains nothing here.
        if baseline and not overrules and (baseline.search_result.is_optimal or not should_resume_search):
            return baseline
        if should_resume_search:
            seeded_input = replace(context.planner_input, seed_plans=[self._reference_plan])
            return search_open_loop_plan(seeded_input, context.budget, context.warm_start, 1.0)
        plan_matrix = context.plan_space.decode_options(self._search.select_plan(result, rollout_budget))
        if baseline and overrules and self._has_unresolvable_constraint():
            # The policy's gain may come from a risk that is too small for rollouts to detect.
            nominal_plan = context.create_candidate(plan_matrix, self._reported_lost_goals)
            if _violates_chance_constraint(context.evaluate_candidate(nominal_plan)):
                return None
        return context.complete_plan(plan_matrix, self._reported_lost_goals)

    def _has_unresolvable_constraint(self) -> bool:
        """Return whether a remaining risk budget is below what rollouts can resolve."""
        return any(
            min(constraint.max_probability, 1 - constraint.min_probability) < _MIN_RESOLVABLE_RISK
            for constraint in self._context.objective.constraints
        )


def _violates_chance_constraint(output: PlannerOutput) -> bool:
    """Return whether the evaluated plan violates an entry of the mission's `constraints`."""
    return any(field_path.startswith("constraints[") for field_path in output.plan.violated)
