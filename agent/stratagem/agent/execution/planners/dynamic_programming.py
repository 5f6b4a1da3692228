"""The online planner that decides by dynamic programming, on the general engine.

It uses the flat model (see `flat_policy`) or the factored one (see `factored_policy`) that `preparation` selected.
"""

import numpy as np

from stratagem.agent.execution.planners.action_valuation import shift_valuer
from stratagem.agent.execution.planners.factored_policy import continue_solution, plan_factored
from stratagem.agent.execution.planners.flat_policy import (
    compute_flat_masks,
    plan_flat,
)
from stratagem.agent.execution.planners.interface import PlannerOutput, WarmStart
from stratagem.agent.execution.planners.joint_action_decision import JointActionDecision
from stratagem.agent.execution.planners.lookahead_base import DecisionContext, PolicyValue
from stratagem.agent.execution.planners.preparation import (
    MIN_FLAT_MDP_SECONDS,
    PREPARATION_TIME_FRACTION,
    create_flattening_options,
)
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.tabular.filtering import InterfacePosterior, compute_interface_posterior
from stratagem.agent.tabular.limits import NotTabularError
from stratagem.agent.tabular.open_loop_problem import OpenLoopRequest
from stratagem.agent.tabular.planning_belief import locate_belief

_SOLVER_TIME_FRACTION = 0.8  # Of the remaining time, if a search completes the plan.


def is_preferred(model: CompiledMission) -> bool:
    """Return whether dynamic programming is tried before the belief tree, and its plan is reported without a search."""
    return model.mission.is_ongoing or not model.objective.rewards.is_empty


def has_dynamic_programming(warm_start: WarmStart) -> bool:
    """Return whether dynamic programming suits the mission of `warm_start`."""
    return bool(warm_start.flat_solution or warm_start.factored_solution)


def plan_with_dynamic_programming(context: DecisionContext) -> PlannerOutput | None:
    """Decide by dynamic programming.

    Returns:
        None if it does not suit the mission or cannot represent this decision, or while its values are not yet useful.
        In the last case it has used a part of the budget, and the context's warm start has the result.
    """
    if not has_dynamic_programming(context.warm_start) or context.belief.is_approximate:
        return None
    searches_plan = not is_preferred(context.model)
    budget_fraction = _SOLVER_TIME_FRACTION if searches_plan else 1.0
    decide = _decide_on_flat_model if context.warm_start.flat_solution else _decide_on_factored_model
    try:
        belief = compute_interface_posterior(context.model, context.belief.history)
        decision = decide(context, belief, budget_fraction) if belief else None
    except NotTabularError:
        return None
    if decision is None:
        return None
    context.update_warm_start(context.warm_start._replace(belief_tree=None))

    plan_matrix = decision.plan_matrix
    candidate = context.complete_plan(plan_matrix, []) if searches_plan else context.create_candidate(plan_matrix, [])
    summary = decision.summary
    assert summary.value is not None
    output = context.add_lookahead_summary(
        context.evaluate_candidate(candidate),
        summary.method,
        PolicyValue(summary.value + compute_started_cost(context), stderr=0.0),
        overrules=not np.array_equal(plan_matrix[context.current_step], context.seed_plan[context.current_step]),
    )
    assert output.lookahead
    lookahead = output.lookahead.model_copy(update={"value_kind": summary.value_kind, "gap": summary.gap})
    valuer = shift_valuer(decision.action_valuer, compute_started_cost(context))
    return output._replace(lookahead=lookahead, action_valuer=valuer)


def compute_started_cost(context: DecisionContext) -> float:
    """Return the weighted cost of the current step's reported starts, which a `PolicyValue` does not include."""
    executed_actions = context.belief.history.executed_actions
    started_actions = np.zeros_like(executed_actions)
    started_actions[context.current_step] = executed_actions[context.current_step]
    return context.objective.cost_weight * context.model.actions.compute_cost(started_actions)


def _decide_on_flat_model(
    context: DecisionContext, belief: InterfacePosterior, budget_fraction: float
) -> JointActionDecision | None:
    """Return the decision, or None if the flat model would not be exact for it."""
    history = context.belief.history
    solution = context.warm_start.flat_solution
    assert solution is not None
    if not all(mask.any() for mask in compute_flat_masks(solution.flat, history).values()):
        return None
    seconds = max(PREPARATION_TIME_FRACTION * context.budget.nominal_seconds, MIN_FLAT_MDP_SECONDS)
    located = locate_belief(belief, solution.flat, create_flattening_options(seconds))
    if located.ignores_evidence:
        return None
    budget = context.budget.create_sub_budget(budget_fraction)
    decision, solution = plan_flat(
        belief, located, solution, _create_request(context), budget, context.planner_input.rng
    )
    context.update_warm_start(context.warm_start._replace(flat_solution=solution))
    return decision


def _decide_on_factored_model(
    context: DecisionContext, belief: InterfacePosterior, budget_fraction: float
) -> JointActionDecision | None:
    """Continue the factored solution, and return the result of `plan_factored`."""
    solution = context.warm_start.factored_solution
    assert solution is not None
    solution = continue_solution(solution, context.current_step, context.budget)
    context.update_warm_start(context.warm_start._replace(factored_solution=solution))
    return plan_factored(solution, belief, _create_request(context), context.budget.create_sub_budget(budget_fraction))


def _create_request(context: DecisionContext) -> OpenLoopRequest:
    planner_input = context.planner_input
    return OpenLoopRequest(planner_input.seed_plans, planner_input.previous_plan, planner_input.settings.change_penalty)
