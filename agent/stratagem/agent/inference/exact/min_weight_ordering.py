"""Greedy min-weight elimination ordering, which writes an `EliminationSchedule` as it goes.

The *weight* of a variable is the size of the table that its elimination would need: the product of the state counts of
the variable and its neighbors. The next variable is always the one with the least weight in the earliest *stage*;
callers use stages to constrain the order. A binary heap with lazy deletion holds the priorities.

A table is *pending* until it has been multiplied into another. A variable's bucket is the pending tables that contain
it. See `elimination_schedule` for the numbering of the tables.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.inference.exact.elimination_schedule import MAX_SCHEDULE_SIZE, AxisField, EliminationSchedule
from stratagem.agent.inference.graph import Graph
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Ints
from stratagem.agent.runtime.jit import allocating_kernel, inline_subroutine, subroutine

_MAX_RANK = 24
_AXIS_FIELD_COUNT = len(AxisField)
_MAX_SORT_DISTANCE = 16  # Tables. Sorting a long bucket completely would cost more than it saves.

# A priority is one integer with the bit fields (stage, weight, variable).
_VARIABLE_BITS = 22
_WEIGHT_BITS = 19
_VARIABLE_MASK = 2**_VARIABLE_BITS - 1
_MAX_WEIGHT = 2**_WEIGHT_BITS - 2

_TOTALS_DTYPE = np.dtype(
    [("table_count", np.int64), ("multiplication_count", np.int64), ("visit_stamp", np.int64)], align=True
)


class _ScheduleBuilder(NamedTuple):
    """A schedule under construction. The fields from `entry_start` to `loop_axes` are those of the schedule."""

    state_count: Ints  # [variable]
    entry_start: Ints
    rank: Ints
    scope: Ints
    left: Ints
    right: Ints
    summed_variable: Ints
    loop_count: Ints
    loop_axes: Ints
    is_pending: Bools  # [table]
    # Each variable's tables form a linked list. A list element is the index table × _MAX_RANK + axis.
    list_head: Ints  # [variable]
    list_next: Ints  # [list element]
    visit_stamp: Ints  # [variable] it is in the current set of variables if this equals `totals[0].visit_stamp`
    totals: NDArray[np.void]  # [1] of _TOTALS_DTYPE


@subroutine
def _add_to_buckets(builder: _ScheduleBuilder, table: int) -> None:
    """Make `table` pending, and link it into the list of each of its variables."""
    builder.is_pending[table] = True
    for axis in range(builder.rank[table]):
        variable = builder.scope[table, axis]
        builder.list_next[table * _MAX_RANK + axis] = builder.list_head[variable]
        builder.list_head[variable] = table * _MAX_RANK + axis


@inline_subroutine
def _visit_scope(builder: _ScheduleBuilder, table: int) -> int:
    """Add a table's variables to the current set, and return the product of the state counts of the new ones."""
    growth = 1
    for axis in range(builder.rank[table]):
        variable = builder.scope[table, axis]
        if builder.visit_stamp[variable] != builder.totals[0].visit_stamp:
            builder.visit_stamp[variable] = builder.totals[0].visit_stamp
            growth *= builder.state_count[variable]
    return growth


@subroutine
def _compute_weight(builder: _ScheduleBuilder, variable: int, max_weight: int) -> int:
    """Return a variable's weight, or `max_weight + 1` if it is more. Unlink the tables that are no longer pending."""
    builder.totals[0].visit_stamp += 1
    weight = 1
    element = builder.list_head[variable]
    previous = UNKNOWN
    while element != UNKNOWN and weight <= max_weight:
        if builder.is_pending[element // _MAX_RANK]:
            weight *= _visit_scope(builder, element // _MAX_RANK)
            previous = element
        elif previous == UNKNOWN:
            builder.list_head[variable] = builder.list_next[element]
        else:
            builder.list_next[previous] = builder.list_next[element]
        element = builder.list_next[element]
    return min(weight, max_weight + 1)


@subroutine
def _compute_priority(builder: _ScheduleBuilder, stages: Ints, variable: int, max_table_size: int) -> int:
    """Return the heap key of a variable; the least is eliminated first."""
    weight = _compute_weight(builder, variable, min(max_table_size, _MAX_WEIGHT))
    return int((stages[variable] << _WEIGHT_BITS | weight) << _VARIABLE_BITS | variable)


@inline_subroutine
def _compute_stride(builder: _ScheduleBuilder, table: int, variable: int) -> int:
    """Return the stride of a variable's axis in `table`, or 0 if it has no such axis."""
    stride = 1
    for axis in range(builder.rank[table] - 1, -1, -1):
        if builder.scope[table, axis] == variable:
            return stride
        stride *= builder.state_count[builder.scope[table, axis]]
    return 0


@subroutine
def _append_product(builder: _ScheduleBuilder, left: int, right: int, summed_variable: int) -> int:
    """Append the product of two tables, summed over `summed_variable` unless that is UNKNOWN, and return its index."""
    totals = builder.totals[0]
    product: int = totals.table_count
    totals.table_count += 1
    totals.visit_stamp += 1
    builder.left[product] = left
    builder.right[product] = right
    builder.summed_variable[product] = summed_variable
    builder.is_pending[left] = False
    builder.is_pending[right] = False
    builder.is_pending[product] = False

    rank = 0
    entry_count = 1
    for factor in (left, right):
        for axis in range(builder.rank[factor]):
            variable = builder.scope[factor, axis]
            if variable != summed_variable and builder.visit_stamp[variable] != totals.visit_stamp:
                builder.visit_stamp[variable] = totals.visit_stamp
                builder.scope[product, rank] = variable
                rank += 1
                entry_count *= builder.state_count[variable]
    is_summed = summed_variable != UNKNOWN
    builder.rank[product] = rank
    builder.loop_count[product] = rank + 1 if is_summed else rank
    builder.entry_start[product + 1] = builder.entry_start[product] + entry_count
    totals.multiplication_count += entry_count * (builder.state_count[summed_variable] if is_summed else 1)

    for loop in range(builder.loop_count[product]):
        variable = builder.scope[product, loop] if loop < rank else summed_variable
        builder.loop_axes[product, loop, AxisField.SIZE.value] = builder.state_count[variable]
        builder.loop_axes[product, loop, AxisField.PRODUCT_STRIDE.value] = _compute_stride(builder, product, variable)
        builder.loop_axes[product, loop, AxisField.LEFT_STRIDE.value] = _compute_stride(builder, left, variable)
        builder.loop_axes[product, loop, AxisField.RIGHT_STRIDE.value] = _compute_stride(builder, right, variable)
    return product


@subroutine
def _append_compensation_table(builder: _ScheduleBuilder, variable: int) -> int:
    """Append a table over `variable` alone, and return its index."""
    unit = len(builder.state_count)
    table = _append_product(builder, unit, unit, UNKNOWN)
    builder.rank[table] = 1
    builder.scope[table, 0] = variable
    builder.entry_start[table + 1] = builder.entry_start[table] + builder.state_count[variable]
    return table


@subroutine
def _collect_bucket(builder: _ScheduleBuilder, variable: int, bucket: Ints) -> int:
    """Write a variable's pending tables to `bucket`, roughly by ascending rank, and return their number."""
    table_count = 0
    element = builder.list_head[variable]
    while element != UNKNOWN:
        table = element // _MAX_RANK
        if builder.is_pending[table]:
            position = table_count
            min_position = max(0, table_count - _MAX_SORT_DISTANCE)
            while position > min_position and builder.rank[bucket[position - 1]] > builder.rank[table]:
                bucket[position] = bucket[position - 1]
                position -= 1
            bucket[position] = table
            table_count += 1
        element = builder.list_next[element]
    return table_count


@subroutine
def _eliminate_bucket(builder: _ScheduleBuilder, variable: int, bucket: Ints, max_table_size: int) -> bool:
    """Multiply the tables of `bucket` and sum out `variable`; return False if that needed mini-buckets."""
    unit = len(builder.state_count)
    product = bucket[0]
    is_exact = True
    for position in range(1, len(bucket)):
        table = bucket[position]
        builder.totals[0].visit_stamp += 1
        product_size = _visit_scope(builder, product)
        growth = _visit_scope(builder, table)
        table_size = builder.entry_start[table + 1] - builder.entry_start[table]
        if growth > 1 and product_size * growth > max(max_table_size, table_size):
            compensation = _append_compensation_table(builder, variable)
            _add_to_buckets(builder, _append_product(builder, product, compensation, variable))
            product = table
            is_exact = False
        elif position < len(bucket) - 1 or not is_exact:
            product = _append_product(builder, product, table, UNKNOWN)
        else:
            _add_to_buckets(builder, _append_product(builder, product, table, variable))
            return is_exact
    last_factor = unit if is_exact else _append_compensation_table(builder, variable)
    _add_to_buckets(builder, _append_product(builder, product, last_factor, variable))
    return is_exact


@subroutine
def _append_families(
    graph: Graph, builder: _ScheduleBuilder, is_included: Bools, stages: Ints, nodes_per_step: int
) -> None:
    """Append each variable's family and the unit table. Unless `nodes_per_step` is 0, overwrite `stages`."""
    unit = len(graph.state_count)
    for variable in range(unit + 1):
        rank = 0
        entry_count = 1
        has_family = variable < unit and is_included[variable]
        if has_family:
            last_edge = graph.parent_start[variable + 1]
            for edge in range(graph.parent_start[variable], last_edge + 1):
                member = graph.parents[edge] if edge < last_edge else variable
                if member >= graph.input_count and graph.observed_state[member] == UNKNOWN:
                    builder.scope[variable, rank] = member
                    rank += 1
                    entry_count *= graph.state_count[member]
                    if nodes_per_step:
                        stages[member] = graph.network_variable[variable] // nodes_per_step
        builder.rank[variable] = rank
        builder.entry_start[variable + 1] = builder.entry_start[variable] + entry_count
        if has_family:
            _add_to_buckets(builder, variable)
    builder.totals[0].table_count = unit + 1


def build_schedule(
    graph: Graph, is_included: Bools, stages: Ints, nodes_per_step: int, max_table_size: int, allows_splitting: bool
) -> EliminationSchedule | None:
    """Eliminate the included hidden variables in min-weight order.

    Args:
        graph: The graph.
        is_included: [variable] whether its family is a factor. Any other hidden parent remains an axis of the root.
        stages: [variable] the variables of an earlier stage are eliminated first.
        nodes_per_step: Unless it is 0, each stage is overwritten by the last step at which the variable is read.
        max_table_size: The limit on the entries of a product.
        allows_splitting: Whether a bucket above that limit is split into mini-buckets.

    Returns:
        The schedule, without compensation values. None if splitting is not allowed, and a product exceeds
        `max_table_size` or all tables together exceed `MAX_SCHEDULE_SIZE`.
    """
    totals = np.zeros(1, _TOTALS_DTYPE)
    schedule = _run_elimination(graph, is_included, stages, nodes_per_step, max_table_size, allows_splitting, totals)
    return None if schedule.multiplication_count == UNKNOWN else schedule


@allocating_kernel
def _run_elimination(  # noqa: C901
    graph: Graph,
    is_included: Bools,
    stages: Ints,
    nodes_per_step: int,
    max_table_size: int,
    allows_splitting: bool,
    totals: NDArray[np.void],
) -> EliminationSchedule:
    """Implement `build_schedule`. The result's `multiplication_count` is UNKNOWN if a limit was exceeded."""
    variable_count = len(graph.state_count)
    table_capacity = 3 * variable_count + 3
    if allows_splitting:
        table_capacity += variable_count + 2 * graph.parent_start[-1]
    else:
        table_capacity += 2 * variable_count  # For the first bucket that is split, after which the attempt ends.
    # Reshaped, because numba compiles `np.empty` again for each number of dimensions.
    scope = np.empty(table_capacity * _MAX_RANK, np.int64)
    loop_axes = np.empty(table_capacity * _MAX_RANK * _AXIS_FIELD_COUNT, np.int64)
    builder = _ScheduleBuilder(
        state_count=graph.state_count,
        entry_start=np.zeros(table_capacity + 1, np.int64),
        rank=np.zeros(table_capacity, np.int64),
        scope=scope.reshape((table_capacity, _MAX_RANK)),
        left=np.zeros(table_capacity, np.int64),
        right=np.zeros(table_capacity, np.int64),
        summed_variable=np.zeros(table_capacity, np.int64),
        loop_count=np.zeros(table_capacity, np.int64),
        loop_axes=loop_axes.reshape((table_capacity, _MAX_RANK, _AXIS_FIELD_COUNT)),
        is_pending=np.zeros(table_capacity, np.bool_),
        list_head=np.zeros(variable_count, np.int64),
        list_next=np.empty(table_capacity * _MAX_RANK, np.int64),
        visit_stamp=np.zeros(variable_count, np.int64),
        totals=totals,
    )
    for variable in range(variable_count):
        builder.list_head[variable] = UNKNOWN
    _append_families(graph, builder, is_included, stages, nodes_per_step)

    priorities = np.zeros(variable_count, np.int64)  # A heap element that differs from this is obsolete.
    heap = [np.int64(UNKNOWN)]  # The sentinel gives the list its type.
    for variable in range(variable_count):
        if is_included[variable] and graph.observed_state[variable] == UNKNOWN:
            priorities[variable] = _compute_priority(builder, stages, variable, max_table_size)
            heapq.heappush(heap, priorities[variable])

    order = np.zeros(variable_count, np.int64)
    table_start = np.zeros(variable_count + 1, np.int64)
    bucket = np.empty(table_capacity, np.int64)
    eliminated_count = 0
    is_exact = True
    while len(heap) > 0:
        first_table = totals[0].table_count
        if not allows_splitting and (not is_exact or builder.entry_start[first_table] > MAX_SCHEDULE_SIZE):
            break
        priority = heapq.heappop(heap)
        variable = int(priority & _VARIABLE_MASK)
        if priority == UNKNOWN or priority != priorities[variable]:
            continue
        priorities[variable] = UNKNOWN
        bucket_size = _collect_bucket(builder, variable, bucket)
        is_exact &= _eliminate_bucket(builder, variable, bucket[:bucket_size], max_table_size)
        order[eliminated_count] = variable
        table_start[eliminated_count] = first_table
        eliminated_count += 1
        table_start[eliminated_count] = totals[0].table_count
        for table in range(first_table, totals[0].table_count):
            if not builder.is_pending[table]:
                continue
            for axis in range(builder.rank[table]):
                neighbor = builder.scope[table, axis]
                if is_included[neighbor]:
                    priorities[neighbor] = _compute_priority(builder, stages, neighbor, max_table_size)
                    heapq.heappush(heap, priorities[neighbor])

    multiplication_count = UNKNOWN
    if len(heap) == 0 and (is_exact or allows_splitting):
        root = variable_count
        for table in range(totals[0].table_count):
            if builder.is_pending[table]:
                root = _append_product(builder, root, table, UNKNOWN)
        multiplication_count = totals[0].multiplication_count + builder.entry_start[variable_count]
    return EliminationSchedule(
        entry_start=builder.entry_start[: totals[0].table_count + 1],
        rank=builder.rank,
        scope=builder.scope,
        left=builder.left,
        right=builder.right,
        summed_variable=builder.summed_variable,
        loop_count=builder.loop_count,
        loop_axes=builder.loop_axes,
        order=order[:eliminated_count],
        table_start=table_start,
        multiplication_count=multiplication_count,
        is_exact=is_exact,
        maximized_count=0,
        compensation_entry=np.zeros(0, np.int64),
        compensation=np.zeros(0),
    )
