"""Exact posteriors by Gauss quadrature on each connected component of a graph.

Variables are connected by edges and by shared parameters. Parameters of different components are independent given the
evidence, so the components' node counts add instead of multiplying.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.exact.variable_elimination import estimate_all_marginals_seconds
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.graph import find_entry_variables, list_edges
from stratagem.agent.inference.marginals import build_marginal_query, compute_marginals
from stratagem.agent.inference.parameters.quadrature import build_quadrature, count_quadrature_nodes
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.inference.subgraph import extract_subgraph
from stratagem.agent.runtime import cost_model
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, States, to_int_array

_MAX_JOINT_NODE_COUNT = 8  # Up to this, one pass over the entire graph is faster than splitting it.
_MAX_NODE_VALUE_COUNT = 2**22  # Quadrature nodes times rows or states, for one component.
_MOMENT_ORDER = 2  # A parameter's variance multiplies the integrand by its square.


class WeightedValues(NamedTuple):
    """A discrete approximation of one parameter's posterior.

    Attributes:
        values: [label, point] quadrature nodes or importance samples.
        weights: [point] their normalized posterior weights.
    """

    values: Floats
    weights: Floats


class ExactPosterior(NamedTuple):
    """The result of `integrate_components`.

    Attributes:
        marginals: The marginal [state] of each requested network variable.
        parameters: By offset, the posterior of each parameter in `PrunedGraph.nonconjugate_rows`. Its mean and its
            variance are exact.
    """

    marginals: dict[int, Floats]
    parameters: dict[int, WeightedValues]


class _Component(NamedTuple):
    engine: InferenceEngine
    parent_rows: Ints  # [row] the row of the entire graph that each row of the component corresponds to


def integrate_components(
    engine: InferenceEngine, variables: set[int], plan_matrix: States, seconds: float
) -> ExactPosterior | None:
    """Return the exact posteriors of `variables` and of the parameters, or None if that exceeds a limit.

    Args:
        engine: The engine of a graph without open actions, whose parameters have independent priors.
        variables: Hidden network variables that are in the graph.
        plan_matrix: [step, action] the plan.
        seconds: A limit on the estimated time.
    """
    pruned = engine.pruned
    degrees = dict(engine.parameter_uses)
    for offset in degrees.keys() & pruned.nonconjugate_rows.keys():
        degrees[offset] += _MOMENT_ORDER
    components: Iterable[_Component] = [_Component(engine, np.arange(len(pruned.row_offsets)))]
    if count_quadrature_nodes(pruned.distributions, degrees) > _MAX_JOINT_NODE_COUNT:
        labels = _label_components(pruned)
        seconds -= cost_model.estimate_component_split_seconds(len(np.unique(labels)), len(labels))
        components = _iterate_components(pruned, labels)
    if seconds < 0:
        return None

    posterior = ExactPosterior({}, {})
    for component in components:
        subgraph = component.engine.pruned
        node_count = count_quadrature_nodes(subgraph.distributions, degrees)
        values_per_node = max(len(component.parent_rows), subgraph.graph.slot_start[-1])
        if node_count * values_per_node > _MAX_NODE_VALUE_COUNT or not component.engine.schedule:
            return None
        seconds -= estimate_all_marginals_seconds(component.engine.schedule, int(node_count))
        seconds -= cost_model.estimate_parameter_sampling_seconds(int(node_count), len(component.parent_rows))
        nodes = build_quadrature(subgraph.distributions, degrees, node_count) if seconds >= 0 else None
        if nodes is None:
            return None
        members = sorted(variable for variable in variables if subgraph.propagation.graph_index[variable] != UNKNOWN)
        evaluator = component.engine.build_evaluator_for_samples(Fidelity("exact", int(node_count)), nodes)
        marginals = compute_marginals(build_marginal_query(subgraph, members), evaluator, plan_matrix)
        posterior.marginals.update(marginals.probabilities)
        for offset, rows in _find_parameter_rows(pruned, component).items():
            posterior.parameters[offset] = WeightedValues(nodes.probabilities[rows], marginals.sample_weights)
    return posterior


def _find_parameter_rows(pruned: PrunedGraph, component: _Component) -> dict[int, slice]:
    """Return the rows in `component` of those parameters in `pruned.nonconjugate_rows` that it contains."""
    parent_rows = component.parent_rows
    component_rows = {}
    for offset, rows in pruned.nonconjugate_rows.items():
        first_row = parent_rows.searchsorted(rows.start)
        if first_row < len(parent_rows) and parent_rows[first_row] == rows.start:
            component_rows[offset] = slice(first_row, first_row + rows.stop - rows.start)
    return component_rows


def _label_components(pruned: PrunedGraph) -> Ints:
    """Return a component label for each graph variable, by union-find. Components without a parameter get UNKNOWN."""
    graph = pruned.graph
    variable_count = len(graph.state_count)
    has_parameter = graph.parameter_row != UNKNOWN
    offsets, entry_parameters = np.unique(pruned.row_offsets[graph.parameter_row[has_parameter]], return_inverse=True)
    # The vertices are the variables, followed by the parameters.
    edge_parents, edge_children = list_edges(graph)
    children = np.append(edge_children, find_entry_variables(graph)[has_parameter])
    parents = np.append(edge_parents, variable_count + entry_parameters)
    links = list(range(variable_count + len(offsets)))

    def find_root(vertex: int) -> int:
        while links[vertex] != vertex:
            links[vertex] = links[links[vertex]]
            vertex = links[vertex]
        return vertex

    # A root is the largest vertex of its set, and so is a parameter if the set has one.
    for child, parent in set(zip(children.tolist(), parents.tolist(), strict=True)):
        smaller_root, larger_root = sorted((find_root(child), find_root(parent)))
        links[smaller_root] = larger_root
    roots = to_int_array(map(find_root, range(variable_count)))
    return np.where(roots < variable_count, UNKNOWN, roots)


def _iterate_components(pruned: PrunedGraph, labels: Ints) -> Iterator[_Component]:
    """Yield the subgraph for each distinct value of `labels` [variable], with only the parameters that it uses."""
    for label in np.unique(labels).tolist():
        graph, new_variables = extract_subgraph(pruned.graph, np.flatnonzero(labels == label))
        has_parameter = graph.parameter_row != UNKNOWN
        used_offsets = pruned.row_offsets[graph.parameter_row[has_parameter]]
        rows = np.flatnonzero(np.isin(pruned.row_offsets, used_offsets))
        graph = graph._replace(parameter_row=np.where(has_parameter, rows.searchsorted(graph.parameter_row), UNKNOWN))
        propagation = pruned.propagation._replace(
            graph_index=np.append(new_variables, UNKNOWN)[pruned.propagation.graph_index],  # UNKNOWN maps to itself.
            parameter_columns=pruned.propagation.parameter_columns[rows],
        )
        yield _Component(InferenceEngine(replace(pruned, graph=graph, propagation=propagation), None), rows)
