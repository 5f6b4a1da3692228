"""The default online planner: algorithm selection from the mission's structure."""

from typing import override

from stratagem.agent.execution.planners.belief_tree import plan_with_belief_tree
from stratagem.agent.execution.planners.decomposition import plan_with_decomposition
from stratagem.agent.execution.planners.dynamic_programming import (
    has_dynamic_programming,
    plan_with_dynamic_programming,
)
from stratagem.agent.execution.planners.interface import PlannerInput, PlannerOutput, WarmStart
from stratagem.agent.execution.planners.lookahead_base import DecisionContext, LookaheadPlanner
from stratagem.agent.execution.planners.method_order import OptimizingMethod, order_optimizing_methods
from stratagem.agent.execution.planners.method_selection import plan_approximately
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.applicability import has_later_decision

_PLANNER_BY_METHOD = {
    OptimizingMethod.DYNAMIC_PROGRAMMING: plan_with_dynamic_programming,
    OptimizingMethod.BELIEF_TREE: plan_with_belief_tree,
}


class ClosedLoopPlanner(LookaheadPlanner):
    """An `OnlinePlanner` that uses the first method that fits the mission and the time limit.

    The methods of `method_order` come first. Decomposition follows, and last the approximate methods of
    `method_selection`. An attempt ends as soon as its size shows that it will not fit, and the next method gets the
    remaining budget.
    """

    @override
    def select_action(self, planner_input: PlannerInput, budget: ComputeBudget, warm_start: WarmStart) -> PlannerOutput:
        belief = planner_input.belief
        is_sequential = has_later_decision(belief.model, belief.history.last_completed_step + 1)
        is_first = order_optimizing_methods(belief.model)[0] is OptimizingMethod.DYNAMIC_PROGRAMMING
        if has_dynamic_programming(warm_start) and is_sequential and is_first:
            # Unlike the other methods, this one also serves a mission without observations.
            context = DecisionContext(planner_input, budget, warm_start)
            if output := plan_with_dynamic_programming(context):
                return output
            warm_start = context.warm_start
        return super().select_action(planner_input, budget, warm_start)

    @override
    def plan_closed_loop(self, context: DecisionContext) -> PlannerOutput:
        methods = order_optimizing_methods(context.model)
        for method in methods[methods.index(OptimizingMethod.BELIEF_TREE) :]:  # `select_action` has tried any other.
            if output := _PLANNER_BY_METHOD[method](context):
                return output
        return plan_with_decomposition(context) or plan_approximately(context)
