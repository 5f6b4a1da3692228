"""The Bayes-ball algorithm (Shachter, 1998): finds the inputs that are not d-separated from a query.

Such a test is needed because the graph keeps every ancestor of a goal, although an intervention or an observation
may block all of an action's influence. Each parameter row counts as a hidden parent of the variables that read it.
"""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from stratagem.agent.inference.graph import Graph, find_entry_states, find_entry_variables, list_parents
from stratagem.agent.runtime.arrays import UNKNOWN


class BayesBall:
    """Answers d-separation queries that hold for every plan.

    A variable that a plan may or may not observe passes the ball both as an observed and as a hidden variable.

    Args:
        graph: The graph, with the open actions as inputs.
        mandatory_inputs: The inputs that cannot be idle.
        interventions: For each variable that a mandatory input sets, that input. It replaces the variable's parents.
    """

    def __init__(self, graph: Graph, mandatory_inputs: Collection[int], interventions: Mapping[int, int]) -> None:
        self._graph = graph
        self._entry_variables = find_entry_variables(graph)
        self._evidence_actions: list[int] = graph.evidence_action.tolist()
        self._parents = self._list_causal_parents(interventions)
        self._children: list[list[int]] = [[] for _ in self._parents]
        for child, parents in enumerate(self._parents):
            for parent in parents:
                self._children[parent].append(child)

        observed = set(np.flatnonzero(graph.observed_state != UNKNOWN).tolist())
        observable = np.flatnonzero(graph.evidence_action != UNKNOWN).tolist()
        always_observed = {variable for variable in observable if self._evidence_actions[variable] in mandatory_inputs}
        self._always_known = {*range(graph.input_count), *observed, *always_observed}
        self._possible_evidence = {*observed, *observable}

    def _list_causal_parents(self, interventions: Mapping[int, int]) -> list[list[int]]:
        """Return each variable's parents without its evidence action, then an empty list for each parameter row."""
        graph = self._graph
        causal_parents = [
            [parent for parent in parents if parent != evidence_action]
            for parents, evidence_action in zip(list_parents(graph), self._evidence_actions, strict=True)
        ]
        first_parameter = len(causal_parents)
        causal_parents += [[] for _ in range(graph.parameter_row.max(initial=UNKNOWN) + 1)]
        is_uncertain = graph.parameter_row != UNKNOWN
        readers = self._entry_variables[is_uncertain].tolist()
        for variable, row in set(zip(readers, graph.parameter_row[is_uncertain].tolist(), strict=True)):
            causal_parents[variable].append(first_parameter + row)
        for variable, action in interventions.items():
            causal_parents[variable] = [action]
        return causal_parents

    def find_relevant_inputs(self, variables: Iterable[int], evidence_variables: Iterable[int] = ()) -> set[int]:
        """Return the inputs that can change the posterior of `variables`, or the likelihood of `evidence_variables`."""
        # Shachter marks a variable on top once it has sent the ball to its parents, and below for its children.
        marked_on_top = set(evidence_variables)
        marked_below: set[int] = set()
        visited = marked_on_top.copy()
        from_child = list(variables)
        from_child += [parent for variable in marked_on_top for parent in self._parents[variable]]
        from_parent: list[int] = []
        while from_child or from_parent:
            if from_child:
                variable = from_child.pop()
                reaches_parents = variable not in self._always_known
            else:
                variable = from_parent.pop()
                reaches_parents = variable in self._possible_evidence
            visited.add(variable)
            if reaches_parents and variable not in marked_on_top:
                marked_on_top.add(variable)
                from_child += self._parents[variable]
            if variable not in self._always_known and variable not in marked_below:
                marked_below.add(variable)
                from_parent += self._children[variable]
        variable_count = len(self._evidence_actions)
        evidence_actions = {self._evidence_actions[variable] for variable in visited if variable < variable_count}
        return {variable for variable in visited | evidence_actions if 0 <= variable < self._graph.input_count}

    def find_refutable_evidence(self) -> list[int]:
        """Return, in ascending order, the evidence variables whose probability some plan might make 0."""
        graph = self._graph
        observed_states = graph.observed_state[self._entry_variables]
        entry_states = find_entry_states(graph, self._entry_variables)
        is_zero_likelihood = (graph.probability == 0) & (
            (observed_states == entry_states) | (observed_states == UNKNOWN)
        )
        is_observed_twice = (graph.observed_state != UNKNOWN) & (graph.evidence_action != UNKNOWN)
        candidates = {*self._entry_variables[is_zero_likelihood].tolist(), *np.flatnonzero(is_observed_twice).tolist()}
        return sorted(candidates & self._always_known)
