"""Evidence whose likelihood depends on the plan, and its specialization to one plan.

Scenarios that all plans share cannot be conditioned on such evidence in advance, so they are weighted by its
likelihood. Where those weights are unreliable, substituting one plan's choices makes the evidence plan-independent, and
backward sampling applies.
"""

from math import prod

import numpy as np

from stratagem.agent.inference.graph import Graph, find_entry_states, find_entry_variables
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, States, concatenate_ranges


def find_plan_dependent_evidence(graph: Graph) -> Bools:
    """Return, for each variable, whether it is evidence that the plan can affect."""
    is_evidence = (graph.observed_state != UNKNOWN) | (graph.evidence_action != UNKNOWN)
    is_plan_dependent: Bools = is_evidence & ~graph.is_plan_independent
    return is_plan_dependent


def count_plan_dependent_evidence(graph: Graph) -> int:
    """Return the number of evidence variables that the plan can affect."""
    return int(np.count_nonzero(find_plan_dependent_evidence(graph)))


class PlanDependentEvidence:
    """The evidence of a graph together with its ancestors.

    Attributes:
        inputs: The inputs on which the evidence depends.
        configuration_count: The number of their joint choices.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._entry_variables = find_entry_variables(graph)
        self._entry_states = find_entry_states(graph, self._entry_variables)
        is_ancestor = graph.is_plan_independent | find_plan_dependent_evidence(graph)
        for variable in range(len(graph.state_count) - 1, graph.input_count - 1, -1):
            if is_ancestor[variable]:
                is_ancestor[graph.parents[graph.parent_start[variable] : graph.parent_start[variable + 1]]] = True
        self.inputs = np.flatnonzero(is_ancestor[: graph.input_count])
        self.configuration_count: int = prod(graph.state_count[self.inputs].tolist())
        is_ancestor[: graph.input_count] = False
        self._is_chance_ancestor = is_ancestor

    def bound_log_likelihood(self, parameter_values: Floats) -> float:
        """Return an upper bound on a scenario's log weight, for any plan and any column of `parameter_values`."""
        graph = self._graph
        max_parameter_values = np.append(parameter_values.max(axis=1), 0.0)  # The 0 is for the row UNKNOWN.
        is_constant = graph.parameter_row == UNKNOWN
        max_probabilities = np.where(is_constant, graph.probability, max_parameter_values[graph.parameter_row])
        is_observed_entry = self._entry_states == graph.observed_state[self._entry_variables]
        max_likelihoods = np.zeros(len(graph.state_count))
        np.maximum.at(max_likelihoods, self._entry_variables[is_observed_entry], max_probabilities[is_observed_entry])
        is_weighted = (graph.observed_state != UNKNOWN) & ~graph.is_plan_independent
        with np.errstate(divide="ignore"):
            return float(np.log(max_likelihoods[is_weighted]).sum())

    def fix_inputs(self, choices: States) -> Graph:
        """Substitute `choices` for `inputs`. The result has the same circuit layout, and no plan-dependent evidence."""
        graph = self._graph
        # The last element is for the index -1: a leaf, or no evidence action.
        variable_choices = np.full(len(graph.state_count) + 1, UNKNOWN)
        variable_choices[self.inputs] = choices

        # Every branch of a node that tests a fixed input now leads to the target of the chosen one.
        nodes = np.flatnonzero(variable_choices[graph.tested_variable] != UNKNOWN)
        tested_inputs = graph.tested_variable[nodes]
        branch_counts = graph.state_count[tested_inputs]
        chosen_targets = graph.branch_target[graph.node_offset[nodes] + variable_choices[tested_inputs]]
        branch_target = graph.branch_target.copy()
        branch_target[concatenate_ranges(graph.node_offset[nodes], branch_counts)] = chosen_targets.repeat(
            branch_counts
        )

        # Chosen evidence sets the other states' entries to 0, so that the variable keeps its bit planes.
        chosen_states = (variable_choices[graph.evidence_action] - 1)[self._entry_variables]
        is_ruled_out = (chosen_states >= 0) & (self._entry_states != chosen_states)
        return graph._replace(
            evidence_action=np.full_like(graph.evidence_action, UNKNOWN),
            is_plan_independent=self._is_chance_ancestor,
            branch_target=branch_target,
            probability=np.where(is_ruled_out, 0.0, graph.probability),
            parameter_row=np.where(is_ruled_out, UNKNOWN, graph.parameter_row),
        )
