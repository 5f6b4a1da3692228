"""Explains a run's latest decision by the expected value (Q-value) of each candidate action.

The values come from the planner's `ActionValuer`. If it has none, each candidate is pinned and planned for again.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from stratagem.agent.errors import Cancelled
from stratagem.agent.execution.action_values import (
    GeneralRepeatedDecision,
    LatestDecision,
    RepeatedDecision,
    repeat_decision,
)
from stratagem.agent.execution.planners.action_valuation import ActionEstimates
from stratagem.agent.execution.planners.candidate_plan import drop_goals
from stratagem.agent.explanation.candidate_actions import CandidateActions, CandidateLister
from stratagem.agent.explanation.context import AnalysisContext
from stratagem.agent.explanation.run_messages import CandidateAction, RunExplanation
from stratagem.agent.requests import Settings
from stratagem.agent.responses import Decision
from stratagem.agent.runtime.arrays import Ints, States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import CancellationToken

_EXPLANATION_STREAM = 3  # Separates the random numbers from those of the run's decisions.
_MAX_LISTED_NEIGHBOR_COUNT = 16
_MAX_PINNED_COUNT = 32  # Each takes a decision of its own.
_MIN_PINNED_SECONDS = 0.005
_SCREENING_FRACTION = 0.3  # Of the budget, to select those among more candidates.
_MIN_EVALUATION_COUNT = 256  # Under an evaluation limit. Fewer blocks of scenarios cannot compare actions.


class _Evaluation(NamedTuple):
    """The candidates' values, and the violations [candidate] of each."""

    estimates: ActionEstimates
    violations: list[list[str]]


def explain_decision(latest: LatestDecision, settings: Settings, token: CancellationToken) -> RunExplanation:
    """Return the values of the candidate actions of a run's `latest` decision.

    The decision is repeated within the run's own limits. The candidates are then evaluated within the `seconds` and
    `evaluations` of `settings` or, if it has neither, within the run's limits again.

    Raises:
        Cancelled: `token` was cancelled.
    """
    if latest.decision.step is None:
        return RunExplanation(sequence=latest.sequence, is_complete=True)
    run_settings = latest.state.settings
    limits = settings if settings.seconds or settings.evaluations else run_settings
    rng = np.random.default_rng([run_settings.seed, _EXPLANATION_STREAM, latest.sequence])
    repeated = repeat_decision(latest, run_settings.start_budget(token), rng)
    max_evaluations = limits.evaluations and max(limits.evaluations, _MIN_EVALUATION_COUNT)
    budget = ComputeBudget(limits.seconds, max_evaluations, token)
    explanation = _RunExplainer(latest, repeated, budget, rng).compute_explanation()
    if token.is_stop_requested:
        raise Cancelled("the request was cancelled before the explanation was complete; send it again")
    return explanation


class _RunExplainer:
    """Evaluates and ranks the candidates of one decision."""

    def __init__(
        self, latest: LatestDecision, repeated: RepeatedDecision, budget: ComputeBudget, rng: np.random.Generator
    ) -> None:
        assert latest.state.plan_matrix is not None
        self._latest = latest
        self._model = latest.state.model
        self._plan_matrix = latest.state.plan_matrix
        self._step = latest.state.history.last_completed_step + 1
        self._repeated = repeated
        self._budget = budget
        self._rng = rng

    def compute_explanation(self) -> RunExplanation:
        """Return the explanation."""
        repeated = self._repeated
        lister = CandidateLister(self._model, repeated.history, repeated.inapplicable_steps, self._rng)
        candidates = lister.list_candidates(self._plan_matrix[self._step])
        estimates = repeated.evaluate_actions(candidates.choices, self._budget)
        if estimates is None or np.isnan(estimates.means[0]):
            evaluation = self._evaluate_by_pinning(candidates)
        else:
            evaluation = _Evaluation(self._qualify_estimates(estimates), [[] for _ in candidates.choices])
        means = evaluation.estimates.means
        ranking = np.lexsort((-means, np.array([bool(paths) for paths in evaluation.violations])))
        is_missing = np.isnan(means)
        is_complete = candidates.is_complete and not any(self._iterate_legal(candidates, np.flatnonzero(is_missing)))
        listed = self._select_listed(candidates, ranking[~is_missing[ranking]])
        return RunExplanation(
            sequence=self._latest.sequence,
            step=self._latest.decision.step,
            method=evaluation.estimates.method,
            value_kind="lower_bound" if evaluation.estimates.is_lower_bound else "forecast",
            candidates=[self._describe_candidate(candidates.choices[index], evaluation, index) for index in listed],
            is_complete=is_complete,
        )

    def _iterate_legal(self, candidates: CandidateActions, indices: Ints) -> Iterator[int]:
        """Yield those of `indices` whose candidate is the advised one or is legal."""
        for index in indices.tolist():
            if index == 0 or self._repeated.is_legal(candidates.choices[index], self._budget):
                yield index

    def _select_listed(self, candidates: CandidateActions, ranking: Ints) -> list[int]:
        """Return the legal candidates of `ranking`, in its order. Of a neighborhood, only the best are kept."""
        if candidates.is_complete:
            return list(self._iterate_legal(candidates, ranking))
        is_fixed = ranking <= candidates.least_index
        kept = set(self._iterate_legal(candidates, ranking[is_fixed]))
        kept.update(islice(self._iterate_legal(candidates, ranking[~is_fixed]), _MAX_LISTED_NEIGHBOR_COUNT))
        return [index for index in ranking.tolist() if index in kept]

    def _qualify_estimates(self, estimates: ActionEstimates) -> ActionEstimates:
        """Return `estimates` without the claims that the decision's own summary does not make."""
        decision = self._latest.decision
        if decision.lookahead and decision.lookahead.method == "approximate" and estimates.upper_bounds is not None:
            estimates = estimates._replace(method="approximate", upper_bounds=None, is_lower_bound=False)
        if decision.awaiting:  # A provisional action cannot react to those nodes.
            estimates = estimates._replace(upper_bounds=None, is_lower_bound=True)
        return estimates

    def _evaluate_by_pinning(self, candidates: CandidateActions) -> _Evaluation:
        """Plan again for the most promising candidates, with an equal part of the budget for each."""
        indices = list(islice(self._iterate_legal(candidates, self._screen_candidates(candidates)), _MAX_PINNED_COUNT))
        means, stderrs = np.full((2, len(candidates.choices)), np.nan)
        violations: list[list[str]] = [[] for _ in candidates.choices]
        budget = self._budget
        max_evaluations = max(budget.get_remaining_evaluations() / len(indices), _MIN_EVALUATION_COUNT)
        method = "open-loop"
        for position, index in enumerate(indices):
            if budget.is_stopped and index:
                break
            choices = candidates.choices[index]
            seconds = max(budget.get_remaining_seconds() / (len(indices) - position), _MIN_PINNED_SECONDS)
            own_budget = ComputeBudget(seconds if budget.is_timed else None, max_evaluations, budget.token)
            decision = self._repeated.decide_with_action(choices, own_budget)
            if index == 0 and decision.lookahead:
                method = decision.lookahead.method
            if index == 0 or decision.act == self._format_choices(choices):
                means[index], stderrs[index] = self._read_value(decision, choices)
                violations[index] = decision.violated
        difference_stderrs = np.hypot(stderrs, stderrs[0])
        estimates = ActionEstimates(method, means, stderrs, difference_stderrs, is_lower_bound=True)
        return _Evaluation(estimates, violations)

    def _screen_candidates(self, candidates: CandidateActions) -> Ints:
        """Return all indices: the advised action, the no-op, and the others by their gain in the run's present plan."""
        indices = np.arange(len(candidates.choices))
        repeated = self._repeated
        if len(indices) <= _MAX_PINNED_COUNT or not isinstance(repeated, GeneralRepeatedDecision):
            return indices
        plans = np.tile(self._plan_matrix, (len(indices), 1, 1))
        plans[:, self._step] = candidates.choices
        planner_input = repeated.planner_input
        objective = drop_goals(planner_input.objective, self._latest.state.warm_start.lost_goals)
        context = AnalysisContext(planner_input.belief, plans[0], planner_input.settings, self._budget, self._rng)
        gains = context.compare_plans(planner_input.belief, objective, list(plans), _SCREENING_FRACTION).gain
        return np.argsort(np.where(indices <= candidates.least_index, -np.inf, -gains), kind="stable")

    def _read_value(self, decision: Decision, choices: States) -> tuple[float, float]:
        """Return the value of a `decision` that begins with `choices` [action], and its standard error."""
        if any(goal not in self._latest.decision.lost_goals for goal in decision.lost_goals):
            # Its own value omits a goal that the run still pursues, so the conjunction of those goals has failed.
            plan_matrix = self._latest.state.history.executed_actions.copy()
            plan_matrix[self._step] = choices
            return 0.0 - self._model.objective.cost_weight * self._model.actions.compute_cost(plan_matrix), 0.0
        if decision.lookahead and decision.lookahead.value is not None:
            return decision.lookahead.value, decision.lookahead.stderr
        return decision.plan.value.mean, decision.plan.value.stderr

    def _format_choices(self, choices: States) -> dict[str, str]:
        """Return the joint action `choices` [action] in the form of `Decision.act`."""
        return self._model.actions.serialize_plan(np.vstack((np.zeros_like(choices), choices)))[0]

    def _describe_candidate(self, choices: States, evaluation: _Evaluation, index: int) -> CandidateAction:
        estimates = evaluation.estimates
        return CandidateAction(
            act=self._format_choices(choices),
            is_advised=index == 0,
            value=estimates.means.item(index),
            stderr=estimates.stderrs.item(index),
            upper_bound=None if estimates.upper_bounds is None else estimates.upper_bounds.item(index),
            gain=estimates.means.item(index) - estimates.means.item(0),
            gain_stderr=estimates.difference_stderrs.item(index) if index else 0.0,
            violated=evaluation.violations[index],
        )
