"""The scalar feasibility checker: incremental accounting of one plan's options against an `ActionConstraints` table.

Enumeration, repair and the neighborhood moves all add and remove options through these subroutines.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.model.action_constraints import ActionConstraints
from stratagem.agent.model.resources import ResourceDemands
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints
from stratagem.agent.runtime.jit import inline_subroutine

# The values of the `sign` argument of `update_usage`.
RESERVE = 1.0
RELEASE = -1.0

# A constraint is identified by the index of a resource slot, or by one of these negative values.
ANY_CONSTRAINT = -1
COST_CONSTRAINT = -2
START_COUNT_CONSTRAINT = -3
NO_CONSTRAINT = -4


class ResourceUsage(NamedTuple):
    """What the options that were reserved so far use.

    Attributes:
        slot_load: [slot] the amount of each resource slot.
        start_count: [action] the number of starts.
        first_finish_step: [action] the first step at which the action finishes, or `NEVER_STEP`. The callers of
            `update_usage` maintain it, as each has a cheaper method than the general one.
    """

    slot_load: Floats
    start_count: Ints
    first_finish_step: Ints


def create_empty_usage(constraints: ActionConstraints) -> ResourceUsage:
    """Return the usage of a plan in which no option is reserved."""
    return ResourceUsage(
        slot_load=np.zeros(len(constraints.capacity)),
        start_count=np.zeros(len(constraints.max_starts), np.int64),
        first_finish_step=constraints.first_finish_step.copy(),
    )


@inline_subroutine
def _find_slot_range(demands: ResourceDemands, demand: int, start_step: int) -> tuple[int, int]:
    """Return the half-open range of the slots that `demand` occupies if its action starts at `start_step`."""
    resource = demands.resource[demand]
    horizon = demands.slot.shape[1] - 1
    last_step = min(start_step + demands.step_count[demand] - 1, horizon)
    return demands.slot[resource, start_step], demands.slot[resource, last_step] + 1


@inline_subroutine
def compute_finish_step(constraints: ActionConstraints, action: int, option: int) -> int:
    """Return the last step of the first start of `option`, which must not be an idle option."""
    demands = constraints.demands
    duration = demands.duration[demands.choice_offsets[action] + constraints.choice[option]]
    return int(constraints.step[constraints.step_offsets[option]] + duration - 1)


@inline_subroutine
def update_usage(constraints: ActionConstraints, usage: ResourceUsage, action: int, option: int, sign: float) -> bool:
    """Add the starts and resource demands of `option` to `usage`, or subtract them, even if they do not fit.

    Args:
        constraints: The constraint table.
        usage: The usage to update in place.
        action: The action of `option`.
        option: The option's index in the table.
        sign: `RESERVE` or `RELEASE`.

    Returns:
        Whether the start count and the slots that were updated are within their limits.
    """
    demands = constraints.demands
    global_choice = demands.choice_offsets[action] + constraints.choice[option]
    fits = True
    for step_index in range(constraints.step_offsets[option], constraints.step_offsets[option + 1]):
        step = constraints.step[step_index]
        usage.start_count[action] += int(sign)
        fits &= usage.start_count[action] <= constraints.max_starts[action]
        for demand in range(demands.demand_offsets[global_choice], demands.demand_offsets[global_choice + 1]):
            first_slot, end_slot = _find_slot_range(demands, demand, step)
            for slot in range(first_slot, end_slot):
                usage.slot_load[slot] += sign * demands.amount[demand]
                fits &= usage.slot_load[slot] <= constraints.capacity[slot]
    return bool(fits)


@inline_subroutine
def exceeds_capacity(constraints: ActionConstraints, usage: ResourceUsage, action: int, option: int) -> bool:
    """Return whether the first start of `option`, which is not reserved yet, would overload a slot.

    This is a fast rejection test. A stock or a long duration spans thousands of slots, which `update_usage` would
    update twice to reject the option.
    """
    if not constraints.choice[option]:
        return False
    demands = constraints.demands
    global_choice = demands.choice_offsets[action] + constraints.choice[option]
    step = constraints.step[constraints.step_offsets[option]]
    for demand in range(demands.demand_offsets[global_choice], demands.demand_offsets[global_choice + 1]):
        first_slot, end_slot = _find_slot_range(demands, demand, step)
        for slot in range(first_slot, end_slot):
            if usage.slot_load[slot] + demands.amount[demand] > constraints.capacity[slot]:
                return True
    return False


@inline_subroutine
def find_unfinished_predecessor(constraints: ActionConstraints, usage: ResourceUsage, action: int, option: int) -> int:
    """Return a predecessor of `action` that does not finish before the first start of `option`, or `UNKNOWN`."""
    if constraints.choice[option]:
        for index in range(constraints.predecessor_offsets[action], constraints.predecessor_offsets[action + 1]):
            predecessor = constraints.predecessors[index]
            if usage.first_finish_step[predecessor] >= constraints.step[constraints.step_offsets[option]]:
                return int(predecessor)
    return UNKNOWN


@inline_subroutine
def find_violated_constraint(
    constraints: ActionConstraints, usage: ResourceUsage, total_cost: float, action: int, option: int, target: int
) -> int:
    """Find a violated capacity constraint that a reserved option contributes to.

    Args:
        constraints: The constraint table.
        usage: The usage of the plan, which includes `option`.
        total_cost: The cost of the plan.
        action: The action of `option`.
        option: The option's index in the table.
        target: The one constraint to test, or `ANY_CONSTRAINT`.

    Returns:
        The index of a slot, `START_COUNT_CONSTRAINT`, `COST_CONSTRAINT`, or else `NO_CONSTRAINT`.
    """
    if target == ANY_CONSTRAINT or target >= 0:
        demands = constraints.demands
        global_choice = demands.choice_offsets[action] + constraints.choice[option]
        for step_index in range(constraints.step_offsets[option], constraints.step_offsets[option + 1]):
            for demand in range(demands.demand_offsets[global_choice], demands.demand_offsets[global_choice + 1]):
                first_slot, end_slot = _find_slot_range(demands, demand, constraints.step[step_index])
                for slot in range(first_slot, end_slot):
                    if target in (ANY_CONSTRAINT, slot) and usage.slot_load[slot] > constraints.capacity[slot]:
                        return slot
    if (
        target in (ANY_CONSTRAINT, START_COUNT_CONSTRAINT)
        and usage.start_count[action] > constraints.max_starts[action]
    ):
        return START_COUNT_CONSTRAINT
    if (
        target in (ANY_CONSTRAINT, COST_CONSTRAINT)
        and constraints.cost[option]
        and total_cost > constraints.cost_budget
    ):
        return COST_CONSTRAINT
    return NO_CONSTRAINT
