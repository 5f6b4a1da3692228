"""Tensor contraction of two dense tables, the inner loop of variable elimination.

All tables live in one array `values` [entry, lane], and each lane is an independent parameter sample. An entry whose
`is_nonzero` flag is False is 0 in all lanes, whatever `values` holds, and is skipped.

Each operation has a variant in extended range, where `values` holds mantissas and `exponents` has the same shape. The
functions take single arrays and not the workspace, because a call passes every field of a tuple separately.
"""

import numpy as np

from stratagem.agent.inference.exact.elimination_schedule import AxisField
from stratagem.agent.inference.extended_range import align_mantissa, normalize_mantissa, split_float
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints
from stratagem.agent.runtime.jit import inline_subroutine, subroutine

_MIN_UNSCALED_TOTAL = 1e-30
_MAX_UNSCALED_TOTAL = 1 / _MIN_UNSCALED_TOTAL

# One integer for each table of a contraction: the result, the left factor and the right factor.
type OperandTriple = tuple[int, int, int]


@inline_subroutine
def _advance_entries(
    loop_axes: Ints, multi_index: Ints, entries: OperandTriple, stride_fields: OperandTriple
) -> OperandTriple:
    """Increment `multi_index`, and return the three tables' next entries. After the last, the first is UNKNOWN."""
    out, left, right = entries
    out_field, left_field, right_field = stride_fields
    loop = len(loop_axes) - 1
    while loop >= 0 and multi_index[loop] == loop_axes[loop, AxisField.SIZE.value] - 1:
        out -= multi_index[loop] * loop_axes[loop, out_field]
        left -= multi_index[loop] * loop_axes[loop, left_field]
        right -= multi_index[loop] * loop_axes[loop, right_field]
        multi_index[loop] = 0
        loop -= 1
    if loop < 0:
        return UNKNOWN, left, right
    multi_index[loop] += 1
    return out + loop_axes[loop, out_field], left + loop_axes[loop, left_field], right + loop_axes[loop, right_field]


@subroutine
def contract_tables(
    values: Floats,
    is_nonzero: Bools,
    loop_axes: Ints,
    multi_index: Ints,
    first_entries: OperandTriple,
    stride_fields: OperandTriple,
    is_max: bool,
) -> None:
    """Accumulate the product of two tables into a third.

    Args:
        values: [entry, lane] all tables.
        is_nonzero: [entry] the caller clears it for the result.
        loop_axes: [loop, `AxisField`] the loops of the product.
        multi_index: [loop] scratch memory, which is all 0 before and after the call.
        first_entries: The first entry of each of the three tables.
        stride_fields: The `AxisField` that holds each table's strides.
        is_max: Whether to accumulate by a maximum instead of a sum.
    """
    out, left, right = first_entries
    while out != UNKNOWN:
        if is_nonzero[left] and is_nonzero[right]:
            if is_nonzero[out] and is_max:
                for lane in range(values.shape[1]):
                    values[out, lane] = max(values[out, lane], values[left, lane] * values[right, lane])
            elif is_nonzero[out]:
                for lane in range(values.shape[1]):
                    values[out, lane] += values[left, lane] * values[right, lane]
            else:
                is_nonzero[out] = True
                for lane in range(values.shape[1]):
                    values[out, lane] = values[left, lane] * values[right, lane]
        out, left, right = _advance_entries(loop_axes, multi_index, (out, left, right), stride_fields)


@inline_subroutine
def _accumulate_extended(
    values: Floats, exponents: Floats, is_nonzero: Bools, out: int, left: int, right: int, is_max: bool
) -> None:
    """Add the product of entries `left` and `right` to entry `out`, or keep the greater, in extended range."""
    was_nonzero = is_nonzero[out]
    is_nonzero[out] = True
    for lane in range(values.shape[1]):
        mantissa, exponent = normalize_mantissa(
            values[left, lane] * values[right, lane], exponents[left, lane] + exponents[right, lane]
        )
        if was_nonzero:
            max_exponent = max(exponent, exponents[out, lane])
            term = align_mantissa(mantissa, exponent, max_exponent)
            previous = align_mantissa(values[out, lane], exponents[out, lane], max_exponent)
            mantissa, exponent = normalize_mantissa(max(term, previous) if is_max else term + previous, max_exponent)
        values[out, lane] = mantissa
        exponents[out, lane] = exponent


@subroutine
def contract_extended_tables(
    values: Floats,
    exponents: Floats,
    is_nonzero: Bools,
    loop_axes: Ints,
    multi_index: Ints,
    first_entries: OperandTriple,
    stride_fields: OperandTriple,
    is_max: bool,
) -> None:
    """Do the same as `contract_tables` in extended range."""
    out, left, right = first_entries
    while out != UNKNOWN:
        if is_nonzero[left] and is_nonzero[right]:
            _accumulate_extended(values, exponents, is_nonzero, out, left, right, is_max)
        out, left, right = _advance_entries(loop_axes, multi_index, (out, left, right), stride_fields)


@subroutine
def convert_to_extended(values: Floats, exponents: Floats, is_nonzero: Bools, start: int, end: int) -> None:
    """Split the plain floats of the entries from `start` up to `end` into mantissas and exponents."""
    for entry in range(start, end):
        if is_nonzero[entry]:
            for lane in range(values.shape[1]):
                values[entry, lane], exponents[entry, lane] = split_float(values[entry, lane])


@subroutine
def rescale_table(values: Floats, is_nonzero: Bools, start: int, end: int, totals: Floats, log_scale: Floats) -> float:
    """Normalize the entries from `start` up to `end` in each lane whose total is far from 1.

    The log of each divisor is added to `log_scale` [lane]. `totals` [lane] is scratch memory.

    Returns:
        The greatest divisor, or 1 if that is more.
    """
    max_divisor = 1.0
    for lane in range(len(totals)):
        totals[lane] = 0.0
    for entry in range(start, end):
        if is_nonzero[entry]:
            for lane in range(len(totals)):
                totals[lane] += values[entry, lane]
    for lane in range(len(totals)):
        if 0 < totals[lane] < _MIN_UNSCALED_TOTAL or totals[lane] > _MAX_UNSCALED_TOTAL:
            log_scale[lane] += np.log(totals[lane])
            for entry in range(start, end):
                values[entry, lane] /= totals[lane]
            max_divisor = max(max_divisor, totals[lane])
    return max_divisor


@subroutine
def find_min_positive(values: Floats, is_nonzero: Bools, entry_start: Ints, table: int) -> float:
    """Return a table's least positive value, or 1 if that is less. Indices past the last table denote derivatives."""
    table_count = len(entry_start) - 1
    base = table // table_count * entry_start[-1]
    minimum = 1.0
    for entry in range(base + entry_start[table % table_count], base + entry_start[table % table_count + 1]):
        if is_nonzero[entry]:
            for lane in range(values.shape[1]):
                if 0 < values[entry, lane] < minimum:
                    minimum = values[entry, lane]
    return minimum
