"""The state variables of a factored model. Each stands for one or more state columns, with as few values as possible.

Two exact reductions apply to groups of columns:

- *Reachability.* Boolean columns that depend on each other, such as a one-hot position, keep only the combinations
  that follow from the initial ones under any values of the other columns.
- *Bisimulation.* Combinations that have the same effect on everything are merged. A stock and the delivery that is
  about to be added to it become their sum.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Self

import numpy as np

from stratagem.agent.runtime.arrays import UNKNOWN, Ints, States
from stratagem.agent.tabular.factored.step_graph import Domain, StepGraph
from stratagem.agent.tabular.limits import NotTabularError, WorkMeter
from stratagem.agent.tabular.phases import expand_initial_state
from stratagem.agent.tabular.row_keys import encode_rows, group_rows

_MAX_COMBINATION_COUNT = 2**13  # Of the columns of a group.
_MAX_SUCCESSOR_COUNT = 2**18  # Combinations of a group times those of the other inputs of its next state.
_MAX_GROUP_WORK = 6_000_000  # After this, a group stays unreduced.
_PREPROCESSING_WORK = 2000  # For each group and each phase.


@dataclass(frozen=True, eq=False)
class StateVariable:
    """One axis of a value function.

    Attributes:
        domain: A representative combination of its columns for each value.
        radices: [column] the number of states.
        labels: [combination of the columns] its value, or `UNKNOWN` if it is unreachable.
    """

    domain: Domain
    radices: Sequence[int]
    labels: Ints

    @classmethod
    def from_labels(cls, graph: StepGraph, columns: Sequence[int], labels: Ints | None = None) -> Self:
        """Return the variable of `columns` with those `labels`. By default each combination is a value."""
        combinations = graph.create_full_domain(columns)
        labels = np.arange(combinations.size) if labels is None else labels
        values, first_combinations = np.unique(labels, return_index=True)
        representatives = first_combinations[values != UNKNOWN]
        states = {column: combinations.columns[column][representatives] for column in columns}
        return cls(Domain(len(representatives), states), list(map(graph.network.get_state_count, columns)), labels)

    def find_values(self, columns: Mapping[int, States], column_shift: int = 0) -> Ints:
        """Return the value [row], or `UNKNOWN`, of the rows of `columns`, whose keys are higher by `column_shift`."""
        states = [columns[column + column_shift] for column in self.domain.columns]
        values: Ints = self.labels[encode_rows(states, self.radices, len(states[0]))]
        return values


class TransitionScope(NamedTuple):
    """The columns that a transition starts from, and those that it must compute.

    Attributes:
        graphs: The transition of each distinct phase.
        state_columns: The columns of the state.
        actions: The joint actions. It has each command, and each executed choice as equal to its command.
        reward_columns: The columns that earn rewards.
    """

    graphs: Sequence[StepGraph]
    state_columns: Sequence[int]
    actions: Domain
    reward_columns: Collection[int]

    @property
    def given_columns(self) -> set[int]:
        """The columns of the state and of the joint action."""
        return {*self.state_columns, *self.actions.columns}

    def get_next_column(self, column: int) -> int:
        """Return the column that a state `column` has in the next state."""
        return self.graphs[0].network.shift_column(column, 1)


def find_state_variables(scope: TransitionScope) -> list[StateVariable]:
    """Return state variables that partition the state columns.

    Raises:
        NotTabularError: The work exceeds the limit of the graphs' meter.
    """
    variables: list[StateVariable] = []
    free_columns = list(scope.state_columns)
    for list_groups, label_group in (
        (_list_boolean_components, _label_reachable_combinations),
        (_list_groups_by_dependents, _label_equivalent_combinations),
    ):
        for columns in list(list_groups(scope, free_columns)):
            combination_count = prod(map(scope.graphs[0].network.get_state_count, columns))
            if combination_count > _MAX_COMBINATION_COUNT:
                continue
            meter = WorkMeter(_MAX_GROUP_WORK)
            graphs = [StepGraph(graph.network, graph.step, meter) for graph in scope.graphs]
            with suppress(NotTabularError):
                labels = label_group(scope._replace(graphs=graphs), columns)
                if labels.max() + 1 < combination_count:
                    variables.append(StateVariable.from_labels(graphs[0], columns, labels))
                    free_columns = [column for column in free_columns if column not in columns]
            scope.graphs[0].meter.add_work(meter.work + _PREPROCESSING_WORK * len(graphs))
    return variables + [StateVariable.from_labels(scope.graphs[0], [column]) for column in free_columns]


def _list_boolean_components(scope: TransitionScope, columns: Sequence[int]) -> Iterator[list[int]]:
    """Yield the strongly connected components of the Boolean `columns`, by the inputs of their next states."""
    boolean_columns = [column for column in columns if scope.graphs[0].network.get_state_count(column) == 2]
    given_columns = scope.given_columns
    depends_on = np.eye(len(boolean_columns), dtype=np.bool_)
    for index, column in enumerate(boolean_columns):
        for graph in scope.graphs:
            inputs = graph.find_inputs([scope.get_next_column(column)], given_columns)
            depends_on[index] |= [other in inputs for other in boolean_columns]
    for _ in range(len(boolean_columns).bit_length()):
        depends_on = depends_on @ depends_on
    for is_member in dict.fromkeys(map(tuple, (depends_on & depends_on.T).tolist())):
        yield [column for column, is_included in zip(boolean_columns, is_member, strict=True) if is_included]


def _label_reachable_combinations(scope: TransitionScope, columns: Sequence[int]) -> Ints:
    """Return the `StateVariable.labels` that omit the unreachable combinations of `columns`."""
    first_graph = scope.graphs[0]
    network = first_graph.network
    variable = StateVariable.from_labels(first_graph, columns)
    next_columns = list(map(scope.get_next_column, columns))
    tables = []
    for graph in scope.graphs:
        inputs = _create_inputs(scope, graph, variable.domain, next_columns)
        diagram = graph.build_diagram(next_columns, inputs, variable.domain)
        if prod(level.domain.size for level in diagram.levels) > _MAX_SUCCESSOR_COUNT:
            return variable.labels
        successors = diagram.tabulate_labels(variable.find_values(diagram.outputs, network.model.node_count))
        tables.append(successors.reshape(variable.domain.size, -1))

    initial_columns = expand_initial_state(network, columns, first_graph.meter.check_work).columns
    frontier = variable.find_values(initial_columns, network.model.node_count)
    is_reached = np.zeros(variable.domain.size, np.bool_)
    while len(frontier):
        is_reached[frontier] = True
        successors = np.unique(np.concatenate([table[frontier].ravel() for table in tables]))
        frontier = successors[~is_reached[successors]]
    return np.where(is_reached, is_reached.cumsum() - 1, UNKNOWN)


def _list_targets(scope: TransitionScope, graph: StepGraph) -> list[int]:
    """Return the computed columns whose distributions, given their parents, determine the transition."""
    legality = graph.network.model.legality
    given_columns = scope.given_columns
    columns = [*map(scope.get_next_column, scope.state_columns), *scope.reward_columns]
    targets = [column for column in columns if column not in given_columns]
    executed_nodes = legality.executed_nodes.values() if legality else ()
    return list(dict.fromkeys([*targets, *graph.find_stochastic_ancestors(targets, given_columns), *executed_nodes]))


def _list_groups_by_dependents(scope: TransitionScope, columns: Sequence[int]) -> Iterator[list[int]]:
    """Yield the groups of several `columns` that affect the same targets, and are not themselves results."""
    results = {*map(scope.get_next_column, scope.state_columns), *scope.reward_columns}
    dependents: dict[int, set[int]] = {column: set() for column in columns if column not in results}
    for graph in scope.graphs:
        targets = _list_targets(scope, graph)
        stochastic_columns = (column for column in targets if graph.get_family(column).max_outcome_count > 1)
        given_columns = scope.given_columns.union(stochastic_columns)
        for target in targets:
            for column in graph.find_inputs(graph.list_parents(target), given_columns).intersection(dependents):
                dependents[column].add(target)
    groups: dict[frozenset[int], list[int]] = {}
    for column, column_targets in dependents.items():
        groups.setdefault(frozenset(column_targets), []).append(column)
    return (group for group in groups.values() if len(group) > 1)


def _label_equivalent_combinations(scope: TransitionScope, columns: Sequence[int]) -> Ints:
    """Return the `StateVariable.labels` that merge the combinations of `columns` that no target distinguishes."""
    domain = scope.graphs[0].create_full_domain(columns)
    labels = np.zeros(domain.size, np.int64)
    for graph in scope.graphs:
        for target in _list_targets(scope, graph):
            parents = graph.list_parents(target)
            inputs = _create_inputs(scope, graph, domain, parents)
            if graph.find_inputs(parents, inputs).isdisjoint(columns):
                continue
            diagram = graph.build_diagram(parents, inputs, domain)
            parent_states = [diagram.outputs[parent] for parent in parents]
            leaves = graph.get_family(target).find_leaves(graph.network.model.network, parent_states, diagram.row_count)
            labels = group_rows(diagram.classify_first_input(leaves) * domain.size + labels).groups
    return labels


def _create_inputs(
    scope: TransitionScope, graph: StepGraph, group: Domain, outputs: Collection[int]
) -> dict[int, Domain]:
    """Return the inputs of a diagram of `outputs`, in which the columns outside `group` take any values."""
    given_columns = scope.given_columns
    stochastic_columns = graph.find_stochastic_ancestors(outputs, given_columns)
    state_columns = graph.find_inputs(outputs, given_columns).intersection(scope.state_columns)
    inputs = {column: graph.create_full_domain([column]) for column in (*state_columns, *stochastic_columns)}
    return inputs | dict.fromkeys(scope.actions.columns, scope.actions) | dict.fromkeys(group.columns, group)
