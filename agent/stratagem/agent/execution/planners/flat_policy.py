"""A run's decision by dynamic programming on the mission's flat model (see `tabular.solvers`).

This module translates between the two: the flat model becomes a decision problem, the operator's pins and bans become
masks on its joint actions, and the solver's result becomes a plan matrix. It needs no unrolled graph, so it also serves
the missions that only the tabular engine can run. A *joint action* is a row of `FlatModel.actions`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stratagem.agent.execution.planners.flat_valuation import FlatActionValuer
from stratagem.agent.execution.planners.joint_action_decision import (
    MICROSECONDS_PER_EVALUATION,
    JointActionDecision,
    compute_action_masks,
    compute_change_penalties,
    create_solver_budget,
    may_stay_uncertain,
    summarize_values,
)
from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.responses import LookaheadSummary
from stratagem.agent.runtime.arrays import Bools, States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.applicability import serves_all_steps
from stratagem.agent.tabular.filtering import InterfacePosterior
from stratagem.agent.tabular.flat_model import FlatModel, FlatStage, FlatTransitions
from stratagem.agent.tabular.flattening import FlatteningOptions, get_flat_model
from stratagem.agent.tabular.joint_actions import build_plan_matrix
from stratagem.agent.tabular.limits import NotTabularError
from stratagem.agent.tabular.open_loop_problem import OpenLoopRequest
from stratagem.agent.tabular.planning_belief import FlatBelief, locate_belief
from stratagem.agent.tabular.solvers.nominal_plan import compute_nominal_plan, estimate_nominal_plan_seconds
from stratagem.agent.tabular.solvers.problem import DecisionProblem, SparseBelief, Stage, Transitions
from stratagem.agent.tabular.solvers.query import Query
from stratagem.agent.tabular.solvers.solver import TabularSolver
from stratagem.agent.tabular.solvers.value_bounds import INITIAL_CAPACITY

_HIDDEN_STATE_OPTIONS = FlatteningOptions(observations="all", max_work=2_500_000)  # About 50 ms, within a decision.
_MAX_VALUE_BYTES = 2**30  # Of the value functions of all steps.


class RestrictedSolver(NamedTuple):
    """The solver of a problem in which the operator has restricted later steps. Steps are absolute.

    Attributes:
        first_step: The run's step at which the problem starts.
        masks: The bytes of the mask [joint action] of each restricted step.
        solver: The solver.
    """

    first_step: int
    masks: Mapping[int, bytes]
    solver: TabularSolver


class FlatSolution(NamedTuple):
    """What one decision passes to the next.

    Attributes:
        flat: The flat model.
        solver: The solver of the unrestricted mission.
        restricted: The solver that the last decision used instead, if later steps had pins or bans.
        hidden_state: The solution of the model with all observations, once an omitted one has made the state uncertain.
    """

    flat: FlatModel
    solver: TabularSolver
    restricted: RestrictedSolver | None = None
    hidden_state: FlatSolution | None = None


class _Situation(NamedTuple):
    """The decision problem at a run's current step.

    Attributes:
        flat: The mission's flat model.
        belief: The distribution of the flat state.
        history: The executed actions, and the operator's pins and bans.
        previous_plan: The plan matrix of the previous decision, or None at the first.
        change_penalty: The loss for each action whose choice at the current step differs from that plan.
    """

    flat: FlatModel
    belief: SparseBelief
    history: History
    previous_plan: States | None
    change_penalty: float


def build_decision_problem(flat: FlatModel) -> DecisionProblem:
    """Return the problem of `flat`, whose step 0 is the mission's step 1.

    An ongoing mission's last stage repeats. That is an approximation unless the mission is stationary.
    """
    shared_transitions: dict[tuple[FlatTransitions, bytes], Transitions] = {}
    stage_by_flat_stage = {}
    for flat_stage in dict.fromkeys(flat.stages):
        key = (flat_stage.transitions, flat_stage.is_allowed.tobytes())
        transitions = shared_transitions.setdefault(key, _convert_transitions(flat_stage))
        stage_by_flat_stage[flat_stage] = Stage(transitions, np.ascontiguousarray(flat_stage.rewards))
    stages = [stage_by_flat_stage[flat_stage] for flat_stage in flat.stages]
    is_ongoing = flat.model.mission.is_ongoing
    while is_ongoing and len(stages) > 1 and stages[-1] is stages[-2]:
        stages.pop()
    return DecisionProblem(tuple(stages), float(flat.discount), is_ongoing)


def _convert_transitions(flat_stage: FlatStage) -> Transitions:
    """Return the solvers' form of a stage's transitions. If no action meets the step's limits, all are allowed."""
    transitions = flat_stage.transitions
    return Transitions(
        is_allowed=flat_stage.is_allowed | ~flat_stage.is_allowed.any(),
        is_legal=transitions.is_legal,
        row_offsets=transitions.row_offsets,
        next_state=transitions.next_state,
        observation=transitions.observation,
        probability=transitions.probability,
    )


def exceeds_value_memory(flat: FlatModel) -> bool:
    """Return whether a solver's initial value functions would be too large. A stage that repeats forever has one."""
    layer_count = len(build_decision_problem(flat).stages) + 1
    column_count = 1 if flat.layout.is_fully_observed else 2 * INITIAL_CAPACITY
    return layer_count * len(flat.states) * column_count * np.dtype(np.float64).itemsize > _MAX_VALUE_BYTES


def create_flat_solution(flat: FlatModel) -> FlatSolution:
    """Do the precomputation for the decisions of a run that starts from the initial belief."""
    solver = TabularSolver.create_initial(build_decision_problem(flat))
    return FlatSolution(flat, solver.prepare_for_belief(get_initial_belief(flat), 0))


def extend_to_window(solution: FlatSolution, model: CompiledMission) -> FlatSolution:
    """Return the `solution` of one window of a stationary mission for `model`, a window with the same nodes."""
    flat = solution.flat
    stages = (flat.stages + flat.stages[-1:] * model.horizon)[: model.horizon]
    return solution._replace(flat=replace(flat, model=model, stages=stages))


def get_initial_belief(flat: FlatModel) -> SparseBelief:
    """Return the belief before the first step's observations."""
    states = np.flatnonzero(flat.initial_probabilities)
    return SparseBelief(states, flat.initial_probabilities[states])


def compute_flat_masks(flat: FlatModel, history: History) -> dict[int, Bools]:
    """Return the result of `compute_action_masks` for the joint actions of `flat`."""
    return compute_action_masks(flat.actions, [stage.is_allowed for stage in flat.stages], history)


def plan_flat(
    belief: InterfacePosterior,
    located: FlatBelief,
    solution: FlatSolution,
    request: OpenLoopRequest,
    budget: ComputeBudget,
    rng: np.random.Generator,
) -> tuple[JointActionDecision, FlatSolution]:
    """Return the decision for `belief`, of which `located` is the flat form, and the warm start of the next one.

    If an omitted observation leaves state uncertain that the model assumes to be known, the decision is made on the
    model with hidden state, so that it may gather information, unless that model is too large.
    """

    def plan_on(flat_belief: FlatBelief, previous: FlatSolution | None) -> tuple[JointActionDecision, FlatSolution]:
        sparse_belief = SparseBelief(flat_belief.states, flat_belief.probabilities)
        situation = _Situation(
            flat_belief.flat, sparse_belief, belief.history, request.previous_plan, request.change_penalty
        )
        return _plan_situation(situation, previous, budget, rng)

    if may_stay_uncertain(located.flat.layout, located.flat.states[located.states]):
        previous = solution.hidden_state
        with suppress(NotTabularError):
            flat = previous.flat if previous else get_flat_model(belief.model, _HIDDEN_STATE_OPTIONS)
            hidden_belief = locate_belief(belief, flat, _HIDDEN_STATE_OPTIONS)
            if not exceeds_value_memory(hidden_belief.flat):
                decision, hidden_solution = plan_on(hidden_belief, previous)
                return decision, solution._replace(hidden_state=hidden_solution)
    return plan_on(located, solution)


def _plan_situation(
    situation: _Situation, previous_solution: FlatSolution | None, budget: ComputeBudget, rng: np.random.Generator
) -> tuple[JointActionDecision, FlatSolution]:
    """Select the current step's action with the remaining `budget`, or with less if the optimum is found sooner.

    Pins and reported actions that no joint action agrees with are in the plan, but the solver ignores them.

    Returns:
        The decision, and the warm start of the next one.
    """
    flat = situation.flat
    history = situation.history
    model = flat.model
    current_step = history.last_completed_step + 1
    all_masks = compute_flat_masks(flat, history)
    masks = {step: mask for step, mask in all_masks.items() if mask.any()}
    is_representable = len(masks) == len(all_masks)
    penalties = compute_change_penalties(flat.actions, situation.previous_plan, current_step, situation.change_penalty)
    offsets = np.where(masks.get(current_step, True), -penalties, -np.inf)

    solution = previous_solution
    if solution is None or solution.flat is not flat:
        solution = FlatSolution(flat, TabularSolver.create_initial(build_decision_problem(flat)))
    restricted = _get_restricted_solver(solution, history, masks)
    solver = restricted.solver if restricted else solution.solver
    step_index = history.step_offset + current_step - restricted.first_step if restricted else current_step - 1
    solver = solver.prepare_for_belief(situation.belief, step_index)

    step_count = model.horizon - history.last_completed_step
    seconds = budget.get_remaining_seconds() - estimate_nominal_plan_seconds(solver.problem, step_count)
    query = Query(step_index, situation.belief, offsets)
    solver, values = solver.evaluate_actions(query, create_solver_budget(budget, seconds), rng)
    action = values.select_action(model.objective.tolerance)
    joint_actions = compute_nominal_plan(solver, situation.belief, step_index, action, step_count)

    if restricted:
        solution = solution._replace(restricted=restricted._replace(solver=solver))
    else:
        solution = FlatSolution(flat, solver)
    is_state_assumed = may_stay_uncertain(flat.layout, flat.states[situation.belief.states])
    summary = summarize_values(values, action, is_model_exact=serves_all_steps(model) and not is_state_assumed)
    if not is_representable:
        summary = LookaheadSummary(method="approximate")
    is_exact = summary.method != "approximate"
    valuer = FlatActionValuer(solver, query, flat.actions, is_exact, MICROSECONDS_PER_EVALUATION, rng)
    return JointActionDecision(build_plan_matrix(flat.actions[joint_actions], history), summary, valuer), solution


def _get_restricted_solver(
    solution: FlatSolution, history: History, masks: Mapping[int, Bools]
) -> RestrictedSolver | None:
    """Return a solver that obeys the `masks` after the current step, or None if there are none."""
    current_step = history.last_completed_step + 1
    later_masks = {step: mask for step, mask in masks.items() if step > current_step}
    if not later_masks:
        return None

    def serialize_masks(selected_masks: Mapping[int, Bools]) -> dict[int, bytes]:
        return {history.step_offset + step: mask.tobytes() for step, mask in selected_masks.items()}

    absolute_step = history.step_offset + current_step
    previous = solution.restricted
    if previous:
        remaining_masks = {step: mask for step, mask in previous.masks.items() if step >= absolute_step}
        if remaining_masks in (serialize_masks(masks), serialize_masks(later_masks)):
            return previous
    masks_by_index = {step - 1: mask for step, mask in later_masks.items()}
    problem = solution.solver.problem.restrict_actions(current_step - 1, masks_by_index)
    return RestrictedSolver(absolute_step, serialize_masks(later_masks), TabularSolver.create_initial(problem))
