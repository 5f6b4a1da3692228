"""Kernels that enumerate feasible plans by backtracking, repair infeasible ones greedily, and decode plans.

A plan has one *gene* for each option group of an `ActionConstraints` table. The gene's value is the index of an option
within its group, so 0 is the default option.
"""

import numpy as np

from stratagem.agent.model.action_constraints import ActionConstraints
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States
from stratagem.agent.runtime.jit import allocating_kernel, inline_subroutine, kernel, subroutine
from stratagem.agent.search.space.constraint_checker import (
    RELEASE,
    RESERVE,
    ResourceUsage,
    compute_finish_step,
    exceeds_capacity,
    find_unfinished_predecessor,
    update_usage,
)


@inline_subroutine
def _push_option(
    constraints: ActionConstraints, usage: ResourceUsage, prefix_costs: Floats, gene: int, value: int
) -> bool:
    """Extend a feasible prefix of genes by `gene` with `value`, and return True; or return False if that is infeasible.

    `prefix_costs[gene]` is the cost of the genes before `gene`. A single running sum would accumulate rounding error.
    """
    action = constraints.action[gene]
    option = constraints.option_offsets[gene] + value
    prefix_costs[gene + 1] = prefix_costs[gene] + constraints.cost[option]
    if prefix_costs[gene + 1] > constraints.cost_budget:
        return False
    if find_unfinished_predecessor(constraints, usage, action, option) != UNKNOWN:
        return False
    if not update_usage(constraints, usage, action, option, RESERVE):
        update_usage(constraints, usage, action, option, RELEASE)
        return False
    if constraints.choice[option]:
        finish_step = compute_finish_step(constraints, action, option)
        usage.first_finish_step[action] = min(usage.first_finish_step[action], finish_step)
    return True


@inline_subroutine
def _pop_option(constraints: ActionConstraints, usage: ResourceUsage, gene: int, value: int) -> None:
    """Undo the last successful `_push_option`."""
    action = constraints.action[gene]
    option = constraints.option_offsets[gene] + value
    update_usage(constraints, usage, action, option, RELEASE)
    if constraints.choice[option]:
        finish_step = compute_finish_step(constraints, action, option)
        if usage.first_finish_step[action] == finish_step:
            usage.first_finish_step[action] = constraints.first_finish_step[action]


@kernel
def enumerate_plans(
    constraints: ActionConstraints,
    usage: ResourceUsage,
    prefix_costs: Floats,
    plan: States,
    gene: int,
    output_plans: States,
    max_iterations: int,
) -> tuple[int, int]:
    """Resume a depth-first enumeration of the feasible plans, in lexicographic order.

    `usage`, `prefix_costs`, `plan` and `gene` are the state of the enumeration. They are all zero at its start.

    Args:
        constraints: The constraint table.
        usage: The usage of the genes before `gene`.
        prefix_costs: [gene + 1] the cost of the genes before each.
        plan: [gene] the values of the genes before `gene`, and the next value to try for `gene`.
        gene: The depth in the search tree.
        output_plans: [plan, gene] receives the plans. The call returns when it is full.
        max_iterations: The call also returns after this many steps in the search tree.

    Returns:
        The number of plans written, and the `gene` to resume from, which is negative when the enumeration has ended.
    """
    gene_count = len(constraints.action)
    plan_count = 0
    while gene >= 0 and plan_count < len(output_plans) and max_iterations > 0:
        max_iterations -= 1
        if gene == gene_count:
            for index in range(gene_count):
                output_plans[plan_count, index] = plan[index]
            plan_count += 1
        elif plan[gene] < constraints.option_offsets[gene + 1] - constraints.option_offsets[gene]:
            if _push_option(constraints, usage, prefix_costs, gene, plan[gene]):
                gene += 1
            else:
                plan[gene] += 1
            continue
        else:
            plan[gene] = 0
        # Backtrack, from a complete plan or from a gene whose values are exhausted.
        gene -= 1
        if gene >= 0:
            _pop_option(constraints, usage, gene, plan[gene])
            plan[gene] += 1
    return plan_count, gene


@subroutine
def _reset_usage(constraints: ActionConstraints, usage: ResourceUsage) -> None:
    """Release all options."""
    for action in range(len(constraints.max_starts)):
        usage.start_count[action] = 0
        usage.first_finish_step[action] = constraints.first_finish_step[action]
    for slot in range(len(usage.slot_load)):
        usage.slot_load[slot] = 0.0


@kernel
def repair_plans(
    constraints: ActionConstraints,
    usage: ResourceUsage,
    prefix_costs: Floats,
    plans: States,
    gene_order: Ints,
    rotations: Ints,
    is_feasible: Bools,
) -> None:
    """Reset to their defaults the genes that do not fit, admitting the genes greedily in random order.

    This generalizes the budget filter of Tu et al. to all limits, and repairs a plan where that would reject it.

    Args:
        constraints: The constraint table.
        usage: Scratch space.
        prefix_costs: [gene + 1] scratch space whose first element is 0.
        plans: [plan, gene] the plans to repair in place.
        gene_order: A random permutation of the genes.
        rotations: [plan] the index in `gene_order` at which each plan begins.
        is_feasible: [plan] receives whether the repair succeeded. It can fail only if some group is mandatory, or
            if the default options exceed the cost budget.
    """
    gene_count = len(gene_order)
    for plan_index in range(len(plans)):
        plan = plans[plan_index]
        _reset_usage(constraints, usage)
        total_cost = 0.0
        for gene in range(gene_count):
            update_usage(constraints, usage, constraints.action[gene], constraints.option_offsets[gene], RESERVE)
            total_cost += constraints.cost[constraints.option_offsets[gene]]

        # Replace the defaults one at a time, as far as the capacities allow.
        for order_index in range(gene_count):
            gene = gene_order[order_index + rotations[plan_index] - gene_count]  # A negative index wraps around.
            if not plan[gene]:
                continue
            action = constraints.action[gene]
            default_option = constraints.option_offsets[gene]
            option = default_option + plan[gene]
            extra_cost = constraints.cost[option] - constraints.cost[default_option]
            update_usage(constraints, usage, action, default_option, RELEASE)
            if not exceeds_capacity(constraints, usage, action, option):
                fits = update_usage(constraints, usage, action, option, RESERVE)
                if fits and total_cost + extra_cost <= constraints.cost_budget:
                    total_cost += extra_cost
                    continue
                update_usage(constraints, usage, action, option, RELEASE)
            update_usage(constraints, usage, action, default_option, RESERVE)
            plan[gene] = 0

        # The genes are in topological order, so one pass enforces precedence and validates the result.
        _reset_usage(constraints, usage)
        is_feasible[plan_index] = True
        for gene in range(gene_count):
            if not _push_option(constraints, usage, prefix_costs, gene, plan[gene]):
                plan[gene] = 0
                is_feasible[plan_index] &= _push_option(constraints, usage, prefix_costs, gene, 0)


@allocating_kernel
def decode_plans(
    constraints: ActionConstraints, plans: States, executed_actions: States
) -> tuple[States, Floats, Floats]:
    """Convert `plans` [plan, gene] to plan matrices that continue `executed_actions` [step, action].

    Returns:
        The matrices [plan, step, action], the cost of each plan's options, and their number of starts.
    """
    step_count, action_count = executed_actions.shape
    plan_matrices = np.empty((len(plans), step_count, action_count), np.int16)
    costs = np.zeros(len(plans))
    start_counts = np.zeros(len(plans))
    for plan_index in range(len(plans)):
        for step in range(step_count):
            for action in range(action_count):
                plan_matrices[plan_index, step, action] = executed_actions[step, action]
        for gene in range(len(constraints.action)):
            option = constraints.option_offsets[gene] + plans[plan_index, gene]
            costs[plan_index] += constraints.cost[option]
            for step_index in range(constraints.step_offsets[option], constraints.step_offsets[option + 1]):
                step = constraints.step[step_index]
                plan_matrices[plan_index, step, constraints.action[gene]] = constraints.choice[option]
                start_counts[plan_index] += 1
    return plan_matrices, costs, start_counts
