"""Loading of the training data, and its encoding as a matrix of state indices with one column for each node."""

from collections.abc import Collection
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stratagem.agent.errors import FieldPath, InvalidInput, format_unknown_name
from stratagem.agent.formats.networks.bayesian_network import Network, NetworkVariable
from stratagem.agent.formats.tables.column_values import convert_to_texts, serialize_number
from stratagem.agent.formats.tables.csv_reader import load_text_columns
from stratagem.agent.formats.tables.table import normalize_column_name
from stratagem.agent.learning.discretization import (
    EncodedColumn,
    TextColumn,
    UnusableColumnError,
    encode_with_node,
    infer_node,
)
from stratagem.agent.learning.labels import LabelMode, LabelNotes, resolve_labels
from stratagem.agent.learning.messages import Learning
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, States, to_int_array

_MAX_INFERRED_NODES = 100  # For structure learning.
_MIN_MISSPELLING_SIMILARITY = 0.75  # The `difflib` ratio at which a column's name may be a misspelled node.


@dataclass
class Dataset:
    """The encoded training data.

    Attributes:
        nodes: Each node with its states in the rows, by node name. Their order defines the node indices.
        unused_columns: The reason for each column that has no node.
        label_notes: The decisions about each column's spellings, by column name.
    """

    nodes: dict[str, EncodedColumn] = field(default_factory=dict)
    unused_columns: dict[str, str] = field(default_factory=dict)
    label_notes: dict[str, LabelNotes] = field(default_factory=dict)

    @property
    def cardinalities(self) -> Ints:
        """[node] state counts."""
        return to_int_array(len(node.variable.states) for node in self.nodes.values())

    def build_state_matrix(self) -> States:
        """Return [row, node] state indices or UNKNOWN, in column-major order, without the rows that have no value."""
        rows = np.column_stack([node.states for node in self.nodes.values()]).astype(np.int16)
        return np.asfortranarray(rows[(rows != UNKNOWN).any(axis=1)])


def load_dataset(data: Any, source: str, structure: Network | None, options: Learning) -> Dataset:
    """Read and encode the training data.

    Args:
        data: The path of a CSV file, or anything that `pandas.DataFrame` accepts.
        source: The name of the data in error messages.
        structure: A network whose nodes and states the columns must match, or None to derive nodes from the columns.
        options: The columns to ignore, the label modes and the bin count.

    Raises:
        InvalidInput: The data is malformed or does not fit the structure, or an option names an unknown column.
    """
    if isinstance(data, str | Path):
        csv_columns, decimal_mark = load_text_columns(data, structure.variables if structure else ())
        texts_by_name = {name: convert_to_texts(values) for name, values in csv_columns.items()}
    else:
        texts_by_name = _convert_frame_to_texts(data)
        decimal_mark = None
    label_modes = _resolve_label_modes(options, texts_by_name)
    columns = {
        name: TextColumn(name, texts, label_modes[name], decimal_mark, partial(_format_row_source, source, name))
        for name, texts in texts_by_name.items()
    }
    for name in options.ignore:
        del columns[resolve_column_name(name, columns, ("ignore",))]
    if structure:
        return _encode_with_structure(columns, structure, source)
    return _encode_with_inferred_nodes(columns, options.bins, source)


def resolve_column_name(name: str, column_names: Collection[str], field_path: FieldPath) -> str:
    """Return the column that equals `name`, exactly or after normalization; or raise `InvalidInput` at `field_path`."""
    if name in column_names:
        return name
    column_by_normalized_name = {normalize_column_name(column): column for column in column_names}
    if normalize_column_name(name) not in column_by_normalized_name:
        raise InvalidInput(format_unknown_name("column", name, column_names), field_path)
    return column_by_normalized_name[normalize_column_name(name)]


def _convert_frame_to_texts(data: Any) -> dict[str, list[str]]:
    """Return the columns of a data frame, or of an equivalent object, as text, with "" for a missing value."""
    import pandas as pd  # It is slow to import.

    try:
        frame = pd.DataFrame(data)
    except TypeError, ValueError:
        raise InvalidInput("give each column a list, with a value for each row", ("data",)) from None
    texts_by_name = {}
    for name, series in frame.items():
        values = series.astype(object).where(series.notna(), "")
        texts_by_name[str(name)] = [
            serialize_number(value) if isinstance(value, float) else str(value) for value in values
        ]
    return texts_by_name


def _format_row_source(source: str, column_name: str, row: int) -> str:
    return f"{source}: row {row + 1:,} of {column_name}"


def _resolve_label_modes(options: Learning, column_names: Collection[str]) -> dict[str, LabelMode]:
    """Return the label mode of each column."""
    modes: dict[str, LabelMode] = dict.fromkeys(column_names, "auto")
    for name in options.exact_labels:
        modes[resolve_column_name(name, column_names, ("exact_labels",))] = "exact"
    for name in options.normalize_labels:
        column_name = resolve_column_name(name, column_names, ("normalize_labels",))
        if modes[column_name] == "exact":
            raise InvalidInput(f"{column_name!r} is also in exact_labels; keep one", ("normalize_labels",))
        modes[column_name] = "normalize"
    return modes


def _encode_with_structure(columns: dict[str, TextColumn], structure: Network, source: str) -> Dataset:
    """Encode the columns as the structure's nodes. A node without a column is latent, if that is plausible."""
    if not structure.is_static_bayesian_network:
        message = "has decisions, utilities or time slices; give a network with only static chance nodes"
        raise InvalidInput(message, ("structure",))
    normalized_names = {normalize_column_name(name) for name in columns}
    column_name_by_node = {
        node: resolve_column_name(node, columns, ())
        for node in structure.variables
        if normalize_column_name(node) in normalized_names
    }
    unused_names = [name for name in columns if name not in column_name_by_node.values()]
    dataset = Dataset(unused_columns=dict.fromkeys(unused_names, "the structure has no such node"))
    row_count = max((len(column.texts) for column in columns.values()), default=0)
    for node, variable in structure.variables.items():
        if node in column_name_by_node:
            column = columns[column_name_by_node[node]]
            encoded_column, label_notes = encode_with_node(column, variable)
            dataset.nodes[node] = encoded_column
            dataset.label_notes[column.name] = label_notes
        elif _is_plausibly_latent(variable, structure, unused_names):
            dataset.nodes[node] = EncodedColumn(variable, np.full(row_count, UNKNOWN))
        else:
            message = format_unknown_name("column", node, unused_names or columns)
            raise InvalidInput(f"{message} (if the node is latent, add an empty column for it)", source=source)
    return dataset


def _is_plausibly_latent(variable: NetworkVariable, structure: Network, unused_names: list[str]) -> bool:
    """Return whether a node with no column links other nodes, and no unused column looks like a misspelling of it."""
    child_count = sum(variable.name in other.parents for other in structure.variables.values())
    arc_count = child_count + len(variable.parents)
    if child_count == 0 or arc_count == 1:
        return False
    candidates = [normalize_column_name(name) for name in unused_names]
    return not get_close_matches(normalize_column_name(variable.name), candidates, cutoff=_MIN_MISSPELLING_SIMILARITY)


def _encode_with_inferred_nodes(columns: dict[str, TextColumn], bin_count: int, source: str) -> Dataset:
    """Derive a node from each usable column."""
    dataset = Dataset()
    for name, column in columns.items():
        other_columns = (other.texts for other in columns.values() if other is not column)
        labels, label_notes = resolve_labels(column.texts, column.label_mode, other_columns)
        try:
            node = infer_node(column._replace(texts=labels), bin_count)
        except UnusableColumnError as error:
            dataset.unused_columns[name] = str(error)
            continue
        dataset.nodes[name] = node
        # That `1.0` was read as `1` is not worth reporting for a binned number.
        dataset.label_notes[name] = label_notes._replace(merged={}) if node.variable.bin_edges else label_notes
    if not 0 < len(dataset.nodes) <= _MAX_INFERRED_NODES:
        message = f"has {len(dataset.nodes)} usable columns; give from 1 to {_MAX_INFERRED_NODES}, or a structure"
        raise InvalidInput(message, source=source)
    return dataset
