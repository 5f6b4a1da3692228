"""Open-loop feedback control (OLFC): optimize a fixed plan for the remaining steps, and execute its first action.

The plan uses all observations so far, but assumes that there will be no more, so it never acts to gain information.

A run must always get a plan. Goals that can no longer be met are therefore dropped, since one of them would make all
plans score alike, and limits that no plan can meet are relaxed. If merely setting up a search over all steps would
exceed the time limit, a mission that has only rewards is planned over fewer steps.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stratagem.agent.errors import Infeasible
from stratagem.agent.execution.overheads import estimate_decision_overheads
from stratagem.agent.execution.planners.candidate_plan import (
    CandidatePlan,
    evaluate_candidate,
    list_other_goals,
    retract_current_observations,
)
from stratagem.agent.execution.planners.interface import PlannerInput, PlannerOutput, WarmStart
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.requests import Genetics, InferenceMethod, Settings
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.conflict_sets import find_maximal_feasible_subset
from stratagem.agent.search.hysteresis import apply_hysteresis
from stratagem.agent.search.portfolio import PortfolioSearch, SearchResult
from stratagem.agent.search.problem import SEARCH_END_FRACTION

_OVERRUN_FRACTION = 1 / 3  # The part of a search's fixed cost that it incurs after its time limit.
_TRUNCATED_OVERHEAD_FRACTION = 0.4  # Of the remaining time, for the fixed cost of a search with a truncated horizon.
_MIN_TRUNCATED_OVERHEAD_SECONDS = 0.05  # A lower fixed cost depends little on the horizon.
_PROBE_GENETIC_OPTIONS = Genetics(generations=8)  # A probe needs only one plan with a nonzero success probability.


class OpenLoopFeedbackPlanner:
    """An `OnlinePlanner` that spends its whole budget on the open-loop plan search."""

    def select_action(self, planner_input: PlannerInput, budget: ComputeBudget, warm_start: WarmStart) -> PlannerOutput:
        """Return the best open-loop plan that the search finds. The selected action is its current step."""
        overhead_seconds = estimate_search_overhead(planner_input.belief, budget, warm_start)
        is_too_large = budget.is_timed and overhead_seconds > max(budget.seconds, _MIN_TRUNCATED_OVERHEAD_SECONDS)
        if is_too_large and not planner_input.objective.predicates:
            horizon_fraction = _TRUNCATED_OVERHEAD_FRACTION * budget.get_remaining_seconds() / overhead_seconds
            candidate = _search_truncated_plan(planner_input, budget, warm_start, horizon_fraction)
        else:
            candidate = search_open_loop_plan(planner_input, budget, warm_start, 1.0)
        return evaluate_candidate(planner_input, candidate, budget, warm_start)


def _search_truncated_plan(
    planner_input: PlannerInput, budget: ComputeBudget, warm_start: WarmStart, horizon_fraction: float
) -> CandidatePlan:
    """Search for the plan with the best rewards in `horizon_fraction` of the remaining steps, or at least in one."""
    objective = planner_input.objective
    last_completed_step = planner_input.belief.history.last_completed_step
    step_count = max(int(horizon_fraction * (planner_input.belief.model.horizon - last_completed_step)), 1)
    rewards = objective.rewards.select_steps(range(last_completed_step + step_count + 1))
    truncated_input = replace(planner_input, objective=replace(objective, rewards=rewards))
    warm_start = warm_start._replace(search_slowdown=horizon_fraction * warm_start.search_slowdown)
    candidate = search_open_loop_plan(truncated_input, budget, warm_start, 1.0)
    # The search's proofs, its gain and its graph hold only for those steps.
    search_result = candidate.search_result._replace(is_complete=False)
    return candidate._replace(search_result=search_result, pruned=None, gain_over_previous_plan=None)


def search_open_loop_plan(
    planner_input: PlannerInput, budget: ComputeBudget, warm_start: WarmStart, budget_fraction: float
) -> CandidatePlan:
    """Search for the best open-loop plan with `budget_fraction` of the remaining `budget`. It never fails."""
    overrun_seconds = _OVERRUN_FRACTION * estimate_search_overhead(planner_input.belief, budget, warm_start)
    search_budget = budget.create_sub_budget(budget_fraction, overhead_seconds=overrun_seconds, min_evaluations=1)
    with suppress(Infeasible):
        return _GoalDroppingSearch(planner_input, search_budget).find_plan()
    # An observation of the current step implies an action that no plan allows. It counts once the step is completed.
    belief = retract_current_observations(planner_input.belief, search_budget, planner_input.rng)
    with suppress(Infeasible):
        return _GoalDroppingSearch(replace(planner_input, belief=belief), search_budget).find_plan()
    return CandidatePlan.create_no_op(belief)


def estimate_search_overhead(belief: Belief, budget: ComputeBudget, warm_start: WarmStart) -> float:
    """Return the seconds that a search takes even if it stops at once. Untimed budgets ignore measured speeds."""
    seconds = estimate_decision_overheads(belief).search_seconds
    return seconds * warm_start.search_slowdown if budget.is_timed else seconds


class _CompletedSearch(NamedTuple):
    """A search that has ended, and its result."""

    search: PortfolioSearch
    result: SearchResult


class _GoalDroppingSearch:
    """The plan search of one decision, repeated on fewer goals while some of them make success impossible."""

    def __init__(self, planner_input: PlannerInput, budget: ComputeBudget) -> None:
        self._input = planner_input
        self._objective = planner_input.objective
        self._budget = budget

    def find_plan(self) -> CandidatePlan:
        """Return the best plan for a maximal set of goals that can be met together.

        Raises:
            Infeasible: The evidence is impossible under every plan.
        """
        objective = self._objective
        pursued_goals = list(range(len(objective.goals)))
        first_search = self._create_search(pursued_goals)
        proved_lost_goals = frozenset[int]()
        if objective.requires_all_goals_reachable:
            proved_lost_goals = self._input.missed_goals | first_search.pruned.find_unreachable_goals()
        if proved_lost_goals:
            pursued_goals = [goal for goal in pursued_goals if goal not in proved_lost_goals]
            if pursued_goals:
                first_search = self._create_search(pursued_goals)
        completed = self._run_search(pursued_goals, first_search)

        if pursued_goals and self._may_have_conflicting_goals(completed.result):
            compatible_goals, failed_probes = self._find_compatible_goals(pursued_goals, completed.result)
            if len(compatible_goals) < len(pursued_goals) and (compatible_goals or completed.result.is_complete):
                if all(map(_is_complete, failed_probes)):
                    proved_lost_goals |= set(pursued_goals).difference(compatible_goals)
                pursued_goals = compatible_goals
                completed = self._run_search(pursued_goals)

        result, gain = self._compare_with_previous_plan(completed)
        lost_goals = list_other_goals(objective, pursued_goals) if objective.is_conjunctive else []
        return CandidatePlan(self._input.belief, result, lost_goals, first_search.pruned, gain, proved_lost_goals)

    def _create_search(
        self, goals: list[int], *, relax_limits: bool = False, settings: Settings | None = None
    ) -> PortfolioSearch:
        """Set up a search for `goals`, or for all goals if that list is empty."""
        objective = self._objective
        if 0 < len(goals) < len(objective.goals):
            objective = objective.select_goals(sorted(goals))
        return PortfolioSearch(
            self._input.belief,
            objective,
            settings or self._input.settings,
            self._budget,
            self._input.rng,
            self._input.seed_plans,
            relax_limits=relax_limits,
            stop_if_unreachable=True,
        )

    def _run_search(self, goals: list[int], search: PortfolioSearch | None = None) -> _CompletedSearch:
        """Complete `search`, or a new one for `goals`. If no plan is feasible, search again with relaxed limits."""
        with suppress(Infeasible):
            search = search or self._create_search(goals)
            return _CompletedSearch(search, search.run_to_completion())
        relaxed_search = self._create_search(goals, relax_limits=True)
        return _CompletedSearch(relaxed_search, relaxed_search.run_to_completion())

    def _may_have_conflicting_goals(self, result: SearchResult) -> bool:
        """Return whether no plan could succeed for a reason other than the time limit."""
        if not self._objective.requires_all_goals_reachable or result.can_succeed:
            return False
        return result.is_complete or not self._budget.is_past_time_fraction(SEARCH_END_FRACTION)

    def _find_compatible_goals(self, goals: list[int], result: SearchResult) -> tuple[list[int], list[PortfolioSearch]]:
        """Return a maximal subset of `goals` that can be met together, and the probe searches that failed.

        Goals of greater weight have priority.
        """
        # Monte Carlo sampling can miss a small success probability, which the factored method never does.
        method: InferenceMethod = "exact" if result.method == "exact" else "factored"
        probe_settings = Settings(method=method, genetics=_PROBE_GENETIC_OPTIONS)
        failed_probes: list[PortfolioSearch] = []

        def can_succeed(subset: list[int]) -> bool:
            probe = self._create_search(subset, relax_limits=True, settings=probe_settings)
            if probe.may_reach_all_goals():
                return True
            failed_probes.append(probe)
            return False

        goals_by_priority = sorted(goals, key=lambda goal: -self._objective.weights[goal])
        return find_maximal_feasible_subset(goals_by_priority, can_succeed), failed_probes

    def _compare_with_previous_plan(self, completed: _CompletedSearch) -> tuple[SearchResult, float | None]:
        """Keep the previous plan unless the new one is better. Return the result, and the gain if they differed."""
        previous_plan = self._input.previous_plan
        remaining_steps = slice(self._input.belief.history.last_completed_step + 1, None)
        new_plan = completed.result.plan_matrices[0]
        if previous_plan is None or np.array_equal(previous_plan[remaining_steps], new_plan[remaining_steps]):
            return completed.result, None
        return apply_hysteresis(completed.search.problem, completed.result, previous_plan)


def _is_complete(search: PortfolioSearch) -> bool:
    """Return whether a search that has ended scored or bounded every feasible plan."""
    try:
        return search.run_to_completion().is_complete
    except Infeasible:
        return False
