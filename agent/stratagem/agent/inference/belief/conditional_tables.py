"""Conditional probability tables as complete decision trees, in the flat layout of `Graph`.

The filter stores its forward message in this form, so that the message can be spliced into any later graph. Unlike
those of a `Graph`, the offsets are local to each variable, and variables have their index in the packed network.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.log_factors import Factor, Scope
from stratagem.agent.inference.graph import LEAF, VIRTUAL_EVIDENCE_STATE
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, to_int_array

MIN_LOG_PROBABILITY = -230.0  # About 1e-100. Virtual evidence supplies the rest of a smaller probability.


class GridValues(NamedTuple):
    """The table entries that depend on one set of parameters, on a grid of values of those parameters.

    Attributes:
        values: [grid point, column] probabilities.
        entries: The indices of the entries.
        columns: The column of `values` for each of `entries`.
    """

    values: Floats
    entries: Ints
    columns: Ints


class ConditionalTables(NamedTuple):
    """Variables in topological order, each with its decision tree.

    Attributes:
        variable: [table] its network variable. A virtual-evidence node has that of its last parent.
        state_count: [table]
        observed_state: [table] UNKNOWN, except for a virtual-evidence node.
        parent_count: [table]
        node_count: [table]
        branch_count: [table]
        entry_count: [table]
        parents: The network variables of each table's parents.
        tested_variable: [tree node] a parent, or LEAF.
        node_offset: [tree node] its first branch or entry, counted from the table's first.
        branch_target: [branch] a tree node, counted from the table's first.
        probability: [entry] its value, or its unweighted mean over the grid if it depends on parameters.
        grid_values: The entries that depend on parameters, by the parameters' axes.
    """

    variable: Ints
    state_count: Ints
    observed_state: Ints
    parent_count: Ints
    node_count: Ints
    branch_count: Ints
    entry_count: Ints
    parents: Ints
    tested_variable: Ints
    node_offset: Ints
    branch_target: Ints
    probability: Floats
    grid_values: Mapping[Scope, GridValues]


_INTEGER_FIELD_COUNT = ConditionalTables._fields.index("probability")
EMPTY_TABLES = ConditionalTables._make((*[to_int_array(())] * _INTEGER_FIELD_COUNT, np.zeros(0), {}))


class _DecisionTree(NamedTuple):
    """A complete decision tree. Its nodes are ordered by decreasing depth, so branch i leads to node i."""

    depth: Ints  # [tree node]
    node_offset: Ints  # [tree node]
    branch_target: Ints  # [branch]


def build_tables(conditional: Factor) -> ConditionalTables:
    """Return the table of the last variable of `conditional`, with positive entries raised to the minimum."""
    scope = (*conditional.parameter_axes, *conditional.variables)
    log_values = conditional.align_axes(scope)
    probabilities = np.where(log_values > -np.inf, np.exp(log_values.clip(MIN_LOG_PROBABILITY)), 0.0)
    return _build_copies(scope[-1], scope[:-1], probabilities, UNKNOWN, 1)


def build_virtual_evidence(conditional: Factor) -> ConditionalTables | None:
    """Return observed nodes whose likelihoods restore the entries that `build_tables` raised, if there are any."""
    scope = (*conditional.parameter_axes, *conditional.variables)
    log_values = conditional.align_axes(scope)
    log_remainder = np.where(log_values > -np.inf, np.minimum(log_values - MIN_LOG_PROBABILITY, 0), 0.0)
    copy_count = ceil(log_remainder.min() / MIN_LOG_PROBABILITY)
    if not copy_count:
        return None
    likelihood = np.exp(log_remainder / copy_count)
    probabilities = np.stack((1 - likelihood, likelihood), axis=-1)
    return _build_copies(scope[-1], scope, probabilities, VIRTUAL_EVIDENCE_STATE, copy_count)


def _build_copies(
    variable: int, scope: Scope, probabilities: Floats, observed_state: int, copy_count: int
) -> ConditionalTables:
    """Return copies of the table `probabilities` [*scope, state]. The parameter axes of `scope` come first."""
    parameter_axes = tuple(member for member in scope if member < 0)
    parents = scope[len(parameter_axes) :]
    shape = probabilities.shape[len(parameter_axes) :]
    tree = _build_tree(shape)
    entry_count = prod(shape)
    values = probabilities.reshape(-1, entry_count)
    grid_values = {}
    if parameter_axes:
        entries = np.arange(copy_count * entry_count)
        grid_values[parameter_axes] = GridValues(values, entries, entries % entry_count)
    # The fields of `ConditionalTables`, in their order. One array for all scalars is faster than one for each.
    scalar_fields = np.array(
        [variable, shape[-1], observed_state, len(parents), len(tree.depth), len(tree.branch_target), entry_count]
    )
    tested_variables = to_int_array((*parents, LEAF))[tree.depth]
    array_fields = [to_int_array(parents), tested_variables, tree.node_offset, tree.branch_target, values.mean(axis=0)]
    if copy_count > 1:
        array_fields = [np.tile(array, copy_count) for array in array_fields]
    return ConditionalTables._make((*scalar_fields[:, None].repeat(copy_count, axis=1), *array_fields, grid_values))


@lru_cache(maxsize=256)
def _build_tree(shape: tuple[int, ...]) -> _DecisionTree:
    """Return the tree for a table whose `shape` is [*parent, state]."""
    depths = []
    node_offsets = []
    branch_count = 0
    for depth in reversed(range(len(shape))):
        node_count = prod(shape[:depth])
        depths.append(np.full(node_count, depth))
        node_offsets.append(branch_count + shape[depth] * np.arange(node_count))
        if depth < len(shape) - 1:
            branch_count += node_count * shape[depth]
    return _DecisionTree(np.concatenate(depths), np.concatenate(node_offsets), np.arange(branch_count))


def concatenate_tables(parts: Sequence[ConditionalTables]) -> ConditionalTables:
    """Return the tables of all `parts`, in their order."""
    array_fields = zip(*(part[:-1] for part in (EMPTY_TABLES, *parts)), strict=True)
    return ConditionalTables._make((*map(np.concatenate, array_fields), _concatenate_grid_values(parts)))


def _concatenate_grid_values(parts: Sequence[ConditionalTables]) -> dict[Scope, GridValues]:
    """Merge the grid values of `parts`, with entries and columns shifted past those of earlier parts."""
    shifted: dict[Scope, list[GridValues]] = {}
    column_counts: dict[Scope, int] = {}
    first_entry = 0
    for part in parts:
        for scope, (values, entries, columns) in part.grid_values.items():
            first_column = column_counts.get(scope, 0)
            column_counts[scope] = first_column + values.shape[1]
            shifted.setdefault(scope, []).append(GridValues(values, entries + first_entry, columns + first_column))
        first_entry += len(part.probability)
    return {
        scope: GridValues._make(np.concatenate(arrays, axis=-1) for arrays in zip(*groups, strict=True))
        for scope, groups in shifted.items()
    }
