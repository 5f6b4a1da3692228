"""Random neighborhood moves between feasible plans, with ejection chains and an undo log.

A move pushes some gene assignments on a stack (see `MoveKind`), and applies them one by one. If an assignment overloads
a constraint, a random other gene that uses the same constraint is *ejected*: reset to its default. If a start precedes
the finish of a predecessor, the predecessor is added or the start is dropped. A move that is not feasible within a
bounded number of such repairs fails.

A gene is *active* if its value is not 0, the default option. A *global choice* indexes the choices of all actions, as
in `ResourceDemands`. Step 0 holds no action, so it also stands for "no step".
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.inference.sampling.random_bits import GOLDEN_GAMMA, mix_bits
from stratagem.agent.model.action_constraints import ActionConstraints
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Ints, States
from stratagem.agent.runtime.jit import inline_subroutine, kernel, subroutine
from stratagem.agent.search.space.constraint_checker import (
    ANY_CONSTRAINT,
    COST_CONSTRAINT,
    NO_CONSTRAINT,
    RELEASE,
    RESERVE,
    ResourceUsage,
    compute_finish_step,
    find_unfinished_predecessor,
    find_violated_constraint,
    update_usage,
)


class MoveKind(IntEnum):
    """The initial change of a random move. Each kind except `ADD` acts on a random active gene."""

    ADD = 0  # Take a random option.
    DROP = 1  # Reset the gene to its default.
    SHIFT = 2  # Move its start to a nearby step, swapping with a start that is ejected there.
    REPEAT = 3  # Start the same choice again at a nearby step.
    REPLACE = 4  # Start a random choice of any action at the same step instead.
    EXCHANGE = 5  # Drop it, and take a random option.
    SLIDE = 6  # Move all earlier starts of its action, or all later ones, by one step.
    ROTATE = 7  # Move all starts in a range of steps by one step, usually wrapping around.


_MOVE_PERCENTAGES = {
    MoveKind.ADD: 16,
    MoveKind.DROP: 12,
    MoveKind.SHIFT: 26,
    MoveKind.REPEAT: 10,
    MoveKind.REPLACE: 10,
    MoveKind.EXCHANGE: 8,
    MoveKind.SLIDE: 6,
    MoveKind.ROTATE: 12,
}
_MOVE_KIND_TABLE = np.repeat(list(_MOVE_PERCENTAGES), list(_MOVE_PERCENTAGES.values()))  # Sampled uniformly.

RANDOM_MOVE = -1
"""The argument of `apply_move` that requests a random move."""

_NO_STEP = 0
_MAX_ASSIGNMENTS = 256  # In one move.
_ROTATIONS_PER_OPEN_ROTATION = 3  # One rotation in this many does not wrap around.
# One dropped predecessor in this many is added again. For the others, the move also drops the successors.
_DROPS_PER_PREDECESSOR_REPAIR = 4
# A move may apply this many assignments, including those of its repairs.
_BASE_ITERATIONS = 8
_ITERATIONS_PER_INITIAL_ASSIGNMENT = 4
_ITERATIONS_PER_PRECEDENCE_LEVEL = 3
_ATTEMPTS_PER_NEIGHBOR = 4

_ASSIGNMENT_DTYPE = np.dtype([("gene", np.int64), ("value", np.int64)], align=True)
_SCALARS_DTYPE = np.dtype(
    [
        ("total_cost", np.float64),  # Of the plan's options.
        ("active_count", np.int64),  # The used length of `active_genes`.
        ("undo_count", np.int64),  # The used length of `undo_log`.
        ("pending_count", np.int64),  # The used length of `pending`.
        ("rng_state", np.uint64),  # Of a SplitMix64 generator.
    ],
    align=True,
)


class OptionIndex(NamedTuple):
    """Lookup tables from what an option does to the option.

    Attributes:
        gene: [option] the gene that the option belongs to.
        option_by_start: [step, global choice] the cheapest option whose first start that is, or `UNKNOWN`.
        global_choices: The global choices that some option starts.
        is_forbidden: [option] whether moves must avoid the option.
    """

    gene: Ints
    option_by_start: Ints
    global_choices: Ints
    is_forbidden: Bools


class MoveState(NamedTuple):
    """The current plan of a local search, with the data to change it incrementally and to undo the last move.

    Attributes:
        plan: [gene] the current plan.
        usage: The plan's resource usage.
        plan_matrix: [step, action] the choices that the plan starts; 0 at the executed steps.
        active_genes: The active genes, in no order.
        active_index: [gene] the index of each active gene in `active_genes`.
        undo_log: The records (gene, value) that undo the last move, in the order of its assignments.
        pending: The stack of the records (gene, value) that the move has yet to assign.
        scalars: One mutable record of `_SCALARS_DTYPE`.
    """

    plan: States
    usage: ResourceUsage
    plan_matrix: States
    active_genes: Ints
    active_index: Ints
    undo_log: NDArray[np.void]
    pending: NDArray[np.void]
    scalars: Any


def build_option_index(constraints: ActionConstraints, step_count: int) -> OptionIndex:
    """Return the lookup tables for plan matrices of `step_count` rows, with no option forbidden."""
    gene = constraints.compute_option_groups()
    options = np.flatnonzero(constraints.choice)[::-1]  # Of several assignments to one element, the last remains.
    global_choices = constraints.demands.choice_offsets[constraints.action[gene[options]]] + constraints.choice[options]
    option_by_start = np.full((step_count, len(constraints.demands.duration)), UNKNOWN)
    option_by_start[constraints.step[constraints.step_offsets[options]], global_choices] = options
    return OptionIndex(gene, option_by_start, np.unique(global_choices), np.zeros(len(gene), np.bool_))


def create_move_state(
    gene_count: int, plan_matrix: States, usage: ResourceUsage, total_cost: float, rng: np.random.Generator
) -> MoveState:
    """Return a state at the default plan, given that plan's matrix, usage and cost. `rng` seeds the moves."""
    scalars = np.zeros(1, _SCALARS_DTYPE)
    scalars["total_cost"] = total_cost
    scalars["rng_state"] = rng.integers(2**64, size=1, dtype=np.uint64)
    return MoveState(
        plan=np.zeros(gene_count, np.int16),
        usage=usage,
        plan_matrix=plan_matrix,
        active_genes=np.empty(gene_count, np.int64),
        active_index=np.empty(gene_count, np.int64),
        undo_log=np.empty(_MAX_ASSIGNMENTS + 1, _ASSIGNMENT_DTYPE),
        pending=np.empty(_MAX_ASSIGNMENTS + 1, _ASSIGNMENT_DTYPE),
        scalars=scalars[0],
    )


@inline_subroutine
def sample_uniform(scalars: Any) -> float:
    """Advance the generator in `MoveState.scalars`, and return a uniform sample from [0, 1) with 53 random bits."""
    scalars.rng_state += GOLDEN_GAMMA
    return float(np.int64(mix_bits(scalars.rng_state) >> np.uint64(64 - 53)) * 2.0**-53)


@inline_subroutine
def _sample_index(scalars: Any, count: int) -> int:
    """Return a uniform sample from `range(count)`."""
    return int(sample_uniform(scalars) * count)


@inline_subroutine
def _sample_step_offset(scalars: Any, step_count: int) -> int:
    """Return a nonzero offset whose magnitude is usually 1, with a heavy tail up to `step_count`."""
    magnitude = int(np.exp(sample_uniform(scalars) ** 2 * np.log(step_count)))
    return -magnitude if _sample_index(scalars, 2) else magnitude


@inline_subroutine
def _get_option(constraints: ActionConstraints, plan: States, gene: int) -> int:
    """Return the table index of the option that `gene` has in `plan`."""
    return int(constraints.option_offsets[gene] + plan[gene])


@inline_subroutine
def _get_start_step(constraints: ActionConstraints, option: int) -> int:
    """Return the first start of `option`, or `_NO_STEP` for an idle option."""
    return int(constraints.step[constraints.step_offsets[option]]) if constraints.choice[option] else _NO_STEP


@inline_subroutine
def _get_global_choice(constraints: ActionConstraints, plan: States, gene: int) -> int:
    """Return the global choice that `gene` starts in `plan`."""
    first_choice = constraints.demands.choice_offsets[constraints.action[gene]]
    return int(first_choice + constraints.choice[_get_option(constraints, plan, gene)])


@inline_subroutine
def _push_assignment(state: MoveState, gene: int, value: int) -> None:
    """Push an assignment on the pending stack. A full stack overwrites its top, and the move then fails."""
    top = min(state.scalars.pending_count, _MAX_ASSIGNMENTS)
    state.pending[top].gene = gene
    state.pending[top].value = value
    state.scalars.pending_count = top + 1


@inline_subroutine
def _push_start(
    constraints: ActionConstraints, index: OptionIndex, state: MoveState, global_choice: int, step: int
) -> None:
    """Push the assignment that starts `global_choice` at `step`, if there is such an option."""
    if 0 <= step < len(index.option_by_start):
        option = index.option_by_start[step, global_choice]
        if option != UNKNOWN:
            gene = index.gene[option]
            _push_assignment(state, gene, option - constraints.option_offsets[gene])


@inline_subroutine
def _assign_gene(constraints: ActionConstraints, state: MoveState, gene: int, value: int) -> None:
    """Set `gene` to `value` and update the derived data, without a feasibility check."""
    action = constraints.action[gene]
    was_active = state.plan[gene] != 0
    # The first pass releases the old option and the second reserves the new one. A loop inlines `update_usage` once.
    for is_new in range(2):
        if is_new:
            state.plan[gene] = value
        option = _get_option(constraints, state.plan, gene)
        sign = RESERVE if is_new else RELEASE
        update_usage(constraints, state.usage, action, option, sign)
        state.scalars.total_cost += sign * constraints.cost[option]
        choice = constraints.choice[option] if is_new else 0
        for step_index in range(constraints.step_offsets[option], constraints.step_offsets[option + 1]):
            state.plan_matrix[constraints.step[step_index], action] = choice

    active_count = state.scalars.active_count
    if value and not was_active:
        state.active_genes[active_count] = gene
        state.active_index[gene] = active_count
        state.scalars.active_count = active_count + 1
    elif was_active and not value:
        last_gene = state.active_genes[active_count - 1]
        state.active_genes[state.active_index[gene]] = last_gene
        state.active_index[last_gene] = state.active_index[gene]
        state.scalars.active_count = active_count - 1


@inline_subroutine
def _find_conflicting_gene(constraints: ActionConstraints, state: MoveState, gene: int, constraint: int) -> int:
    """Return a random active gene other than `gene` that contributes to the violated `constraint`, or `UNKNOWN`."""
    active_count = state.scalars.active_count
    first_index = _sample_index(state.scalars, active_count)
    for index in range(first_index, first_index + active_count):
        other_gene = state.active_genes[index - active_count if index >= active_count else index]
        if other_gene != gene:
            action = constraints.action[other_gene]
            option = _get_option(constraints, state.plan, other_gene)
            total_cost = state.scalars.total_cost
            if find_violated_constraint(constraints, state.usage, total_cost, action, option, constraint) == constraint:
                return int(other_gene)
    return UNKNOWN


@inline_subroutine
def _check_precedence(
    constraints: ActionConstraints, index: OptionIndex, state: MoveState, adds_predecessor: bool
) -> bool:
    """Return whether the plan meets all precedence constraints, and push a repair for the first that it violates.

    The repair starts the predecessor shortly before it is needed if `adds_predecessor`, and else drops the successor.
    Nothing is pushed if that is impossible.
    """
    finish_steps = state.usage.first_finish_step
    for action in range(len(finish_steps)):
        finish_steps[action] = constraints.first_finish_step[action]
    demands = constraints.demands
    active_count = state.scalars.active_count
    # The first pass computes the finish steps, and the second compares the starts with them.
    for is_comparing in range(2):
        for position in range(active_count + len(constraints.mandatory_groups)):
            is_active = position < active_count
            gene = state.active_genes[position] if is_active else constraints.mandatory_groups[position - active_count]
            action = constraints.action[gene]
            option = _get_option(constraints, state.plan, gene)
            if not constraints.choice[option]:
                continue
            if not is_comparing:
                finish_steps[action] = min(finish_steps[action], compute_finish_step(constraints, action, option))
                continue
            predecessor = find_unfinished_predecessor(constraints, state.usage, action, option)
            if predecessor == UNKNOWN:
                continue
            first_choice = demands.choice_offsets[predecessor] + 1  # After the idle choice.
            choice = first_choice + _sample_index(state.scalars, demands.choice_offsets[predecessor + 1] - first_choice)
            if adds_predecessor:
                latest_step = _get_start_step(constraints, option) - demands.duration[choice]
                slack = abs(_sample_step_offset(state.scalars, max(latest_step, 1) + 1)) - 1
                _push_start(constraints, index, state, choice, latest_step - slack)
            elif is_active:
                _push_assignment(state, gene, 0)
            return False
    return True


@inline_subroutine
def _push_range_move(
    constraints: ActionConstraints, index: OptionIndex, state: MoveState, kind: int, gene: int, step_offset: int
) -> None:
    """Push a `SLIDE` or `ROTATE` move around the start of `gene`. The starts move against the sign of `step_offset`."""
    pivot_step = _get_start_step(constraints, _get_option(constraints, state.plan, gene))
    is_rotation = kind == MoveKind.ROTATE
    wraps_around = False
    if is_rotation:
        first_step = min(pivot_step, pivot_step + step_offset)
        last_step = max(pivot_step, pivot_step + step_offset)
        wraps_around = _sample_index(state.scalars, _ROTATIONS_PER_OPEN_ROTATION) > 0
    elif _sample_index(state.scalars, 2):
        first_step = pivot_step
        last_step = len(index.option_by_start)
    else:
        first_step = 0
        last_step = pivot_step
    direction = 1 if step_offset < 0 else -1
    # The drops are pushed last, so that they release their resources before the new starts are applied.
    for is_dropping in range(2):
        for other_gene in state.active_genes[: state.scalars.active_count]:
            step = _get_start_step(constraints, _get_option(constraints, state.plan, other_gene))
            is_selected = is_rotation or constraints.action[other_gene] == constraints.action[gene]
            if not (is_selected and first_step <= step <= last_step):
                continue
            if is_dropping:
                _push_assignment(state, other_gene, 0)
            else:
                new_step = pivot_step + step_offset if wraps_around and step == pivot_step else step + direction
                _push_start(
                    constraints, index, state, _get_global_choice(constraints, state.plan, other_gene), new_step
                )


@inline_subroutine
def _push_random_move(constraints: ActionConstraints, index: OptionIndex, state: MoveState) -> int:
    """Push the initial assignments of a random move. Return the step that a `SHIFT` vacates, or `_NO_STEP`."""
    scalars = state.scalars
    kind = MoveKind.ADD.value
    if scalars.active_count:
        kind = _MOVE_KIND_TABLE[_sample_index(scalars, len(_MOVE_KIND_TABLE))]
    if kind == MoveKind.ADD or kind == MoveKind.EXCHANGE:
        option = _sample_index(scalars, len(index.gene))
        gene = index.gene[option]
        if option == constraints.option_offsets[gene] and option + 1 < constraints.option_offsets[gene + 1]:
            option += 1  # The default would add nothing.
        _push_assignment(state, gene, option - constraints.option_offsets[gene])
        if kind == MoveKind.ADD:
            return _NO_STEP

    gene = state.active_genes[_sample_index(scalars, scalars.active_count)]
    step_offset = _sample_step_offset(scalars, len(index.option_by_start))
    if kind == MoveKind.SLIDE or kind == MoveKind.ROTATE:
        _push_range_move(constraints, index, state, kind, gene, step_offset)
        return _NO_STEP

    start_step = _get_start_step(constraints, _get_option(constraints, state.plan, gene))
    if kind == MoveKind.SHIFT or kind == MoveKind.REPEAT or kind == MoveKind.REPLACE:
        if kind == MoveKind.REPLACE:
            global_choice = index.global_choices[_sample_index(scalars, len(index.global_choices))]
            new_step = start_step
        else:
            global_choice = _get_global_choice(constraints, state.plan, gene)
            new_step = start_step + step_offset
        _push_start(constraints, index, state, global_choice, new_step)
        if not scalars.pending_count:
            return _NO_STEP
    if kind != MoveKind.REPEAT:
        _push_assignment(state, gene, 0)
    return start_step if kind == MoveKind.SHIFT else _NO_STEP


@subroutine
def undo_move(constraints: ActionConstraints, state: MoveState) -> None:
    """Apply the undo log in reverse, and clear it."""
    for entry in range(state.scalars.undo_count - 1, -1, -1):
        _assign_gene(constraints, state, state.undo_log[entry].gene, state.undo_log[entry].value)
    state.scalars.undo_count = 0


@subroutine
def apply_move(constraints: ActionConstraints, index: OptionIndex, state: MoveState, dropped_gene: int) -> bool:  # noqa: C901
    """Change the plan in `state` to a neighbor, and replace the undo log.

    Args:
        constraints: The constraint table.
        index: The option lookup tables.
        state: The state of a feasible plan.
        dropped_gene: The gene to reset to its default, or `RANDOM_MOVE`.

    Returns:
        Whether the plan changed and is feasible. If not, the caller must call `undo_move`.
    """
    scalars = state.scalars
    scalars.undo_count = 0
    scalars.pending_count = 0
    if dropped_gene == RANDOM_MOVE:
        vacated_step = _push_random_move(constraints, index, state)
        is_single_drop = scalars.pending_count == 1 and state.pending[0].value == 0
        adds_predecessor = not is_single_drop or _sample_index(scalars, _DROPS_PER_PREDECESSOR_REPAIR) == 0
    else:
        _push_assignment(state, dropped_gene, 0)
        vacated_step = _NO_STEP
        adds_predecessor = False

    remaining_iterations = (
        _BASE_ITERATIONS
        + _ITERATIONS_PER_INITIAL_ASSIGNMENT * scalars.pending_count
        + _ITERATIONS_PER_PRECEDENCE_LEVEL * constraints.precedence_depth
    )
    while scalars.pending_count:
        remaining_iterations -= 1
        if remaining_iterations < 0 or max(scalars.undo_count, scalars.pending_count) >= _MAX_ASSIGNMENTS:
            return False
        scalars.pending_count -= 1
        gene = state.pending[scalars.pending_count].gene
        value = state.pending[scalars.pending_count].value
        option = constraints.option_offsets[gene] + value
        if index.is_forbidden[option]:
            return False
        if value != state.plan[gene]:
            state.undo_log[scalars.undo_count].gene = gene
            state.undo_log[scalars.undo_count].value = state.plan[gene]
            scalars.undo_count += 1
            _assign_gene(constraints, state, gene, value)

        violated = NO_CONSTRAINT
        if constraints.choice[option]:
            action = constraints.action[gene]
            violated = find_violated_constraint(
                constraints, state.usage, scalars.total_cost, action, option, ANY_CONSTRAINT
            )
        if violated == NO_CONSTRAINT and scalars.total_cost > constraints.cost_budget:
            violated = COST_CONSTRAINT

        if violated != NO_CONSTRAINT:
            ejected_gene = _find_conflicting_gene(constraints, state, gene, violated)
            if ejected_gene == UNKNOWN:
                return False
            is_slot = violated >= 0
            if is_slot and vacated_step != _NO_STEP:  # The two starts swap their steps.
                ejected_choice = _get_global_choice(constraints, state.plan, ejected_gene)
                _push_start(constraints, index, state, ejected_choice, vacated_step)
            vacated_step = _NO_STEP
            _push_assignment(state, gene, value)  # Checks this gene again after the ejection.
            _push_assignment(state, ejected_gene, 0)
        elif constraints.precedence_depth and not scalars.pending_count:
            is_ordered = _check_precedence(constraints, index, state, adds_predecessor)
            if not is_ordered and not scalars.pending_count:
                return False
    return bool(scalars.undo_count)


@kernel
def sample_neighbors(
    constraints: ActionConstraints, index: OptionIndex, state: MoveState, plan: States, neighbors: States
) -> int:
    """Set `state` to the feasible `plan` [gene], and write random neighbors of it to `neighbors` [plan, gene].

    Returns:
        The number of neighbors written, which is less than `len(neighbors)` if many moves fail.
    """
    state.scalars.undo_count = 0
    for gene in range(len(plan)):
        if plan[gene] != state.plan[gene]:
            # Assigning through the undo log avoids compiling another inlined copy of `_assign_gene`.
            state.undo_log[0].gene = gene
            state.undo_log[0].value = plan[gene]
            state.scalars.undo_count = 1
            undo_move(constraints, state)
    random_move = int(np.int64(RANDOM_MOVE))  # numba would compile `apply_move` again for a literal argument.
    neighbor_count = 0
    for _ in range(_ATTEMPTS_PER_NEIGHBOR * len(neighbors)):
        if neighbor_count < len(neighbors) and apply_move(constraints, index, state, random_move):
            for gene in range(len(plan)):
                neighbors[neighbor_count, gene] = state.plan[gene]
            neighbor_count += 1
        undo_move(constraints, state)
    return neighbor_count
