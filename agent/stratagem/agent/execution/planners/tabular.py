"""The online planner of a run on the tabular engine.

It uses dynamic programming on a flat or a factored model (see `preparation`). Where those lack one of the
mission's limits or are too large, it uses open-loop feedback control with the local search.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stratagem.agent.execution.planners.action_valuation import ActionValuer, shift_valuer
from stratagem.agent.execution.planners.factored_policy import (
    continue_solution,
    find_legal_actions,
    locate_factored_belief,
    plan_factored,
)
from stratagem.agent.execution.planners.flat_policy import (
    FlatSolution,
    plan_flat,
)
from stratagem.agent.execution.planners.interface import WarmStart
from stratagem.agent.execution.planners.joint_action_decision import JointActionDecision
from stratagem.agent.execution.planners.preparation import prepare_large_solutions, prepare_solutions
from stratagem.agent.execution.planners.tabular_legality import find_doubtful_conditions, remove_illegal_overrides
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.objective import Objective
from stratagem.agent.requests import Settings
from stratagem.agent.responses import LookaheadSummary
from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.factored.value_iteration import FactoredSolution
from stratagem.agent.tabular.filtering import TabularBelief
from stratagem.agent.tabular.flattening import FlatteningOptions, get_flat_model
from stratagem.agent.tabular.joint_actions import has_limits_across_steps
from stratagem.agent.tabular.open_loop_problem import OpenLoopRequest
from stratagem.agent.tabular.planner import (
    locate_open_loop_belief,
    reserve_evaluation_time,
    reserve_repeating_plan_time,
    search_open_loop_plan,
)
from stratagem.agent.tabular.planning_belief import add_early_evidence, locate_belief


class TabularChoice(NamedTuple):
    """A decision.

    Attributes:
        plan_matrix: [step, action] an open-loop plan that begins with the selected action.
        warm_start: The warm start of the next decision.
        lookahead: The result of dynamic programming, if it selected the action.
        is_optimal: Whether no other open-loop plan is better.
        violated: The field paths of the `legal` conditions because of which a pin or a ban is ignored.
        action_valuer: Evaluates other actions, in the units of `lookahead`.
    """

    plan_matrix: States
    warm_start: WarmStart
    lookahead: LookaheadSummary | None = None
    is_optimal: bool = False
    violated: Sequence[str] = ()
    action_valuer: ActionValuer | None = None


def prepare_tabular_warm_start(model: CompiledMission, settings: Settings) -> WarmStart:
    """Solve a mission before its run. The result has no solution if the run uses open-loop feedback control.

    Raises:
        NotTabularError: The mission is too large even without its observations.
    """
    if settings.policy == "replan" and not has_limits_across_steps(model):
        solutions = prepare_solutions(model, settings.start_budget().nominal_seconds)
        flat, factored = solutions if any(solutions) else prepare_large_solutions(model)
        if flat or factored:
            return WarmStart(
                flat_solution=flat, factored_solution=factored and factored.run_backups_until_useful(step=2)
            )
    get_flat_model(model, FlatteningOptions(observations="none"))
    return WarmStart()


class TabularPlanner:
    """The planner of one decision.

    Args:
        belief: The posterior, which has a current step.
        objective: The objective from that step on.
        request: The earlier plans, and the penalty for departing from the last.
        budget: The decision's budget.
        rng: The random generator.
    """

    def __init__(
        self,
        belief: TabularBelief,
        objective: Objective,
        request: OpenLoopRequest,
        budget: ComputeBudget,
        rng: np.random.Generator,
    ) -> None:
        self._belief = belief
        self._objective = objective
        self._request = request
        self._budget = budget
        self._rng = rng
        self._step_count = belief.model.horizon - belief.history.last_completed_step

    def select_action(self, warm_start: WarmStart) -> TabularChoice:
        """Decide, given the `warm_start` of the previous decision or of `prepare_tabular_warm_start`."""
        belief = self._belief
        if belief.model.legality is None or not (belief.history.pinned_choices or belief.history.forbidden_choices):
            return self._choose_plan(warm_start)
        history, violated = remove_illegal_overrides(belief, self._list_legal_actions(warm_start))
        self._belief = replace(belief, history=history)
        return self._choose_plan(warm_start)._replace(violated=violated)

    def _list_legal_actions(self, warm_start: WarmStart) -> States:
        """Return the joint actions [joint action, action] that are legal in every possible state."""
        belief = self._belief
        if warm_start.factored_solution:
            factored = warm_start.factored_solution.model
            if factored_belief := locate_factored_belief(belief, factored):
                return factored.actions[find_legal_actions(factored, factored_belief)]
        solution = warm_start.flat_solution
        located = (
            locate_belief(belief, solution.flat, FlatteningOptions()) if solution else locate_open_loop_belief(belief)
        )
        is_legal = located.flat.stages[belief.current_step - 1].transitions.is_legal
        return located.flat.actions[is_legal[located.states].all(axis=0)]

    def _choose_plan(self, warm_start: WarmStart) -> TabularChoice:
        choice = None
        if warm_start.flat_solution:
            choice = self._plan_on_flat_model(warm_start, warm_start.flat_solution)
        elif warm_start.factored_solution:
            choice = self._plan_on_factored_model(warm_start, warm_start.factored_solution)
        if choice:
            return choice
        flat_belief = locate_open_loop_belief(self._belief)
        reserve_evaluation_time(self._budget, flat_belief.flat, self._step_count)
        result = search_open_loop_plan(self._belief, flat_belief, self._request, self._budget, self._rng)
        return TabularChoice(result.plan_matrix, warm_start, is_optimal=result.gap == 0)

    def _plan_on_flat_model(self, warm_start: WarmStart, solution: FlatSolution) -> TabularChoice | None:
        """Decide by dynamic programming; None if the model lacks early evidence, or the action may be illegal."""
        belief = self._belief
        if add_early_evidence(belief, FlatteningOptions()).extra_early_nodes:
            return None
        located = locate_belief(belief, solution.flat, FlatteningOptions())
        reserve_evaluation_time(self._budget, located.flat, self._step_count)
        decision, solution = plan_flat(belief, located, solution, self._request, self._budget, self._rng)
        if find_doubtful_conditions(belief, decision.plan_matrix[belief.current_step]):
            return None
        next_warm_start = warm_start._replace(flat_solution=solution)
        return self._convert_decision(decision, next_warm_start, is_exact=not located.ignores_evidence)

    def _plan_on_factored_model(self, warm_start: WarmStart, solution: FactoredSolution) -> TabularChoice | None:
        """Continue `solution`, and decide by it unless `plan_factored` cannot."""
        reserve_repeating_plan_time(self._budget, self._belief.model, self._step_count)
        solution = continue_solution(solution, self._belief.current_step, self._budget, is_only_planner=True)
        decision = plan_factored(solution, self._belief, self._request, self._budget, is_only_planner=True)
        next_warm_start = warm_start._replace(factored_solution=solution)
        return decision and self._convert_decision(decision, next_warm_start, is_exact=True)

    def _convert_decision(
        self, decision: JointActionDecision, warm_start: WarmStart, *, is_exact: bool
    ) -> TabularChoice:
        lookahead = self._convert_summary(decision.summary, is_exact=is_exact)
        valuer = None
        if lookahead and lookahead.value is not None and decision.summary.value is not None:
            valuer = shift_valuer(decision.action_valuer, lookahead.value - decision.summary.value)
        return TabularChoice(decision.plan_matrix, warm_start, lookahead, action_valuer=valuer)

    def _convert_summary(self, summary: LookaheadSummary, *, is_exact: bool) -> LookaheadSummary | None:
        """Add the goals and the nominal costs of the completed steps, which the objective keeps, to the value."""
        belief = self._belief
        objective = self._objective
        if objective.is_conjunctive and all(goal.step < belief.current_step for goal in objective.goals):
            return None
        if summary.value is None or not is_exact:
            return LookaheadSummary(method="approximate")
        completed_actions = belief.history.executed_actions[: belief.current_step]
        value = summary.value - objective.cost_weight * belief.model.actions.compute_cost(completed_actions)
        if not objective.is_conjunctive:
            value += float(belief.totals.predicate_probabilities[: len(objective.goals)] @ objective.weights)
        return summary.model_copy(update={"value": value})
