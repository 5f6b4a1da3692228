"""The transition factors, the rewards and the legal actions of one phase, as tables over a few axes each.

State variables whose next values share a random cause form one factor, so the factors are independent given the state
and the joint action. They describe legal joint actions only: an illegal one repeats another, and is masked.
"""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.runtime.arrays import Floats, Ints, compute_offsets
from stratagem.agent.tabular import limits
from stratagem.agent.tabular.expansion import Expansion, JointTable
from stratagem.agent.tabular.factored.state_variables import StateVariable, TransitionScope
from stratagem.agent.tabular.factored.step_graph import StepGraph
from stratagem.agent.tabular.schedule import ScheduleRequest
from stratagem.agent.tabular.step_objectives import StepObjective

ACTION_AXIS = -1
MAX_TABLE_SIZE = 2**25  # Elements of any one array.
_ELEMENTS_PER_WORK = 8  # In an operation on whole arrays.


class Table(NamedTuple):
    """A function of some `axes`, whose `values` have one dimension for each."""

    axes: tuple[int, ...]
    values: NDArray[Any]

    def align_values(self, axes: Sequence[int]) -> NDArray[Any]:
        """Return a view of the values with one dimension for each of `axes`, of length 1 if the table lacks it."""
        view = self.values.transpose([self.axes.index(axis) for axis in axes if axis in self.axes])
        return np.expand_dims(view, tuple(index for index, axis in enumerate(axes) if axis not in self.axes))

    def look_up_values(self, coordinates: Mapping[int, Ints]) -> NDArray[Any]:
        """Return the values [row] at the `coordinates` [row] of each axis."""
        values = self.values[tuple(coordinates[axis] for axis in self.axes)]
        return np.broadcast_to(values, coordinates[ACTION_AXIS].shape)


class TransitionFactor(NamedTuple):
    """The joint distribution of the next values of some state variables, in compressed sparse rows.

    Attributes:
        rows: The row of each combination of the axes that it depends on, in ascending order.
        row_offsets: [row + 1] the row's first entry.
        next_values: By state variable, its next value [entry].
        probability: [entry] a positive probability.
    """

    rows: Table
    row_offsets: Ints
    next_values: Mapping[int, Ints]
    probability: Floats


def compute_grid_offsets(shape: Sequence[int], strides: Sequence[int]) -> Ints:
    """Return the sum of the coordinates times their `strides`, for each point of `shape` in lexicographic order."""
    offsets = np.zeros(1, np.int64)
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        offsets = np.add.outer(stride * np.arange(length), offsets).ravel()
    return offsets


class FactorBuilder:
    """Tabulates the transition `graph` of one phase over the `variables`.

    Its methods raise `NotTabularError` if a table is too large, or if the work exceeds the limit of the graph's meter.
    """

    def __init__(self, scope: TransitionScope, graph: StepGraph, variables: Sequence[StateVariable]) -> None:
        self._scope = scope
        self._graph = graph
        self._variables = variables
        self._domains = {ACTION_AXIS: scope.actions} | {axis: entry.domain for axis, entry in enumerate(variables)}
        self._axis_by_column = {column: axis for axis, domain in self._domains.items() for column in domain.columns}
        self._distributions: dict[int, tuple[tuple[int, ...], Expansion]] = {}

    def build_factors(self) -> list[TransitionFactor]:
        """Return factors that partition the state variables."""
        clusters: list[tuple[list[int], set[int]]] = []  # The axes, and their random causes.
        for axis in range(len(self._variables)):
            causes = set(self._graph.find_stochastic_ancestors(self._list_next_columns([axis]), self._axis_by_column))
            related = [cluster for cluster in clusters if cluster[1] & causes]
            clusters = [cluster for cluster in clusters if cluster not in related]
            axes = [other for other_axes, _ in related for other in other_axes]
            clusters.append(([*axes, axis], causes.union(*(other_causes for _, other_causes in related))))
        return [self._build_factor(axes) for axes, _ in clusters]

    def build_rewards(self, objective: StepObjective, action_costs: Floats) -> Table:
        """Return the expected reward of a step with that `objective`, minus the `action_costs` [joint action]."""
        terms = [Table((), np.array(objective.constant))]
        if action_costs.any():
            terms.append(Table((ACTION_AXIS,), -action_costs))
        for column, rewards in objective.column_rewards.items():
            if column not in self._distributions:
                self._distributions[column] = self._expand_columns([column])
            axes, expansion = self._distributions[column]
            terms.append(Table(axes, expansion.compute_expectations(column, rewards).reshape(self._get_shape(axes))))

        axes = tuple(sorted({axis for term in terms for axis in term.axes}, key=self._rank_axis))
        total = np.zeros(())
        for term in sorted(terms, key=lambda term: max(map(self._rank_axis, term.axes), default=0)):
            values = term.align_values(axes)
            self._charge_table(np.broadcast_shapes(total.shape, values.shape))
            total = total + values
        return Table(axes, np.array(total, order="C"))

    def build_legality(self) -> Table:
        """Return whether a joint action is executed unchanged."""
        legality = self._graph.network.model.legality
        if legality is None:
            return Table((), np.array(True))
        executed_nodes = legality.executed_nodes
        inputs = {column: self._domains[axis] for column, axis in self._axis_by_column.items()}
        for node in executed_nodes.values():
            del inputs[node]
        if self._graph.find_stochastic_ancestors(executed_nodes.values(), inputs):
            raise limits.NotTabularError("`legal` depends on a random variable that is not part of the state")
        # The commands are the first level, whose executed nodes the diagram overwrites before any use.
        outputs = [*executed_nodes, *executed_nodes.values()]
        diagram = self._graph.build_diagram(outputs, inputs, self._scope.actions)
        is_unchanged = [diagram.outputs[action] == diagram.outputs[node] for action, node in executed_nodes.items()]
        axis_by_domain = {domain: axis for axis, domain in self._domains.items()}
        axes = tuple(axis_by_domain[level.domain] for level in diagram.levels)
        self._charge_table(self._get_shape(axes))
        is_legal = np.logical_and.reduce([np.ones(diagram.row_count, np.bool_), *is_unchanged])
        return Table(axes, diagram.tabulate_labels(is_legal))

    def _build_factor(self, next_axes: Sequence[int]) -> TransitionFactor:
        axes, expansion = self._expand_columns(self._list_next_columns(next_axes))
        shape = self._get_shape(axes)
        column_shift = self._graph.network.model.node_count
        return TransitionFactor(
            rows=Table(axes, np.arange(prod(shape)).reshape(shape)),
            row_offsets=compute_offsets(np.bincount(expansion.sources, minlength=prod(shape))),
            next_values={
                axis: self._variables[axis].find_values(expansion.columns, column_shift) for axis in next_axes
            },
            probability=expansion.weights,
        )

    def _expand_columns(self, columns: Collection[int]) -> tuple[tuple[int, ...], Expansion]:
        """Return the axes that `columns` depend on, and their distribution with one source for each combination."""
        graph = self._graph
        inputs = graph.find_inputs(columns, self._axis_by_column)
        axes = tuple(sorted({self._axis_by_column[column] for column in inputs}))
        shape = self._get_shape(axes)
        graph.meter.check_work(prod(shape) * (len(inputs) + 1))
        limits.check_limit(prod(shape), limits.MAX_ROWS, "joint states within a step")
        coordinates = dict(zip(axes, np.indices(shape, np.int32).reshape(len(axes), prod(shape)), strict=True))
        states = {}
        for column in inputs:
            axis = self._axis_by_column[column]
            states[column] = self._domains[axis].columns[column][coordinates[axis]]
        table = JointTable(states, np.ones(prod(shape)))
        expansion = Expansion(graph.network.model.network, table, has_row_sources=True)
        request = ScheduleRequest(frozenset(inputs), frozenset(columns), frozenset())
        for _ in expansion.apply_schedule(graph.network.get_schedule(graph.step, request), {}):
            graph.meter.check_work(expansion.work)
        expansion.merge_rows()
        graph.meter.add_work(expansion.work)
        return axes, expansion

    def _list_next_columns(self, axes: Sequence[int]) -> list[int]:
        return [self._scope.get_next_column(column) for axis in axes for column in self._domains[axis].columns]

    def _get_shape(self, axes: Sequence[int]) -> list[int]:
        return [self._domains[axis].size for axis in axes]

    def _rank_axis(self, axis: int) -> int:
        """Return a sort key by which the action comes last, since a maximum over the actions reads along it."""
        return axis % len(self._domains)

    def _charge_table(self, shape: Sequence[int]) -> None:
        limits.check_limit(prod(shape), MAX_TABLE_SIZE, "entries in one table")
        self._graph.meter.add_work(prod(shape) // _ELEMENTS_PER_WORK)
