"""A run's decision by value iteration on the mission's factored model (see `tabular.factored`).

Each decision first continues the solution with a part of its time. It then looks one step ahead from the belief, to the
bounds on the values of the next step. Pins and bans on later steps take one more backup for each step up to them.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from stratagem.agent.execution.planners.action_valuation import ActionEstimates
from stratagem.agent.execution.planners.joint_action_decision import (
    JointActionDecision,
    compute_action_masks,
    compute_change_penalties,
    create_solver_budget,
    find_joint_actions,
    may_stay_uncertain,
    summarize_values,
)
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.responses import LookaheadSummary
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.evidence import StepEvidence
from stratagem.agent.tabular.expansion import JointTable
from stratagem.agent.tabular.factored.model import FactoredModel
from stratagem.agent.tabular.factored.state_rewards import compute_state_reward
from stratagem.agent.tabular.factored.value_iteration import FactoredSolution, ValueBounds, back_up_layer
from stratagem.agent.tabular.filtering import InterfacePosterior
from stratagem.agent.tabular.forward_pass import compute_joint_table
from stratagem.agent.tabular.joint_actions import build_plan_matrix
from stratagem.agent.tabular.limits import NotTabularError
from stratagem.agent.tabular.open_loop_problem import OpenLoopRequest
from stratagem.agent.tabular.solvers.query import ActionValues
from stratagem.agent.tabular.step_network import get_step_network

# The fractions of a decision's remaining time for backups.
SLICE_FRACTION = 0.6  # While another planner needs the rest.
_USEFUL_SLICE_FRACTION = 0.85

_MAX_PREDICTED_STEP_COUNT = 12  # The plan's later steps repeat the last action.
_PREDICTION_SECONDS_PER_FACTOR = 4e-6
_PREDICTION_TIME_FRACTION = 0.05  # Of the time limit.


class FactoredBelief(NamedTuple):
    """A distribution over the states of a factored model at a `step`.

    Attributes:
        step: The step to decide.
        states: [row] a state. It may repeat.
        probabilities: [row] its probability.
        columns: [row, state column] the states of the mission's nodes.
        state_reward: The expectation of the step's `FactoredModel.state_rewards`.
        ignores_evidence: As in `FlatBelief`.
    """

    step: int
    states: Ints
    probabilities: Floats
    columns: States
    state_reward: float
    ignores_evidence: bool = False


def continue_solution(
    solution: FactoredSolution, current_step: int, budget: ComputeBudget, *, is_only_planner: bool = False
) -> FactoredSolution:
    """Return `solution` after the backups for `current_step` that fit in a part of the remaining `budget`.

    If it `is_only_planner`, the backups go on beyond that until the values are useful.
    """
    next_step = current_step + 1
    solution = solution.run_backups_until_useful(next_step) if is_only_planner else solution
    bounds = solution.get_bounds(next_step)
    fraction = _USEFUL_SLICE_FRACTION if bounds and bounds.is_useful else SLICE_FRACTION
    return solution.run_backups(next_step, create_solver_budget(budget, fraction * budget.get_remaining_seconds()))


def locate_factored_belief(belief: InterfacePosterior, factored: FactoredModel) -> FactoredBelief | None:
    """Return `belief` on `factored`; None if an intervention has led to a state that it lacks."""
    model = belief.model
    evidence = StepEvidence.from_history(model, belief.history, belief.current_step)
    table = compute_joint_table(model, belief.table, belief.current_step, evidence, factored.layout.state_columns)
    ignores_evidence = not evidence.list_reported_nodes(model) <= factored.layout.early_nodes
    located = locate_factored_table(model, table, belief.current_step, factored)
    return located and located._replace(ignores_evidence=ignores_evidence)


def locate_factored_table(
    model: CompiledMission, table: JointTable, step: int, factored: FactoredModel
) -> FactoredBelief | None:
    """Return a distribution of the state columns at `step` on `factored`, or None if it lacks one of the states."""
    states = factored.find_states(table.columns)
    if states is None:
        return None
    columns = np.column_stack([table.columns[column] for column in factored.layout.state_columns])
    rewards = factored.state_rewards[min(step, len(factored.stages)) - 1]
    state_reward = compute_state_reward(get_step_network(model), step, rewards, table)
    return FactoredBelief(step, states, table.probabilities / table.probabilities.sum(), columns, state_reward)


def find_legal_actions(factored: FactoredModel, belief: FactoredBelief) -> Bools:
    """Return whether each joint action is legal in all states of `belief`."""
    action_count = len(factored.actions)
    coordinates = factored.get_coordinates(belief.states, np.arange(action_count))
    is_legal = factored.get_stage(belief.step).transitions.legality.look_up_values(coordinates)
    return np.asarray(is_legal.reshape(-1, action_count).all(axis=0))


def evaluate_actions(
    factored: FactoredModel, belief: FactoredBelief, next_bounds: ValueBounds, offsets: Floats
) -> ActionValues:
    """Return the bounds of the joint actions whose `offsets` are finite, given those of the next step's values.

    Raises:
        NotTabularError: The belief has too many outcomes.
    """
    stage = factored.get_stage(belief.step)
    actions = np.flatnonzero(np.isfinite(offsets))
    coordinates = factored.get_coordinates(belief.states, actions)
    rewards = stage.rewards.look_up_values(coordinates) + belief.state_reward
    next_values = factored.compute_expectations(stage, coordinates, next_bounds.layer.values) + next_bounds.offset
    lower = np.full(len(offsets), -np.inf)
    lower[actions] = belief.probabilities @ (rewards + factored.discount * next_values).reshape(-1, len(actions))
    magnitude = max(float(np.abs(rewards).max()), next_bounds.layer.magnitude)
    return ActionValues(lower, lower + factored.discount * next_bounds.error, offsets, magnitude)


def plan_factored(
    solution: FactoredSolution,
    belief: InterfacePosterior,
    request: OpenLoopRequest,
    budget: ComputeBudget,
    *,
    is_only_planner: bool = False,
) -> JointActionDecision | None:
    """Select the current step's action.

    Returns:
        None if the values are not yet useful, or if the model cannot represent the decision. If it
        `is_only_planner`, it ignores the current step's evidence and pins that it cannot represent instead.
    """
    factored = solution.model
    model = belief.model
    history = belief.history
    step = belief.current_step
    bounds = solution.get_bounds(step + 1)
    located = locate_factored_belief(belief, factored) if bounds and bounds.is_useful else None
    if bounds is None or located is None:
        return None
    stage_masks = [factored.get_stage(later).is_allowed for later in range(1, model.horizon + 1)]
    masks = compute_action_masks(factored.actions, stage_masks, history)
    is_legal = stage_masks[step - 1] & find_legal_actions(factored, located)
    is_candidate = masks.pop(step) & is_legal
    is_representable = is_candidate.any() and not located.ignores_evidence
    if not (is_legal.any() and (is_representable or is_only_planner)):
        return None
    restricted_bounds = _apply_later_masks(solution, step, masks, budget)
    penalties = compute_change_penalties(factored.actions, request.previous_plan, step, request.change_penalty)
    try:
        offsets = np.where(is_candidate if is_candidate.any() else is_legal, -penalties, -np.inf)
        values = evaluate_actions(factored, located, restricted_bounds or bounds, offsets)
    except NotTabularError:
        return None

    action = values.select_action(model.objective.tolerance)
    is_exact = (restricted_bounds is not None or not masks) and not may_stay_uncertain(factored.layout, located.columns)
    summary = summarize_values(values, action, is_model_exact=is_exact)
    summary = summary if is_representable else LookaheadSummary(method="approximate")
    actions = _predict_actions(solution, model, located, action, budget)
    for index, mask in enumerate(stage_masks[step:], 1):
        is_allowed = masks.get(step + index, mask)
        actions[index] = actions[index] if is_allowed[actions[index]] else is_allowed.argmax()
    valuer = partial(_estimate_candidates, factored.actions, values, summary)
    return JointActionDecision(build_plan_matrix(factored.actions[actions], history), summary, valuer)


def _apply_later_masks(
    solution: FactoredSolution, current_step: int, masks: Mapping[int, Bools], budget: ComputeBudget
) -> ValueBounds | None:
    """Return the next step's bounds under the `masks` [joint action] of later steps.

    In a state in which a mask leaves no legal action, it is ignored, as a run does. The result is None without masks,
    if one is empty, or if the backups do not fit in `budget`.
    """
    factored = solution.model
    last_step = max(masks, default=current_step)
    bounds = solution.get_bounds(last_step + 1)
    seconds = (last_step - current_step + len(masks)) * factored.backup_seconds
    if not (masks and bounds and bounds.is_useful and all(mask.any() for mask in masks.values())):
        return None
    if seconds > min(budget.get_remaining_seconds(), budget.seconds):
        return None
    layer = bounds.layer._replace(values=bounds.layer.values + bounds.offset, error=bounds.error)
    for step in range(last_step, current_step, -1):
        stage = factored.get_stage(step)
        next_values = factored.discount * layer.values
        layer = back_up_layer(stage, layer, factored.discount)
        if step in masks:
            values, _ = replace(stage, is_allowed=masks[step]).back_up_values(next_values)
            layer = layer._replace(values=np.where(np.isfinite(values), values, layer.values))
    return bounds._replace(layer=layer, offset=0.0, error=layer.error)


def _predict_actions(
    solution: FactoredSolution, model: CompiledMission, belief: FactoredBelief, action: int, budget: ComputeBudget
) -> Ints:
    """Return the joint actions of the remaining steps, from `action` on, along the most probable trajectory."""
    factored = solution.model
    actions = np.full(model.horizon + 1 - belief.step, action)
    step_seconds = _PREDICTION_SECONDS_PER_FACTOR * (len(factored.variables) + 2)
    step_count = min(_MAX_PREDICTED_STEP_COUNT, int(_PREDICTION_TIME_FRACTION * budget.nominal_seconds / step_seconds))
    state = belief.states.item(belief.probabilities.argmax())
    for index in range(1, min(len(actions), step_count)):
        stage = factored.get_stage(belief.step + index - 1)
        state = factored.find_likeliest_successor(stage, state, actions.item(index - 1))
        actions[index:] = solution.get_policy(belief.step + index)[state]
    return actions


def _estimate_candidates(
    joint_actions: States, values: ActionValues, summary: LookaheadSummary, candidates: States, _: ComputeBudget, /
) -> ActionEstimates:
    """Return the `values` of `candidates` [candidate, action], as an `ActionValuer` does."""
    actions = find_joint_actions(joint_actions, candidates)
    is_valid = (actions != UNKNOWN) & np.isfinite(values.offsets[actions])
    lower = np.where(is_valid, values.lower[actions], np.nan)
    zeros = np.zeros(len(candidates))
    if summary.method == "approximate":
        return ActionEstimates(summary.method, lower, zeros, zeros)
    upper = lower if values.is_exact else np.where(is_valid, values.upper[actions], np.nan)
    return ActionEstimates(summary.method, lower, zeros, zeros, upper, is_lower_bound=not values.is_exact)
