"""Inserts a forward message into a pruned graph, so that the inference kernels need no special case for checkpoints.

Pruning sees each variable of the message as a *placeholder*: a root that has only the variable's support. The
placeholders that survive are the graph's first chance variables. Splicing replaces them by the message's tables, and
gives each parameter group that the result uses consecutive rows in the parameter samples.

Index arrays here often get `UNKNOWN` (-1) appended, so that indexing them with `UNKNOWN` or `LEAF` gives it back.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.forward_message import ForwardMessage, SelectedTables
from stratagem.agent.inference.belief.parameter_groups import ParameterGroup
from stratagem.agent.inference.graph import LEAF, Graph
from stratagem.agent.inference.parameters.grids import project_points
from stratagem.agent.inference.unrolling import PropagationResult
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.distributions import DiscreteMixture
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Ints, compute_offsets


class SplicedGraph(NamedTuple):
    """The result of `splice_message`.

    Attributes:
        graph: The graph with the message's tables.
        propagation: Refers to the new graph's variables and rows. All rows of a group have its first offset as their
            column.
        joint_distributions: For each group that the graph uses, by the offset of its first parameter.
        first_rows: The first row of each parameter of those groups, by offset.
    """

    graph: Graph
    propagation: PropagationResult
    joint_distributions: Mapping[int, DiscreteMixture]
    first_rows: Mapping[int, int]


class _VariableMap(NamedTuple):
    """The index of each variable in the spliced graph. Both arrays end with an extra `UNKNOWN`."""

    by_network_variable: Ints
    by_old_variable: Ints


def splice_message(
    model: CompiledMission,
    step: int,
    message: ForwardMessage,
    groups: Sequence[ParameterGroup],
    graph: Graph,
    propagation: PropagationResult,
) -> SplicedGraph:
    """Replace the placeholders of `graph` by the tables of `message`.

    Args:
        model: The compiled mission.
        step: The step of the checkpoint. The chance variables of `graph` up to this step are the placeholders.
        message: The checkpoint's forward message.
        groups: The parameter groups of `message`.
        graph: The pruned graph of the window after the checkpoint.
        propagation: The result of pruning. Its `has_nonconjugate_evidence` is updated in place.
    """
    is_placeholder = graph.network_variable[graph.input_count :] < model.get_variable(step + 1, 0)
    placeholders = slice(graph.input_count, graph.input_count + int(np.count_nonzero(is_placeholder)))
    used_variables = graph.network_variable[placeholders]
    evidence_ancestors = used_variables[graph.is_plan_independent[placeholders]]
    selected = message.select_tables(used_variables.tolist(), evidence_ancestors.tolist())

    variable_map = _map_variables(graph, propagation, placeholders, selected)
    substitutes = _assign_network_variables(model, step, selected)
    graph = _replace_placeholders(graph, placeholders, selected, substitutes, variable_map)
    propagation = propagation._replace(graph_index=variable_map.by_network_variable[:-1])
    if not groups:
        return SplicedGraph(graph, propagation, {}, {})
    allocator = _RowAllocator(propagation, selected)
    for group in groups:
        allocator.add_group(group)
    return allocator.build_result(graph)


def _map_variables(
    graph: Graph, propagation: PropagationResult, placeholders: slice, selected: SelectedTables
) -> _VariableMap:
    """Return the variables' indices once the `selected` tables have replaced the `placeholders` of `graph`."""
    tables = selected.tables
    shift = len(tables.variable) - (placeholders.stop - placeholders.start)
    by_network_variable = np.append(propagation.graph_index, UNKNOWN)
    by_network_variable[by_network_variable >= placeholders.stop] += shift
    is_hidden = tables.observed_state == UNKNOWN
    by_network_variable[tables.variable[is_hidden]] = placeholders.start + np.flatnonzero(is_hidden)
    by_old_variable = np.append(np.arange(len(graph.state_count)), UNKNOWN)
    by_old_variable[placeholders.stop : -1] += shift
    by_old_variable[placeholders] = by_network_variable[graph.network_variable[placeholders]]
    return _VariableMap(by_network_variable, by_old_variable)


def _assign_network_variables(model: CompiledMission, step: int, selected: SelectedTables) -> Ints:
    """Return substitute network variables [table] that increase with the tables' order, and end at `step`.

    The edges of a message may point back in time, but the users of a graph expect parents at earlier steps. The
    substitutes use only the message's nodes. A virtual-evidence node shares the substitute of its variable.
    """
    tables = selected.tables
    is_hidden = tables.observed_state == UNKNOWN
    _, table_nodes = model.split_variable(tables.variable)
    descending_nodes = np.unique(table_nodes)[::-1]
    distances_from_end = np.count_nonzero(is_hidden) - is_hidden.cumsum()
    steps_back, node_indices = np.divmod(distances_from_end, max(len(descending_nodes), 1))
    variables: Ints = model.get_variable(step - steps_back, descending_nodes[node_indices])
    return variables


def _replace_placeholders(
    graph: Graph, placeholders: slice, selected: SelectedTables, network_variables: Ints, variable_map: _VariableMap
) -> Graph:
    """Return `graph` with the `selected` tables, as `network_variables`, instead of its `placeholders`."""
    tables = selected.tables
    by_network_variable, by_old_variable = variable_map

    def replace_slice[Array: (Ints, Bools)](old: Array, new: Array) -> Array:
        return np.concatenate((old[: placeholders.start], new, old[placeholders.stop :]))

    # A placeholder's diagram is a single leaf, and inputs have no diagram, so the placeholders' data come first.
    removed_node_count = placeholders.stop - placeholders.start
    removed_entry_count = graph.state_count[placeholders].sum()

    # The offsets in the tables are relative to each variable, and those in a graph are absolute.
    node_tables = np.arange(len(tables.variable)).repeat(tables.node_count)
    first_entries = compute_offsets(tables.entry_count)[node_tables]
    first_branches = compute_offsets(tables.branch_count)[node_tables]
    table_node_offsets = tables.node_offset + np.where(tables.tested_variable == LEAF, first_entries, first_branches)
    table_branch_targets = tables.branch_target + compute_offsets(tables.node_count)[:-1].repeat(tables.branch_count)

    old_tested_variables = graph.tested_variable[removed_node_count:]
    entry_shift = len(tables.probability) - removed_entry_count
    old_offset_shifts = np.where(old_tested_variables == LEAF, entry_shift, len(tables.branch_target))
    old_node_offsets = graph.node_offset[removed_node_count:] + old_offset_shifts
    old_branch_targets = graph.branch_target + len(tables.tested_variable) - removed_node_count
    old_parents = graph.parents[: graph.parent_start[-1]]

    state_counts = replace_slice(graph.state_count, tables.state_count)
    return graph._replace(
        network_variable=replace_slice(graph.network_variable, network_variables),
        state_count=state_counts,
        slot_start=compute_offsets(state_counts),
        observed_state=replace_slice(graph.observed_state, tables.observed_state),
        evidence_action=replace_slice(graph.evidence_action, np.full(len(network_variables), UNKNOWN)),
        is_plan_independent=replace_slice(graph.is_plan_independent, selected.has_evidence),
        parent_start=compute_offsets(replace_slice(np.diff(graph.parent_start), tables.parent_count)),
        parents=np.append(by_network_variable[tables.parents], by_old_variable[old_parents]),
        diagram_start=compute_offsets(replace_slice(np.diff(graph.diagram_start), tables.node_count)),
        tested_variable=np.append(by_network_variable[tables.tested_variable], by_old_variable[old_tested_variables]),
        node_offset=np.append(table_node_offsets, old_node_offsets),
        branch_target=np.append(table_branch_targets, old_branch_targets),
        probability=np.append(tables.probability, graph.probability[removed_entry_count:]),
        parameter_row=np.append(np.full(len(tables.probability), UNKNOWN), graph.parameter_row[removed_entry_count:]),
    )


class _RowAllocator:
    """Assigns rows of the parameter samples to the groups that a spliced graph uses.

    A group gets new rows after the existing ones: first for its labels, which supersede any old rows of those, and then
    for the table entries that depend on it. `build_result` drops the superseded rows and sorts the others by column.
    """

    def __init__(self, propagation: PropagationResult, selected: SelectedTables) -> None:
        self._propagation = propagation
        self._tables = selected.tables
        self._entry_has_evidence = selected.has_evidence.repeat(selected.tables.entry_count)
        self._row_count = len(propagation.parameter_columns)
        self._row_columns = [propagation.parameter_columns]  # To be concatenated.
        self._row_by_column = np.full(len(propagation.has_nonconjugate_evidence), UNKNOWN)
        self._row_by_column[propagation.parameter_columns] = np.arange(self._row_count)
        self._row_by_table_entry = np.full(len(selected.tables.probability), UNKNOWN)
        self._joint_distributions: dict[int, DiscreteMixture] = {}
        self._grouped_offsets: list[int] = []

    def add_group(self, group: ParameterGroup) -> None:
        """Allocate rows for `group`, unless neither the tables nor the window use it."""
        parts = {scope: part for scope, part in self._tables.grid_values.items() if scope[0] in group.weights.scope}
        label_columns = group.list_columns()
        if not parts and (self._row_by_column[label_columns] == UNKNOWN).all():
            return
        first_row = self._row_count
        self._row_by_column[label_columns] = first_row + np.arange(len(label_columns))
        self._row_count += len(label_columns)
        has_evidence = self._propagation.has_nonconjugate_evidence[label_columns].any()
        for part in parts.values():
            self._row_by_table_entry[part.entries] = self._row_count + part.columns
            self._row_count += part.values.shape[1]
            has_evidence |= self._entry_has_evidence[part.entries].any()
        self._propagation.has_nonconjugate_evidence[label_columns] = has_evidence

        first_offset = group.offsets[0]
        self._row_columns.append(np.full(self._row_count - first_row, first_offset))
        table_values = [part.values[project_points(group.weights, scope)] for scope, part in parts.items()]
        self._joint_distributions[first_offset] = group.build_joint_distribution(table_values)
        self._grouped_offsets += group.offsets

    def build_result(self, graph: Graph) -> SplicedGraph:
        """Return the spliced `graph`, whose first entries are those of the tables, with its final rows."""
        current_rows = self._row_by_column[self._propagation.parameter_columns]  # [old row]
        superseded_rows = np.flatnonzero(current_rows != np.arange(len(current_rows)))
        columns = np.concatenate(self._row_columns)
        kept_rows = np.setdiff1d(np.arange(self._row_count), superseded_rows)
        kept_rows = kept_rows[columns[kept_rows].argsort(kind="stable")]
        final_rows = np.full(self._row_count + 1, UNKNOWN)
        final_rows[kept_rows] = np.arange(len(kept_rows))

        old_entry_rows = graph.parameter_row[len(self._row_by_table_entry) :]
        entry_rows = np.append(self._row_by_table_entry, np.append(current_rows, UNKNOWN)[old_entry_rows])
        return SplicedGraph(
            graph=graph._replace(parameter_row=final_rows[entry_rows]),
            propagation=self._propagation._replace(parameter_columns=columns[kept_rows]),
            joint_distributions=self._joint_distributions,
            first_rows={offset: final_rows.item(self._row_by_column[offset]) for offset in self._grouped_offsets},
        )
