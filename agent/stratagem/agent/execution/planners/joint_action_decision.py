"""What the decisions on a flat and on a factored model share. Both select one of a list of joint actions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.execution.planners.action_valuation import ActionValuer
from stratagem.agent.inference.belief.history import History
from stratagem.agent.responses import LookaheadSummary
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States, to_int_array
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.joint_actions import build_action_mask
from stratagem.agent.tabular.layout import Layout
from stratagem.agent.tabular.solvers.query import ActionValues

MICROSECONDS_PER_EVALUATION = 100  # Of a solver's estimated work, under an evaluation limit.
_MIN_EVALUATION_COUNT = 256


class JointActionDecision(NamedTuple):
    """A decision by dynamic programming.

    Attributes:
        plan_matrix: [step, action] an open-loop plan that begins with the selected action.
        summary: The method, and the value of the remaining steps, discounted from the current one.
        action_valuer: Evaluates other actions, in the units of `summary`.
    """

    plan_matrix: States
    summary: LookaheadSummary
    action_valuer: ActionValuer


def create_solver_budget(budget: ComputeBudget, seconds: float) -> ComputeBudget:
    """Return a budget of `seconds` for a solver, whose evaluations are microseconds of estimated work."""
    microseconds = MICROSECONDS_PER_EVALUATION * max(budget.max_evaluations, _MIN_EVALUATION_COUNT)
    return budget.create_stage_budget(seconds, microseconds)


def compute_action_masks(joint_actions: States, step_masks: Sequence[Bools], history: History) -> dict[int, Bools]:
    """Return the joint actions [joint action] that the history leaves, at the current step and each restricted one.

    A mask is all False if the pins and the reported actions are outside `step_masks` [step - 1][joint action].
    """
    current_step = history.last_completed_step + 1
    restricted_steps = (step for step, *_ in (*history.pinned_choices, *history.forbidden_choices))
    return {
        step: build_action_mask(joint_actions, history, step) & step_masks[step - 1]
        for step in sorted({current_step, *restricted_steps})
        if current_step <= step <= len(step_masks)
    }


def compute_change_penalties(joint_actions: States, previous_plan: States | None, step: int, penalty: float) -> Floats:
    """Return the loss [joint action] of `penalty` for each choice that differs from `previous_plan` at `step`."""
    if previous_plan is None:
        return np.zeros(len(joint_actions))
    penalties: Floats = penalty * np.count_nonzero(joint_actions != previous_plan[step], axis=1)
    return penalties


def find_joint_actions(joint_actions: States, candidates: States) -> Ints:
    """Return the index in `joint_actions` of each of `candidates` [candidate, action], or `UNKNOWN`."""
    index_by_choices = {choices.tobytes(): index for index, choices in enumerate(joint_actions)}
    rows = candidates.astype(joint_actions.dtype)
    return to_int_array(index_by_choices.get(choices.tobytes(), UNKNOWN) for choices in rows)


def may_stay_uncertain(layout: Layout, possible_states: States) -> bool:
    """Return whether `layout` assumes a known next state that an omitted observation may leave uncertain.

    `possible_states` [row, state column] is the support of the belief.
    """
    past_states = possible_states[:, np.array(layout.state_columns) < 0]
    return layout.has_derived_state and bool((past_states != past_states[0]).any())


def summarize_values(values: ActionValues, action: int, *, is_model_exact: bool) -> LookaheadSummary:
    """Return the summary for the selected joint `action`. The bounds hold for the run only if `is_model_exact`."""
    value = values.lower.item(action)
    if not is_model_exact:
        return LookaheadSummary(method="approximate", value=value, value_kind="forecast")
    gap = float(values.upper[np.isfinite(values.offsets)].max()) - value
    if values.is_exact:
        return LookaheadSummary(
            method="exact", value=value, value_kind="forecast", gap=gap if gap > values.tolerance else 0.0
        )
    return LookaheadSummary(method="bounded", value=value, value_kind="lower_bound", gap=gap)
