"""Exact integration over the parameters, by a tensor product of Gauss quadrature rules.

The joint probability of any event and the evidence is a polynomial in each parameter, whose degree is at most the
number of variables that use the parameter. A Gauss rule with n nodes is exact up to degree 2n - 1, so a few weighted
nodes give the predictive mean exactly, however skewed the prior. The nodes give no information about quantiles.
"""

from collections.abc import Mapping
from math import inf

import numpy as np

from stratagem.agent.inference.graph import find_entry_variables
from stratagem.agent.inference.parameters.sample_layout import Distributions
from stratagem.agent.inference.parameters.sampling import ParameterSamples
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.model.beta_quadrature import MAX_NODE_COUNT, MAX_TRUNCATED_NODE_COUNT, compute_gauss_rule
from stratagem.agent.model.distributions import Dirichlet, DiscreteMixture
from stratagem.agent.runtime.arrays import UNKNOWN, Floats


def count_parameter_uses(pruned: PrunedGraph) -> dict[int, int]:
    """Return the number of variables that use each parameter of `pruned.distributions`, by parameter offset."""
    if not pruned.distributions:
        return {}
    graph = pruned.graph
    variable_count = len(graph.state_count)
    has_parameter = graph.parameter_row != UNKNOWN
    entry_offsets = pruned.row_offsets[graph.parameter_row[has_parameter]]
    entry_variables = find_entry_variables(graph)[has_parameter]
    distinct_pairs = np.unique(entry_offsets * variable_count + entry_variables)
    use_counts = np.bincount(distinct_pairs // variable_count, minlength=max(pruned.distributions) + 1)
    return {offset: use_counts.item(offset) for offset in pruned.distributions}


def count_quadrature_nodes(distributions: Distributions, degrees: Mapping[int, int]) -> float:
    """Return the number of nodes that integrate polynomials of `degrees` exactly; infinite if no rule does."""
    total_count = 1.0
    for offset, distribution in distributions.items():
        if degrees[offset] <= 1:  # The mean alone is exact.
            continue
        if isinstance(distribution, DiscreteMixture):
            total_count *= len(distribution.weights)
            continue
        node_count = _count_gauss_nodes(degrees[offset])
        if node_count > (MAX_TRUNCATED_NODE_COUNT if distribution.is_truncated else MAX_NODE_COUNT):
            return inf
        for _ in range(distribution.dimension_count):  # Unlike a power, a product overflows to infinity silently.
            total_count *= node_count
    return total_count


def build_quadrature(
    distributions: Distributions, degrees: Mapping[int, int], max_count: float
) -> ParameterSamples | None:
    """Return weighted parameter values that integrate polynomials of `degrees` exactly.

    Args:
        distributions: The independent distributions, by parameter offset, in the order of the graph's rows.
        degrees: The largest degree in each parameter. For a mean, `count_parameter_uses` gives it.
        max_count: The largest acceptable number of nodes.

    Returns:
        The nodes with normalized weights, or None if more than `max_count` are needed.
    """
    node_count = count_quadrature_nodes(distributions, degrees)
    if node_count > max_count or node_count == inf:
        return None
    grid = _TensorGrid(int(node_count))
    rows = [np.empty((0, grid.point_count))]
    for offset, distribution in distributions.items():
        if degrees[offset] <= 1:
            rows.append(np.array(distribution.moments.means)[:, None].repeat(grid.point_count, axis=1))
        elif isinstance(distribution, DiscreteMixture):
            log_weights = distribution.log_weights - np.logaddexp.reduce(distribution.log_weights)
            rows.append(grid.add_axis(distribution.support_points.T, log_weights))
        else:
            rows.append(_add_dirichlet_axes(grid, distribution, _count_gauss_nodes(degrees[offset])))
    return ParameterSamples(np.ascontiguousarray(np.concatenate(rows)), grid.log_weights, is_exhaustive=True)


def _count_gauss_nodes(degree: int) -> int:
    return degree // 2 + 1


class _TensorGrid:
    """A tensor-product grid of `point_count` points, to which one axis is added at a time."""

    def __init__(self, point_count: int) -> None:
        self.point_count = point_count
        self.log_weights = np.zeros(point_count)
        self._stride = 1

    def add_axis(self, values: Floats, log_weights: Floats) -> Floats:
        """Add a rule with `values` [label, node] and `log_weights` [node], and return its values [label, point]."""
        nodes = np.arange(self.point_count) // self._stride % len(log_weights)
        self._stride *= len(log_weights)
        self.log_weights += log_weights[nodes]
        return values[:, nodes]


def _add_dirichlet_axes(grid: _TensorGrid, distribution: Dirichlet, node_count: int) -> Floats:
    """Add an axis for each Beta factor of the stick-breaking construction; return probabilities [label, point]."""
    probabilities = []
    remainder = np.ones(grid.point_count)
    for alpha, beta in distribution.stick_counts:
        nodes, log_weights = compute_gauss_rule(alpha, beta, distribution.low, distribution.high, node_count)
        fraction, complement = grid.add_axis(nodes, log_weights)
        probabilities.append(remainder * fraction)
        remainder = remainder * complement
    return np.array([*probabilities, remainder])
