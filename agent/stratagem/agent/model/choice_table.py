"""The choices of all actions as the columns of one table, so that their availability can be computed in batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.model.action_spec import ActionSpec
from stratagem.agent.runtime.arrays import Bools, Floats, Ints, compute_offsets, to_int_array


class ChoiceTable(NamedTuple):
    """One column for each choice of each action: choice 0 first, then its start choices in ascending order of cost.

    Attributes:
        column_offsets: [action + 1] the action's first column.
        action: [column] the action's index.
        choice: [column] the choice.
        cost: [column] the cost of one start.
        min_required_cost: [column] the lowest cost of a start of the action if it is required, and otherwise 0.
        is_allowed: [step, column] whether `at` and `max_times` allow it; always False for an action with schedules.
        is_single_use: [action] whether it is optional, has no schedules and may start only once.
    """

    column_offsets: list[int]
    action: Ints
    choice: Ints
    cost: Floats
    min_required_cost: Floats
    is_allowed: Bools
    is_single_use: Bools

    def get_columns(self, action: int) -> slice:
        """Return the columns of `action`."""
        return slice(self.column_offsets[action], self.column_offsets[action + 1])


def build_choice_table(specs: Sequence[ActionSpec], horizon: int) -> ChoiceTable:
    """Return the choice table of the actions `specs` over steps 0 to `horizon`."""
    columns = [(action, choice) for action, spec in enumerate(specs) for choice in (0, *spec.start_choices)]
    offsets = compute_offsets(spec.abort_choice for spec in specs).tolist()
    is_allowed = np.zeros((horizon + 1, len(columns)), np.bool_)
    for action, spec in enumerate(specs):
        if not spec.schedules and (spec.max_times or spec.is_required):
            first_column = offsets[action] + 1 if spec.is_required else offsets[action]
            is_allowed[list(spec.allowed_steps), first_column : offsets[action + 1]] = True
    min_required_costs = [min(spec.costs[1:]) if spec.is_required else 0.0 for spec in specs]
    is_single_use = [spec.max_times == 1 and not (spec.is_required or spec.schedules) for spec in specs]
    return ChoiceTable(
        column_offsets=offsets,
        action=to_int_array(action for action, _ in columns),
        choice=to_int_array(choice for _, choice in columns),
        cost=np.array([specs[action].costs[choice] for action, choice in columns], np.float64),
        min_required_cost=np.array([min_required_costs[action] for action, _ in columns], np.float64),
        is_allowed=is_allowed,
        is_single_use=np.array(is_single_use, np.bool_),
    )
