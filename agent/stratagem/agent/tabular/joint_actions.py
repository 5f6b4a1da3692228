"""The joint actions of a step: one choice for each action, within the limits that concern that step alone."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.action_set import ActionSet
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.schema.actions import Supply
from stratagem.agent.runtime.arrays import Bools, Floats, States
from stratagem.agent.tabular import limits


class JointActions(NamedTuple):
    """The joint actions that some step may allow, by increasing cost and then by increasing number of starts.

    Attributes:
        choices: [joint action, action] the commands.
        costs: [joint action] the nominal cost.
        step_masks: [step - 1][joint action] whether `at`, required actions and capacities allow it. Steps with the
            same limits have the same object.
    """

    choices: States
    costs: Floats
    step_masks: list[Bools]


def has_limits_across_steps(model: CompiledMission) -> bool:
    """Return whether the feasibility of a choice can depend on the choices at other steps."""
    mission = model.mission
    has_stock = any(isinstance(supply, Supply) and not supply.by_step for supply in mission.resources.values())
    has_coupled_action = any(
        action.schedules or action.after or action.max_times is not None for action in mission.actions.values()
    )
    is_durative = any(spec.is_durative for spec in model.actions.specs)
    return mission.budget is not None or has_stock or has_coupled_action or is_durative


def enumerate_joint_actions(actions: ActionSet, idle_actions: Collection[int] = ()) -> JointActions:
    """List the joint actions of a mission without schedules, adding one action at a time. `idle_actions` never start.

    Raises:
        NotTabularError: There are too many.
    """
    table = actions.choice_table
    capacities = actions.resources.capacity[actions.resources.demands.slot[:, 1:]].T  # [step - 1, resource]
    may_start = table.is_allowed[1:, np.array(table.column_offsets[1:], np.int64) - 1]  # [step - 1, action]
    choices = np.zeros((1, 0), np.int16)
    costs = np.zeros(1)
    usage = np.zeros((1, capacities.shape[1]))  # [joint action, resource]
    active_actions = sorted(set(range(len(actions.specs))).difference(idle_actions))
    for action in active_actions:
        spec = actions.specs[action]
        choice_costs = np.array([*spec.costs, 0.0] if spec.is_durative else spec.costs)
        demands = _build_demand_matrix(actions, action, len(choice_costs))
        limits.check_limit(len(usage) * max(demands.size, len(demands)), limits.MAX_ROWS, "combinations of actions")
        is_feasible = (usage[:, None] + demands <= capacities.max(axis=0)).all(axis=2)
        if spec.is_required and may_start[:, action].all():
            is_feasible[:, 0] = False
        prefixes, new_choices = is_feasible.nonzero()
        limits.check_limit(len(prefixes), limits.MAX_JOINT_ACTIONS, "joint actions")
        limits.check_limit(len(prefixes) * len(actions.specs), limits.MAX_ROWS, "choices in all joint actions")
        choices = np.column_stack((choices[prefixes], new_choices.astype(np.int16)))
        costs = costs[prefixes] + choice_costs[new_choices]
        usage = usage[prefixes] + demands[new_choices]

    # Among equals, earlier actions and lower choices come first.
    order = np.lexsort((*choices.T, np.count_nonzero(choices, axis=1), costs))
    all_choices = np.zeros((len(choices), len(actions.specs)), np.int16)
    all_choices[:, active_actions] = choices[order]
    step_masks = _build_step_masks(actions, all_choices, usage[order], may_start, capacities)
    return JointActions(all_choices, costs[order], step_masks)


def build_action_mask(choices: States, history: History, step: int) -> Bools:
    """Return whether each joint action of `choices` agrees with the pins, bans and reported starts at `step`."""
    is_allowed = np.ones(len(choices), np.bool_)
    executed_choices = history.executed_actions[step]
    for action in executed_choices.nonzero()[0]:
        is_allowed &= choices[:, action] == executed_choices[action]
    for (pinned_step, action), choice in history.pinned_choices.items():
        if pinned_step == step and not executed_choices[action]:
            is_allowed &= choices[:, action] == choice
    for forbidden_step, action, choice in history.forbidden_choices:
        if forbidden_step == step and not executed_choices[action]:
            is_allowed &= choices[:, action] != choice
    return is_allowed


def build_plan_matrix(remaining_choices: States, history: History) -> States:
    """Return the executed actions, then `remaining_choices` [step, action] with the pins and the reported starts."""
    plan_matrix = history.executed_actions.copy()
    plan_matrix[history.last_completed_step + 1 :] = remaining_choices
    for (step, action), choice in history.pinned_choices.items():
        if history.last_completed_step < step < len(plan_matrix):
            plan_matrix[step, action] = choice
    return np.where(history.executed_actions == 0, plan_matrix, history.executed_actions)


def _build_demand_matrix(actions: ActionSet, action: int, choice_count: int) -> Floats:
    """Return the demand [choice, resource] of one action at the step of its start."""
    demands = actions.resources.demands
    offsets = demands.demand_offsets[demands.choice_offsets[action] : demands.choice_offsets[action + 1] + 1]
    entries = slice(offsets[0], offsets[-1])
    matrix = np.zeros((choice_count, len(demands.slot)))
    matrix[np.arange(len(offsets) - 1).repeat(np.diff(offsets)), demands.resource[entries]] = demands.amount[entries]
    return matrix


def _build_step_masks(
    actions: ActionSet, choices: States, usage: Floats, may_start: Bools, capacities: Floats
) -> list[Bools]:
    """Return `JointActions.step_masks`, from the arrays of `enumerate_joint_actions`."""
    is_start = (choices > 0) & (choices < np.array([spec.abort_choice for spec in actions.specs]))
    is_required = np.array([spec.is_required for spec in actions.specs], np.bool_)
    masks: dict[bytes, Bools] = {}
    step_masks = []
    for step_may_start, step_capacities in zip(may_start, capacities, strict=True):
        key = step_may_start.tobytes() + step_capacities.tobytes()
        if key not in masks:
            is_on_time = np.where(is_start, step_may_start, ~(is_required & step_may_start)).all(axis=1)
            masks[key] = is_on_time & (usage <= step_capacities).all(axis=1)
        step_masks.append(masks[key])
    return step_masks
