"""Template-based generation of a decision's `reason`: why the plan changed or did not, and what qualifies it.

A `_describe_*` method returns the clauses or sentences that apply, which may be none.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stratagem.agent.execution.forecasting import ObservationForecast
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.predicates import format_predicate
from stratagem.agent.model.tolerance import ROUNDING_TOLERANCE
from stratagem.agent.requests import Amendment, Line, Report
from stratagem.agent.responses import Decision
from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.budget import ComputeBudget

_MAX_LISTED_NAMES = 3
_MAX_UNEXPECTED_PROBABILITY = 0.5
_SIGNIFICANCE_Z_SCORE = 2.0
_TRUNCATION_BUDGET_FRACTION = 0.5  # An incomplete search that used more of a limit was stopped by that limit.


class _ExpectedValue(NamedTuple):
    """An estimate of a decision's value, with the phrase that names its kind."""

    label: str
    mean: float
    stderr: float


@dataclass(frozen=True)
class ReasonWriter:
    """The facts from which one decision's `reason` is written.

    Attributes:
        model: The mission.
        event: The event that caused the decision, or None at the start of a run.
        previous_plan: The previous decision's plan [step, action], or None at the start of a run.
        previous_decision: The previous decision, if `event` is an amendment.
        forecasts: The forecasts of the observations of the step that `event` completed, if any.
        plan_matrix: The new plan [step, action].
        gain: Its gain over the rest of the previous plan, if the two were compared.
        step_offset: The number of a step in `event` and `decision`, minus its index in the plans.
        is_terminal: Whether the mission's `terminal` has ended the run.
        decision: The decision, complete except for its `reason`.
        budget: The decision's budget, which shows whether a limit stopped the search.
    """

    model: CompiledMission
    event: Line | None
    previous_plan: States | None
    previous_decision: Decision | None
    forecasts: Sequence[ObservationForecast]
    plan_matrix: States
    gain: float | None
    step_offset: int
    is_terminal: bool
    decision: Decision
    budget: ComputeBudget

    def write_reason(self) -> str:
        """Return one sentence on the plan, followed by those on goals and constraints that apply."""
        if self.decision.step is None:
            sentence = "The mission has ended: `terminal` holds." if self.is_terminal else "The mission has ended."
            return " ".join([sentence, *self._describe_constraints()])
        plan_sentence = "; ".join(self._describe_plan()) + "."
        return " ".join([plan_sentence, *self._describe_goals(self.decision.step), *self._describe_constraints()])

    def _describe_plan(self) -> list[str]:
        """Return the clauses of the first sentence."""
        if self.event is None or self.previous_plan is None:
            return ["This is the first plan", *self._describe_lookahead(), *self._describe_truncation()]
        if not self.decision.changes:
            return [f"The plan is unchanged: {self._describe_optimality()}", *self._describe_amendment_effect()]
        last_step = self.model.horizon + self.step_offset
        has_advanced = self.model.mission.is_ongoing and isinstance(self.event, Report) and self.event.done is not None
        if has_advanced and all(change.step == last_step for change in self.decision.changes):
            return [f"The plan is unchanged, and extended to step {last_step}", *self._describe_lookahead()]
        if isinstance(self.event, Amendment):
            causes = _describe_amendment(self.event)
            effects = self._describe_amendment_effect()
        else:
            causes = self._describe_deviations(self.event, self.previous_plan) + self._describe_evidence(self.event)
            effects = self._describe_gain()
        cause = " and ".join(causes) or ("the window has advanced" if has_advanced else "the search had more time")
        return [
            f"The plan changed because {cause}",
            *effects,
            *self._describe_lookahead(),
            *self._describe_truncation(),
        ]

    def _describe_deviations(self, report: Report, previous_plan: States) -> list[str]:
        """Name the reported actions that differ from the previous plan."""
        step = report.step - self.step_offset
        if (report.done is None and not report.doing) or step < 1:
            return []
        is_different = previous_plan[step] != self.plan_matrix[step]
        names = [self.model.actions.names[action] for action in is_different.nonzero()[0].tolist()]
        if report.done is None:  # The other actions of the current step were replanned, not executed.
            names = [name for name in names if name in report.doing]
        return [f"{_format_names(names)} deviated from the plan at step {report.step}"] if names else []

    def _describe_evidence(self, report: Report) -> list[str]:
        """Name the least probable observations with their forecasts or, without forecasts, the observed nodes."""
        if not self.forecasts:
            names = [*report.observed, *report.likelihoods]
            return [f"there was new evidence on {_format_names(names)} at step {report.step}"] if names else []
        uncertain = [forecast for forecast in self.forecasts if forecast.observed_probability < 1]
        uncertain.sort(key=lambda forecast: forecast.observed_probability)
        unexpected = [
            forecast for forecast in uncertain if forecast.observed_probability <= _MAX_UNEXPECTED_PROBABILITY
        ]
        clauses = []
        for forecast in (unexpected or uncertain)[:_MAX_LISTED_NAMES]:
            state = self.model.nodes[self.model.chance_nodes[forecast.node]].states[forecast.observed_state]
            clauses.append(f"{forecast.node} was {state} (forecast {forecast.observed_probability:.0%})")
        return clauses

    def _describe_optimality(self) -> str:
        """State what is known about the alternatives to an unchanged plan."""
        if self.decision.plan.optimal:
            return "no other fixed plan is significantly better"
        if self._has_exact_lookahead():
            return "exact lookahead confirms its next action"
        truncation = self._describe_truncation()
        return truncation[0] if truncation else "the search found no better plan, but has not proved it optimal"

    def _describe_truncation(self) -> list[str]:
        """Name the limit that stopped an incomplete search."""
        if self.decision.plan.optimal or self._has_exact_lookahead():
            return []
        budget = self.budget
        lookahead = self.decision.lookahead
        is_anytime = lookahead and lookahead.method in ("rollouts", "value-function", "bounded")
        has_limited_lookahead = is_anytime and budget.max_evaluations < math.inf
        if budget.is_past_time_fraction(_TRUNCATION_BUDGET_FRACTION):
            limit_name = "time limit"
        elif budget.evaluation_count >= _TRUNCATION_BUDGET_FRACTION * budget.max_evaluations or has_limited_lookahead:
            limit_name = "evaluation limit"
        else:
            return []
        return [f"the {limit_name} stopped the search before it proved the plan optimal"]

    def _has_exact_lookahead(self) -> bool:
        return self.decision.lookahead is not None and self.decision.lookahead.method == "exact"

    def _describe_gain(self) -> list[str]:
        """Compare the new plan with the feasible remainder of the previous one."""
        gain = self.gain
        if gain is None:
            return []
        if abs(gain) <= ROUNDING_TOLERANCE * abs(self.decision.plan.value.mean):
            return ["the new plan has the same value as the remainder of the previous one"]
        verb = "gains" if gain > 0 else "loses"
        clause = f"the new plan {verb} {abs(gain):.3g} relative to the remainder of the previous one"
        if gain < -self.model.objective.tolerance and self.model.objective.constraints:
            return [f"{clause}, and has a lower risk under the constraints"]
        return [clause]

    def _describe_amendment_effect(self) -> list[str]:
        """Compare the expected values before and after an amendment. Both are conditional on the same observations."""
        previous = self.previous_decision
        current = self.decision
        if not isinstance(self.event, Amendment) or previous is None or previous.lost_goals != current.lost_goals:
            return []
        old = _get_expected_value(previous)
        new = _get_expected_value(current)
        if old.label != new.label:
            # A plan that starts with the lookahead's action understates the best fixed plan, so its loss may be false.
            worse = min(previous, current, key=lambda decision: decision.plan.value.mean)
            if worse.lookahead and worse.lookahead.overrules:
                return [f"the {old.label} was {old.mean:.4g}, and the {new.label} is now {new.mean:.4g}"]
            old = _get_plan_value(previous)
            new = _get_plan_value(current)
        difference = new.mean - old.mean
        sampling_margin = _SIGNIFICANCE_Z_SCORE * math.hypot(old.stderr, new.stderr)
        rounding_margin = ROUNDING_TOLERANCE * max(abs(old.mean), abs(new.mean))
        if abs(difference) <= sampling_margin + rounding_margin:
            return [f"the {new.label} has not changed significantly"] if current.changes else []
        values = f"from {old.mean:.4g} to {new.mean:.4g}"
        if difference < 0:
            return [f"the amendment loses value: the {new.label} falls by {-difference:.3g}, {values}"]
        # A rise may come from the additional search, so it is not attributed to the amendment.
        return [f"the {new.label} rises by {difference:.3g}, {values}"]

    def _describe_lookahead(self) -> list[str]:
        """State that lookahead chose another action than the best fixed plan, if it did."""
        lookahead = self.decision.lookahead
        if not (lookahead and lookahead.overrules):
            return []
        clause = "lookahead over future observations selected the next action"
        if lookahead.value is None:
            return [clause]
        qualifier = "at least " if lookahead.value_kind == "lower_bound" else ""
        with_replanning = f"{qualifier}{lookahead.value:.4g} with replanning"
        return [f"{clause} (expected value: {with_replanning}, {self.decision.plan.value.mean:.4g} for the fixed plan)"]

    def _describe_goals(self, current_step: int) -> list[str]:
        """Return sentences on remaining or added steps without goals, and on goals that were dropped without proof."""
        sentences = []
        horizon = self.model.horizon
        last_goal_step = max((goal.step for goal in self.model.objective.goals), default=0)
        is_extended = self.previous_decision is not None and len(self.previous_decision.plan.steps) < horizon
        has_only_goals = not (self.model.mission.rewards or self.model.mission.is_ongoing)
        if has_only_goals and last_goal_step < horizon and (is_extended or last_goal_step < current_step):
            first_step = last_goal_step + 1
            subject = f"Step {horizon} has" if first_step == horizon else f"Steps {first_step}..{horizon} have"
            sentences.append(f"{subject} no goals; set `goals` to add some.")
        unproved_count = len(self.decision.unproved_lost_goals)
        if unproved_count:
            sentences.append(f"The search dropped {unproved_count} of the lost goals without proving them unreachable.")
        return sentences

    def _describe_constraints(self) -> list[str]:
        """Return sentences on the first constrained outcome that has occurred, and on exceeded risk budgets."""
        sentences = []
        occurred = next((risk_budget for risk_budget in self.decision.risk_budgets if risk_budget.occurred), None)
        if occurred:
            predicate = format_predicate(occurred.node, occurred.is_, occurred.at, occurred.by, occurred.during)
            sentences.append(f"A constrained outcome has occurred: P({predicate}) is now {occurred.p:g}.")
        exceeded_paths = [path for path in self.decision.plan.violated if path.startswith("constraints[")]
        if exceeded_paths:
            sentences.append(f"The run's total risk exceeds the risk budget of {_format_names(exceeded_paths)}.")
        return sentences


def _describe_amendment(amendment: Amendment) -> list[str]:
    """Return one clause for each part of an amendment."""
    phrases = []
    if amendment.pin:
        phrases.append(f"pinned {_format_names(amendment.pin.act) or 'no action'} at step {amendment.pin.step}")
    if amendment.forbid:
        phrases.append(f"forbade {_format_names(amendment.forbid.act)} at step {amendment.forbid.step}")
    if amendment.release:
        names = _format_names(amendment.release.act) or "all actions"
        phrases.append(f"released {names} at step {amendment.release.step}")
    if amendment.set:
        phrases.append(f"set {_format_names(amendment.set)}")
    if amendment.forecast:
        phrases.append(f"forecast {_format_names(amendment.forecast)}")
    return [f"the operator {phrase}" for phrase in phrases]


def _get_plan_value(decision: Decision) -> _ExpectedValue:
    return _ExpectedValue("expected value of the fixed plan", decision.plan.value.mean, decision.plan.value.stderr)


def _get_expected_value(decision: Decision) -> _ExpectedValue:
    """Return the lookahead's value if the decision has one, and otherwise the plan's."""
    lookahead = decision.lookahead
    if lookahead is None or lookahead.value is None:
        return _get_plan_value(decision)
    label = "expected value with replanning"
    if lookahead.value_kind != "forecast":
        label = f"lower bound on the {label}"
    return _ExpectedValue(label, lookahead.value, lookahead.stderr)


def _format_names(names: Collection[str]) -> str:
    """Return the first names in alphabetical order, with the count of the others."""
    text = ", ".join(sorted(names)[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES} more"
    return text
