"""The schedule of bucket elimination (Dechter, 1999), as a straight-line program of binary table products.

The schedule depends only on the structure of a graph, so it is built once and then executed for every plan and every
parameter sample. `schedule_selection` builds schedules, and `variable_elimination` executes them.

A *table* is a dense factor over some hidden variables, with the last axis changing fastest. With n variables:

- table v < n is the conditional distribution of variable v (its *family*), without axes for inputs and evidence;
- table n, the *unit table*, holds a single 1;
- each later table is the product of two earlier ones, possibly summed over one variable;
- the last table, the *root*, holds the probability of the evidence.

A bucket that is too wide can be split into mini-buckets (Dechter and Rish, 2003), which are summed separately. Each is
first multiplied by a *compensation table* over the bucket's variable. Such a table names the unit table as both of its
factors, and takes its entries from `EliminationSchedule.compensation`.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.graph import Graph
from stratagem.agent.runtime.arrays import Floats, Ints

MAX_TABLE_SIZE = 2**22  # Entries.
MAX_SCHEDULE_SIZE = 2**24  # Entries in all tables.


class AxisField(IntEnum):
    """What `EliminationSchedule.loop_axes` holds for each loop of a product. A stride is 0 if the table lacks the axis.

    The strides are columns and not record fields because the backward pass permutes their roles at run time.
    """

    SIZE = 0
    PRODUCT_STRIDE = 1
    LEFT_STRIDE = 2
    RIGHT_STRIDE = 3


class EliminationSchedule(NamedTuple):
    """The tables of one elimination. Except for `entry_start`, an array indexed by table may have unused capacity.

    Attributes:
        entry_start: [table + 1] offsets into one array that holds the entries of all tables.
        rank: [table] the number of its axes.
        scope: [table, axis] the variable of each axis.
        left: [table] the first factor of a product.
        right: [table] the second factor of a product.
        summed_variable: [table] the variable that a product is summed over, or UNKNOWN.
        loop_count: [table] the number of nested loops that compute a product.
        loop_axes: [table, loop, `AxisField`] the size and the strides of each loop.
        order: The variables in the order of elimination.
        table_start: [position in `order` + 1] the first of the tables that are computed in that variable's bucket.
        multiplication_count: The work for one plan and one parameter sample.
        is_exact: False if some bucket was split. The root is then an approximation, which is 0 only if the true
            value is.
        maximized_count: The first so many variables are eliminated by a maximum instead of a sum.
        compensation_entry: The entries of all compensation tables.
        compensation: Their values.
    """

    entry_start: Ints
    rank: Ints
    scope: Ints
    left: Ints
    right: Ints
    summed_variable: Ints
    loop_count: Ints
    loop_axes: Ints
    order: Ints
    table_start: Ints
    multiplication_count: int
    is_exact: bool
    maximized_count: int
    compensation_entry: Ints
    compensation: Floats

    @property
    def root(self) -> int:
        """The index of the last table. Kernels cannot read properties."""
        return len(self.entry_start) - 2


def find_compensation_tables(graph: Graph, schedule: EliminationSchedule) -> Ints:
    """Return the indices of the compensation tables, in ascending order."""
    unit = len(graph.state_count)
    products = slice(unit + 1, schedule.root + 1)
    return unit + 1 + np.flatnonzero((schedule.left[products] == unit) & (schedule.right[products] == unit))
