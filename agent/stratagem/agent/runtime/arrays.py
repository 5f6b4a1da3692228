"""Aliases for NumPy array types, and helpers for ragged arrays in compressed sparse row (CSR) layout."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Words = NDArray[np.uint64]  # Bit sets: each 64-bit word holds one bit for each of 64 scenarios.
Rows = NDArray[np.uint32]  # Row indices. Unsigned, so that compiled code omits the check for a negative index.
States = NDArray[np.int16]  # State indices of nodes, or choice indices of actions.

UNKNOWN = -1  # In place of a state index: the state is not observed, or the action is not yet chosen.


def to_int_array(values: Iterable[int]) -> Ints:
    """Return `values` as a one-dimensional int64 array, also when there are none."""
    return np.fromiter(values, np.int64)


def compute_offsets(lengths: Iterable[int]) -> Ints:
    """Return the CSR offsets [row + 1] for the given row lengths: row `i` is `offsets[i] : offsets[i + 1]`."""
    if isinstance(lengths, np.ndarray):
        return np.concatenate(([0], lengths.cumsum()))
    return to_int_array(accumulate(lengths, initial=0))


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Return the concatenation of `range(start, start + length)` for each pair of `starts` and `lengths`."""
    ends = lengths.cumsum()
    total_length = ends[-1] if len(ends) else 0
    shifts = starts - ends + lengths  # From a range's position in the result to its first value.
    indices: Ints = shifts.repeat(lengths) + np.arange(total_length)
    return indices
