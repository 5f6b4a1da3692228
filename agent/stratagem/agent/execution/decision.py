"""One decision cycle of a run, in receding-horizon control.

Given the updated belief, it computes the marginals and the forecasts of the new observations, and calls the online
planner for the remaining return (under risk allocation, if the mission has chance constraints).
"""

from dataclasses import replace

import numpy as np

from stratagem.agent.execution.decision_assembly import (
    DecisionTrigger,
    FilterResult,
    PlanningResult,
    assemble_decision,
)
from stratagem.agent.execution.forecasting import compute_forecasts, update_forecast_prior
from stratagem.agent.execution.legality import LegalActionPlanner, legalize_output
from stratagem.agent.execution.overheads import estimate_remaining_diagram_size
from stratagem.agent.execution.planners.candidate_plan import (
    CandidatePlan,
    estimate_evaluation_seconds,
    evaluate_candidate,
    prune_to_objective,
)
from stratagem.agent.execution.planners.interface import Planner, PlannerInput, PlannerOutput, WarmStart
from stratagem.agent.execution.planners.risk_allocation import RiskAccount
from stratagem.agent.execution.planners.risk_control import ESTIMATE_TIME_FRACTION, RiskController
from stratagem.agent.execution.run_state import RunState
from stratagem.agent.execution.timing_calibration import update_margin_fraction
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.completed_rewards import compute_completed_rewards, has_completed_rewards
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.model.relevance import list_disconnected_names, list_irrelevant_names, list_sensing_action_names
from stratagem.agent.requests import Report
from stratagem.agent.responses import Decision
from stratagem.agent.runtime.arrays import UNKNOWN
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cost_model import estimate_pruning_seconds
from stratagem.agent.search.space.options import compute_open_options

_BELIEF_TIME_FRACTION = 0.06  # Of the time limit: each for the marginals, the completed rewards and the preconditions.
_MAX_PRUNING_TIME_FRACTION = 0.01  # Of the time limit, for a graph that serves only to list the irrelevant nodes.


def compute_decision(
    state: RunState,
    trigger: DecisionTrigger,
    belief: Belief,
    planner: Planner,
    budget: ComputeBudget,
    rng: np.random.Generator,
) -> tuple[RunState, Decision]:
    """Make a run's next decision.

    Args:
        state: The run's state after `transfer_to` the timeline with the trigger's event.
        trigger: The cause of the decision.
        belief: The posterior, which includes the trigger's event.
        planner: Selects the action.
        budget: The time and evaluations for the decision.
        rng: The random generator.

    Returns:
        The run's next state, and the decision, which has no staff yet.
    """
    model = belief.model
    current_step = belief.history.last_completed_step + 1
    filtered = _query_belief(state, trigger, belief, budget, rng)
    if model.precondition_nodes:
        belief = belief.mark_inapplicable_steps(budget.allocate_seconds(_BELIEF_TIME_FRACTION), rng)
    if filtered.summary.is_terminal:
        planner = _IdlePlanner()
    elif model.legality:
        planner = LegalActionPlanner(planner)

    evaluation_seconds = estimate_evaluation_seconds(belief, budget) * state.warm_start.evaluation_slowdown
    budget.reserve_seconds(evaluation_seconds + state.margin_fraction * budget.seconds)
    planner_input = PlannerInput(
        belief=belief,
        objective=model.objective.start_at(current_step),
        missed_goals=filtered.summary.missed_goals,
        settings=state.settings,
        seed_plans=state.seed_plans,
        previous_plan=state.plan_matrix,
        rng=rng,
    )
    if model.objective.constraints:
        output, risk_account = _plan_within_risk_budgets(state, trigger, planner, planner_input, budget)
    else:
        output = planner.select_action(planner_input, budget, state.warm_start)
        risk_account = state.risk_account
    pruned = output.pruned or _prune_if_affordable(belief, budget)
    planned = PlanningResult(
        plan=output.plan,
        plan_matrix=output.plan_matrix,
        warm_start=output.warm_start,
        risk_account=risk_account,
        pruned_nodes=_find_pruned_nodes(pruned, output, current_step) if pruned else list_disconnected_names(model),
        awaited_nodes=_find_awaited_nodes(pruned or belief.history_engine.pruned, current_step),
        risk_budgets=risk_account.describe_budgets(pruned, current_step - 1)
        if pruned and model.objective.constraints
        else [],
        lookahead=output.lookahead,
        gain_over_previous_plan=output.gain_over_previous_plan,
        lost_goals=output.lost_goals,
        proved_lost_goals=output.proved_lost_goals,
    )
    next_state, decision = assemble_decision(state, trigger, filtered, planned, budget)
    if budget.is_timed:
        next_state = replace(next_state, margin_fraction=update_margin_fraction(state.margin_fraction, budget))
    return next_state, decision


class _IdlePlanner:
    """The `OnlinePlanner` of a run whose `terminal` holds: it evaluates the plan without further actions."""

    def select_action(self, planner_input: PlannerInput, budget: ComputeBudget, warm_start: WarmStart) -> PlannerOutput:
        """Return that plan. No required or scheduled start after the end counts as omitted."""
        belief = planner_input.belief
        later_steps = set(range(belief.history.last_completed_step + 1, belief.model.horizon + 1))
        inapplicable_steps = {
            action: later_steps.union(belief.inapplicable_steps.get(action, ()))
            for action in range(len(belief.model.actions.specs))
        }
        candidate = CandidatePlan.create_no_op(replace(belief, inapplicable_steps=inapplicable_steps))
        return evaluate_candidate(planner_input, candidate, budget, warm_start._replace(belief_tree=None))


def _query_belief(
    state: RunState, trigger: DecisionTrigger, belief: Belief, budget: ComputeBudget, rng: np.random.Generator
) -> FilterResult:
    """Compute what the decision reports of `belief`."""
    history = belief.history
    previous_history = trigger.previous_history or history
    summary = belief.compute_summary(budget.allocate_seconds(_BELIEF_TIME_FRACTION), rng)
    forecasts = []
    if history.last_completed_step > previous_history.last_completed_step:
        forecasts = compute_forecasts(belief, previous_history, state.forecast_prior, budget, rng)
    completed_rewards = None
    if has_completed_rewards(belief.model):
        completed_rewards = compute_completed_rewards(belief, budget.allocate_seconds(_BELIEF_TIME_FRACTION), rng)
    forecast_prior = update_forecast_prior(state.forecast_prior, previous_history, belief, summary.moments)
    return FilterResult(history, summary, forecasts, forecast_prior, completed_rewards)


def _plan_within_risk_budgets(
    state: RunState, trigger: DecisionTrigger, planner: Planner, planner_input: PlannerInput, budget: ComputeBudget
) -> tuple[PlannerOutput, RiskAccount]:
    """Charge the event to the risk account, plan under the remaining risk budgets, and charge the change of plan."""
    controller = RiskController(state.risk_account, planner_input.belief, state.settings, budget, planner_input.rng)
    previous_history = trigger.previous_history
    if state.plan_matrix is not None and previous_history:
        controller.charge_deviation(state.plan_matrix, previous_history)
        if isinstance(trigger.event, Report) and trigger.plan_before_correction is not None:
            controller.charge_correction(trigger.event.step, trigger.plan_before_correction, previous_history)
    objective = replace(planner_input.objective, constraints=controller.compute_objective().constraints)
    planner_input = replace(planner_input, objective=objective)
    slowdown = max(state.warm_start.evaluation_slowdown, 1)
    risk_estimate_seconds = budget.allocate_seconds(ESTIMATE_TIME_FRACTION) * slowdown
    budget.reserve_seconds(budget.reserved_seconds + risk_estimate_seconds)
    output = planner.select_action(planner_input, budget, state.warm_start)
    output = controller.commit_output(planner_input, output)  # It may restore the previous plan.
    return legalize_output(planner_input, output, budget), controller.account


def _prune_if_affordable(belief: Belief, budget: ComputeBudget) -> PrunedGraph | None:
    """Return the graph of the decision, or None if it is expensive and no goal or constraint needs it."""
    model = belief.model
    seconds = estimate_pruning_seconds(estimate_remaining_diagram_size(belief))
    if seconds > _MAX_PRUNING_TIME_FRACTION * budget.nominal_seconds and not model.objective.predicates:
        return None
    open_options = compute_open_options(model.actions, belief.history, belief.inapplicable_steps)
    return prune_to_objective(belief, open_options.plan_matrix)


def _find_pruned_nodes(pruned: PrunedGraph, output: PlannerOutput, current_step: int) -> list[str]:
    """Return the nodes that are irrelevant to the decision: they are known from now on, or have no path to a goal."""
    model = pruned.model
    _, node_by_variable = model.split_variable(pruned.graph.network_variable)
    relevant_names = {model.nodes[node].name for node in np.flatnonzero(np.bincount(node_by_variable)).tolist()}
    relevant_names.update(name for name, step in model.objective.last_step_by_node.items() if step >= current_step)
    # A sensing action affects the goals only through later decisions.
    if output.lookahead:
        relevant_names.update(list_sensing_action_names(model))
    return list_irrelevant_names(model, relevant_names)


def _find_awaited_nodes(pruned: PrunedGraph, current_step: int) -> list[str]:
    """Return the nodes that are observed before acting, and whose state at `current_step` is still unknown."""
    model = pruned.model
    if current_step > model.horizon:
        return []
    known_states = pruned.propagation.known_state
    return [
        name
        for name, node in model.chance_nodes.items()
        if model.nodes[node].observability == "before"
        and known_states[model.get_variable(current_step, node)] == UNKNOWN
    ]
