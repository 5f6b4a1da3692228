"""The best open-loop plan as a policy, for the missions that no closed-loop method serves."""

from dataclasses import replace
from typing import Self, override

from stratagem.agent.execution.planners.closed_loop import ClosedLoopPlanner
from stratagem.agent.execution.planners.interface import PlannerOutput, WarmStart
from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.execution.planners.tabular import TabularPlanner
from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.policy.interface import PARAMETERS_PATH, MethodResult, SavedPolicy, SolveTask
from stratagem.agent.policy.methods.first_decision import (
    create_first_context,
    has_lost_goal,
)
from stratagem.agent.requests import PlanSteps
from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.planner import read_start_plans
from stratagem.agent.tabular.dispatch import dispatch_evaluation
from stratagem.agent.tabular.open_loop_problem import OpenLoopRequest
from stratagem.agent.tabular.planner import compute_initial_tabular_belief
from stratagem.agent.tabular.routing import is_tabular

_SEARCH_FRACTION = 0.85  # Of the budget. The rest evaluates the plan on new samples.
_MIN_EVALUATION_SECONDS = 0.01
_MAX_SEED = 2**63


class OpenLoopPolicy(SavedPolicy):
    """A plan matrix [step, action]. For an ongoing mission, it covers the first window."""

    method = "open-loop"

    def __init__(self, model: CompiledMission, plan_matrix: States) -> None:
        self._model = model
        self._plan_matrix = plan_matrix

    @classmethod
    @override
    def optimize_policy(cls, task: SolveTask, previous: Self | None, budget: ComputeBudget) -> MethodResult:
        model = task.model
        previous_plan = previous.initial_plan if previous else None
        plan_matrix, is_optimal = _search_plan(task, previous_plan, budget.create_sub_budget(_SEARCH_FRACTION))
        seconds = max(budget.get_remaining_seconds(), _MIN_EVALUATION_SECONDS) if budget.is_timed else None
        settings = task.settings.model_copy(update={"seconds": seconds, "seed": int(task.rng.integers(_MAX_SEED))})
        plan = dispatch_evaluation(model, model.actions.serialize_plan(plan_matrix), settings, None, budget.token)
        is_bound = is_optimal and plan.value.stderr == 0 and _is_best_plan_best_policy(model)
        return MethodResult(
            cls(model, plan_matrix),
            mean=plan.value.mean,
            stderr=plan.value.stderr,
            upper_bound=plan.value.mean if is_bound else None,
            step_count=model.horizon if model.mission.is_ongoing else None,
            violated=plan.violated,
        )

    @classmethod
    @override
    def parse(cls, model: CompiledMission, parameters: object) -> Self:
        steps = PlanSteps.parse(parameters, PARAMETERS_PATH).steps
        return cls(model, model.actions.parse_plan(steps, (*PARAMETERS_PATH, "steps")))

    @override
    def serialize_parameters(self) -> PlanSteps:
        return PlanSteps(steps=self._model.actions.serialize_plan(self._plan_matrix))

    @property
    @override
    def byte_count(self) -> int:
        return self._plan_matrix.nbytes

    @property
    @override
    def initial_plan(self) -> States:
        return self._plan_matrix

    @override
    def covers_history(self, history: History) -> bool:
        step_count = history.last_completed_step
        if history.step_offset + step_count >= self._model.horizon:
            return False
        executed = history.executed_actions[1 : step_count + 2]
        planned = self._plan_matrix[history.step_offset + 1 :][: step_count + 1]
        is_followed = executed == planned
        is_followed[-1] |= executed[-1] == 0  # The current step is not complete.
        if self._model.legality:  # An illegal action is skipped.
            is_followed |= executed == 0
        return bool(is_followed.all())

    @override
    def create_warm_start(self, model: CompiledMission, step_offset: int) -> None:
        """Return None: the run replans from the plan with all the methods that it would have without a file."""

    @override
    def select_action(self, context: DecisionContext) -> PlannerOutput | None:
        if has_lost_goal(context):
            return None
        plan_matrix = self._align_plan(context.belief.history)
        if not (context.has_time_to_search or context.objective.constraints):
            return context.evaluate_candidate(context.create_candidate(plan_matrix, []))
        # The hysteresis of the search keeps the previous plan unless another is better.
        planner_input = context.planner_input
        previous_plan = plan_matrix if planner_input.previous_plan is None else planner_input.previous_plan
        seed_plans = [*planner_input.seed_plans, plan_matrix]
        seeded_input = replace(planner_input, seed_plans=seed_plans, previous_plan=previous_plan)
        return ClosedLoopPlanner().select_action(seeded_input, context.budget, context.warm_start)

    def _align_plan(self, history: History) -> States:
        """Return the executed actions of `history`, followed by the rest of the plan."""
        plan_matrix = history.executed_actions.copy()
        step = history.last_completed_step + 1
        remaining_steps = self._plan_matrix[history.step_offset + step :][: len(plan_matrix) - step]
        plan_matrix[step : step + len(remaining_steps)] = remaining_steps
        return plan_matrix


def _search_plan(task: SolveTask, previous_plan: States | None, budget: ComputeBudget) -> tuple[States, bool]:
    """Return the plan matrix of a run's first open-loop decision, and whether it is optimal.

    Unlike `plan`, a run relaxes the limits that no plan can meet, so there is always a result.
    """
    model = task.model
    seed_plans = read_start_plans(model, task.settings)
    if previous_plan is not None:
        seed_plans.insert(0, previous_plan)
    if is_tabular(model, "run", task.settings):
        request = OpenLoopRequest(seed_plans, previous_plan)
        belief = compute_initial_tabular_belief(model)
        choice = TabularPlanner(belief, model.objective, request, budget, task.rng).select_action(WarmStart())
        return choice.plan_matrix, choice.is_optimal
    first_input = create_first_context(task, budget).planner_input
    seeded_input = replace(first_input, seed_plans=seed_plans, previous_plan=previous_plan)
    output = DecisionContext(seeded_input, budget, WarmStart()).plan_open_loop()
    return output.plan_matrix, output.plan.optimal and not (output.lost_goals or output.plan.violated)


def _is_best_plan_best_policy(model: CompiledMission) -> bool:
    """Return whether no policy has a higher mean than the optimal plan, because nothing is ever observed."""
    objective = model.objective
    is_unobserved = all(model.nodes[node].observability == "never" for node in model.observation_nodes.values())
    maximizes_mean = objective.criterion.is_risk_neutral or not (model.parameters or objective.criterion.is_per_goal)
    return is_unobserved and maximizes_mean and not (objective.constraints or model.mission.is_ongoing)
