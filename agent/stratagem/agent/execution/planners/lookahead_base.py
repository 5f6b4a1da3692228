"""What the closed-loop planners share: the test for whether lookahead applies, and the state of one decision.

A closed-loop planner selects only the current action. Its output must still hold a complete open-loop plan, and the
best open-loop plan is the baseline that its action has to beat. `DecisionContext` provides both, within the time limit.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from math import hypot
from typing import NamedTuple

from stratagem.agent.execution.planners.candidate_plan import (
    CandidatePlan,
    drop_goals,
    evaluate_candidate,
    prune_to_objective,
)
from stratagem.agent.execution.planners.interface import PlannerInput, PlannerOutput, WarmStart
from stratagem.agent.execution.planners.open_loop import (
    OpenLoopFeedbackPlanner,
    estimate_search_overhead,
    search_open_loop_plan,
)
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.lookahead.resolution import has_dominant_weight
from stratagem.agent.lookahead.rollout.rollout_model import supports_lookahead
from stratagem.agent.model.constraint_counters import ConstraintCounters, build_constraint_counters
from stratagem.agent.model.relevance import find_inert_actions
from stratagem.agent.responses import LookaheadSummary
from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.space.options import OpenOptions, compute_open_options
from stratagem.agent.search.space.plan_space import PlanSpace

VALUE_FUNCTION_METHOD = "value-function"
SIMULATION_METHODS = ("rollouts", VALUE_FUNCTION_METHOD)  # A run improves on their policies at each step.

# Fractions of a decision's time limit.
MAX_OVERHEAD_FRACTION = 0.3  # An optional stage is skipped if fixed costs take more.
DEFAULT_SEARCH_FRACTION = 0.35  # For the open-loop search, while the policy's advantage over the plan is unknown.
_COMPLETION_SEARCH_FRACTION = 0.9  # Of the remaining time, to complete a plan after its first action has changed.
# Multiples of a search's fixed cost.
_MIN_REMAINING_OVERHEADS = 1.5  # The remaining time that is needed to start a search.
_MIN_ALLOCATED_OVERHEADS = 1.8  # The least time that is allocated to a search.


class PolicyValue(NamedTuple):
    """The estimated expected reward of a policy over the remaining steps, net of their cost, and its standard error."""

    mean: float
    stderr: float


class LookaheadPlanner(ABC):
    """Base class of the closed-loop `OnlinePlanner`s, with open-loop feedback as the fallback."""

    def select_action(self, planner_input: PlannerInput, budget: ComputeBudget, warm_start: WarmStart) -> PlannerOutput:
        """Select the current action with later observations taken into account, if the mission allows that."""
        if not _is_lookahead_applicable(planner_input.belief):
            return OpenLoopFeedbackPlanner().select_action(planner_input, budget, warm_start._replace(belief_tree=None))
        return self.plan_closed_loop(DecisionContext(planner_input, budget, warm_start))

    @abstractmethod
    def plan_closed_loop(self, context: DecisionContext) -> PlannerOutput:
        """Make a decision for which lookahead is applicable."""


def _is_lookahead_applicable(belief: Belief) -> bool:
    """Return whether an observation can precede a later decision, and no evidence depends on an open action."""
    return belief.history.last_completed_step + 1 < belief.model.horizon and can_simulate_policies(belief)


def can_simulate_policies(belief: Belief) -> bool:
    """Return whether the mission supports lookahead, and no evidence depends on an open action."""
    model = belief.model
    _, evidence_ancestors = model.split_variable(belief.history_engine.graph.network_variable)
    has_plan_dependent_evidence = model.evidence_actions or (evidence_ancestors < len(model.actions.specs)).any()
    return supports_lookahead(model) and not has_plan_dependent_evidence


class DecisionContext:
    """The state of one closed-loop decision, which the belief tree and the rollouts share.

    Attributes:
        planner_input: The decision problem.
        budget: The decision's compute budget.
        belief: The belief of `planner_input`.
        model: The compiled mission.
        objective: The objective of `planner_input`, which has the remaining return in units of the current step.
        current_step: The step to decide.
        search_overhead_seconds: The time that an open-loop search takes even if it stops at once.
    """

    def __init__(self, planner_input: PlannerInput, budget: ComputeBudget, warm_start: WarmStart) -> None:
        self.planner_input = planner_input
        self.budget = budget
        self.belief = planner_input.belief
        self.model = self.belief.model
        self.objective = planner_input.objective
        self.current_step = self.belief.history.last_completed_step + 1
        self.search_overhead_seconds = estimate_search_overhead(self.belief, budget, warm_start)
        self._warm_start = warm_start
        self._baseline: CandidatePlan | None = None

    @property
    def warm_start(self) -> WarmStart:
        """The previous decision's warm start, with this decision's updates so far."""
        return self._warm_start

    @property
    def baseline(self) -> CandidatePlan | None:
        """The best open-loop plan, once `search_baseline` has run."""
        return self._baseline

    @property
    def seed_plan(self) -> States:
        """The best plan matrix that is known without a search: the first seed plan, or else the no-op plan."""
        return next(iter(self.planner_input.seed_plans), self.belief.history.executed_actions)

    @property
    def has_time_to_search(self) -> bool:
        """Whether the fixed cost of an open-loop search is small against both the total and the remaining time."""
        overhead = self.search_overhead_seconds
        if overhead > MAX_OVERHEAD_FRACTION * self.budget.seconds:
            return False
        return self.budget.get_remaining_seconds() > _MIN_REMAINING_OVERHEADS * overhead

    @cached_property
    def requires_search(self) -> bool:
        """Whether the mission has chance constraints or possible rare losses, which only the search resolves."""
        return bool(self.objective.constraints) or has_dominant_weight(self.model)

    @cached_property
    def open_options(self) -> OpenOptions:
        """The options that the history leaves open, without those of actions that have no effect."""
        is_inert = find_inert_actions(self.model)
        if is_inert.all():  # Without any option, the decision would have no `lookahead`.
            is_inert = ~is_inert
        return compute_open_options(self.model.actions, self.belief.history, self.belief.inapplicable_steps, is_inert)

    @cached_property
    def pruned(self) -> PrunedGraph:
        """The part of the unrolled graph that the objective depends on, with the open actions as inputs."""
        return prune_to_objective(self.belief, self.open_options.plan_matrix)

    @cached_property
    def plan_space(self) -> PlanSpace:
        """The encoding of all plans, including actions that matter only through what they reveal."""
        return PlanSpace(self.model.actions, self.belief.history, self.open_options, None, relax_limits=False)

    @cached_property
    def constraint_counters(self) -> ConstraintCounters:
        """The limits on the open options, in the form that the belief tree and the rollouts check."""
        return build_constraint_counters(
            self.model.actions,
            self.plan_space.constraints,
            self.belief.history.executed_actions,
            self.objective.cost_weight,
        )

    @cached_property
    def has_feasible_choice(self) -> bool:
        """Whether an option is open, and the mandatory actions alone meet the limits, as lookahead assumes."""
        space = self.plan_space
        if not space.option_counts:
            return False
        return bool(space.repair_plans(space.cheapest_plan_batch, self.planner_input.rng)[0])

    def update_warm_start(self, warm_start: WarmStart) -> None:
        """Set the warm start that later outputs of this decision carry."""
        self._warm_start = warm_start

    def adjust_search_fraction(self, fraction: float) -> float:
        """Return `fraction` of the time limit, raised if necessary so that a search gets past its set-up."""
        min_fraction = _MIN_ALLOCATED_OVERHEADS * self.search_overhead_seconds / self.budget.seconds
        return min(max(fraction, min_fraction), 1.0)

    def search_baseline(self, fraction: float) -> CandidatePlan:
        """Search for the `baseline` with at least `fraction` of the remaining budget, and return it."""
        adjusted_fraction = self.adjust_search_fraction(fraction)
        self._baseline = search_open_loop_plan(self.planner_input, self.budget, self._warm_start, adjusted_fraction)
        return self._baseline

    def plan_open_loop(self) -> PlannerOutput:
        """Return the baseline as the decision. If there is none yet, search with all of the remaining budget."""
        return self.evaluate_candidate(self._baseline or self.search_baseline(1.0))

    def create_candidate(self, plan_matrix: States, lost_goals: list[int]) -> CandidatePlan:
        """Return `plan_matrix` as a candidate, without a search."""
        pruned = self._baseline.pruned if self._baseline else None
        if pruned is None and self.objective.predicates:
            pruned = self.pruned
        proved_lost_goals = self._find_proved_lost_goals(lost_goals)
        return CandidatePlan.from_plan_matrix(self.belief, plan_matrix, lost_goals, pruned, proved_lost_goals)

    def complete_plan(self, plan_matrix: States, lost_goals: list[int]) -> CandidatePlan:
        """Return the best plan whose current action is that of the feasible `plan_matrix`.

        Without time for a search, that is `plan_matrix` itself.
        """
        if not self.has_time_to_search:
            return self.create_candidate(plan_matrix, lost_goals)
        history = self.belief.history
        step = self.current_step
        pins = {(step, action): choice for action, choice in enumerate(plan_matrix[step].tolist())}
        pinned_history = replace(history, pinned_choices={**history.pinned_choices, **pins})
        pinned_input = replace(
            self.planner_input,
            belief=replace(self.belief, history=pinned_history),
            seed_plans=[plan_matrix, *self.planner_input.seed_plans],
        )
        candidate = search_open_loop_plan(pinned_input, self.budget, self._warm_start, _COMPLETION_SEARCH_FRACTION)
        # The search's proofs and its gain hold only under the pins.
        return candidate._replace(
            search_result=candidate.search_result._replace(is_complete=False),
            gain_over_previous_plan=None,
            proved_lost_goals=self._find_proved_lost_goals(candidate.lost_goals),
        )

    def evaluate_candidate(self, candidate: CandidatePlan) -> PlannerOutput:
        """Compute the statistics of `candidate`, and return it as an output with the current warm start."""
        return evaluate_candidate(self.planner_input, candidate, self.budget, self._warm_start)

    def add_lookahead_summary(
        self, output: PlannerOutput, method: str, policy_value: PolicyValue | None, *, overrules: bool
    ) -> PlannerOutput:
        """Return `output` with its `lookahead` field.

        Args:
            output: The evaluated plan.
            method: As in `LookaheadSummary`.
            policy_value: The value of the remaining steps, if known. The completed steps' net reward is added to it.
            overrules: Whether the selected action differs from that of the best known open-loop plan.
        """
        if policy_value is None:
            return output._replace(lookahead=LookaheadSummary(method=method, overrules=overrules))
        objective = drop_goals(self.objective, output.lost_goals)
        mean, stderr = policy_value
        if not objective.is_conjunctive:
            weighted_goals = zip(output.plan.goals, objective.weights, strict=True)
            past_goals = [(goal.p, weight) for goal, weight in weighted_goals if goal.at < self.current_step]
            mean += sum(probability * weight for probability, weight in past_goals)
            if any(0 < probability < 1 for probability, _ in past_goals):
                stderr = hypot(stderr, output.plan.value.stderr)
        if objective.cost_weight:
            mean -= objective.cost_weight * self.model.actions.compute_cost(self.belief.history.executed_actions)
        summary = LookaheadSummary(
            method=method,
            value=float(mean),
            value_kind="lower_bound" if method in SIMULATION_METHODS else "forecast",
            stderr=hypot(stderr, self.belief.approximation_error * objective.value_range),
            overrules=overrules,
        )
        return output._replace(lookahead=summary)

    def _find_proved_lost_goals(self, lost_goals: list[int]) -> frozenset[int]:
        """Return the goals that the baseline search or, without one, constant propagation proves to be lost."""
        if self._baseline:
            return self._baseline.proved_lost_goals
        if not lost_goals:
            return frozenset()
        return self.planner_input.missed_goals | self.pruned.find_unreachable_goals()
