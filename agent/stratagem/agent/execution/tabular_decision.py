"""One decision cycle of a run on the tabular engine, which never unrolls the network."""

from dataclasses import replace
from functools import partial

import numpy as np

from stratagem.agent.errors import Infeasible
from stratagem.agent.execution.decision_assembly import (
    DecisionTrigger,
    FilterResult,
    PlanningResult,
    assemble_decision,
)
from stratagem.agent.execution.forecasting import ObservationForecast
from stratagem.agent.execution.planners.tabular import TabularChoice, TabularPlanner
from stratagem.agent.execution.run_state import RunState
from stratagem.agent.inference.belief.checkpoint import RewardTotals
from stratagem.agent.inference.belief.completed_rewards import has_completed_rewards
from stratagem.agent.inference.belief.summary import BeliefSummary, describe_marginal
from stratagem.agent.model.objective import Objective
from stratagem.agent.model.relevance import list_disconnected_names
from stratagem.agent.responses import Decision, Plan
from stratagem.agent.runtime.arrays import UNKNOWN, States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.planner import add_search_statistics
from stratagem.agent.tabular.filtering import TabularBelief
from stratagem.agent.tabular.open_loop_problem import OpenLoopRequest
from stratagem.agent.tabular.plan_evaluation import evaluate_tabular_plan


def compute_tabular_decision(
    state: RunState, trigger: DecisionTrigger, belief: TabularBelief, budget: ComputeBudget, rng: np.random.Generator
) -> tuple[RunState, Decision]:
    """Make a run's next decision. The arguments and the result are those of `decision.compute_decision`."""
    model = belief.model
    settings = state.settings
    objective = model.objective.start_at(belief.current_step)
    filtered = _query_belief(trigger, belief)
    is_over = belief.current_step > model.horizon or filtered.summary.is_terminal
    choice = TabularChoice(belief.history.executed_actions, state.warm_start, is_optimal=True)
    if not is_over:
        request = OpenLoopRequest(state.seed_plans, state.plan_matrix, settings.change_penalty)
        planner = TabularPlanner(belief, objective, request, budget, rng)
        choice = planner.select_action(state.warm_start)
    plan = _evaluate_plan(belief, objective, choice.plan_matrix)
    violated = list(dict.fromkeys([*plan.violated, *choice.violated]))
    if filtered.summary.is_terminal:  # No required start after the end counts as omitted.
        later_steps = set(range(belief.current_step, model.horizon + 1))
        inapplicable_steps = dict.fromkeys(range(len(model.actions.specs)), later_steps)
        cost = model.actions.compute_cost(choice.plan_matrix)
        violated = model.actions.find_violations(choice.plan_matrix, cost, inapplicable_steps)
    planned = PlanningResult(
        plan=add_search_statistics(plan, budget, optimal=choice.is_optimal, violated=violated),
        plan_matrix=choice.plan_matrix,
        warm_start=choice.warm_start,
        risk_account=state.risk_account,
        pruned_nodes=list_disconnected_names(model),
        awaited_nodes=belief.list_awaited_nodes(),
        risk_budgets=[],
        lookahead=choice.lookahead,
    )
    return assemble_decision(state, trigger, filtered, planned, budget)


def _query_belief(trigger: DecisionTrigger, belief: TabularBelief) -> FilterResult:
    """Compute what the decision reports of `belief`."""
    model = belief.model
    history = belief.history
    summary = BeliefSummary(
        states={
            name: describe_marginal(model.nodes[node], UNKNOWN, belief.marginals[node])
            for name, node in model.chance_nodes.items()
        },
        moments={},
        stderr=0.0,
        missed_goals=frozenset(),
        method="exact",
        is_terminal=model.terminal_node is not None and not belief.marginals[model.terminal_node][0],
    )
    forecasts = []
    step = history.last_completed_step
    if trigger.previous_history and step > trigger.previous_history.last_completed_step:
        marginals = belief.compute_forecasts()
        forecasts = [
            ObservationForecast(name, marginals[node].tolist(), history.observations.item(step, node))
            for name, node in model.observation_nodes.items()
            if node in marginals
        ]
    totals = RewardTotals(belief.totals.rewards, np.zeros_like(belief.totals.rewards))
    return FilterResult(history, summary, forecasts, None, totals if has_completed_rewards(model) else None)


def _evaluate_plan(belief: TabularBelief, objective: Objective, plan_matrix: States) -> Plan:
    """Return the statistics of a plan, without the current step's evidence if the plan contradicts that."""
    evaluate = partial(evaluate_tabular_plan, objective=objective, plan_matrix=plan_matrix, is_detailed=False)
    try:
        return evaluate(belief)
    except Infeasible:
        history = belief.history
        return evaluate(replace(belief, history=history.truncate_observations(history.last_completed_step)))
