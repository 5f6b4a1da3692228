"""The E-step of expectation-maximization for a Bayesian network with missing values, as a compiled kernel.

The missing values of a row are partitioned into *blocks*: sets of nodes that are connected through shared tables. The
posterior of each block is computed exactly, by enumerating its joint states. A connected set with too many joint states
is split into several blocks, each conditioned on the others' latest samples, which is blocked Gibbs sampling.

All tables are concatenated into one flat array of *entries*. Table i belongs to node i, and its *family* is that node's
parents and the node itself.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Bools, Floats, Ints, States, compute_offsets, to_int_array
from stratagem.agent.runtime.jit import allocating_kernel, subroutine

MAX_BLOCK_STATES = 96  # Joint states. A single node may have more.


class TableLayout(NamedTuple):
    """The positions of all tables in the flat array, and the node-table incidence in CSR form in both directions.

    Attributes:
        cardinalities: [node] state counts.
        table_offsets: [table + 1] the first entry of each table.
        strides: [table, node] the distance between entries whose states of that node differ by 1; 0 outside the family.
        family_offsets: [table + 1] offsets into `family_nodes`.
        family_nodes: The nodes of each table's family.
        incidence_offsets: [node + 1] offsets into `incident_tables`.
        incident_tables: For each node, the tables whose families contain it.
    """

    cardinalities: Ints
    table_offsets: Ints
    strides: Ints
    family_offsets: Ints
    family_nodes: Ints
    incidence_offsets: Ints
    incident_tables: Ints


class _Workspace(NamedTuple):
    """Scratch arrays for the current row and block.

    Attributes:
        block_nodes: The block's nodes, as a prefix.
        block_tables: The tables that contain any of them, as a prefix.
        is_assigned: [node] whether it belongs to some block of the current row.
        last_block_id: [table] the latest block, numbered from 1, that has listed it.
        last_counted_row: [table] the latest row that has added to its counts, or -1.
        entries: [joint state, index in `block_tables`] the entry that the joint state selects.
        posterior: [joint state] the block's posterior distribution.
    """

    block_nodes: Ints
    block_tables: Ints
    is_assigned: Bools
    last_block_id: Ints
    last_counted_row: Ints
    entries: Ints
    posterior: Floats


class _BlockSize(NamedTuple):
    node_count: int
    table_count: int
    joint_state_count: int


def build_table_layout(cardinalities: Ints, families: Sequence[list[int]]) -> TableLayout:
    """Return the layout of row-major tables over `families` [table], each of which lists its child last."""
    node_count = len(cardinalities)
    strides = np.zeros((node_count, node_count), np.int64)
    for table, family in enumerate(families):
        stride = 1
        for node in reversed(family):
            strides[table, node] = stride
            stride *= cardinalities[node]
    incident_nodes, incident_tables = strides.T.nonzero()
    return TableLayout(
        cardinalities=cardinalities,
        table_offsets=compute_offsets(prod(cardinalities[family].tolist()) for family in families),
        strides=strides,
        family_offsets=compute_offsets(map(len, families)),
        family_nodes=to_int_array(node for family in families for node in family),
        incidence_offsets=compute_offsets(np.bincount(incident_nodes)),
        incident_tables=incident_tables.copy(),  # The kernel is compiled for contiguous arrays.
    )


def find_exactly_solvable_rows(is_missing: Bools, cardinalities: Ints) -> Bools:
    """Return [row] whether all missing values in `is_missing` [row, node] fit into one block, and need no sampling."""
    fits_one_block: Bools = is_missing @ np.log(cardinalities) <= np.log(MAX_BLOCK_STATES)
    return fits_one_block


def load_kernel() -> None:
    """Compile the kernel, or load it from the cache, by running it on no rows."""
    layout = build_table_layout(np.ones(1, np.int64), [[0]])
    no_rows = np.zeros((0, 1), np.int16)
    compute_expected_counts(layout, np.zeros(1), no_rows, no_rows.astype(np.bool_), np.zeros(0), 0)


@allocating_kernel
def compute_expected_counts(
    layout: TableLayout, log_probabilities: Floats, rows: States, is_missing: Bools, row_weights: Floats, seed: int
) -> tuple[Floats, float]:
    """Run the E-step, and resample the missing values of `rows` in place.

    Args:
        layout: The layout of the tables.
        log_probabilities: [entry] the current tables.
        rows: [row, node] state indices, with the previous sample in each missing position.
        is_missing: [row, node] whether the value is unobserved.
        row_weights: [row] how many cases the row represents.
        seed: The seed of the sampler.

    Returns:
        [entry] the expected counts, to which a row contributes only for the families in which it has a missing value;
        and the weighted sum of the blocks' posterior entropies, in nats.
    """
    np.random.seed(seed)
    node_count = len(layout.cardinalities)
    max_joint_states = max(MAX_BLOCK_STATES, int(layout.cardinalities.max()))
    workspace = _Workspace(
        np.zeros(node_count, np.int64),
        np.zeros(node_count, np.int64),
        np.zeros(node_count, np.bool_),
        np.zeros(node_count, np.int64),
        np.full(node_count, -1, np.int64),
        np.zeros((max_joint_states, node_count), np.int64),
        np.zeros(max_joint_states),
    )
    counts = np.zeros(len(log_probabilities))
    entropy = 0.0
    block_id = 0
    for row_index in range(len(rows)):
        row_weight = row_weights[row_index]
        workspace.is_assigned.fill(False)
        for first_node in range(node_count):
            if workspace.is_assigned[first_node] or not is_missing[row_index, first_node]:
                continue
            block_id += 1
            size = _build_block(layout, workspace, is_missing[row_index], first_node, block_id)
            _compute_block_posterior(layout, workspace, size, log_probabilities, rows[row_index])
            for index in range(size.table_count):
                table = workspace.block_tables[index]
                if workspace.last_counted_row[table] == row_index:  # An earlier block of this row shares the table.
                    continue
                workspace.last_counted_row[table] = row_index
                for joint_state in range(size.joint_state_count):
                    counts[workspace.entries[joint_state, index]] += row_weight * workspace.posterior[joint_state]
            for joint_state in range(size.joint_state_count):
                probability = workspace.posterior[joint_state]
                if probability > 0:
                    entropy -= row_weight * probability * np.log(probability)
            sampled_state = _invert_cdf(workspace.posterior, size.joint_state_count, np.random.random())
            _assign_joint_state(layout, workspace.block_nodes[: size.node_count], sampled_state, rows[row_index])
    return counts, entropy


@subroutine
def _build_block(
    layout: TableLayout, workspace: _Workspace, is_missing: Bools, first_node: int, block_id: int
) -> _BlockSize:
    """Collect a block by breadth-first search from `first_node`, over the unassigned missing nodes that fit."""
    workspace.block_nodes[0] = first_node
    workspace.is_assigned[first_node] = True
    node_count = 1
    table_count = 0
    joint_state_count = layout.cardinalities[first_node]
    expanded_count = 0
    while expanded_count < node_count:
        node = workspace.block_nodes[expanded_count]
        expanded_count += 1
        for incidence in range(layout.incidence_offsets[node], layout.incidence_offsets[node + 1]):
            table = layout.incident_tables[incidence]
            if workspace.last_block_id[table] == block_id:
                continue
            workspace.last_block_id[table] = block_id
            workspace.block_tables[table_count] = table
            table_count += 1
            for member in range(layout.family_offsets[table], layout.family_offsets[table + 1]):
                neighbor = layout.family_nodes[member]
                if workspace.is_assigned[neighbor] or not is_missing[neighbor]:
                    continue
                if joint_state_count * layout.cardinalities[neighbor] <= MAX_BLOCK_STATES:
                    workspace.block_nodes[node_count] = neighbor
                    workspace.is_assigned[neighbor] = True
                    node_count += 1
                    joint_state_count *= layout.cardinalities[neighbor]
    return _BlockSize(node_count, table_count, joint_state_count)


@subroutine
def _compute_block_posterior(
    layout: TableLayout, workspace: _Workspace, size: _BlockSize, log_probabilities: Floats, row: States
) -> None:
    """Fill the workspace's `entries` and `posterior`. It overwrites the block's values in `row`."""
    max_log_weight = -np.inf
    for joint_state in range(size.joint_state_count):
        _assign_joint_state(layout, workspace.block_nodes[: size.node_count], joint_state, row)
        log_weight = 0.0
        for index in range(size.table_count):
            entry = _find_entry(layout, workspace.block_tables[index], row)
            workspace.entries[joint_state, index] = entry
            log_weight += log_probabilities[entry]
        workspace.posterior[joint_state] = log_weight
        max_log_weight = max(max_log_weight, log_weight)
    total_weight = 0.0
    for joint_state in range(size.joint_state_count):
        workspace.posterior[joint_state] = np.exp(workspace.posterior[joint_state] - max_log_weight)
        total_weight += workspace.posterior[joint_state]
    for joint_state in range(size.joint_state_count):
        workspace.posterior[joint_state] /= total_weight


@subroutine
def _invert_cdf(probabilities: Floats, state_count: int, uniform_sample: float) -> int:
    """Return the first of `state_count` states whose cumulative probability reaches `uniform_sample`."""
    state = 0
    remainder = uniform_sample - probabilities[0]
    while remainder > 0 and state < state_count - 1:
        state += 1
        remainder -= probabilities[state]
    return state


@subroutine
def _find_entry(layout: TableLayout, table: int, row: States) -> int:
    """Return the index of the table's entry for the states in `row`."""
    entry: int = layout.table_offsets[table]
    for member in range(layout.family_offsets[table], layout.family_offsets[table + 1]):
        node = layout.family_nodes[member]
        entry += layout.strides[table, node] * row[node]
    return entry


@subroutine
def _assign_joint_state(layout: TableLayout, nodes: Ints, joint_state: int, row: States) -> None:
    """Decode `joint_state`, a mixed-radix number in which the first of `nodes` changes fastest, into `row`."""
    for node in nodes:
        row[node] = joint_state % layout.cardinalities[node]
        joint_state //= layout.cardinalities[node]
