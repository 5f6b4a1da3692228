"""Renewable and consumable resources as cumulative capacity constraints, as in resource-constrained scheduling.

Every constraint is a *slot* with a capacity. An execution of an action adds its demand to a range of slots:

- A renewable resource has one slot for each step, and an execution uses those of its steps.
- A stock has one slot for each period between deliveries, whose capacity is the total delivered by then. An execution
  uses the slot of its start and all later ones.

The resources are those of the mission in the order of their names, then the staff pools (see `staff_pools`), then a
lock of capacity 1 for each durative action, which keeps its executions from overlapping.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from stratagem.agent.errors import InvalidInput
from stratagem.agent.model.action_spec import ActionInterval, ActionSpec
from stratagem.agent.model.schema import size_limits
from stratagem.agent.model.schema.actions import Supply
from stratagem.agent.model.schema.mission import Mission
from stratagem.agent.model.staff_pools import find_staff_pools
from stratagem.agent.model.tolerance import add_tolerance
from stratagem.agent.runtime.arrays import Bools, Floats, Ints, compute_offsets, to_int_array

_REPORTED_DECIMALS = 9


class ResourceDemands(NamedTuple):
    """The demands of every choice of every action, in compressed sparse row form for the kernels.

    The *global choice* index is `choice_offsets[action] + choice`.

    Attributes:
        choice_offsets: [action + 1] the action's first global choice.
        duration: [global choice] the duration in steps.
        demand_offsets: [global choice + 1] the index of its first demand.
        resource: [demand] the resource's index.
        amount: [demand] the amount that it needs in each slot.
        step_count: [demand] the number of steps for which it holds that amount; the horizon for a stock.
        slot: [resource, step] the slot's index.
    """

    choice_offsets: Ints
    duration: Ints
    demand_offsets: Ints
    resource: Ints
    amount: Floats
    step_count: Ints
    slot: Ints


class _Timeline(NamedTuple):
    """The slots of one resource."""

    capacities: list[float]  # [slot]
    slot_by_step: Ints  # [step]


class Resources:
    """The capacities of all resources, and the demands of all actions.

    Attributes:
        staff_pools: The staff pools that are resources.
        capacity: [slot] the capacity, including the rounding tolerance.
        demands: The demands as arrays.
    """

    def __init__(self, mission: Mission, specs: Sequence[ActionSpec]) -> None:
        """Compile the resources of `mission` for the actions `specs`.

        Raises:
            InvalidInput: If the roster is invalid, or a size limit is exceeded.
        """
        self._horizon = mission.step_count
        self._names = sorted(mission.resources)
        self.staff_pools = find_staff_pools(mission)
        # [resource] its key in the mission. A lock has none.
        self._field_paths = [f"resources.{name}" for name in self._names] + ["roster" for _ in self.staff_pools]
        if len(self._field_paths) * self._horizon > size_limits.MAX_NODE_STEPS:
            raise InvalidInput(
                f"{len(self._field_paths):,} resources × {self._horizon:,} steps is more than "
                f"{size_limits.MAX_NODE_STEPS:,}; shorten the horizon or split the mission",
                ("resources",),
            )

        supplies = [mission.resources[name] for name in self._names]
        supplies += [Supply.model_construct(by_step=pool.available_counts) for pool in self.staff_pools]
        supplies += [1.0 for spec in specs if spec.is_durative]
        self._stocks = {resource for resource, supply in enumerate(supplies) if _is_stock(supply)}
        timelines = [_build_timeline(supply, self._horizon) for supply in supplies]
        self._slot_offsets = compute_offsets(len(timeline.capacities) for timeline in timelines)
        capacities = [capacity for timeline in timelines for capacity in timeline.capacities]
        self._exact_capacity = np.array(capacities, np.float64)
        self.capacity = add_tolerance(self._exact_capacity)

        self._amounts = self._collect_amounts(mission, specs)
        self.demands = self._pack_demands(specs, timelines)
        self._multi_step_resources = self._stocks.union(
            *(
                self.list_used_resources(action)
                for action, spec in enumerate(specs)
                if spec.is_durative or spec.is_evidence
            )
        )

    def compute_usage(self, intervals: Iterable[tuple[int, ActionInterval]]) -> Floats:
        """Return the total demand [slot] of some executions, each given with its action's index."""
        usage = np.zeros(len(self.capacity))
        if len(usage):
            for action, interval in intervals:
                for slots, amount in self._iterate_slot_demands(action, interval):
                    usage[slots] += amount
        return usage

    def has_capacity_for(self, action: int, interval: ActionInterval) -> bool:
        """Return whether one execution of `action` fits if nothing else uses a resource."""
        if self._fits_at_every_step[action][interval.choice]:
            return True
        slot_demands = self._iterate_slot_demands(action, interval)
        return all(amount <= self.capacity[slots].min() for slots, amount in slot_demands)

    def list_used_resources(self, action: int) -> set[int]:
        """Return the indices of the resources that some choice of `action` needs."""
        return {resource for amounts in self._amounts[action] for resource in amounts}

    def are_exclusive(self, actions: Sequence[int]) -> bool:
        """Return whether one resource keeps any two of `actions` from starting at the same step."""
        all_amounts = [amounts for action in actions for amounts in self._amounts[action][1:]]
        return any(
            2 * min(amounts.get(resource, 0.0) for amounts in all_amounts)
            > self.capacity[self.demands.slot[resource]].max()
            for resource in next(iter(all_amounts), ())
        )

    def compute_stock_totals(self) -> dict[str, float]:
        """Return, by name, the amount of each stock after all deliveries."""
        return self.compute_remaining_stock((), self._horizon)

    def is_limited_across_steps(self, action: int, choice: int) -> bool:
        """Return whether a choice needs a stock, or a resource of a durative action or of one that is evidence.

        What those leave of a resource is not determined by the starts that can be skipped in one step.
        """
        return not self._multi_step_resources.isdisjoint(self._amounts[action][choice])

    def iterate_overloads(self, starts: Mapping[int, int]) -> Iterator[tuple[dict[int, int], Bools]]:
        """Yield each resource whose capacity simultaneous `starts` (a choice by action) exceed at some step from 1.

        Yields:
            The starts that need the resource, and the mask [step] of the steps at which they do not fit.
        """
        users: dict[int, dict[int, int]] = {}
        for action, choice in starts.items():
            for resource in self._amounts[action][choice]:
                users.setdefault(resource, {})[action] = choice
        for resource, resource_starts in users.items():
            demand = sum(self._amounts[action][choice][resource] for action, choice in resource_starts.items())
            is_overloaded = demand > self.capacity[self.demands.slot[resource]]
            if is_overloaded[1:].any():
                yield resource_starts, is_overloaded

    def find_exceeded(self, usage: Floats) -> list[str]:
        """Return the sorted field paths of the resources, other than locks, whose capacity `usage` [slot] exceeds."""
        exceeded_slots = np.flatnonzero(usage > self.capacity)
        resources = (self._slot_offsets.searchsorted(exceeded_slots, "right") - 1).tolist()
        return sorted({self._field_paths[resource] for resource in resources if resource < len(self._field_paths)})

    def compute_remaining_stock(self, intervals: Iterable[tuple[int, ActionInterval]], step: int) -> dict[str, float]:
        """Return, by name, what some executions leave of each stock at `step`, including that step's delivery."""
        if not self._stocks:
            return {}
        remaining = (self._exact_capacity - self.compute_usage(intervals)).round(_REPORTED_DECIMALS)
        remaining += 0.0  # Turns -0.0 into 0.0.
        slots = self.demands.slot[:, min(step, self._horizon)]
        return {self._names[resource]: remaining.item(slots[resource]) for resource in sorted(self._stocks)}

    @cached_property
    def _fits_at_every_step(self) -> list[list[bool]]:
        """[action][choice] whether no slot's capacity is below the choice's demand."""
        min_capacities = self.capacity[self.demands.slot[:, 1:]].min(axis=1).tolist()

        def fits_min_capacities(amounts: Mapping[int, float]) -> bool:
            return all(amount <= min_capacities[resource] for resource, amount in amounts.items())

        return [list(map(fits_min_capacities, action_amounts)) for action_amounts in self._amounts]

    def _iterate_slot_demands(self, action: int, interval: ActionInterval) -> Iterator[tuple[slice, float]]:
        """Yield the range of slots and the amount for each resource that an execution uses."""
        get_slot = self.demands.slot.item
        for resource, amount in self._amounts[action][interval.choice].items():
            last_step = self._horizon if resource in self._stocks else min(interval.end, self._horizon)
            yield slice(get_slot(resource, interval.start), get_slot(resource, last_step) + 1), amount

    def _collect_amounts(self, mission: Mission, specs: Sequence[ActionSpec]) -> list[list[dict[int, float]]]:
        """Return the demand [action][choice] for each resource index, including staff pools and locks."""
        index_by_name = {name: resource for resource, name in enumerate(self._names)}
        next_lock = len(self._field_paths)
        amounts = []
        for spec in specs:
            common_amounts = self._compute_pool_demands(mission.actions[spec.node.name].staff)
            if spec.is_durative:
                common_amounts[next_lock] = 1.0
                next_lock += 1
            action_amounts: list[dict[int, float]] = [{}]  # Choice 0 needs nothing.
            for named_amounts in spec.resource_demands[1:]:
                choice_amounts = {index_by_name[name]: amount for name, amount in named_amounts.items()}
                action_amounts.append(choice_amounts | common_amounts)
            amounts.append(action_amounts)
        return amounts

    def _compute_pool_demands(self, staff: Mapping[str, int]) -> dict[int, float]:
        """Return the number of people that `staff` (a count for each job) needs from each pool, by resource index."""
        demands: dict[int, float] = {}
        if staff:
            for resource, pool in enumerate(self.staff_pools, len(self._names)):
                person_count = sum(count for job, count in staff.items() if job in pool.jobs)
                if person_count:
                    demands[resource] = person_count
        return demands

    def _pack_demands(self, specs: Sequence[ActionSpec], timelines: Sequence[_Timeline]) -> ResourceDemands:
        """Return the demands as arrays."""
        durations = [duration for spec in specs for duration in spec.durations]
        all_amounts = [amounts for action_amounts in self._amounts for amounts in action_amounts]
        local_slots = np.array([timeline.slot_by_step for timeline in timelines], np.int64)
        return ResourceDemands(
            choice_offsets=compute_offsets(len(spec.durations) for spec in specs),
            duration=to_int_array(durations),
            demand_offsets=compute_offsets(map(len, all_amounts)),
            resource=to_int_array(resource for amounts in all_amounts for resource in amounts),
            amount=np.array([amount for amounts in all_amounts for amount in amounts.values()], np.float64),
            step_count=to_int_array(
                self._horizon if resource in self._stocks else duration
                for amounts, duration in zip(all_amounts, durations, strict=True)
                for resource in amounts
            ),
            slot=local_slots.reshape(-1, self._horizon + 1) + self._slot_offsets[:-1, None],
        )


def _is_stock(supply: float | Supply) -> bool:
    return isinstance(supply, Supply) and not supply.by_step


def _build_timeline(supply: float | Supply, horizon: int) -> _Timeline:
    """Return the slots of one resource. A renewable resource has capacity 0 at step 0."""
    steps = np.arange(horizon + 1)
    if not isinstance(supply, Supply):
        return _Timeline([0.0] + [supply] * horizon, steps)
    if supply.by_step:
        repeated_last = [supply.by_step[-1]] * (horizon - len(supply.by_step))
        return _Timeline([0.0, *supply.by_step[:horizon], *repeated_last], steps)
    delivery_steps = sorted(supply.deliveries)
    totals = accumulate((supply.deliveries[step] for step in delivery_steps), initial=supply.stock or 0.0)
    return _Timeline(list(totals), to_int_array(delivery_steps).searchsorted(steps, "right"))
