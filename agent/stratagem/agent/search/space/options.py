"""Lists the options that remain after the executed actions, under the operator's pinned and forbidden choices.

`model.action_constraints` defines options and their groups. An action with schedules is one group, with an option for
the rest of each schedule. So is an action with one use left, with an option for each step and choice. Any other action
has one group for each step.
"""

from collections.abc import Collection, Hashable
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.graph import OPEN
from stratagem.agent.model.action_constraints import ActionConstraints, OptionTable
from stratagem.agent.model.action_set import ActionSet, InapplicableSteps
from stratagem.agent.model.action_spec import IDLE_OPTION, ActionSpec, ScheduleOption, matches_schedule
from stratagem.agent.runtime.arrays import Bools, States, to_int_array
from stratagem.agent.runtime.lru_cache import WeightedLruCache

_MAX_SINGLE_USE_OPTIONS = 1000  # A single-use action with more has one group for each step, like any other action.
_MAX_CACHED_MATRIX_SIZE = 200  # Steps × actions.
_CACHE_CAPACITY = 256

type _CostByStarts = dict[tuple[tuple[int, ...], int], float]  # By the start steps and the choice.


class OpenOptions(NamedTuple):
    """The options for the remaining steps of a run.

    Attributes:
        options: The options, each with only its remaining steps.
        spent_cost: The cost of the executed actions, except for schedules, whose options carry their entire cost.
        plan_matrix: [step, action] the executed choices, and `OPEN` wherever an option can start the action.
        constraint_cache: The constraint tables that were compiled from `options`, by their relevant entries.
    """

    options: OptionTable
    spent_cost: float
    plan_matrix: States
    constraint_cache: dict[bytes | None, ActionConstraints]


_cache: WeightedLruCache[Hashable, OpenOptions] = WeightedLruCache(_CACHE_CAPACITY)


def compute_open_options(
    actions: ActionSet, history: History, inapplicable_steps: InapplicableSteps, is_excluded: Bools | None = None
) -> OpenOptions:
    """Return the options that remain after `history`.

    They do not depend on the observations, so the runs of a small mission share them through a cache.

    Args:
        actions: The mission's actions.
        history: The executed actions, and the pinned and forbidden choices.
        inapplicable_steps: For some actions, the steps at which their precondition is known to be false.
        is_excluded: [action] whether to omit its options, other than its pinned choices and its schedules.
    """
    if is_excluded is None:
        is_excluded = np.zeros(len(actions.specs), np.bool_)
    has_restrictions = inapplicable_steps or history.pinned_choices or history.forbidden_choices
    if has_restrictions or history.executed_actions.size > _MAX_CACHED_MATRIX_SIZE:
        return _build_open_options(actions, history, inapplicable_steps, is_excluded)
    key = (actions, history.last_completed_step, history.executed_actions.tobytes(), is_excluded.tobytes())
    open_options = _cache.get(key)
    if open_options is None:
        open_options = _build_open_options(actions, history, inapplicable_steps, is_excluded)
        _cache.put(key, open_options)
    return open_options


def _build_open_options(
    actions: ActionSet, history: History, inapplicable_steps: InapplicableSteps, is_excluded: Bools
) -> OpenOptions:
    """Compute the result of `compute_open_options` without the cache."""
    current_step = history.last_completed_step + 1
    executed_columns = actions.get_used_columns(history.executed_actions)
    spent_cost = sum(
        actions.specs[action].compute_cost(executed_choices)
        for action, executed_choices in executed_columns.items()
        if not actions.specs[action].schedules
    )
    remaining_budget = actions.cost_budget - spent_cost
    blocked_steps = {action: set(steps) for action, steps in inapplicable_steps.items()}
    for action, interval in actions.find_in_progress(history.executed_actions, current_step).items():
        busy_steps = range(current_step, min(interval.end, actions.horizon) + 1)
        blocked_steps.setdefault(action, set()).update(busy_steps)

    options = _list_unscheduled_options(
        actions, history, executed_columns, blocked_steps, remaining_budget, is_excluded
    )
    if actions.scheduled_actions:
        schedule_options = _list_schedule_options(actions, history, executed_columns, blocked_steps, remaining_budget)
        options = options.append_options(schedule_options)
    plan_matrix = history.executed_actions.copy()
    plan_matrix[options.step, options.action.repeat(options.step_count)] = OPEN
    return OpenOptions(options, spent_cost, plan_matrix, constraint_cache={})


def _list_unscheduled_options(
    actions: ActionSet,
    history: History,
    executed_columns: dict[int, list[int]],
    blocked_steps: InapplicableSteps,
    remaining_budget: float,
    is_excluded: Bools,
) -> OptionTable:
    """Return the options of the actions without schedules.

    There can be very many, so they are computed as a mask `is_open` [step, column] over `actions.choice_table`, which
    has a column for each choice of each action.
    """
    table = actions.choice_table
    current_step = history.last_completed_step + 1
    is_affordable = table.cost <= np.maximum(remaining_budget, table.min_required_cost)
    is_open = table.is_allowed & (is_affordable & ~is_excluded[table.action])
    is_open[:current_step] = False
    is_single_use = table.is_single_use.copy()  # [action]
    for action, executed_choices in executed_columns.items():
        spec = actions.specs[action]
        remaining_starts = spec.count_remaining_starts(executed_choices)
        is_single_use[action] = remaining_starts == 1 and not (spec.is_required or spec.schedules)
        if remaining_starts == 0 and not spec.is_required:
            is_open[:, table.get_columns(action)] = False
        elif _is_reported_at(executed_choices, current_step):
            is_open[current_step, table.get_columns(action)] = False
    for action, steps in blocked_steps.items():
        is_open[list(steps), table.get_columns(action)] = False
    _apply_operator_restrictions(actions, history, is_open, is_single_use)
    return _group_open_choices(actions, is_open, is_single_use)


def _is_reported_at(executed_choices: list[int], step: int) -> bool:
    """Return whether an action was reported at `step`, which may be past the horizon."""
    return step < len(executed_choices) and executed_choices[step] != 0


def _apply_operator_restrictions(actions: ActionSet, history: History, is_open: Bools, is_single_use: Bools) -> None:
    """Update `is_open` [step, column] and `is_single_use` [action] for the forbidden and pinned choices."""
    table = actions.choice_table
    for step, action, choice in history.forbidden_choices:
        columns = table.get_columns(action)
        is_open[step, columns] &= table.choice[columns] != choice
    for (step, action), choice in history.pinned_choices.items():
        is_decided = step <= history.last_completed_step or history.executed_actions[step, action]
        if is_decided or actions.specs[action].schedules:
            continue
        columns = table.get_columns(action)
        is_open[step, columns] = table.choice[columns] == choice
        if choice:
            is_single_use[action] = False


def _group_open_choices(actions: ActionSet, is_open: Bools, is_single_use: Bools) -> OptionTable:
    """Convert the mask `is_open` [step, column] to a table of options. Both masks are overwritten."""
    table = actions.choice_table
    if is_single_use.any():
        start_counts = np.where(table.choice > 0, is_open.sum(axis=0), 0)  # [column]
        is_single_use &= np.bincount(table.action, start_counts) <= _MAX_SINGLE_USE_OPTIONS
        # A single-use action needs only one idle option, which goes in the unused row of step 0.
        is_idle_column = is_single_use[table.action] & (table.choice == 0)
        is_open[:, is_idle_column] = False
        is_open[0] = is_idle_column
    open_columns = np.flatnonzero(is_open.any(axis=0))
    column_indices, steps = is_open.T[open_columns].nonzero()
    columns = open_columns[column_indices]
    action = table.action[columns]
    group_key = action + len(is_single_use) * np.where(is_single_use[action], 0, steps)
    order = group_key.argsort(kind="stable")
    columns = columns[order]
    choice = table.choice[columns]
    is_start = choice > 0
    return OptionTable(
        group_key=group_key[order],
        action=action[order],
        choice=choice,
        cost=table.cost[columns],
        step_count=is_start.astype(np.int64),
        step=steps[order][is_start],
    )


def _list_schedule_options(
    actions: ActionSet,
    history: History,
    executed_columns: dict[int, list[int]],
    blocked_steps: InapplicableSteps,
    remaining_budget: float,
) -> OptionTable:
    """Return the options of the actions with schedules."""
    option_actions: list[int] = []
    schedules: list[ScheduleOption] = []
    for action in actions.scheduled_actions:
        spec = actions.specs[action]
        executed_choices = executed_columns.get(action) or [0] * len(history.executed_actions)
        last_decided_step = history.last_completed_step
        if _is_reported_at(executed_choices, last_decided_step + 1):
            last_decided_step += 1
        remainders = _list_remainders(spec, executed_choices, last_decided_step, blocked_steps.get(action, ()))
        remainders = _restrict_schedules(spec, action, executed_choices, remainders, history)
        max_cost = max(remaining_budget, remainders[0].cost)  # Every group needs an option, even over the budget.
        affordable = [remainder for remainder in remainders if remainder.cost <= max_cost]
        schedules += affordable
        option_actions += [action] * len(affordable)
    return OptionTable(
        group_key=to_int_array(option_actions),
        action=to_int_array(option_actions),
        choice=to_int_array(schedule.choice for schedule in schedules),
        cost=np.array([schedule.cost for schedule in schedules], np.float64),
        step_count=to_int_array(len(schedule.steps) for schedule in schedules),
        step=to_int_array(step for schedule in schedules for step in schedule.steps),
    )


def _list_remainders(
    spec: ActionSpec, executed_choices: list[int], last_decided_step: int, blocked_steps: Collection[int]
) -> list[ScheduleOption]:
    """Return the remaining steps of each schedule that matches the past, the cheapest first.

    If the executed starts match no schedule, the candidates are idling and the schedules that contain those starts;
    failing that, idling and all schedules.
    """
    executed_starts = set(spec.find_starts(executed_choices).items())

    def matches_past(schedule: ScheduleOption) -> bool:
        past_starts = {(step, choice) for step, choice in schedule.starts if step <= last_decided_step}
        return matches_schedule(executed_starts, past_starts, blocked_steps)

    candidates = list(filter(matches_past, spec.schedules if spec.is_required else (IDLE_OPTION, *spec.schedules)))
    has_listed_costs = bool(candidates) and not blocked_steps
    if not candidates:
        supersets = [schedule for schedule in spec.schedules if executed_starts <= schedule.starts]
        candidates = [IDLE_OPTION, *(supersets or spec.schedules)]
    costs: _CostByStarts = {}
    for schedule in candidates:
        steps = tuple(step for step in schedule.steps if step > last_decided_step and step not in blocked_steps)
        cost = schedule.cost
        if not has_listed_costs:
            cost = _compute_total_cost(spec, executed_choices, steps, schedule.choice)
        costs.setdefault((steps, schedule.choice if steps else 0), cost)
    return _sort_by_cost(costs)


def _restrict_schedules(
    spec: ActionSpec, action: int, executed_choices: list[int], schedules: list[ScheduleOption], history: History
) -> list[ScheduleOption]:
    """Return the schedules that obey the pinned and forbidden choices. If none does, return each edited to obey."""
    pinned_choices = {
        step: choice
        for (step, pinned_action), choice in history.pinned_choices.items()
        if pinned_action == action and step > history.last_completed_step and not executed_choices[step]
    }
    if not (pinned_choices or history.forbidden_choices):
        return schedules
    pinned_starts = {step for step, choice in pinned_choices.items() if choice}
    edited_costs: _CostByStarts = {}
    for schedule in schedules:
        choice = max(pinned_choices.values(), default=0) or schedule.choice
        allowed_steps = {
            step
            for step in schedule.steps
            if step not in pinned_choices and (step, action, choice) not in history.forbidden_choices
        }
        steps = tuple(sorted(allowed_steps | pinned_starts))
        edited_costs[steps, choice if steps else 0] = _compute_total_cost(spec, executed_choices, steps, choice)
    unchanged = [schedule for schedule in schedules if (schedule.steps, schedule.choice) in edited_costs]
    return unchanged or _sort_by_cost(edited_costs)


def _compute_total_cost(spec: ActionSpec, executed_choices: list[int], steps: Collection[int], choice: int) -> float:
    """Return the cost of an action's executed choices together with starts of `choice` at `steps`."""
    return spec.compute_cost([choice if step in steps else executed for step, executed in enumerate(executed_choices)])


def _sort_by_cost(costs: _CostByStarts) -> list[ScheduleOption]:
    """Return the schedules in order of cost, and then of their number of steps."""
    schedules = [ScheduleOption(steps, choice, cost) for (steps, choice), cost in costs.items()]
    return sorted(schedules, key=lambda schedule: (schedule.cost, len(schedule.steps)))
