"""The table of action constraints: the options that remain, what each demands, and the capacities that are left.

Choosing a plan is a multiple-choice, multidimensional knapsack problem with precedence constraints:

- An *option* starts one choice of one action at some steps, or does nothing (choice 0).
- A *group* is a set of mutually exclusive options, of which a plan takes exactly one. It stands for the schedules of
  an action, for an action that has one use left, or for one action at one step.
- A group's first option is its cheapest, and is its *default*. A group is *mandatory* if its default starts an action.
- The options that a plan takes share the cost budget, the resource slots, and each action's number of starts. An
  action may start only after all its predecessors (`after` in the mission) have finished once.

The table is compiled once for each decision, and every fast feasibility check reads it: the search's scalar checker
directly, the belief tree and the bit-sliced rollouts through `constraint_counters`. `ActionSet.find_violations` is the
reference that they are tested against.

Ragged arrays are in compressed sparse row form: row `i` of `values` is `values[offsets[i] : offsets[i + 1]]`.
"""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from stratagem.agent.model.action_set import NEVER_STEP, ActionSet
from stratagem.agent.model.resources import ResourceDemands
from stratagem.agent.runtime.arrays import (
    Bools,
    Floats,
    Ints,
    States,
    compute_offsets,
    concatenate_ranges,
    to_int_array,
)


class OptionTable(NamedTuple):
    """A list of options, in which those of one group are adjacent and the default comes first.

    Attributes:
        group_key: [option] an integer that is equal for the options of one group.
        action: [option] the action's index.
        choice: [option] the action's choice; 0 for an option that does nothing.
        cost: [option] the cost, in the unit of the mission's budget.
        step_count: [option] the number of steps at which the option starts its action.
        step: The start steps of all options, concatenated.
    """

    group_key: Ints
    action: Ints
    choice: Ints
    cost: Floats
    step_count: Ints
    step: Ints

    def select_options(self, indices: Ints) -> OptionTable:
        """Return the table of the options at `indices`, in that order."""
        step_count = self.step_count[indices]
        step_indices = concatenate_ranges(compute_offsets(self.step_count)[indices], step_count)
        return OptionTable(
            group_key=self.group_key[indices],
            action=self.action[indices],
            choice=self.choice[indices],
            cost=self.cost[indices],
            step_count=step_count,
            step=self.step[step_indices],
        )

    def append_options(self, other: OptionTable) -> OptionTable:
        """Return a table with the options of this one, followed by those of `other`."""
        return OptionTable._make(map(np.append, self, other, strict=True))

    def compute_group_offsets(self) -> Ints:
        """Return the index of each group's first option, followed by the number of options."""
        is_boundary = np.ones(len(self.group_key) + 1, np.bool_)
        is_boundary[1:-1] = self.group_key[1:] != self.group_key[:-1]
        return is_boundary.nonzero()[0]


class ActionConstraints(NamedTuple):
    """The option groups of the remaining steps, and the limits that they share. Kernels take it as an argument.

    Groups are in topological order of the precedence constraints, and then in the order of their earliest steps.

    Attributes:
        option_offsets: [group + 1] the offsets of each group's options.
        action: [group] the action's index.
        choice: [option] the action's choice; 0 for an option that does nothing.
        cost: [option] the cost, in the unit of the mission's budget.
        step_offsets: [option + 1] offsets into `step`.
        step: The steps at which each option starts its action, in increasing order.
        demands: The resources that one start of each choice reserves.
        capacity: [slot] what the executed actions leave of each resource slot.
        cost_budget: What they leave of the mission's budget; infinite if it has none.
        max_starts: [action] the number of starts that remain.
        first_finish_step: [action] the first step at which an executed start finishes, or `NEVER_STEP`.
        predecessor_offsets: [action + 1] offsets into `predecessors`.
        predecessors: The actions that must have finished before each action starts.
        precedence_depth: The length of the longest chain of predecessors.
        mandatory_groups: The indices of the groups whose default option starts an action.
    """

    option_offsets: Ints
    action: Ints
    choice: Ints
    cost: Floats
    step_offsets: Ints
    step: Ints
    demands: ResourceDemands
    capacity: Floats
    cost_budget: float
    max_starts: Ints
    first_finish_step: Ints
    predecessor_offsets: Ints
    predecessors: Ints
    precedence_depth: int
    mandatory_groups: Ints

    def compute_option_groups(self) -> Ints:
        """Return the group of each option, [option]."""
        return np.arange(len(self.action)).repeat(np.diff(self.option_offsets))

    def compute_step_options(self) -> Ints:
        """Return the option that each entry of `step` belongs to."""
        return np.arange(len(self.choice)).repeat(np.diff(self.step_offsets))


def compile_action_constraints(
    actions: ActionSet,
    options: OptionTable,
    executed_actions: States,
    spent_cost: float,
    relevant_entries: Ints | None = None,
    exempt_actions: Container[int] = (),
) -> ActionConstraints:
    """Compile the constraint table for the steps that follow the executed actions.

    Args:
        actions: The mission's actions and resources.
        options: The options that remain.
        executed_actions: [step, action] the choices that were executed.
        spent_cost: The cost of those, except for schedules, whose options carry their entire cost.
        relevant_entries: The indices into a flattened plan matrix that can affect the objective. Options that set none
            of them are left out where that is safe. None keeps all options.
        exempt_actions: Actions whose precedence constraints are ignored.
    """
    useful_options = _remove_useless_options(actions, options, relevant_entries, executed_actions.size)
    options = _sort_groups(actions, useful_options)
    option_offsets = options.compute_group_offsets()
    default_options = option_offsets[:-1]

    # A required action sets its effect at each of its steps, whatever `max_times` says. No count of starts reaches
    # `NEVER_STEP`, so it serves as "unlimited".
    max_starts = to_int_array(NEVER_STEP if spec.is_required else spec.max_times for spec in actions.specs)
    first_finish_step = np.full(len(max_starts), NEVER_STEP)
    predecessors = [() if action in exempt_actions else spec.predecessors for action, spec in enumerate(actions.specs)]
    for action, executed_choices in actions.get_used_columns(executed_actions).items():
        spec = actions.specs[action]
        first_finish_step[action] = spec.find_first_finish(executed_choices, NEVER_STEP)
        if not spec.is_required:
            max_starts[action] = spec.count_remaining_starts(executed_choices)
        if spec.schedules:  # Precedence applies only to the first start of a schedule.
            predecessors[action] = ()

    resources = actions.resources
    return ActionConstraints(
        option_offsets=option_offsets,
        action=options.action[default_options],
        choice=options.choice,
        cost=options.cost,
        step_offsets=compute_offsets(options.step_count),
        step=options.step,
        demands=resources.demands,
        capacity=resources.capacity - resources.compute_usage(actions.iterate_intervals(executed_actions)),
        cost_budget=max(0.0, actions.cost_budget - spent_cost),
        max_starts=max_starts,
        first_finish_step=first_finish_step,
        predecessor_offsets=compute_offsets(map(len, predecessors)),
        predecessors=to_int_array(predecessor for row in predecessors for predecessor in row),
        precedence_depth=max(actions.precedence_depths.tolist(), default=0),
        mandatory_groups=options.step_count[default_options].nonzero()[0],
    )


def _remove_useless_options(
    actions: ActionSet, options: OptionTable, relevant_entries: Ints | None, entry_count: int
) -> OptionTable:
    """Remove the irrelevant options, and then the groups in which only a free idle option is left."""
    offsets = options.compute_group_offsets()
    default_option = offsets[:-1].repeat(offsets[1:] - offsets[:-1])  # [option]
    if relevant_entries is None:
        is_kept = np.ones(len(default_option), np.bool_)
    else:
        is_relevant_entry = np.zeros(entry_count, np.bool_)
        is_relevant_entry[relevant_entries] = True
        is_kept = _find_relevant_options(actions, options, default_option, is_relevant_entry)
    kept_group_size = np.bincount(default_option, is_kept)[default_option]  # [option]
    has_alternative = kept_group_size > 1
    is_kept &= has_alternative | (options.step_count > 0) | (options.cost > 0)
    return options.select_options(is_kept.nonzero()[0])


def _find_relevant_options(
    actions: ActionSet, options: OptionTable, default_option: Ints, is_relevant_entry: Bools
) -> Bools:
    """Return for each option whether it sets a relevant entry, or may be needed to make another option feasible."""
    option_indices = np.arange(len(default_option))
    is_relevant: Bools = (option_indices == default_option) | (options.step_count == 0)
    is_relevant |= actions.is_predecessor[options.action]
    # Another option of a mandatory group may release resources that its default holds.
    is_mandatory = options.step_count[default_option] > 0
    is_relevant |= is_mandatory & ~actions.is_independent[options.action]
    step_option = option_indices.repeat(options.step_count)
    step_entry = options.step * len(actions.specs) + options.action[step_option]  # In the flattened plan matrix.
    is_relevant[step_option[is_relevant_entry[step_entry]]] = True
    return is_relevant


def _sort_groups(actions: ActionSet, options: OptionTable) -> OptionTable:
    """Sort the groups by precedence depth, earliest step and action.

    Depth-first enumeration then varies the late steps fastest, and a late change is the cheapest to evaluate.
    """
    if not len(options.group_key):
        return options
    has_steps = options.step_count > 0
    first_step = np.full(len(has_steps), NEVER_STEP)
    first_step[has_steps] = options.step[compute_offsets(options.step_count)[:-1][has_steps]]
    offsets = options.compute_group_offsets()
    group_first_step = np.minimum.reduceat(first_step, offsets[:-1]).repeat(offsets[1:] - offsets[:-1])
    depth = actions.precedence_depths[options.action]
    return options.select_options(np.lexsort((options.action, group_first_step, depth)))
