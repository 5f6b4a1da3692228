"""The online planner that solves the belief MDP by backward induction (see `lookahead.belief_tree`).

The tree gives the optimal expected value of each current action. This module allocates its time, reuses the subtree
from the previous decision, and overrules the open-loop plan's action only for a gain beyond the numerical error.
"""

from functools import partial
from math import hypot
from typing import override

from stratagem.agent.execution.planners.candidate_plan import CandidatePlan, are_all_goals_lost, drop_goals
from stratagem.agent.execution.planners.interface import PlannerOutput
from stratagem.agent.execution.planners.lookahead_base import (
    DEFAULT_SEARCH_FRACTION,
    MAX_OVERHEAD_FRACTION,
    DecisionContext,
    LookaheadPlanner,
    PolicyValue,
)
from stratagem.agent.execution.planners.tree_valuation import look_up_tree_values
from stratagem.agent.lookahead.belief_tree.solver import MAX_QUADRATURE_NODE_COUNT, solve_belief_tree
from stratagem.agent.lookahead.belief_tree.tree import ActionChoices, BeliefTree, collect_action_choices
from stratagem.agent.model.tolerance import ROUNDING_TOLERANCE

_TREE_TIME_FRACTION = 0.5  # Of the decision's time limit.
_RETRY_TIME_FRACTION = _TREE_TIME_FRACTION / 3  # While rollouts already have a base policy.
_MAX_TREE_SECONDS = 2.0
_TIMEOUT_FACTOR = 1.3  # The tree is sized by estimates. The clock ends it at this multiple of its planned end.
_MIN_RETRY_DEPTH = 2  # Steps. A failed tree is attempted again at half its depth, and always at this depth.
_MAX_KEPT_EDGE_COUNT = 60_000  # A larger tree is not kept for the next decision.
_UNSEEDED_SEARCH_FRACTION = 0.6  # Of the time, for an open-loop search without a plan to start from.
_CANCELLATION_ERROR = 1e-14  # Relative to the objective's range, in a value whose terms cancel.


class BeliefTreePlanner(LookaheadPlanner):
    """An `OnlinePlanner` that solves the belief tree, and uses open-loop feedback where it cannot.

    Args:
        max_quadrature_node_count: The largest Gauss quadrature rule over the parameters. Beyond it, they are sampled.
    """

    def __init__(self, max_quadrature_node_count: int = MAX_QUADRATURE_NODE_COUNT) -> None:
        self._max_quadrature_node_count = max_quadrature_node_count

    @override
    def plan_closed_loop(self, context: DecisionContext) -> PlannerOutput:
        return plan_with_belief_tree(context, self._max_quadrature_node_count) or context.plan_open_loop()


def plan_with_belief_tree(
    context: DecisionContext, max_quadrature_node_count: int = MAX_QUADRATURE_NODE_COUNT
) -> PlannerOutput | None:
    """Decide by the belief tree. Return None if it does not support the objective or does not fit the time limit."""
    planner_input = context.planner_input
    objective = context.objective
    lost_goals = []
    if objective.is_conjunctive:
        lost_goals = sorted(planner_input.missed_goals.union(context.warm_start.lost_goals))
    if objective.constraints or objective.criterion.is_per_goal or are_all_goals_lost(objective, lost_goals):
        return None
    tree = _get_or_solve_tree(context, lost_goals, max_quadrature_node_count)
    if tree is None:
        return None

    may_miss_rare_loss = context.requires_search and not tree.stages.is_exact
    if not (context.has_time_to_search or may_miss_rare_loss):
        space = context.plan_space
        encoded_plan = space.encode_plan(context.seed_plan)
        space.repair_plan(encoded_plan, planner_input.rng)
        return _decide_by_tree(context, tree, context.create_candidate(space.decode_plan(encoded_plan), lost_goals))

    fraction = DEFAULT_SEARCH_FRACTION if planner_input.seed_plans else _UNSEEDED_SEARCH_FRACTION
    baseline = context.search_baseline(fraction)
    if are_all_goals_lost(objective, baseline.lost_goals):
        return context.evaluate_candidate(baseline)
    if baseline.lost_goals != lost_goals:
        tree = _get_or_solve_tree(context, baseline.lost_goals, max_quadrature_node_count)
    return None if tree is None else _decide_by_tree(context, tree, baseline)


def _get_or_solve_tree(
    context: DecisionContext, lost_goals: list[int], max_quadrature_node_count: int
) -> BeliefTree | None:
    """Return the previous decision's subtree if it is still valid, else a new tree, or None if that takes too long."""
    budget = context.budget
    warm_start = context.warm_start
    history = context.belief.history
    if warm_start.belief_tree and lost_goals == list(warm_start.lost_goals):
        subtree = warm_start.belief_tree.find_subtree(history)
        if subtree is not None:
            return subtree

    depth = context.model.horizon - history.last_completed_step
    is_too_deep = depth > max(warm_start.failed_tree_depth / 2, _MIN_RETRY_DEPTH)
    is_short_of_time = budget.is_timed and budget.reserved_seconds > MAX_OVERHEAD_FRACTION * budget.seconds
    if is_too_deep or is_short_of_time or not context.has_feasible_choice:
        return None
    time_fraction = _TREE_TIME_FRACTION if warm_start.base_policy is None else _RETRY_TIME_FRACTION
    timeout_fraction = _TIMEOUT_FACTOR * (time_fraction + budget.elapsed_seconds / budget.seconds)
    tree = solve_belief_tree(
        context.belief,
        drop_goals(context.objective, lost_goals),
        context.open_options.plan_matrix,
        context.constraint_counters,
        seconds=min(time_fraction * budget.seconds, _MAX_TREE_SECONDS),
        is_timed_out=lambda: budget.is_past_time_fraction(timeout_fraction),
        rng=context.planner_input.rng,
        max_quadrature_node_count=max_quadrature_node_count,
    )
    failed_tree_depth = depth if tree is None else warm_start.failed_tree_depth
    context.update_warm_start(warm_start._replace(belief_tree=None, failed_tree_depth=failed_tree_depth))
    return tree


def _decide_by_tree(context: DecisionContext, tree: BeliefTree, baseline: CandidatePlan) -> PlannerOutput:
    """Return `baseline`, or a plan that begins with the tree's best action if that is significantly better."""
    kept_tree = tree if tree.edge_count <= _MAX_KEPT_EDGE_COUNT else None
    warm_start = context.warm_start._replace(belief_tree=kept_tree, base_policy=None, policy_advantage=None)
    context.update_warm_start(warm_start)

    history = context.belief.history
    step = context.current_step
    action_values = tree.compute_action_values()
    planned_action = collect_action_choices(baseline.plan_matrix[step] - history.executed_actions[step])
    action = _select_action(context, tree, action_values, planned_action)
    candidate = baseline
    if action != planned_action:
        candidate = context.complete_plan(tree.extract_nominal_plan(action), baseline.lost_goals)
    output = context.evaluate_candidate(candidate)

    criterion = context.objective.criterion
    is_comparable = action != planned_action and planned_action in action_values
    if is_comparable and not criterion.is_risk_neutral and context.model.parameters:
        # The tree has only means. The dispersion of each action's value is taken from the plan that begins with it.
        baseline_output = context.evaluate_candidate(baseline)
        baseline_score = criterion.score_at_mean(baseline_output.plan.value, action_values[planned_action])
        if baseline_score >= criterion.score_at_mean(output.plan.value, action_values[action]):
            output = baseline_output
            action = planned_action

    policy_value = None
    if action in action_values:
        policy_value = PolicyValue(
            mean=action_values[action] + tree.certain_reward,
            stderr=hypot(tree.compute_stderr(action), tree.stages.resolution),
        )
    # In an ongoing mission the tree covers only the window.
    is_exact = tree.stages.is_exact and not (context.belief.is_approximate or context.model.mission.is_ongoing)
    method = "exact" if is_exact else "approximate"
    output = output._replace(action_valuer=partial(look_up_tree_values, tree, method))
    return context.add_lookahead_summary(output, method, policy_value, overrules=action != planned_action)


def _select_action(
    context: DecisionContext, tree: BeliefTree, action_values: dict[ActionChoices, float], planned_action: ActionChoices
) -> ActionChoices:
    """Return the best action net of the change penalty, or `planned_action` if the gain is not significant."""
    objective = context.objective
    rounding_error = ROUNDING_TOLERANCE * max(map(abs, action_values.values()))
    margin = objective.tolerance + rounding_error + _CANCELLATION_ERROR * objective.value_range
    change_penalty = context.planner_input.settings.change_penalty
    net_values = {
        action: value - change_penalty * len(action ^ planned_action) for action, value in action_values.items()
    }
    # Smaller actions are listed first, so a near tie goes to the action that does least.
    threshold = max(net_values.values()) - margin / 2
    best_action = next(action for action, value in net_values.items() if value >= threshold)
    if planned_action not in action_values:  # The tree has pruned an illegal command, whose plan is still valid.
        return best_action if context.model.legality else planned_action
    if best_action == planned_action:
        return planned_action
    sampling_error = tree.compute_stderr(best_action, planned_action) + tree.stages.resolution
    is_better = net_values[best_action] > action_values[planned_action] + margin + sampling_error
    return best_action if is_better else planned_action
