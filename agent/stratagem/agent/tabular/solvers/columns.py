"""The column management that the tables of the lower and the upper bound share."""

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.runtime.arrays import Ints
from stratagem.agent.runtime.jit import subroutine


def copy_columns[Element: np.generic](array: NDArray[Element], column_count: int) -> NDArray[Element]:
    """Return a copy of `array` that is padded with zeros to `column_count` columns."""
    result = np.zeros((len(array), column_count), array.dtype)
    result[:, : array.shape[1]] = array
    return result


@subroutine
def find_free_column(last_used: Ints, count: int) -> int:
    """Return the column after the `count` that are in use or, if there is none, that with the least `last_used`."""
    if count < len(last_used):
        return count
    target = 0
    for column in range(count):
        if last_used[column] < last_used[target]:
            target = column
    return target
