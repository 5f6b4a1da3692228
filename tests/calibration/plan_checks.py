"""Comparison of `plan` and `evaluate` with a plan oracle."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from stratagem.agent import Settings, parse_mission
from tests.calibration.criteria import MAX_Z_SCORE, ROUNDING_ERROR, Estimate

DEFAULT_TOLERANCE = 1e-9
RELATIVE_SCORE_ROUNDING = 1e-9
DECIBELS_PER_NEPER = 20 / math.log(10)


@dataclass(frozen=True)
class TrueValue:
    """A plan's exact mean, the probability of each constraint's predicate, and its `snr` or `cvar` if that ranks."""

    mean: float
    constraint_probabilities: tuple[float, ...] = ()
    risk_score: float | None = None

    @property
    def score(self):
        return self.mean if self.risk_score is None else self.risk_score


def satisfies_constraint(constraint, probability):
    slack = 1 + RELATIVE_SCORE_ROUNDING
    return constraint.get("min", 0) / slack <= probability <= constraint.get("max", 1) * slack


def compute_value_magnitude(mission):
    """Return an upper bound on the absolute value of the mission's objective."""
    return sum(abs(goal.get("weight", 1)) * len(goal.get("at", [0])) for goal in mission["goals"])


@dataclass(frozen=True)
class PlanOracle:
    """The exact value of any plan of `mission`.

    Attributes:
        compute_value: Maps a plan's steps to its `TrueValue`.
        candidates: Plans within the budget and resources, of which at least one satisfies the constraints.
            They are all such plans where those can be enumerated.
    """

    mission: dict
    compute_value: Callable[[list[dict]], TrueValue]
    candidates: list[list[dict]]

    def compute_best_score(self):
        constraints = self.mission.get("constraints", [])
        values = map(self.compute_value, self.candidates)
        return max(
            value.score
            for value in values
            if all(map(satisfies_constraint, constraints, value.constraint_probabilities, strict=True))
        )

    def check_value(self, result, label, plan):
        """Compare `plan.value.mean` with the oracle, and return the `TrueValue`."""
        true_value = self.compute_value(plan.steps)
        result.add_estimate(
            Estimate(
                label=f"{label} value.mean",
                actual=plan.value.mean,
                expected=true_value.mean,
                stderr=plan.value.stderr,
                is_exact=plan.method == "exact",
                magnitude=compute_value_magnitude(self.mission),
            )
        )
        return true_value

    def check_search_result(self, result, label, plan):
        """Check the value, the constraints, `optimal` and `bound` of a plan that a search returned."""
        true_value = self.check_value(result, label, plan)
        if plan.violated:
            result.add_failure("violated-limit", f"{label} has violated={plan.violated}")
        constraints = self.mission.get("constraints", [])
        for constraint, reported, probability in zip(
            constraints, plan.constraints, true_value.constraint_probabilities, strict=True
        ):
            confidence = 1.0 if reported.confidence is None else reported.confidence
            message = f"{label} has p={probability:.4g} for {constraint}; stated {reported.p:.4g} at {confidence:.9g}"
            result.add_constraint_outcome(confidence, satisfies_constraint(constraint, probability), message)
        self._check_optimality(result, label, plan, true_value.score)

    def _check_optimality(self, result, label, plan, true_score):
        best_score = self.compute_best_score()
        tolerance = self.mission.get("tolerance", DEFAULT_TOLERANCE)
        tolerance += RELATIVE_SCORE_ROUNDING * abs(best_score) + ROUNDING_ERROR * compute_value_magnitude(self.mission)
        bound_stderr = plan.bound_stderr or 0.0
        value_stderr = plan.value.stderr
        if self.mission.get("criterion") == "snr" and plan.value.mean > 0:
            value_stderr *= DECIBELS_PER_NEPER / plan.value.mean
        permitted_regret = tolerance + MAX_Z_SCORE * bound_stderr
        regret = best_score - true_score
        message = (
            f"{label} scores {true_score:.9g}, the best plan {best_score:.9g}; "
            f"bound_stderr {bound_stderr:.3g}, value.stderr {value_stderr:.3g}"
        )
        result.optimal_flags.append(plan.optimal)
        if plan.optimal and regret > permitted_regret:
            result.add_failure("false-optimal", message)
        if regret > tolerance + MAX_Z_SCORE * value_stderr:
            result.add_note("false-optimal-by-value-stderr" if plan.optimal else "suboptimal", message)
        if plan.bound is not None and best_score - plan.bound > permitted_regret:
            result.add_failure("low-bound", f"bound is {plan.bound:.9g}; {message}")


@dataclass(frozen=True)
class PlanCase:
    """One search, and one evaluation of `evaluated_steps`.

    Attributes:
        is_tractable: Exact inference is cheap, so `method` must be `exact`.
        is_enumerable: All parameter values can be listed, so estimates without a stated error must be exact too.
    """

    oracle: PlanOracle
    settings: dict
    evaluated_steps: list[dict]
    is_tractable: bool = True
    is_enumerable: bool = False

    def check_agent(self, agent, result):
        mission = parse_mission(self.oracle.mission)
        settings = Settings(**self.settings)
        evaluated_plan = agent.evaluate(mission, self.evaluated_steps, settings)
        self.oracle.check_value(result, "evaluate", evaluated_plan)
        self._check_exactness(result, "evaluate", evaluated_plan)
        plan = agent.plan(mission, settings)
        self.oracle.check_search_result(result, "plan", plan)
        self._check_exactness(result, "plan", plan)

    def _check_exactness(self, result, label, plan):
        if self.is_tractable:
            result.require_exact_method(f"{label} method", plan.method)
        if not (self.is_enumerable and plan.method == "exact"):
            return
        true_value = self.oracle.compute_value(plan.steps)
        for reported, probability in zip(plan.constraints, true_value.constraint_probabilities, strict=True):
            result.add_estimate(Estimate(f"{label} constraint p", reported.p, probability, 0.0, is_exact=True))
        if true_value.risk_score is not None:
            criterion = "snr" if self.oracle.mission["criterion"] == "snr" else "cvar"
            score = getattr(plan.value, criterion)
            result.add_estimate(Estimate(f"{label} {criterion}", score, true_value.risk_score, 0.0, is_exact=True))

    def get_inputs(self):
        return {
            "mission.json": self.oracle.mission,
            "settings.json": self.settings,
            "plan.json": {"steps": self.evaluated_steps},
        }
