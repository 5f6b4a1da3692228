"""The last stage of every planner: evaluate the selected open-loop plan, and build the planner's output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from stratagem.agent.errors import Infeasible
from stratagem.agent.execution.overheads import estimate_decision_overheads
from stratagem.agent.execution.planners.interface import PlannerInput, PlannerOutput, WarmStart
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.conditioning import compute_belief
from stratagem.agent.inference.plan_evaluation import EvaluationOptions
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.model.objective import Objective
from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.planner import add_search_statistics, evaluate_best_plan
from stratagem.agent.search.portfolio import SearchResult

_EVALUATION_TIME_FRACTION = 0.05  # Of a decision's time limit, for the final evaluation.
_REWARD_SAMPLING_FRACTION = 0.2  # Of that, for sampling a sum of rewards, whose relative error falls quickly.
_SLOWDOWN_DECAY = 0.8  # The fraction of a measured slowdown that the next decision still assumes.


class CandidatePlan(NamedTuple):
    """An open-loop plan before its final evaluation.

    Attributes:
        belief: The belief to evaluate it under.
        search_result: The plan with its alternatives and its safest fallback, and what the search proved.
        lost_goals: The indices of the goals that were dropped from a conjunctive objective.
        pruned: The unrolled graph of the decision, with the open actions as its inputs, if the planner built it.
        gain_over_previous_plan: The gain over the rest of the previous plan, if the two were compared.
        proved_lost_goals: The goals that provably cannot be met together with the pursued ones.
    """

    belief: Belief
    search_result: SearchResult
    lost_goals: list[int]
    pruned: PrunedGraph | None
    gain_over_previous_plan: float | None = None
    proved_lost_goals: frozenset[int] = frozenset()

    @classmethod
    def from_plan_matrix(
        cls,
        belief: Belief,
        plan_matrix: States,
        lost_goals: Sequence[int] = (),
        pruned: PrunedGraph | None = None,
        proved_lost_goals: frozenset[int] = frozenset(),
    ) -> Self:
        """Wrap a `plan_matrix` [step, action] that no search produced."""
        result = SearchResult(plan_matrix[None], plan_matrix, is_complete=False, method="sampled", can_succeed=True)
        return cls(belief, result, list(lost_goals), pruned, proved_lost_goals=proved_lost_goals)

    @classmethod
    def create_no_op(cls, belief: Belief) -> Self:
        """Return the plan without further actions, for when every feasible plan contradicts the evidence."""
        plan_matrix = belief.history.executed_actions
        return cls.from_plan_matrix(belief, plan_matrix, pruned=prune_to_objective(belief, plan_matrix))

    @property
    def plan_matrix(self) -> States:
        """The plan, as [step, action]."""
        plan_matrix: States = self.search_result.plan_matrices[0]
        return plan_matrix


def evaluate_candidate(
    planner_input: PlannerInput, candidate: CandidatePlan, budget: ComputeBudget, warm_start: WarmStart
) -> PlannerOutput:
    """Compute the statistics of `candidate`, and return it as a planner's output.

    The evaluation may replace the plan by the search's safest plan if its chance constraints are not confirmed, or by
    the no-op plan if the evidence is impossible under it. The output's warm start is `warm_start` with the lost goals
    and the measured slowdown.
    """
    objective = planner_input.objective
    rng = planner_input.rng
    seconds = budget.allocate_seconds(_EVALUATION_TIME_FRACTION)
    sampling_fraction = 1.0 if objective.predicates else _REWARD_SAMPLING_FRACTION
    options = EvaluationOptions(planner_input.settings.method, seconds, False, sampling_fraction=sampling_fraction)
    start_seconds = budget.elapsed_seconds
    try:
        pursued = drop_goals(objective, candidate.lost_goals)
        plan, plan_matrix = evaluate_best_plan(candidate.belief, pursued, candidate.search_result, options, rng)
    except Infeasible:  # Only the search's approximation found the evidence possible under the plan.
        candidate = CandidatePlan.create_no_op(retract_current_observations(planner_input.belief, budget, rng))
        plan, plan_matrix = evaluate_best_plan(candidate.belief, objective, candidate.search_result, options, rng)
    plan = add_search_statistics(plan, budget, optimal=candidate.search_result.is_optimal)

    slowdown = (budget.elapsed_seconds - start_seconds) / estimate_evaluation_seconds(candidate.belief, budget)
    next_warm_start = warm_start._replace(
        lost_goals=tuple(candidate.lost_goals),
        evaluation_slowdown=max(slowdown, _SLOWDOWN_DECAY * warm_start.evaluation_slowdown),
    )
    is_same_plan = (plan_matrix == candidate.plan_matrix).all()
    return PlannerOutput(
        plan=plan,
        plan_matrix=plan_matrix,
        lost_goals=candidate.lost_goals,
        pruned=candidate.pruned,
        warm_start=next_warm_start,
        gain_over_previous_plan=candidate.gain_over_previous_plan if is_same_plan else None,
        proved_lost_goals=candidate.proved_lost_goals,
    )


def estimate_evaluation_seconds(belief: Belief, budget: ComputeBudget) -> float:
    """Return the cost model's time for `evaluate_candidate`, which is expected to use half of its allocation."""
    allocated_seconds = budget.allocate_seconds(_EVALUATION_TIME_FRACTION)
    return estimate_decision_overheads(belief).evaluation_seconds + allocated_seconds / 2


def prune_to_objective(belief: Belief, plan_matrix: States) -> PrunedGraph:
    """Return the part of the unrolled graph that the predicates and the remaining rewards depend on.

    Entries of `plan_matrix` may be `OPEN`.
    """
    objective = belief.model.objective
    reward_variables = objective.rewards.variables
    first_variable = belief.model.get_variable(belief.history.last_completed_step + 1, 0)
    variables = np.append(objective.predicate_variables, reward_variables[reward_variables >= first_variable])
    return belief.build_engine(plan_matrix, variables).pruned


def are_all_goals_lost(objective: Objective, lost_goals: Sequence[int]) -> bool:
    """Return whether `objective` has goals, and `lost_goals` lists all of them."""
    return 0 < len(objective.goals) <= len(lost_goals)


def list_other_goals(objective: Objective, goals: Sequence[int]) -> list[int]:
    """Return the indices of the goals of `objective` that are not in `goals`, in ascending order."""
    return sorted(set(range(len(objective.goals))).difference(goals))


def drop_goals(objective: Objective, lost_goals: Sequence[int]) -> Objective:
    """Return `objective` without `lost_goals`. If all goals are lost, return it unchanged, as it needs at least one."""
    if 0 < len(lost_goals) < len(objective.goals):
        return objective.select_goals(list_other_goals(objective, lost_goals))
    return objective


def retract_current_observations(belief: Belief, budget: ComputeBudget, rng: np.random.Generator) -> Belief:
    """Return the belief given the completed steps alone, or `belief` itself if that cannot be computed."""
    history = belief.history.truncate_observations(belief.history.last_completed_step)
    earlier_belief = compute_belief(belief.model, history, rng, budget) or belief
    return replace(earlier_belief, inapplicable_steps=belief.inapplicable_steps)
