"""The entry points of open-loop planning on the tabular engine, like those of `search.planner`."""

from typing import NamedTuple

import numpy as np

from stratagem.agent.errors import ImpossibleObservation, Infeasible
from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.objective import Objective
from stratagem.agent.requests import PlanStepList, Requirement, Settings
from stratagem.agent.responses import Plan
from stratagem.agent.runtime.arrays import Ints, States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import CancellationToken
from stratagem.agent.search.planner import add_search_statistics, list_fallbacks, read_start_plans
from stratagem.agent.tabular.filtering import TabularBelief, compute_tabular_belief
from stratagem.agent.tabular.flat_model import FlatModel
from stratagem.agent.tabular.flattening import FlatteningOptions, get_flat_model
from stratagem.agent.tabular.joint_actions import has_limits_across_steps
from stratagem.agent.tabular.local_search import LocalSearch
from stratagem.agent.tabular.open_loop_problem import OpenLoopProblem, OpenLoopRequest
from stratagem.agent.tabular.plan_evaluation import evaluate_tabular_plan
from stratagem.agent.tabular.plan_limits import PlanLimits
from stratagem.agent.tabular.planning_belief import FlatBelief, add_early_evidence, locate_belief

_MIN_SEARCH_TIME_FRACTION = 0.5  # Of the time limit, however slow the final evaluation is.

# The estimated time of an evaluation, for each step.
_EVALUATION_SECONDS_PER_NODE = 5e-5
_EVALUATION_SECONDS_PER_ENTRY = 3e-8
_EVALUATION_SECONDS_PER_REPEATED_STEP = 5e-5
_TYPICAL_EXPANDED_STEP_COUNT = 8  # Before those, in steps that compute every node.


class OpenLoopResult(NamedTuple):
    """The best `plan_matrix` [step, action], and the most by which a better plan's value may exceed it, or inf."""

    plan_matrix: States
    gap: float


def compute_initial_tabular_belief(model: CompiledMission) -> TabularBelief:
    """Return the belief before the first step, given the mission's `observed` evidence.

    Raises:
        ImpossibleObservation: That evidence has probability 0.
    """
    belief = compute_tabular_belief(model, History.create_initial(model))
    if belief is None:
        raise ImpossibleObservation("this evidence has probability 0; change the evidence or the model", ("observed",))
    return belief


def evaluate_tabular_steps(
    model: CompiledMission,
    steps: PlanStepList,
    settings: Settings,
    requirement: Requirement | None,
    token: CancellationToken,
) -> Plan:
    """Return the exact statistics of a given plan. The arguments are those of `search.planner.evaluate_steps`."""
    budget = settings.start_budget(token)
    plan_matrix = model.actions.parse_plan(steps, ("steps",))
    belief = compute_initial_tabular_belief(model)
    plan = evaluate_tabular_plan(belief, model.objective, plan_matrix, requirement=requirement)
    return add_search_statistics(plan, budget, evaluations=1)


def find_tabular_plan(model: CompiledMission, settings: Settings, token: CancellationToken) -> Plan:
    """Search for the best plan. The time limit starts once the mission is flattened.

    Raises:
        Infeasible: No plan was found within the mission's limits.
        NotTabularError: The mission has no flat form within the size limits.
    """
    request = OpenLoopRequest(read_start_plans(model, settings), is_decision=False)
    belief = compute_initial_tabular_belief(model)
    flat_belief = locate_open_loop_belief(belief)
    budget = settings.start_budget(token)
    reserve_evaluation_time(budget, flat_belief.flat, model.horizon)
    result = search_open_loop_plan(belief, flat_belief, request, budget, np.random.default_rng(settings.seed))
    plan = evaluate_tabular_plan(belief, model.objective, result.plan_matrix)
    if plan.violated:
        message = f"no plan was found within the limit of {plan.violated[0]}; relax it, or make the actions optional"
        raise Infeasible(message)
    return add_search_statistics(
        list_fallbacks(model, plan), budget, **describe_bound(model.objective, plan, result.gap)
    )


def locate_open_loop_belief(belief: TabularBelief) -> FlatBelief:
    """Return `belief` on the flat model without observations."""
    options = add_early_evidence(belief, FlatteningOptions(observations="none"))
    return locate_belief(belief, get_flat_model(belief.model, options), options)


def reserve_evaluation_time(budget: ComputeBudget, flat: FlatModel, step_count: int) -> None:
    """Withhold from `budget` the estimated time to evaluate a plan with `step_count` remaining steps."""
    entry_count = len(flat.stages[-1].transitions.probability) / len(flat.actions)
    step_seconds = _EVALUATION_SECONDS_PER_NODE * flat.model.node_count + _EVALUATION_SECONDS_PER_ENTRY * entry_count
    budget.reserve_seconds(min(step_count * step_seconds, (1 - _MIN_SEARCH_TIME_FRACTION) * budget.seconds))


def reserve_repeating_plan_time(budget: ComputeBudget, model: CompiledMission, step_count: int) -> None:
    """Withhold from `budget` the estimated time to evaluate `step_count` steps, most of which repeat."""
    expansion_seconds = min(step_count, _TYPICAL_EXPANDED_STEP_COUNT) * _EVALUATION_SECONDS_PER_NODE * model.node_count
    budget.reserve_seconds(expansion_seconds + step_count * _EVALUATION_SECONDS_PER_REPEATED_STEP)


def search_open_loop_plan(
    belief: TabularBelief,
    flat_belief: FlatBelief,
    request: OpenLoopRequest,
    budget: ComputeBudget,
    rng: np.random.Generator,
) -> OpenLoopResult:
    """Search for the best plan from `belief`, of which `flat_belief` is the result of `locate_open_loop_belief`."""
    model = belief.model
    problem = OpenLoopProblem(flat_belief, belief.history, request)
    limits = None
    if has_limits_across_steps(model):
        limits = PlanLimits(model.actions, problem.decode_sequence(problem.create_default_sequence()))

    def is_feasible(sequence: Ints) -> bool:
        return limits is None or limits.is_feasible(problem.decode_sequence(sequence))

    search = LocalSearch(problem, is_feasible, model.objective.tolerance, budget, rng)
    outcome = search.find_best_sequence(list(map(problem.encode_plan, request.seed_plans)))
    is_bounded = problem.is_exact and not (flat_belief.ignores_evidence or request.change_penalty)
    return OpenLoopResult(problem.decode_sequence(outcome.sequence), outcome.gap if is_bounded else np.inf)


def describe_bound(objective: Objective, plan: Plan, gap: float) -> dict[str, object]:
    """Return those of the fields `optimal`, `bound`, `gap` and `bound_stderr` that a `gap` in value determines."""
    score = objective.criterion.get_score(plan.value)
    if gap == np.inf or (gap and score != plan.value.mean) or score == -np.inf:
        return {"optimal": gap == 0}
    return {"optimal": gap == 0, "bound": score + gap, "gap": gap, "bound_stderr": 0.0}
