"""The forward and backward passes of variable elimination over an `EliminationSchedule`.

The forward pass computes the tables. It is incremental: after a change of plan it recomputes only the tables that
depend on a changed input. The backward pass is reverse-mode differentiation of the root, and a family times its
derivative is proportional to the variable's posterior (Darwiche, 2003). One such pass therefore gives all marginals.

Underflow is handled at two levels. Normally the tables hold plain floats, with one scale for each table and lane, and a
lower bound on each table's positive values. If the bounds show that a product may have underflowed, the caller repeats
the computation in extended range, with an exponent for each value.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.exact.contraction import (
    contract_extended_tables,
    contract_tables,
    convert_to_extended,
    find_min_positive,
    rescale_table,
)
from stratagem.agent.inference.exact.elimination_schedule import AxisField, EliminationSchedule
from stratagem.agent.inference.extended_range import LOG_RADIX, MIN_PROBABILITY
from stratagem.agent.inference.graph import Graph, find_leaf
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints
from stratagem.agent.runtime.jit import allocating_kernel, inline_subroutine, subroutine

_MIN_SAFE_PRODUCT = 1e-270  # Still a normal float after division by a table's total.


class EliminationWorkspace(NamedTuple):
    """The values of a schedule's tables, for one parameter sample in each lane.

    Attributes:
        values: [entry, lane] the tables and then, if there is a backward pass, the root's derivatives by them.
        is_nonzero: [entry] False if the entry is 0 in all lanes, whatever `values` holds.
        log_scale: [table + 1, lane] the log of what the table was divided by. The last row is scratch memory.
        has_evidence: [table] whether it has evidence among its factors, and so may need rescaling.
        is_stale: [table] whether the next forward pass must recompute it. For an input: whether it has changed.
        states: [variable] the choice of each input. The rest is scratch memory.
        is_excluded: [slot] the states that are ruled out in addition to the evidence.
        multi_index: [loop] scratch memory.
        parameter_values: [row, lane]
        totals: [lane] scratch memory.
        exponents: [entry, lane] in extended range, where `values` holds the mantissas. Otherwise it is empty.
        lower_bound: [table, then derivative] a bound on the positive values in all lanes.
        parameter_lower_bound: [row] a bound on the positive `parameter_values`.
        may_underflow: [1] whether a product of plain floats may have underflowed.
    """

    values: Floats
    is_nonzero: Bools
    log_scale: Floats
    has_evidence: Bools
    is_stale: Bools
    states: Ints
    is_excluded: Bools
    multi_index: Ints
    parameter_values: Floats
    totals: Floats
    exponents: Floats
    lower_bound: Floats
    parameter_lower_bound: Floats
    may_underflow: Bools


@allocating_kernel
def create_workspace(
    graph: Graph, schedule: EliminationSchedule, row_count: int, lane_count: int, entry_count: int, is_extended: bool
) -> EliminationWorkspace:
    """Allocate a workspace in which only the unit table is set.

    `entry_count` is the number of entries in `schedule`, or twice that if there will be a backward pass.
    """
    unit = len(graph.state_count)
    table_count = len(schedule.entry_start) - 1
    workspace = EliminationWorkspace(
        values=np.empty((entry_count, lane_count)),
        is_nonzero=np.zeros(entry_count, np.bool_),
        log_scale=np.zeros((table_count + 1, lane_count)),
        has_evidence=np.zeros(table_count, np.bool_),
        is_stale=np.zeros(table_count, np.bool_),
        states=np.zeros(unit, np.int64),
        is_excluded=np.zeros(graph.slot_start[-1], np.bool_),
        multi_index=np.zeros(schedule.loop_axes.shape[1], np.int64),
        parameter_values=np.empty((row_count, lane_count)),
        totals=np.zeros(lane_count),
        exponents=np.empty((entry_count if is_extended else 0, lane_count)),
        lower_bound=np.zeros(2 * table_count),
        parameter_lower_bound=np.zeros(row_count),
        may_underflow=np.zeros(1, np.bool_),
    )
    has_evidence = workspace.has_evidence
    for table in range(table_count):
        if table < unit:
            has_evidence[table] = graph.observed_state[table] != UNKNOWN or graph.evidence_action[table] != UNKNOWN
        elif table > unit:
            has_evidence[table] = has_evidence[schedule.left[table]] or has_evidence[schedule.right[table]]
    _set_to_one(workspace, schedule.entry_start[unit])
    workspace.lower_bound[unit] = 1.0
    return workspace


@subroutine
def _set_to_one(workspace: EliminationWorkspace, entry: int) -> None:
    workspace.is_nonzero[entry] = True
    workspace.values[entry] = 1.0
    if len(workspace.exponents):
        workspace.exponents[entry] = 0.0


@subroutine
def load_parameter_samples(workspace: EliminationWorkspace, parameter_values: Floats, first_sample: int) -> None:
    """Copy the columns of `parameter_values` [row, sample] from `first_sample` on. Surplus lanes repeat the last."""
    last_sample = parameter_values.shape[1] - 1
    for row in range(len(parameter_values)):
        lower_bound = 1.0
        for lane in range(len(workspace.totals)):
            value = parameter_values[row, min(first_sample + lane, last_sample)]
            workspace.parameter_values[row, lane] = value
            if 0 < value < lower_bound:
                lower_bound = value
        workspace.parameter_lower_bound[row] = lower_bound


@inline_subroutine
def _bound_product(schedule: EliminationSchedule, workspace: EliminationWorkspace, left: int, right: int) -> float:
    """Return a lower bound on the positive products of two tables' values; set `may_underflow` if it is unsafe."""
    lower_bound = workspace.lower_bound
    product_bound: float = lower_bound[left] * lower_bound[right]
    if product_bound < _MIN_SAFE_PRODUCT and not workspace.may_underflow[0]:
        # Bounds loosen with each product, so they are tightened before the test counts.
        lower_bound[left] = find_min_positive(workspace.values, workspace.is_nonzero, schedule.entry_start, left)
        lower_bound[right] = find_min_positive(workspace.values, workspace.is_nonzero, schedule.entry_start, right)
        product_bound = lower_bound[left] * lower_bound[right]
        workspace.may_underflow[0] = product_bound < _MIN_SAFE_PRODUCT
    return product_bound


@inline_subroutine
def _fill_family(  # noqa: C901
    graph: Graph, schedule: EliminationSchedule, workspace: EliminationWorkspace, variable: int
) -> None:
    """Expand a variable's decision diagram into its table, given the current inputs."""
    values = workspace.values
    states = workspace.states
    is_hidden = graph.observed_state[variable] == UNKNOWN
    parent_axis_count = schedule.rank[variable] - 1 if is_hidden else schedule.rank[variable]
    last_axis_size = graph.state_count[variable] if is_hidden else 1
    action = graph.evidence_action[variable]
    for axis in range(parent_axis_count):
        states[schedule.scope[variable, axis]] = 0
    entry = schedule.entry_start[variable]
    lower_bound = 1.0
    while entry < schedule.entry_start[variable + 1]:
        chosen_state = UNKNOWN if action == UNKNOWN else states[action] - 1
        leaf_offset = graph.node_offset[find_leaf(graph, variable, states)]
        for position in range(last_axis_size):
            state = position if is_hidden else graph.observed_state[variable]
            probability = graph.probability[leaf_offset + state]
            row = graph.parameter_row[leaf_offset + state]
            is_allowed = (
                chosen_state in (UNKNOWN, state) and not workspace.is_excluded[graph.slot_start[variable] + state]
            )
            workspace.is_nonzero[entry] = is_allowed and probability > 0
            if workspace.is_nonzero[entry] and row == UNKNOWN:
                lower_bound = min(lower_bound, probability)
                for lane in range(values.shape[1]):
                    values[entry, lane] = probability
            elif workspace.is_nonzero[entry]:
                lower_bound = min(lower_bound, workspace.parameter_lower_bound[row])
                for lane in range(values.shape[1]):
                    values[entry, lane] = workspace.parameter_values[row, lane]
            entry += 1
        # Advance to the next combination of the parents' states.
        for axis in range(parent_axis_count - 1, -1, -1):
            parent = schedule.scope[variable, axis]
            states[parent] += 1
            if states[parent] < graph.state_count[parent]:
                break
            states[parent] = 0
    workspace.lower_bound[variable] = lower_bound
    if len(workspace.exponents):
        convert_to_extended(values, workspace.exponents, workspace.is_nonzero, schedule.entry_start[variable], entry)


@subroutine
def run_forward_pass(  # noqa: C901
    graph: Graph, schedule: EliminationSchedule, workspace: EliminationWorkspace
) -> None:
    """Recompute each stale table and all tables that depend on one, and clear `is_stale`."""
    values = workspace.values
    is_nonzero = workspace.is_nonzero
    is_stale = workspace.is_stale
    is_extended = len(workspace.exponents) > 0
    unit = len(graph.state_count)
    table_count = len(schedule.entry_start) - 1
    stride_fields = AxisField.PRODUCT_STRIDE.value, AxisField.LEFT_STRIDE.value, AxisField.RIGHT_STRIDE.value
    for table in range(graph.input_count, table_count):
        left = schedule.left[table]
        right = schedule.right[table]
        if table < unit:
            for edge in range(graph.parent_start[table], graph.parent_start[table + 1]):
                is_stale[table] |= graph.parents[edge] < graph.input_count and is_stale[graph.parents[edge]]
            if not is_stale[table]:
                continue
            _fill_family(graph, schedule, workspace, table)
        elif table > unit and (is_stale[left] or is_stale[right]):
            is_stale[table] = True
            for entry in range(schedule.entry_start[table], schedule.entry_start[table + 1]):
                is_nonzero[entry] = False
            first_entries = schedule.entry_start[table], schedule.entry_start[left], schedule.entry_start[right]
            loop_axes = schedule.loop_axes[table, : schedule.loop_count[table]]
            multi_index = workspace.multi_index
            is_max = 0 <= schedule.summed_variable[table] < schedule.maximized_count
            if is_extended:
                contract_extended_tables(
                    values,
                    workspace.exponents,
                    is_nonzero,
                    loop_axes,
                    multi_index,
                    first_entries,
                    stride_fields,
                    is_max,
                )
            else:
                workspace.lower_bound[table] = _bound_product(schedule, workspace, left, right)
                contract_tables(values, is_nonzero, loop_axes, multi_index, first_entries, stride_fields, is_max)
        else:
            continue
        if workspace.has_evidence[table] and not is_extended:
            log_scale = workspace.log_scale
            for lane in range(len(workspace.totals)):
                log_scale[table, lane] = log_scale[left, lane] + log_scale[right, lane] if table > unit else 0.0
            start = schedule.entry_start[table]
            end = schedule.entry_start[table + 1]
            divisor = rescale_table(values, is_nonzero, start, end, workspace.totals, log_scale[table])
            workspace.lower_bound[table] /= divisor
    for table in range(table_count):
        is_stale[table] = False


@subroutine
def run_backward_pass(
    schedule: EliminationSchedule, workspace: EliminationWorkspace, is_differentiated: Bools, unit: int
) -> None:
    """Compute the root's derivative by some tables, each up to a factor that cancels in a marginal.

    Args:
        schedule: The schedule, whose tables must be up to date.
        workspace: It receives the derivatives after the tables.
        is_differentiated: [table] it must also be true for every product of a table for which it is true.
        unit: The index of the unit table.
    """
    values = workspace.values
    is_nonzero = workspace.is_nonzero
    multi_index = workspace.multi_index
    table_count = len(schedule.entry_start) - 1
    root = table_count - 1
    derivative_offset = schedule.entry_start[-1]
    is_max = unit < 0  # Always False. For a literal, numba would compile the contractions a second time.
    _set_to_one(workspace, derivative_offset + schedule.entry_start[root])
    workspace.lower_bound[table_count + root] = 1.0
    for product in range(root, unit, -1):
        for factor_field in (AxisField.LEFT_STRIDE.value, AxisField.RIGHT_STRIDE.value):
            is_left = factor_field == AxisField.LEFT_STRIDE.value
            factor = schedule.left[product] if is_left else schedule.right[product]
            if not is_differentiated[factor]:
                continue
            # The derivative by one factor is the derivative by the product, contracted with the other factor.
            other = schedule.right[product] if is_left else schedule.left[product]
            other_field = AxisField.RIGHT_STRIDE.value if is_left else AxisField.LEFT_STRIDE.value
            start = derivative_offset + schedule.entry_start[factor]
            end = derivative_offset + schedule.entry_start[factor + 1]
            for entry in range(start, end):
                is_nonzero[entry] = False
            first_entries = start, derivative_offset + schedule.entry_start[product], schedule.entry_start[other]
            stride_fields = factor_field, AxisField.PRODUCT_STRIDE.value, other_field
            loop_axes = schedule.loop_axes[product, : schedule.loop_count[product]]
            if len(workspace.exponents):
                contract_extended_tables(
                    values,
                    workspace.exponents,
                    is_nonzero,
                    loop_axes,
                    multi_index,
                    first_entries,
                    stride_fields,
                    is_max,
                )
                continue
            lower_bound = _bound_product(schedule, workspace, table_count + product, other)
            contract_tables(values, is_nonzero, loop_axes, multi_index, first_entries, stride_fields, is_max)
            if workspace.has_evidence[root]:
                unused_log_scale = workspace.log_scale[table_count]
                lower_bound /= rescale_table(values, is_nonzero, start, end, workspace.totals, unused_log_scale)
            workspace.lower_bound[table_count + factor] = lower_bound


@subroutine
def compute_marginal(
    schedule: EliminationSchedule, workspace: EliminationWorkspace, variable: int, out: Floats
) -> None:
    """Write a variable's posterior to `out` [state, lane], after a backward pass in plain floats."""
    totals = workspace.totals
    derivative_offset = schedule.entry_start[-1]
    state_count = len(out)
    _bound_product(schedule, workspace, variable, len(schedule.entry_start) - 1 + variable)
    for lane in range(len(totals)):
        totals[lane] = 0.0
    for state in range(state_count):
        for lane in range(len(totals)):
            out[state, lane] = 0.0
        is_possible = False
        for entry in range(schedule.entry_start[variable] + state, schedule.entry_start[variable + 1], state_count):
            if workspace.is_nonzero[entry] and workspace.is_nonzero[derivative_offset + entry]:
                is_possible = True
                for lane in range(len(totals)):
                    out[state, lane] += (
                        workspace.values[entry, lane] * workspace.values[derivative_offset + entry, lane]
                    )
        floor = MIN_PROBABILITY if is_possible and workspace.may_underflow[0] else 0.0
        for lane in range(len(totals)):
            out[state, lane] = max(out[state, lane], floor)
            totals[lane] += out[state, lane]
    for state in range(state_count):
        for lane in range(len(totals)):
            probability = max(out[state, lane] / totals[lane], MIN_PROBABILITY)
            out[state, lane] = probability if out[state, lane] > 0 else 0.0


@subroutine
def compute_extended_marginal(
    schedule: EliminationSchedule, workspace: EliminationWorkspace, variable: int, out: Floats
) -> None:
    """Do the same as `compute_marginal` in extended range, where the root is the normalizing constant."""
    values = workspace.values
    exponents = workspace.exponents
    derivative_offset = schedule.entry_start[-1]
    root_entry = schedule.entry_start[-2]
    for state in range(len(out)):
        out[state] = 0.0
        for entry in range(schedule.entry_start[variable] + state, schedule.entry_start[variable + 1], len(out)):
            if workspace.is_nonzero[entry] and workspace.is_nonzero[derivative_offset + entry]:
                for lane in range(len(workspace.totals)):
                    product = values[entry, lane] * values[derivative_offset + entry, lane]
                    if product > 0:
                        exponent = exponents[entry, lane] + exponents[derivative_offset + entry, lane]
                        log_scale = (exponent - exponents[root_entry, lane]) * LOG_RADIX
                        out[state, lane] += scale_probability(product / values[root_entry, lane], log_scale)


@inline_subroutine
def scale_probability(ratio: float, log_scale: float) -> float:
    """Return ratio × exp(log_scale), at least MIN_PROBABILITY, for a result that is known to be positive."""
    if log_scale:
        ratio = np.exp(np.log(ratio) + log_scale)
    return max(ratio, MIN_PROBABILITY)


@inline_subroutine
def get_root_log_scale(schedule: EliminationSchedule, workspace: EliminationWorkspace, lane: int) -> float:
    """Return the log of the factor that turns the stored value of a scalar root into its true value."""
    if len(workspace.exponents):
        return float(workspace.exponents[schedule.entry_start[-2], lane] * LOG_RADIX)
    return float(workspace.log_scale[len(schedule.entry_start) - 2, lane])
