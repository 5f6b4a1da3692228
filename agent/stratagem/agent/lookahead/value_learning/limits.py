"""Checks the limits on actions in each lane: capacities, budgets, precedence, and one choice for each action.

It covers the options of `ConstraintCounters` that start once, at the step at which they are decided.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.lookahead.value_learning.circuit import CompiledCircuit
from stratagem.agent.lookahead.value_learning.vectors import (
    NO_LANES,
    Mask,
    Singles,
    allocate_rows,
    find_greater,
    load_row,
    select_lanes,
    store_row,
)
from stratagem.agent.model.action_set import NEVER_STEP, ActionSet
from stratagem.agent.model.constraint_counters import ConstraintCounters
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Ints, Words, compute_offsets, to_int_array
from stratagem.agent.runtime.jit import inline_subroutine

_MAX_EXACT_INTEGER = 2**24  # In single precision.


class ActionLimits(NamedTuple):
    """The limits of the remaining steps, and one batch's use of them. A *slot* is an index in `RowLayout.actions`.

    Attributes:
        options: [step, candidate] the option of `ConstraintCounters`, or `UNKNOWN` if the candidate is not allowed.
        is_required: [step, slot] whether the action must start.
        candidate_slot: [candidate] the action's slot.
        durations: [candidate] the duration in steps.
        costs: [option] the cost in units of value.
        demand_offsets: [option + 1] offsets into `demand_counter` and `demand_amount`.
        demand_counter: [demand] the counter.
        demand_amount: [demand] the amount.
        capacity: [counter] the capacity.
        predecessor_offsets: [slot + 1] offsets into `predecessors`.
        predecessors: The slots of the actions that must have finished before each action starts.
        first_finish_step: [slot] the first step at which an executed start finishes, or `NEVER_STEP`.
        remaining: [counter, lane] the remaining capacity.
        finish_steps: [slot, lane] the first step at which the action finishes.
        started_lanes: [slot] the lanes in which the action starts at the step being decided.
    """

    options: Ints
    is_required: Bools
    candidate_slot: Ints
    durations: Ints
    costs: Singles
    demand_offsets: Ints
    demand_counter: Ints
    demand_amount: Singles
    capacity: Singles
    predecessor_offsets: Ints
    predecessors: Ints
    first_finish_step: Ints
    remaining: Singles
    finish_steps: Singles
    started_lanes: Words


def has_only_immediate_options(counters: ConstraintCounters) -> bool:
    """Return whether every option that acts starts only once, at the step at which it is decided."""
    is_acting = counters.decision_step < NEVER_STEP
    first_starts = counters.step_offsets[:-1][is_acting]
    is_single = counters.step_offsets[1:][is_acting] == first_starts + 1
    return bool(is_single.all() and (counters.step[first_starts] == counters.decision_step[is_acting]).all())


def build_action_limits(actions: ActionSet, circuit: CompiledCircuit, counters: ConstraintCounters) -> ActionLimits:
    """Return the limits for one thread. The `counters` must satisfy `has_only_immediate_options`."""
    slot_actions = to_int_array(circuit.layout.actions)
    candidate_actions, choices = np.array(circuit.candidates, np.int64).reshape(-1, 2).T
    ground_actions = actions.resources.demands.choice_offsets[candidate_actions] + choices
    is_required = np.zeros((actions.horizon + 1, len(actions.specs)), np.bool_)
    mandatory_options = counters.mandatory_options
    is_required[counters.decision_step[mandatory_options], counters.action[mandatory_options]] = True
    predecessors = [actions.specs[action].predecessors for action in circuit.layout.actions]
    units = counters.capacity // _MAX_EXACT_INTEGER + 1  # [counter] Rounding to these never admits too much.
    return ActionLimits(
        options=counters.option_by_ground_action.take(ground_actions, axis=1),
        is_required=is_required.take(slot_actions, axis=1),
        candidate_slot=slot_actions.searchsorted(candidate_actions),
        durations=actions.resources.demands.duration[ground_actions],
        costs=counters.cost.astype(np.float32),
        demand_offsets=counters.demand_offsets,
        demand_counter=counters.demand_counter,
        demand_amount=np.ceil(counters.demand_amount / units[counters.demand_counter]).astype(np.float32),
        capacity=(counters.capacity // units).astype(np.float32),
        predecessor_offsets=compute_offsets(map(len, predecessors)),
        predecessors=slot_actions.searchsorted(to_int_array(action for group in predecessors for action in group)),
        first_finish_step=counters.first_finish_step[slot_actions],
        remaining=allocate_rows(len(counters.capacity)),
        finish_steps=allocate_rows(len(slot_actions)),
        started_lanes=np.zeros(len(slot_actions), np.uint64),
    )


@inline_subroutine
def reset_limits(limits: ActionLimits) -> None:
    """Restore the capacities and the finish steps at the start of an episode."""
    for counter in range(len(limits.capacity)):
        store_row(limits.remaining, counter, limits.capacity[counter])
    for slot in range(len(limits.first_finish_step)):
        store_row(limits.finish_steps, slot, limits.first_finish_step[slot])


@inline_subroutine
def clear_starts(limits: ActionLimits) -> None:
    """Begin a step, at which no action has started."""
    for slot in range(len(limits.started_lanes)):
        limits.started_lanes[slot] = NO_LANES


@inline_subroutine
def find_feasible_lanes(limits: ActionLimits, step: int, candidate: int, lanes: Mask) -> Mask:
    """Return those of `lanes` in which `candidate` may start at `step`."""
    option = limits.options[step, candidate]
    if option == UNKNOWN:
        return NO_LANES
    slot = limits.candidate_slot[candidate]
    lanes &= ~limits.started_lanes[slot]
    for index in range(limits.predecessor_offsets[slot], limits.predecessor_offsets[slot + 1]):
        lanes &= find_greater(step, load_row(limits.finish_steps, limits.predecessors[index]))
    for demand in range(limits.demand_offsets[option], limits.demand_offsets[option + 1]):
        lanes &= ~find_greater(limits.demand_amount[demand], load_row(limits.remaining, limits.demand_counter[demand]))
    return np.uint64(lanes)


@inline_subroutine
def record_start(limits: ActionLimits, step: int, candidate: int, lanes: Mask) -> None:
    """Charge a start of `candidate` at `step` to `lanes`, in which it must be feasible."""
    option = limits.options[step, candidate]
    slot = limits.candidate_slot[candidate]
    limits.started_lanes[slot] |= lanes
    finish_step = step + limits.durations[candidate] - 1
    finish_steps = load_row(limits.finish_steps, slot)
    is_first = lanes & find_greater(finish_steps, finish_step)
    store_row(limits.finish_steps, slot, select_lanes(is_first, finish_step, finish_steps))
    for demand in range(limits.demand_offsets[option], limits.demand_offsets[option + 1]):
        counter = limits.demand_counter[demand]
        amounts = select_lanes(lanes, limits.demand_amount[demand], 0.0)
        store_row(limits.remaining, counter, load_row(limits.remaining, counter) - amounts)
