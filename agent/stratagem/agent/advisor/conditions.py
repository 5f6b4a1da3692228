"""A vectorized interpreter for the conditions of a rules file. No user text is executed as code.

A condition is a conjunction of predicates, one for each of its operators. A predicate compares two operands, each a
column of the people, a column of the jobs, or a constant. Its result is a degree of satisfaction from 0 to 1 for
each person-job pair. Operators on labels are evaluated once for each pair of distinct labels, and then looked up.
"""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.advisor.choice_set_parsing import require_columns
from stratagem.agent.advisor.rules import COLUMN_REFERENCE_PATTERN, Condition, Operator
from stratagem.agent.errors import InvalidInput, format_unknown_name
from stratagem.agent.formats.tables.column_values import (
    ColumnValues,
    canonicalize_label,
    convert_to_texts,
    factorize_texts,
)
from stratagem.agent.formats.tables.date_parsing import contains_dates
from stratagem.agent.formats.tables.table import normalize_column_name
from stratagem.agent.formats.tables.type_inference import ParsedColumn
from stratagem.agent.runtime.arrays import Bools, Floats, Ints

# The pairs to evaluate: row indices for the sides "person" and "job", which broadcast against each other.
PairIndices = Mapping[str, Ints]

_LIST_SEPARATOR_PATTERN = re.compile(r"[;|,]")
_COMPARISON_FUNCTIONS = {
    Operator.AT_LEAST: np.greater_equal,
    Operator.AT_MOST: np.less_equal,
    Operator.ABOVE: np.greater,
    Operator.BELOW: np.less,
}
_NUMERIC_OPERATORS = frozenset({*_COMPARISON_FUNCTIONS, Operator.NEAR, Operator.SCALE})
_VIOLATION_PHRASES = {
    Operator.EQUALS: "is not",
    Operator.DIFFERS: "is the same as",
    Operator.IN: "is not in",
    Operator.INCLUDES: "does not include",
    Operator.AT_LEAST: "is not at least",
    Operator.AT_MOST: "is not at most",
    Operator.ABOVE: "is not above",
    Operator.BELOW: "is not below",
}


class EntityTable(NamedTuple):
    """The people or the jobs, one in each row.

    Attributes:
        names: [row] The name of each person or job.
        columns: All columns by name, each [row].
    """

    names: list[str]
    columns: dict[str, ColumnValues]


class Operand:
    """A column of the people or of the jobs, or a constant, which is treated as a column with one row.

    Attributes:
        side: "person", "job", or "" for a constant.
        name: The normalized reference, such as `job.min_grade`, or the constant.
        values: [row] The values of the column.
    """

    def __init__(self, expression: str, tables: Mapping[str, EntityTable]) -> None:
        """Resolve `expression` against the tables of the sides "person" and "job".

        Raises:
            InvalidInput: If it refers to a column that does not exist.
        """
        self.side = ""
        self.name = expression
        self.values: ColumnValues = [expression]
        self._row_names = [""]
        reference = COLUMN_REFERENCE_PATTERN.fullmatch(expression)
        if reference:
            self.side = reference["side"].lower()
            table = tables[self.side]
            column_name = normalize_column_name(reference["column"])
            context = " from the jobs" if self.side == "job" else " from the people"
            require_columns(table.columns, [column_name], context)
            self.name = f"{self.side}.{column_name}"
            self.values = table.columns[column_name]
            self._row_names = table.names

    @cached_property
    def labels(self) -> tuple[list[str], Ints]:
        """The distinct canonical labels, and the index among them of each row's label."""
        return factorize_texts(self._texts, canonicalize_label)

    @cached_property
    def has_dates(self) -> bool:
        """Whether the values are dates."""
        return contains_dates(self.values)

    def select_rows(self, pairs: PairIndices) -> Ints:
        """Return the row of this operand for each pair, in a shape that broadcasts against the pairs."""
        return pairs[self.side] if self.side else np.zeros(1, np.int64)

    def find_missing(self, pairs: PairIndices, is_numeric: bool) -> Bools:
        """Return for which pairs the value is empty or, if `is_numeric`, a marker such as `none` or `NA`."""
        if is_numeric:
            return np.isnan(self.parse_numbers([]))[self.select_rows(pairs)]
        return np.array([not text for text in self._texts], np.bool_)[self.select_rows(pairs)]

    def parse_numbers(self, order: list[str]) -> Floats:
        """Return the values as numbers, [row], with NaN for a missing value.

        Args:
            order: Ordinal labels from the lowest to the highest. If there are any, a value's number is its rank.

        Raises:
            InvalidInput: If a value is not a number, or not in `order`.
        """
        if order:
            return self._parse_ranks(order)
        if isinstance(self.values, list):
            return ParsedColumn(self.values).require_numbers(self._format_location)
        return self.values

    def format_value(self, row: int) -> str:
        """Return the name of the column with its value in `row`, or the constant."""
        if not self.side:
            return self.name
        return f"{self.name} ({self._texts[row] or 'empty'})"

    @cached_property
    def _texts(self) -> list[str]:
        return [text.strip() for text in convert_to_texts(self.values)]

    def _parse_ranks(self, order: list[str]) -> Floats:
        """Return the position in `order` of each row's label."""
        rank_by_label = {canonicalize_label(label): rank for rank, label in enumerate(order)} | {"": np.nan}
        labels, label_indices = self.labels
        for label_index, label in enumerate(labels):
            if label not in rank_by_label:
                row = int((label_indices == label_index).argmax())
                raise InvalidInput(format_unknown_name("rank", label, order), source=self._format_location(row))
        return np.array([rank_by_label[label] for label in labels], np.float64)[label_indices]

    def _format_location(self, row: int) -> str:
        return f"{self.name} of {self._row_names[row]}" if self.side else "a value in the rules"


class Predicate:
    """One operator of a condition, bound to the columns that it compares."""

    def __init__(self, condition: Condition, operator: Operator, left: Operand, right: Operand) -> None:
        """Bind `operator` to its operands. `condition` supplies `within`, `scale`, `table` and `order`."""
        self._condition = condition
        self._operator = operator
        self._left = left
        self._right = right

    def compute_degrees(self, pairs: PairIndices) -> Floats:
        """Return the degree of satisfaction of each pair, from 0 to 1, or NaN where a value is missing.

        If a Boolean operator compares a person with a job, a missing value of the job is no requirement and gives 1.

        Raises:
            InvalidInput: If a numeric operator meets a text, or compares dates with plain numbers.
        """
        is_numeric = self._operator in _NUMERIC_OPERATORS
        degrees = self._compare_numbers(pairs) if is_numeric else self._compare_labels(pairs)
        has_plain_numbers = is_numeric and not self._condition.order
        is_left_missing = self._left.find_missing(pairs, has_plain_numbers)
        is_right_missing = self._right.find_missing(pairs, has_plain_numbers)
        degrees = np.where(is_left_missing | is_right_missing, np.nan, degrees)
        if self._operator.is_boolean and {self._left.side, self._right.side} == {"person", "job"}:
            is_requirement_missing = is_left_missing if self._left.side == "job" else is_right_missing
            return np.where(is_requirement_missing, 1.0, degrees)
        return degrees

    def format_violation(self, row_by_side: Mapping[str, int]) -> str:
        """Return why one pair, given by its row for "person" and for "job", violates this Boolean predicate."""
        left_text = self._left.format_value(row_by_side[self._left.side])
        right_text = self._right.format_value(row_by_side.get(self._right.side, 0))
        return f"{left_text} {_VIOLATION_PHRASES[self._operator]} {right_text}"

    def _compare_numbers(self, pairs: PairIndices) -> Floats:
        """Evaluate an operator on numbers, dates or ranks."""
        condition = self._condition
        left = self._left.parse_numbers(condition.order)[self._left.select_rows(pairs)]
        if self._operator is Operator.SCALE:
            worst, best = condition.scale
            return np.clip((left - worst) / (best - worst), 0, 1)
        right = self._right.parse_numbers(condition.order)[self._right.select_rows(pairs)]
        if self._left.has_dates != self._right.has_dates and not (np.isnan(left).all() or np.isnan(right).all()):
            dates = self._left if self._left.has_dates else self._right
            numbers = self._right if self._left.has_dates else self._left
            raise InvalidInput(f"{dates.name} holds dates and {numbers.name} plain numbers; write both like 2024-01-31")
        if self._operator is Operator.NEAR:
            return np.maximum(1 - np.abs(left - right) / (condition.within or 1), 0)
        return np.where(np.isnan(left) | np.isnan(right), np.nan, _COMPARISON_FUNCTIONS[self._operator](left, right))

    def _compare_labels(self, pairs: PairIndices) -> Floats:
        """Evaluate an operator on labels or lists of labels."""
        left_labels, left_indices = self._left.labels
        right_labels, right_indices = self._right.labels
        lookup_table = self._tabulate_degrees(left_labels, right_labels)
        left = left_indices[self._left.select_rows(pairs)]
        right = right_indices[self._right.select_rows(pairs)]
        return lookup_table[left, right]

    def _tabulate_degrees(self, left_labels: list[str], right_labels: list[str]) -> Floats:
        """Return the degree for each pair of distinct labels, [left label, right label]."""
        match self._operator:
            case Operator.EQUALS:
                return _build_matrix(left_labels, right_labels, lambda label: {label: 1})
            case Operator.DIFFERS:
                return 1 - _build_matrix(left_labels, right_labels, lambda label: {label: 1})
            case Operator.TO:
                table = {
                    canonicalize_label(key): {canonicalize_label(target): degree for target, degree in row.items()}
                    for key, row in self._condition.table.items()
                }
                return _build_matrix(left_labels, right_labels, lambda label: table.get(label, {}))
            case Operator.PREFERS:
                return _build_matrix(left_labels, right_labels, _compute_reciprocal_ranks)
            case Operator.IN:
                return _build_matrix(right_labels, left_labels, _compute_membership).T
            case _:
                return _tabulate_inclusion(left_labels, right_labels)


def build_predicates(condition: Condition, tables: Mapping[str, EntityTable]) -> list[Predicate]:
    """Return one predicate for each operator of `condition`, over the tables of the sides "person" and "job".

    Raises:
        InvalidInput: If the condition refers to a column that does not exist.
    """
    left = Operand(f"person.{condition.person}" if condition.person else f"job.{condition.job}", tables)
    return [
        Predicate(condition, operator, left, Operand(expression, tables))
        for operator, expression in condition.operands.items()
    ]


def _split_list(text: str) -> list[str]:
    """Return the distinct canonical labels of a list such as "a; b", in order."""
    items = _LIST_SEPARATOR_PATTERN.split(text)
    return list(dict.fromkeys(canonicalize_label(item) for item in items if item.strip()))


def _compute_membership(text: str) -> dict[str, float]:
    return dict.fromkeys(_split_list(text), 1)


def _compute_reciprocal_ranks(text: str) -> dict[str, float]:
    return {item: 1 / rank for rank, item in enumerate(_split_list(text), 1)}


def _tabulate_inclusion(left_lists: list[str], right_lists: list[str]) -> Floats:
    """Return 1 where the left list contains every item of the right list, else 0, as [left list, right list]."""
    items = list(dict.fromkeys(item for text in right_lists for item in _split_list(text)))
    is_absent = 1 - _build_matrix(left_lists, items, _compute_membership)
    is_required = _build_matrix(right_lists, items, _compute_membership)
    missing_counts = is_absent @ is_required.T
    return np.equal(missing_counts, 0).astype(np.float64)


def _build_matrix(
    row_labels: list[str], column_labels: list[str], get_entries: Callable[[str], Mapping[str, float]]
) -> Floats:
    """Return a dense [row, column] matrix. `get_entries` gives the nonzero entries of a row, by column label."""
    matrix = np.zeros((len(row_labels), len(column_labels)))
    column_by_label = {label: column for column, label in enumerate(column_labels)}
    for row, row_label in enumerate(row_labels):
        for column_label, entry in get_entries(row_label).items():
            if column_label in column_by_label:
                matrix[row, column_by_label[column_label]] = entry
    return matrix
