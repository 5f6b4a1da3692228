"""The expectation of the next values, by variable elimination on dense arrays.

The array starts as the value function of the next state. Each factor replaces the next values of its state variables
by the axes that they depend on. The axes of each array are sorted by the step that next reads them. Those that a step
does not touch are therefore last, and form contiguous *runs* on which the kernel is vectorized.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Floats, Ints
from stratagem.agent.runtime.cancellation import raise_if_cancelled
from stratagem.agent.runtime.jit import kernel
from stratagem.agent.tabular import limits
from stratagem.agent.tabular.factored.factors import MAX_TABLE_SIZE, TransitionFactor, compute_grid_offsets

_SUFFICIENT_RUN_LENGTH = 128  # Elements. A run gets no further axis after this, so that it stays in the cache.

# Estimated times.
_STEP_SECONDS = 5e-6
_RUN_SECONDS = 4e-9
_MULTIPLICATION_SECONDS = 0.15e-9
_OUTPUT_ELEMENT_SECONDS = 2e-9


class _Axis(NamedTuple):
    """A dimension of an array: the value of an `axis` in the next state if `is_next`, or else in the current one."""

    axis: int
    is_next: bool


class _StepOffsets(NamedTuple):
    """The element offsets of one step. Its input is an array [factor's axes, block, run].

    Attributes:
        entry_inputs: [entry] the input's offset.
        row_outputs: [row] the output's offset.
        block_outputs: [block] the further offset in the output.
    """

    entry_inputs: Ints
    row_outputs: Ints
    block_outputs: Ints


@dataclass(frozen=True, eq=False)
class _Step:
    """The application of one `factor`, which turns an array with `input_axes` into one with `output_axes`."""

    factor: TransitionFactor
    sizes: Mapping[int, int]
    input_axes: Sequence[_Axis]
    output_axes: Sequence[_Axis]

    @cached_property
    def other_axes(self) -> list[_Axis]:
        """The axes of the input that the factor does not have."""
        factor_axes = _list_factor_axes(self.factor)
        return [axis for axis in self.input_axes if axis not in factor_axes]

    @cached_property
    def run_axes(self) -> list[_Axis]:
        """The last axes of both arrays, which form a run."""
        axes: list[_Axis] = []
        for axis, input_axis, output_axis in zip(
            self.other_axes[::-1], self.input_axes[::-1], self.output_axes[::-1], strict=False
        ):
            if not axis == input_axis == output_axis or self.count_elements(axes) >= _SUFFICIENT_RUN_LENGTH:
                break
            axes.insert(0, axis)
        return axes

    @cached_property
    def offsets(self) -> _StepOffsets:
        """The offsets, which are computed at the first backup."""
        factor = self.factor
        input_strides = _compute_strides(self.input_axes, self.sizes)
        output_strides = _compute_strides(self.output_axes, self.sizes)
        row_axes = [_Axis(axis, is_next=False) for axis in factor.rows.axes]
        entry_inputs = _compute_offsets(row_axes, input_strides, self.sizes).repeat(np.diff(factor.row_offsets))
        for axis, values in factor.next_values.items():
            entry_inputs += input_strides[_Axis(axis, is_next=True)] * values
        block_axes = self.other_axes[: len(self.other_axes) - len(self.run_axes)]
        return _StepOffsets(
            entry_inputs,
            _compute_offsets(row_axes, output_strides, self.sizes),
            _compute_offsets(block_axes, output_strides, self.sizes),
        )

    def count_elements(self, axes: Sequence[_Axis]) -> int:
        """Return the size of an array with `axes`."""
        return prod(self.sizes[axis] for axis, _ in axes)

    def estimate_seconds(self) -> float:
        """Return the time of `apply_factor`."""
        product_count = len(self.factor.probability) * self.count_elements(self.other_axes)
        seconds = product_count * (_MULTIPLICATION_SECONDS + _RUN_SECONDS / self.count_elements(self.run_axes))
        return _STEP_SECONDS + seconds + _OUTPUT_ELEMENT_SECONDS * self.count_elements(self.output_axes)

    def apply_factor(self, values: Floats) -> Floats:
        """Return the flattened output for the flattened input `values`."""
        output = np.empty(self.count_elements(self.output_axes))
        run_length = self.count_elements(self.run_axes)
        _multiply_factor(self.factor.row_offsets, self.factor.probability, self.offsets, run_length, values, output)
        return output


class VariableElimination:
    """An `Expectation` that applies one factor at a time.

    Args:
        factors: The transition factors.
        sizes: By axis, its number of values.

    Raises:
        NotTabularError: An intermediate array would be too large.
    """

    def __init__(self, factors: Sequence[TransitionFactor], sizes: Mapping[int, int]) -> None:
        ordered_factors = _order_factors(factors, sizes)
        axes = _sort_axes([_Axis(axis, is_next=True) for axis in range(len(sizes) - 1)], ordered_factors)
        self.next_axes = [axis for axis, _ in axes]
        self._steps = []
        for index, factor in enumerate(ordered_factors):
            output_axes = _sort_axes(_list_output_axes(axes, factor), ordered_factors[index + 1 :])
            step = _Step(factor, sizes, axes, output_axes)
            limits.check_limit(step.count_elements(output_axes), MAX_TABLE_SIZE, "entries in one table")
            self._steps.append(step)
            axes = output_axes
        self.axes = tuple(axis for axis, _ in axes)
        self.seconds = sum(step.estimate_seconds() for step in self._steps)

    def compute_expectations(self, next_values: Floats) -> Floats:
        """Return the flattened expectations over `axes`, given the flattened values over `next_axes`."""
        values = next_values
        for step in self._steps:
            raise_if_cancelled()
            values = step.apply_factor(values)
        return values


def _list_factor_axes(factor: TransitionFactor) -> list[_Axis]:
    next_axes = [_Axis(axis, is_next=True) for axis in factor.next_values]
    return [*next_axes, *(_Axis(axis, is_next=False) for axis in factor.rows.axes)]


def _list_output_axes(axes: Sequence[_Axis], factor: TransitionFactor) -> list[_Axis]:
    """Return the axes that an array with `axes` has after `factor`, with those of the factor first."""
    factor_axes = _list_factor_axes(factor)
    return [*(axis for axis in factor_axes if not axis.is_next), *(axis for axis in axes if axis not in factor_axes)]


def _order_factors(factors: Sequence[TransitionFactor], sizes: Mapping[int, int]) -> list[TransitionFactor]:
    """Return the factors in the greedy order that keeps each next array smallest."""
    current_axes: set[int] = set()

    def compute_growth(index: int) -> float:
        factor = factors[index]
        new_size = prod(sizes[axis] for axis in factor.rows.axes if axis not in current_axes)
        return new_size / prod(sizes[axis] for axis in factor.next_values)

    remaining_indices = list(range(len(factors)))
    ordered_factors = []
    while remaining_indices:
        index = min(remaining_indices, key=compute_growth)
        remaining_indices.remove(index)
        current_axes.update(factors[index].rows.axes)
        ordered_factors.append(factors[index])
    return ordered_factors


def _sort_axes(axes: Sequence[_Axis], later_factors: Sequence[TransitionFactor]) -> list[_Axis]:
    """Sort `axes` by the first of `later_factors` that has them. The sort is stable."""
    first_uses: dict[_Axis, int] = {}
    for index, factor in enumerate(later_factors):
        first_uses = dict.fromkeys(_list_factor_axes(factor), index) | first_uses
    return sorted(axes, key=lambda axis: first_uses.get(axis, len(later_factors)))


def _compute_strides(axes: Sequence[_Axis], sizes: Mapping[int, int]) -> dict[_Axis, int]:
    """Return the stride, in elements, of each of the `axes` of a contiguous array."""
    return {axis: prod(sizes[later.axis] for later in axes[index + 1 :]) for index, axis in enumerate(axes)}


def _compute_offsets(axes: Sequence[_Axis], strides: Mapping[_Axis, int], sizes: Mapping[int, int]) -> Ints:
    """Return the offset of each combination of `axes`, in lexicographic order. An axis without a stride adds none."""
    return compute_grid_offsets([sizes[axis] for axis, _ in axes], [strides.get(axis, 0) for axis in axes])


@kernel
def _multiply_factor(
    row_offsets: Ints, probability: Floats, offsets: _StepOffsets, run_length: int, values: Floats, output: Floats
) -> None:
    """Fill `output` with the expectation of `values` under each row of a factor, for each block and each run."""
    length = np.uint64(run_length)
    for block in range(len(offsets.block_outputs)):
        for row in range(len(offsets.row_outputs)):
            target = np.uint64(offsets.row_outputs[row] + offsets.block_outputs[block])
            for index in range(length):
                output[target + index] = 0.0
            # Two entries at a time halve the stores. The last of an odd number is paired with itself.
            last_entry = row_offsets[row + 1] - 1
            for entry in range(row_offsets[row], last_entry + 1, 2):
                other_entry = min(entry + 1, last_entry)
                weight = probability[entry]
                other_weight = probability[other_entry] * (other_entry - entry)
                source = np.uint64(offsets.entry_inputs[entry] + block * run_length)
                other_source = np.uint64(offsets.entry_inputs[other_entry] + block * run_length)
                for index in range(length):
                    output[target + index] += (
                        weight * values[source + index] + other_weight * values[other_source + index]
                    )
