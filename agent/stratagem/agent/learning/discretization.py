"""Encoding of one text column as a discrete node: categories become states, and numbers get equal-frequency bins."""

from itertools import count
from typing import NamedTuple

import numpy as np

from stratagem.agent.errors import InvalidInput, format_unknown_name
from stratagem.agent.formats.networks.bayesian_network import NetworkVariable
from stratagem.agent.formats.networks.validation import MAX_NAME_LENGTH
from stratagem.agent.formats.tables.column_values import (
    canonicalize_label,
    factorize_texts,
    normalize_text,
    serialize_number,
)
from stratagem.agent.formats.tables.type_inference import NONE_LABEL, ParsedColumn, RowLocator
from stratagem.agent.learning.labels import LabelMode, LabelNotes, compute_category_key, is_missing_marker
from stratagem.agent.model.nodes import find_state
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, to_int_array

MAX_CATEGORIES = 64

_MAX_UNBINNED_INTEGERS = 8  # So few distinct integers are codes, and each is a state.
_MAX_UNPARSED_VALUES = 2  # So few distinct values are categories, even if they are numbers.


class TextColumn(NamedTuple):
    """A column of the data, with the settings for reading it.

    Attributes:
        name: The column's name as it is in the data.
        texts: [row] the values, with "" for a missing value.
        label_mode: How its spellings are compared.
        decimal_mark: The file's decimal mark, or None to infer it.
        locate_row: Gives the source of an error in a row.
    """

    name: str
    texts: list[str]
    label_mode: LabelMode
    decimal_mark: str | None
    locate_row: RowLocator


class EncodedColumn(NamedTuple):
    """A node without a definition, and [row] its state index in each row, or UNKNOWN."""

    variable: NetworkVariable
    states: Ints


class UnusableColumnError(Exception):
    """A column cannot become a node, and is to be left out. The message gives the reason."""


def infer_node(column: TextColumn, bin_count: int) -> EncodedColumn:
    """Derive a node and its states from a column that `resolve_labels` has cleaned.

    Args:
        column: The column.
        bin_count: The number of bins, if the column is numeric.

    Raises:
        UnusableColumnError: The column is empty, or contains dates, long texts or too many categories.
        InvalidInput: The column is numeric, and has an invalid or ambiguous value.
    """
    values, value_indices = factorize_texts(column.texts)
    labels = [value for value in values if value]
    if not labels:
        raise UnusableColumnError("it is empty")
    if column.label_mode != "exact" and len(labels) > _MAX_UNPARSED_VALUES:
        parsed_column = ParsedColumn(column.texts, column.decimal_mark)
        if not parsed_column.is_categorical:
            return _encode_numbers(column.name, _require_numbers(column, parsed_column, labels), bin_count)
    if len(values) > MAX_CATEGORIES + 1:  # The empty value is no category.
        raise UnusableColumnError(f"it has over {MAX_CATEGORIES} distinct values")
    if max(map(len, labels)) > MAX_NAME_LENGTH:
        raise UnusableColumnError(f"it has a value of over {MAX_NAME_LENGTH} characters")
    # A node's first state is its default, so `no`, `false` or `0` comes first.
    states = sorted(labels, key=lambda label: (canonicalize_label(label) != "0", compute_category_key(label), label))
    state_by_value = to_int_array(states.index(value) if value else UNKNOWN for value in values)
    return EncodedColumn(NetworkVariable(column.name, tuple(states)), state_by_value[value_indices])


def encode_with_node(column: TextColumn, variable: NetworkVariable) -> tuple[EncodedColumn, LabelNotes]:
    """Match a column's values to the states of a given node, by name or by its bin edges.

    A marker such as `NA` is a missing value only if it matches no state.

    Returns:
        The encoded column, and the spellings that were merged or read as missing.

    Raises:
        InvalidInput: A value matches no state, or is an ambiguous number.
    """
    values, value_indices = factorize_texts(column.texts, str.strip)
    state_by_value = np.full(len(values), UNKNOWN, np.int64)
    if variable.bin_edges:
        ParsedColumn(column.texts, column.decimal_mark).check_unambiguous(column.locate_row)
        state_by_value = _assign_bins(ParsedColumn(values, column.decimal_mark).numbers, variable.bin_edges)
    canonical_states = [canonicalize_label(state) for state in variable.states]
    notes = LabelNotes({}, {}, [])
    for index, value in enumerate(values):
        state = _match_state(value, variable.states, canonical_states, column.label_mode)
        if state is not None:
            state_by_value[index] = state
            if variable.states[state] != value:
                notes.merged[value] = variable.states[state]
        elif value and state_by_value[index] == UNKNOWN:
            has_value = value_indices == index
            if not is_missing_marker(value, column.label_mode):
                message = format_unknown_name("state", value, variable.states)
                raise InvalidInput(message, source=column.locate_row(int(has_value.argmax())))
            notes.missing[value] = int(has_value.sum())
    return EncodedColumn(variable, state_by_value[value_indices]), notes


def _match_state(value: str, states: tuple[str, ...], canonical_states: list[str], mode: LabelMode) -> int | None:
    """Return the index of the state that `value` names, if there is exactly one."""
    if mode == "exact":
        return states.index(value) if value in states else None
    state = find_state(value, states)
    canonical_value = canonicalize_label(value)
    if state is None and canonical_states.count(canonical_value) == 1:
        return canonical_states.index(canonical_value)
    return state


def _require_numbers(column: TextColumn, parsed_column: ParsedColumn, labels: list[str]) -> Floats:
    """Return [row] the numbers of a column that is not categorical, and whose distinct values are `labels`."""
    none_label = next((label for label in labels if normalize_text(label) == NONE_LABEL), None)
    if none_label and not parsed_column.are_dates:
        raise InvalidInput(
            f"{none_label!r} among numbers can mean zero or a missing value; replace it with a number, "
            f"or pass `--normalize-labels {column.name}` to read it as missing",
            source=column.locate_row(column.texts.index(none_label)),
        )
    numbers = parsed_column.require_numbers(column.locate_row)
    if parsed_column.are_dates:
        raise UnusableColumnError("it contains dates")
    return numbers


def _encode_numbers(name: str, numbers: Floats, bin_count: int) -> EncodedColumn:
    """Return a node with a state for each distinct number if there are few, and otherwise one for each bin."""
    is_missing = np.isnan(numbers)
    distinct_numbers, frequencies = np.unique(numbers[~is_missing], return_counts=True)
    are_codes = len(distinct_numbers) <= _MAX_UNBINNED_INTEGERS and not (distinct_numbers % 1).any()
    if are_codes or len(distinct_numbers) <= bin_count:
        variable = NetworkVariable(name, tuple(map(serialize_number, distinct_numbers.tolist())))
        return EncodedColumn(variable, np.where(is_missing, UNKNOWN, distinct_numbers.searchsorted(numbers)))
    bin_edges = tuple(
        _find_shortest_decimal(float(distinct_numbers[end]), float(distinct_numbers[end + 1]))
        for end in _find_bin_ends(frequencies, bin_count)
    )
    # State names contain no sign characters: the edge -1.5 gives `below_minus_1.5`.
    edge_names = [serialize_number(edge).replace("e+", "e").replace("-", "minus_") for edge in bin_edges]
    states = (f"below_{edge_names[0]}", *(f"from_{edge_name}" for edge_name in edge_names))
    return EncodedColumn(NetworkVariable(name, states, bin_edges=bin_edges), _assign_bins(numbers, bin_edges))


def _find_bin_ends(frequencies: Ints, bin_count: int) -> list[int]:
    """Return the index of the last value in each equal-frequency bin but the last.

    `frequencies` has the row count of each of more than `bin_count` sorted values. The frequency of a value is capped
    at that of one bin, so that the other values divide the remaining bins among them.
    """
    remaining_rows = int(frequencies.sum())
    remaining_bins = bin_count
    for frequency in np.sort(frequencies)[::-1].tolist():
        if frequency * remaining_bins <= remaining_rows:
            break
        remaining_rows -= frequency
        remaining_bins -= 1
    # Scaled to integers, so that ties are broken consistently and no two quantiles select the same boundary.
    boundaries = np.minimum(frequencies * remaining_bins, remaining_rows).cumsum()[:-1]
    return [int(np.abs(boundaries - quantile * remaining_rows).argmin()) for quantile in range(1, bin_count)]


def _find_shortest_decimal(low: float, high: float) -> float:
    """Return the rounding of the midpoint or of `high` that is in (`low`, `high`] and has the fewest digits."""
    candidates = (float(f"{target:.{digits}g}") for digits in count(1) for target in ((low + high) / 2, high))
    return next(candidate for candidate in candidates if low < candidate <= high)


def _assign_bins(numbers: Floats, bin_edges: tuple[float, ...]) -> Ints:
    """Return the bin of each number, or UNKNOWN for NaN. A bin includes its lower edge."""
    return np.where(np.isnan(numbers), UNKNOWN, np.searchsorted(bin_edges, numbers, "right"))
