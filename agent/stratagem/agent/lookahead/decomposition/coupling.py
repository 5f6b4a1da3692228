"""The coupling constraints: the slots of the shared resources (see `model.resources`), and then the cost budget.

A renewable resource with a constant capacity that only one component uses is *private*. That component's
`LimitAutomaton` enforces it exactly, so it needs no price.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from stratagem.agent.model.action_set import ActionSet
from stratagem.agent.model.action_spec import ActionInterval
from stratagem.agent.runtime.arrays import Bools, Floats, States


class Coupling:
    """The limits of a mission without schedules, divided into coupling constraints and private resources.

    Args:
        actions: The mission's actions.
        action_groups: [component] the indices of its actions.

    Attributes:
        capacity: [slot] the capacity.
        last_steps: [slot] the last step at which a start can use the slot.
    """

    def __init__(self, actions: ActionSet, action_groups: Sequence[Sequence[int]]) -> None:
        self._actions = actions
        resources = actions.resources
        step_slots = resources.demands.slot[:, 1:]  # [resource, step - 1]
        user_counts = Counter(resource for group in action_groups for resource in self._list_resources(group))
        is_renewable = (np.diff(resources.demands.slot) > 0).all(axis=1)
        is_constant = np.ptp(resources.capacity[step_slots], axis=1) == 0
        is_exclusive = np.array([user_counts[resource] <= 1 for resource in range(len(step_slots))], np.bool_)
        self._is_private = is_renewable & is_constant & is_exclusive

        last_steps = np.zeros(len(resources.capacity) + 1, np.int64)
        np.maximum.at(last_steps, step_slots[~self._is_private], np.arange(1, actions.horizon + 1))
        last_steps[-1] = actions.horizon if actions.cost_budget < np.inf else 0
        self._slots = np.flatnonzero(last_steps)
        self.last_steps = last_steps[self._slots]
        self.capacity = np.append(resources.capacity, actions.cost_budget)[self._slots]

    def compute_key(self, action_group: Sequence[int]) -> Hashable:
        """Return a value that is equal for the actions of components with the same costs, limits and demands."""
        resources = self._actions.resources
        demands = resources.demands
        resource_keys = {
            resource: (rank, resources.capacity[demands.slot[resource, 1]]) if self._is_private[resource] else resource
            for rank, resource in enumerate(self._list_resources(action_group))
        }
        keys = []
        for action in action_group:
            spec = self._actions.specs[action]
            offsets = demands.demand_offsets[demands.choice_offsets[action] : demands.choice_offsets[action + 1] + 1]
            entries = slice(offsets[0], offsets[-1])
            keys.append(
                (
                    (spec.allowed_steps, spec.costs, spec.durations, spec.max_times, spec.is_required),
                    tuple(map(action_group.index, spec.predecessors)),
                    tuple(map(resource_keys.__getitem__, demands.resource[entries].tolist())),
                    np.diff(offsets).tobytes() + demands.amount[entries].tobytes(),
                )
            )
        return tuple(keys)

    def compute_usage(self, action_group: Sequence[int], choices: States) -> Floats:
        """Return the usage [step, local action, slot] of one component's `choices` [local action, action]."""
        horizon = self._actions.horizon
        usage = np.zeros((horizon + 1, len(choices), len(self._slots)))
        for action, action_choices in zip(action_group, choices.T, strict=True):
            spec = self._actions.specs[action]
            for choice in spec.start_choices:
                for step in range(1, horizon + 1):
                    interval = ActionInterval(step, step + spec.durations[choice] - 1, choice, is_complete=True)
                    slot_usage = self._actions.resources.compute_usage([(action, interval)])
                    usage[step, action_choices == choice] += np.append(slot_usage, spec.costs[choice])[self._slots]
        return usage

    def compute_remaining_capacity(self, executed_actions: States, step: int) -> Floats:
        """Return the capacity [slot] that the starts of `executed_actions` [step, action] before `step` leave."""
        actions = self._actions
        earlier_starts = executed_actions[:step]
        slot_usage = actions.resources.compute_usage(actions.iterate_intervals(earlier_starts))
        remaining: Floats = self.capacity - np.append(slot_usage, actions.compute_cost(earlier_starts))[self._slots]
        return remaining

    def fits_private_resources(self, action_group: Sequence[int], active_choices: Sequence[int]) -> bool:
        """Return whether a component's private resources suffice for `active_choices` [action] in one step."""
        resources = self._actions.resources
        usage = resources.compute_usage(
            (action, ActionInterval(1, 1, choice, is_complete=True))
            for action, choice in zip(action_group, active_choices, strict=True)
            if choice
        )
        slots = resources.demands.slot[self._is_private, 1]
        is_sufficient: Bools = usage[slots] <= resources.capacity[slots]
        return bool(is_sufficient.all())

    def _list_resources(self, action_group: Sequence[int]) -> list[int]:
        """Return the resources that some action of `action_group` needs, in ascending order."""
        return sorted(set().union(*map(self._actions.resources.list_used_resources, action_group)))
