"""The variables of one transition, and the tabulation of deterministic ones by ordered decision diagrams.

A function of many inputs, such as a bound on their sum, has far fewer distinct intermediate results than inputs. Its
diagram adds one input at a time, and merges the rows that agree in all columns that are still needed.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.runtime.arrays import Ints, States
from stratagem.agent.tabular.families import Family
from stratagem.agent.tabular.limits import WorkMeter
from stratagem.agent.tabular.row_keys import encode_rows, group_rows
from stratagem.agent.tabular.schedule import collect_ancestors
from stratagem.agent.tabular.step_network import StepNetwork

_OPERATION_WORK = 1000  # The fixed cost of adding one column or one input.
_ANCESTOR_WORK = 150


@dataclass(frozen=True, eq=False)
class Domain:
    """The joint values of some columns.

    Attributes:
        size: The number of values.
        columns: By column, its state [value].
    """

    size: int
    columns: Mapping[int, States]


class DiagramLevel(NamedTuple):
    """One input of a diagram: its `domain`, and the `rows` [row of the previous level, value] that it leads to."""

    domain: Domain
    rows: Ints


class OrderedDiagram(NamedTuple):
    """A deterministic function of some domains.

    Attributes:
        levels: The inputs, in their order. The first level has one previous row.
        outputs: By column, its state [row of the last level].
        row_count: The number of those rows.
    """

    levels: Sequence[DiagramLevel]
    outputs: Mapping[int, States]
    row_count: int

    def tabulate_labels[Label: np.generic](self, labels: NDArray[Label]) -> NDArray[Label]:
        """Return `labels` [last row] as a table with one axis for each level."""
        for level in reversed(self.levels):
            labels = labels[level.rows]
        return labels.reshape([level.domain.size for level in self.levels])

    def classify_first_input(self, labels: Ints) -> Ints:
        """Return a class [value of the first input], equal where `labels` [last row] are, whatever the other inputs."""
        for level in reversed(self.levels[1:]):
            branches = np.ascontiguousarray(labels[level.rows])
            labels = np.unique(branches.view(f"V{branches[0].nbytes}").ravel(), return_inverse=True)[1]
        classes: Ints = labels[self.levels[0].rows[0]]
        return classes


class StepGraph:
    """The variables of the transition at one step.

    Args:
        network: The mission's network.
        step: The step.
        meter: It is charged for all work.

    Attributes:
        network: The `network` argument.
        step: The `step` argument.
        meter: The `meter` argument.
        get_family: Returns the distribution of a column.
    """

    def __init__(self, network: StepNetwork, step: int, meter: WorkMeter) -> None:
        self.network = network
        self.step = step
        self.meter = meter
        self.get_family: Callable[[int], Family] = partial(network.get_column_family, step)

    def list_parents(self, column: int) -> list[int]:
        """Return the parents of `column`."""
        return [column - distance for distance in self.get_family(column).parent_distances]

    def list_ancestors(self, columns: Iterable[int], given: Collection[int]) -> list[int]:
        """Return `columns` and their ancestors in topological order, up to and without the `given` ones."""
        ancestors = list(collect_ancestors(columns, given, self.get_family))
        self.meter.add_work(_ANCESTOR_WORK * len(ancestors))
        return ancestors

    def find_stochastic_ancestors(self, columns: Iterable[int], given: Collection[int]) -> list[int]:
        """Return those of `list_ancestors` that are not functions of their parents."""
        ancestors = self.list_ancestors(columns, given)
        return [column for column in ancestors if self.get_family(column).max_outcome_count > 1]

    def find_inputs(self, columns: Collection[int], given: Collection[int]) -> set[int]:
        """Return the `given` columns on which `columns` depend."""
        parents = (parent for column in self.list_ancestors(columns, given) for parent in self.list_parents(column))
        return {column for column in (*columns, *parents) if column in given}

    def create_full_domain(self, columns: Sequence[int]) -> Domain:
        """Return all combinations of the states of `columns`, in lexicographic order."""
        radices = list(map(self.network.get_state_count, columns))
        states = np.indices(radices, np.int16).reshape(len(columns), -1)
        return Domain(states.shape[1], dict(zip(columns, states, strict=True)))

    def build_diagram(
        self, outputs: Collection[int], inputs: Mapping[int, Domain], first_input: Domain | None = None
    ) -> OrderedDiagram:
        """Return the diagram of the columns `outputs`.

        Args:
            outputs: The columns to compute.
            inputs: By column, the domain that supplies it. It must include the stochastic ancestors of `outputs`.
            first_input: The domain of the first level. The others follow in the order of their first use.

        Raises:
            NotTabularError: The work exceeds the meter's limit.
        """
        order = self.list_ancestors(outputs, inputs)
        last_uses = {parent: index for index, column in enumerate(order) for parent in self.list_parents(column)}
        last_uses |= dict.fromkeys(outputs, len(order))
        builder = _DiagramBuilder(self)
        if first_input:
            builder.add_input(first_input)
        for index, column in enumerate(order):
            builder.add_missing_inputs(self.list_parents(column), inputs)
            builder.add_column(column)
            builder.keep_columns([live for live in builder.columns if last_uses.get(live, -1) > index])
        builder.add_missing_inputs(outputs, inputs)
        return OrderedDiagram(builder.levels, builder.columns, builder.row_count)


class _DiagramBuilder:
    """The `levels` of a diagram under construction, and the `columns` of its last `row_count` rows."""

    def __init__(self, graph: StepGraph) -> None:
        self._graph = graph
        self.levels: list[DiagramLevel] = []
        self.columns: dict[int, States] = {}
        self.row_count = 1

    def add_missing_inputs(self, columns: Iterable[int], inputs: Mapping[int, Domain]) -> None:
        """Add a level for each domain of `inputs` that supplies one of the absent `columns`."""
        for column in columns:
            if column not in self.columns:
                self.add_input(inputs[column])

    def add_input(self, domain: Domain) -> None:
        """Merge equal rows, and replace each by one for each value of `domain`."""
        self._merge_rows()
        row_count = self.row_count * domain.size
        self._graph.meter.add_work(_OPERATION_WORK + row_count * (1 + len(self.columns) + len(domain.columns)) // 4)
        self.columns = {column: states.repeat(domain.size) for column, states in self.columns.items()}
        self.columns |= {column: np.tile(states, self.row_count) for column, states in domain.columns.items()}
        self.levels.append(DiagramLevel(domain, np.arange(row_count).reshape(self.row_count, domain.size)))
        self.row_count = row_count

    def add_column(self, column: int) -> None:
        """Compute a deterministic `column`, whose parents the rows have."""
        graph = self._graph
        graph.meter.add_work(_OPERATION_WORK + self.row_count)
        network = graph.network.model.network
        parent_states = [self.columns[parent] for parent in graph.list_parents(column)]
        leaves = graph.get_family(column).find_leaves(network, parent_states, self.row_count)
        self.columns[column] = network.entry_states[network.data_offsets[leaves]].astype(np.int16)

    def keep_columns(self, columns: Iterable[int]) -> None:
        """Drop all other columns."""
        self.columns = {column: self.columns[column] for column in columns}

    def _merge_rows(self) -> None:
        if not self.levels:
            return
        self._graph.meter.add_work(3 * self.row_count)
        radices = list(map(self._graph.network.get_state_count, self.columns))
        representatives, groups = group_rows(encode_rows(list(self.columns.values()), radices, self.row_count))
        self.columns = {column: states[representatives] for column, states in self.columns.items()}
        self.levels[-1] = self.levels[-1]._replace(rows=groups[self.levels[-1].rows])
        self.row_count = len(representatives)
