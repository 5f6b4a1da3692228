"""Expands the decision diagrams of a graph into dense factors, one for each family (a variable with its parents).

A factor gets an axis for each uncertain parameter that it uses. A *configuration* is a joint state of a variable's
parents; configurations are ordered with the last parent changing fastest.
"""

from collections import Counter
from math import prod
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.forward_message import MAX_GRID_POINTS, MAX_TABLE_ENTRIES, IntractableError
from stratagem.agent.inference.belief.log_factors import Factor, Scope
from stratagem.agent.inference.graph import LEAF, Graph, list_edges
from stratagem.agent.inference.parameters.grids import Grids, ParameterGrid, build_grid
from stratagem.agent.inference.parameters.sample_layout import Distributions
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, compute_offsets

_MAX_GRID_COUNT = 64
_MAX_CONFIGURATION_COUNT = 2**20  # Of all variables together.


class FamilyFactors(NamedTuple):
    """The factors of a window of steps.

    Attributes:
        conditionals: The distributions of the hidden variables, parents first.
        likelihoods: The likelihoods of the observed variables, and the prior weights of the new grids.
        grids: The grid of each parameter axis, including those that existed before.
    """

    conditionals: list[Factor]
    likelihoods: list[Factor]
    grids: Grids


def tabulate_families(
    pruned: PrunedGraph, first_variable: int, grids: Grids, fixed_distributions: Distributions | None
) -> FamilyFactors:
    """Return the factors of a graph without open actions.

    Args:
        pruned: The graph, with the counts of its parameters.
        first_variable: The network variables before this one are left out.
        grids: The parameters that already have an axis.
        fixed_distributions: If given, every parameter is fixed at its mean, under these distributions where present.

    Raises:
        IntractableError: A table is too large, or a parameter cannot be given an axis.
    """
    graph = pruned.graph
    builder = _FactorBuilder(pruned, grids, fixed_distributions)
    configuration_offsets, leaf_entries = _find_leaf_entries(graph)
    network_variables = graph.network_variable.tolist()
    state_counts = graph.state_count.tolist()
    conditionals = []
    likelihoods = []
    # A virtual-evidence node has the network variable of its parent, which is never before `first_variable`.
    for variable in np.flatnonzero(graph.network_variable >= first_variable).tolist():
        parents = graph.parents[graph.parent_start[variable] : graph.parent_start[variable + 1]].tolist()
        parent_scope = tuple(network_variables[parent] for parent in parents)
        first_entries = leaf_entries[configuration_offsets[variable] : configuration_offsets[variable + 1]]
        first_entries = first_entries.reshape([state_counts[parent] for parent in parents])
        if graph.observed_state[variable] == UNKNOWN:
            entries = first_entries[..., None] + np.arange(state_counts[variable])
            conditionals.append(builder.build_factor((*parent_scope, network_variables[variable]), entries))
        else:
            likelihoods.append(builder.build_factor(parent_scope, first_entries + graph.observed_state[variable]))
    return FamilyFactors(conditionals, likelihoods + builder.new_grid_weights, builder.grids)


def _find_leaf_entries(graph: Graph) -> tuple[Ints, Ints]:
    """Evaluate every decision diagram on every configuration, descending one level at a time.

    Returns:
        The offset [variable + 1] of each variable's configurations, and the first entry [configuration] of each leaf.
    """
    variable_count = len(graph.state_count)
    edge_parents, edge_children = list_edges(graph)
    # Products of state counts are differences of cumulative logarithms, which cannot overflow.
    log_products = np.append(0.0, np.log2(graph.state_count[edge_parents]).cumsum())
    configuration_counts = np.exp2(np.diff(log_products[graph.parent_start])).round()
    if configuration_counts.sum() > _MAX_CONFIGURATION_COUNT:
        raise IntractableError
    log_strides = log_products[graph.parent_start[edge_children + 1]] - log_products[1:]
    edge_strides = np.exp2(log_strides).round().astype(np.int64)
    edge_keys = edge_children * variable_count + edge_parents
    edge_order = edge_keys.argsort()
    sorted_edge_keys = edge_keys[edge_order]

    offsets = compute_offsets(configuration_counts.astype(np.int64))
    children = np.arange(variable_count).repeat(np.diff(offsets))  # [configuration]
    nodes = graph.diagram_start[children + 1] - 1  # [configuration], starting at the roots
    while len(active := np.flatnonzero(graph.tested_variable[nodes] != LEAF)):
        tested = graph.tested_variable[nodes[active]]
        edges = edge_order[sorted_edge_keys.searchsorted(children[active] * variable_count + tested)]
        states = (active - offsets[children[active]]) // edge_strides[edges] % graph.state_count[tested]
        nodes[active] = graph.branch_target[graph.node_offset[nodes[active]] + states]
    return offsets, graph.node_offset[nodes]


class _FactorBuilder:
    """Builds factors from the entries of a graph, and creates the parameter grids that they need.

    Attributes:
        grids: The grid of each parameter axis so far.
        new_grid_weights: The prior weights of the grids that this builder created.
    """

    def __init__(self, pruned: PrunedGraph, grids: Grids, fixed_distributions: Distributions | None) -> None:
        self.grids: dict[int, ParameterGrid] = dict(grids)
        self.new_grid_weights: list[Factor] = []
        self._pruned = pruned
        self._fixed_distributions = fixed_distributions
        self._axis_by_name = {grid.name: axis for axis, grid in grids.items()}
        self._use_counts: Counter[int] = Counter()
        with np.errstate(divide="ignore"):
            self._log_probabilities = np.log(pruned.graph.probability)

    def build_factor(self, scope: Scope, entries: Ints) -> Factor:
        """Return the factor whose values are the graph's `entries`, an array with one axis for each member of `scope`.

        Its scope is `scope`, preceded by the axes of the parameters that the entries depend on.
        """
        rows = self._pruned.graph.parameter_row[entries]
        log_values = self._log_probabilities[entries]
        if rows.max() == UNKNOWN:
            return Factor(scope, log_values)
        model = self._pruned.model
        columns = self._pruned.propagation.parameter_columns[rows]
        offsets = np.where(rows == UNKNOWN, UNKNOWN, model.network.parameter_offsets[columns])
        for offset in np.unique(offsets[rows != UNKNOWN]).tolist():
            labels = np.where(offsets == offset, columns - offset, 0)
            if model.parameters[offset].is_redrawn or self._fixed_distributions is not None:
                replacement = self._get_log_means(offset)[labels]
            else:
                axis = self._get_axis(offset)
                parameter_shape = log_values.shape[: np.ndim(log_values) - entries.ndim]
                point_count = len(self.grids[axis].values) * prod(parameter_shape)
                if point_count > MAX_GRID_POINTS or point_count * entries.size > MAX_TABLE_ENTRIES:
                    raise IntractableError
                broadcast_shape = (-1, *(1 for _ in parameter_shape), *entries.shape)
                replacement = self.grids[axis].log_values[:, labels].reshape(broadcast_shape)
                scope = (axis, *scope)
            log_values = np.where(offsets == offset, replacement, log_values)
        return Factor(scope, log_values)

    def _get_log_means(self, offset: int) -> Floats:
        """Return a parameter's log means [label]. Using them is exact only if a single variable uses the parameter."""
        self._use_counts[offset] += 1
        if self._fixed_distributions is None and self._use_counts[offset] > 1:
            raise IntractableError
        distribution = (self._fixed_distributions or {}).get(offset) or self._pruned.get_distribution(offset)
        with np.errstate(divide="ignore"):
            return np.log(distribution.moments.means)

    def _get_axis(self, offset: int) -> int:
        """Return a parameter's axis, and create its grid at the first call."""
        parameter = self._pruned.model.parameters[offset]
        if parameter.name not in self._axis_by_name:
            if parameter.forgetting_rate or len(self.grids) == _MAX_GRID_COUNT:
                raise IntractableError
            weighted_grid = build_grid(parameter.name, self._pruned.get_distribution(offset))
            if weighted_grid is None:
                raise IntractableError
            axis = -1 - len(self.grids)
            self._axis_by_name[parameter.name] = axis
            self.grids[axis] = weighted_grid.grid
            self.new_grid_weights.append(Factor((axis,), weighted_grid.log_weights))
        return self._axis_by_name[parameter.name]
