"""The online planner for a weakly coupled mission (see `lookahead.decomposition`).

A decision filters each component's belief, adapts the prices to those beliefs and to the remaining capacity, and
selects the joint action. The rest of its time goes into the open-loop plan and into the estimate of the policy's value.
"""

from collections.abc import Sequence
from functools import partial
from math import hypot

import numpy as np

from stratagem.agent.execution.planners.action_valuation import ActionEstimates
from stratagem.agent.execution.planners.dynamic_programming import compute_started_cost
from stratagem.agent.execution.planners.interface import PlannerOutput
from stratagem.agent.execution.planners.joint_action_decision import MICROSECONDS_PER_EVALUATION
from stratagem.agent.execution.planners.lookahead_base import DEFAULT_SEARCH_FRACTION, DecisionContext, PolicyValue
from stratagem.agent.lookahead.decomposition.filtering import Beliefs, filter_history
from stratagem.agent.lookahead.decomposition.joint_policy import JointPolicy
from stratagem.agent.lookahead.decomposition.relaxation import improve_prices, transfer_relaxation
from stratagem.agent.lookahead.decomposition.solver import DecomposedSolution, Estimate, summarize_returns
from stratagem.agent.lookahead.decomposition.subproblems import build_relaxed_problem
from stratagem.agent.model.tolerance import ROUNDING_TOLERANCE
from stratagem.agent.runtime.arrays import Ints, States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.joint_actions import build_plan_matrix

DECOMPOSITION_METHOD = "decomposition"

# Fractions of the time that remains at each point.
_PRICE_TIME_FRACTION = 0.4
_PLAN_TIME_FRACTION = 0.5
_SIMULATION_TIME_FRACTION = 0.9

_MAX_PRICE_ITERATION_COUNT = 16
_RESTART_ITERATION_COUNT = 60  # Each decision's descent starts with the step size of this iteration.
_EPISODE_COUNT = 4  # The control variate makes a few enough.
_EXPLANATION_EPISODE_COUNT = 32
_SIGNIFICANT_Z_SCORE = 2.0


def plan_with_decomposition(context: DecisionContext) -> PlannerOutput | None:
    """Decide by the components' action values. Return None if the mission or this decision does not suit that."""
    solution = context.warm_start.decomposed_solution
    if solution is None:
        return None
    if context.current_step == 1 and solution.initial_value and _is_plan_as_good(context, solution.initial_value):
        context.update_warm_start(context.warm_start._replace(decomposed_solution=None))
        return None
    history = context.belief.history
    filter_states = filter_history(solution.decomposition, history, solution.filter_states)
    problem = build_relaxed_problem(solution.decomposition, history)
    if filter_states is None or problem is None:
        return None

    beliefs = problem.split_beliefs(filter_states[-1].beliefs)
    budget = context.budget
    price_budget = budget.create_stage_budget(
        _PRICE_TIME_FRACTION * budget.get_remaining_seconds(), MICROSECONDS_PER_EVALUATION * budget.max_evaluations
    )
    relaxation = transfer_relaxation(problem, solution.relaxation, price_budget)
    if context.current_step > 1:
        relaxation = relaxation._replace(iteration_count=_RESTART_ITERATION_COUNT)
        relaxation = improve_prices(problem, beliefs, relaxation, _MAX_PRICE_ITERATION_COUNT, price_budget)
    next_solution = DecomposedSolution(solution.decomposition, relaxation, filter_states)
    context.update_warm_start(context.warm_start._replace(decomposed_solution=next_solution, belief_tree=None))
    return _DecomposedDecision(context, JointPolicy(problem, relaxation), beliefs).compute_output()


def _is_plan_as_good(context: DecisionContext, policy_value: Estimate) -> bool:
    """Return whether a search finds an open-loop plan that the policy does not beat significantly.

    That happens where reports tell little, as in a deterministic knapsack problem, which a search solves better.
    """
    if not context.has_time_to_search:
        return False
    plan_value = context.evaluate_candidate(
        context.baseline or context.search_baseline(DEFAULT_SEARCH_FRACTION)
    ).plan.value
    margin = _SIGNIFICANT_Z_SCORE * hypot(plan_value.stderr, policy_value.stderr)
    return plan_value.mean + margin + ROUNDING_TOLERANCE * abs(plan_value.mean) >= policy_value.mean


class _DecomposedDecision:
    """The selection of the joint action of one decision, given the `policy` and the `beliefs` [subproblem]."""

    def __init__(self, context: DecisionContext, policy: JointPolicy, beliefs: Sequence[Beliefs]) -> None:
        self._context = context
        self._policy = policy
        self._beliefs = beliefs
        self._episode = policy.start_episodes(beliefs, 1)
        self._scores = policy.evaluate_actions(self._episode).scores
        self._step_discount = context.model.objective.compute_step_discount(context.current_step)

    def compute_output(self) -> PlannerOutput | None:
        """Return the decision, or None if no plan that begins with its action keeps the limits."""
        context = self._context
        step = context.current_step
        actions = self._select_actions()
        plan_matrix = self._build_feasible_plan(actions)
        if plan_matrix is None:
            return None
        value = self._simulate_value(
            actions, _EPISODE_COUNT, context.budget.create_sub_budget(_SIMULATION_TIME_FRACTION)
        )
        output = context.evaluate_candidate(context.create_candidate(plan_matrix, []))
        output = output._replace(action_valuer=partial(self._evaluate_candidates, actions))
        is_unplanned = not np.array_equal(plan_matrix[step], context.seed_plan[step])
        return context.add_lookahead_summary(output, DECOMPOSITION_METHOD, value, overrules=is_unplanned)

    def _select_actions(self) -> Ints:
        """Return the local actions [1, component], net of the penalty for departing from the previous plan."""
        planner_input = self._context.planner_input
        scores = self._scores
        if planner_input.previous_plan is not None:
            change_counts = self._policy.count_changes(planner_input.previous_plan[self._context.current_step])
            scores = scores - self._step_discount * planner_input.settings.change_penalty * change_counts
        return self._policy.select_actions(self._episode, scores)

    def _build_feasible_plan(self, actions: Ints) -> States | None:
        """Return a plan that begins with `actions`, and keeps each limit that the history and the pins keep."""
        context = self._context
        history = context.belief.history
        step = context.current_step
        mandatory_plan = build_plan_matrix(history.executed_actions[step:], history)
        plan_matrix = mandatory_plan.copy()
        has_required_action = any(spec.is_required for spec in context.model.actions.specs)
        budget = None if has_required_action else context.budget.create_sub_budget(_PLAN_TIME_FRACTION)
        self._policy.build_plan(self._episode, actions, plan_matrix, budget)
        if not (violations := self._find_violations(plan_matrix)):
            return plan_matrix
        unavoidable_violations = self._find_violations(mandatory_plan)
        if not violations <= unavoidable_violations:
            plan_matrix[step + 1 :] = mandatory_plan[step + 1 :]
        return plan_matrix if self._find_violations(plan_matrix) <= unavoidable_violations else None

    def _find_violations(self, plan_matrix: States) -> set[str]:
        actions = self._context.model.actions
        inapplicable_steps = self._context.belief.inapplicable_steps
        return set(actions.find_violations(plan_matrix, actions.compute_cost(plan_matrix), inapplicable_steps))

    def _simulate_value(self, actions: Ints, episode_count: int, budget: ComputeBudget | None) -> PolicyValue | None:
        """Return the value of `actions` followed by the policy, or None if the budget's time ends before."""
        episodes = self._policy.start_episodes(self._beliefs, episode_count)
        returns = self._policy.simulate_returns(episodes, actions, self._context.planner_input.rng, budget)
        if returns is None:
            return None
        mean, stderr = summarize_returns(returns / self._step_discount)
        return PolicyValue(mean + compute_started_cost(self._context), stderr)

    def _evaluate_candidates(self, actions: Ints, candidates: States, _: ComputeBudget) -> ActionEstimates:
        """Return the simulated value of the advised `actions`, plus each candidate's difference in the relaxation."""
        value = self._simulate_value(actions, _EXPLANATION_EPISODE_COUNT, None)
        assert value is not None
        (scores,) = self._scores
        totals = np.array(
            [
                np.where(self._policy.count_changes(choices) == 0, scores, -np.inf).max(axis=1).sum()
                for choices in candidates
            ]
        )
        advised_total = np.take_along_axis(scores, actions.T, axis=1).sum()
        means = np.where(np.isfinite(totals), value.mean + (totals - advised_total) / self._step_discount, np.nan)
        return ActionEstimates(DECOMPOSITION_METHOD, means, np.full(len(means), value.stderr), np.zeros(len(means)))
