"""Upper bounds on marginal probabilities that hold for any dependence between a variable's parents.

A path through a decision diagram is no more probable than the least probable test on it (Fréchet's inequality). The
bound is tight for a rare trigger, costs one pass, and is 0 only for what is impossible.
"""

import numpy as np

from stratagem.agent.inference.graph import LEAF, Graph, get_entry_probability
from stratagem.agent.runtime.arrays import Floats, States
from stratagem.agent.runtime.jit import allocating_kernel


@allocating_kernel
def bound_marginals(  # noqa: C901
    graph: Graph, plans: States, parameter_values: Floats, sample_weights: Floats
) -> Floats:
    """Return upper bounds [plan, slot] on the marginals, averaged over the parameter samples.

    Args:
        graph: A graph whose evidence is all plan-independent. The evidence and its ancestors get the bound 1.
        plans: Flat plans.
        parameter_values: [row, sample]
        sample_weights: [sample] normalized weights.
    """
    mean_bounds = np.zeros((len(plans), graph.slot_start[-1]))
    bounds = np.zeros(graph.slot_start[-1])
    node_bounds = np.zeros(len(graph.tested_variable))  # On the probability of reaching each diagram node.
    for plan in range(len(plans)):
        for sample in range(len(sample_weights)):
            for variable in range(len(graph.state_count)):
                first_slot = graph.slot_start[variable]
                for state in range(graph.state_count[variable]):
                    is_chosen = variable < graph.input_count and plans[plan, graph.plan_offset[variable]] == state
                    bounds[first_slot + state] = 1.0 if is_chosen or graph.is_plan_independent[variable] else 0.0
                if variable < graph.input_count or graph.is_plan_independent[variable]:
                    continue
                root = graph.diagram_start[variable + 1] - 1
                node_bounds[root] = 1.0
                for node in range(root, graph.diagram_start[variable] - 1, -1):
                    node_bound = min(node_bounds[node], 1.0)
                    node_bounds[node] = 0.0
                    parent = graph.tested_variable[node]
                    offset = graph.node_offset[node]
                    if parent == LEAF:
                        for state in range(graph.state_count[variable]):
                            probability = get_entry_probability(graph, parameter_values, offset + state, sample)
                            bounds[first_slot + state] += node_bound * probability
                    else:
                        for state in range(graph.state_count[parent]):
                            parent_bound = bounds[graph.slot_start[parent] + state]
                            node_bounds[graph.branch_target[offset + state]] += min(node_bound, parent_bound)
            for slot in range(len(bounds)):
                mean_bounds[plan, slot] += sample_weights[sample] * min(bounds[slot], 1.0)
    return mean_bounds
