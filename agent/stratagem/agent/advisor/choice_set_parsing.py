"""Validates a long-format table, with one row for each candidate, and groups its rows into `ChoiceSets`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from stratagem.agent.advisor.choice_sets import ChoiceSets, select_texts, select_values
from stratagem.agent.errors import InvalidInput
from stratagem.agent.formats.tables.column_values import (
    ColumnValues,
    canonicalize_label,
    convert_to_texts,
    factorize_texts,
)
from stratagem.agent.formats.tables.table import Table
from stratagem.agent.runtime.arrays import Floats, Ints, compute_offsets

_KEY_COLUMNS = ("case", "person", "candidate", "chosen")
_MAX_ROW_COUNT = 5_000_000
_MAX_FEATURE_MAGNITUDE = 1e100  # Squares of larger values could overflow.
_MIN_COLUMN_SIMILARITY = 0.75  # The `difflib` ratio from which a column is suggested.
_MAX_LISTED_COLUMNS = 12
_MAX_QUOTED_CHARACTERS = 60

# Spreadsheets export the integer id 17 as "17.0" or "17,0".
_INTEGER_AS_DECIMAL_PATTERN = re.compile(r"(-?\d+)[.,]0")
# By canonical label, in which true and yes are "1", and false and no are "0".
_CHOSEN_BY_LABEL = {"1": 1, "x": 1, "y": 1, "0": 0, "n": 0, "": 0}


class NameColumn(NamedTuple):
    """A factorized column of names.

    Attributes:
        names: The distinct names, in order of first occurrence.
        codes: [row] The index of each row's name in `names`.
    """

    names: list[str]
    codes: Ints


def parse_choice_sets(table: Table, has_choices: bool = False) -> ChoiceSets:
    """Group the rows of `table` by case, in order of first occurrence.

    Args:
        table: The columns `case`, `person`, `candidate` and `chosen`, and any features.
        has_choices: Whether the table holds decisions. If not, only `candidate` is required: the default is one case,
            the person defaults to the case id, and nothing is chosen.

    Raises:
        InvalidInput: If a key column or a name is missing, a case has two persons or a duplicate candidate, or a
            value is invalid.
    """
    columns = table.to_dict()
    row_count = len(table)
    if not 0 < row_count <= _MAX_ROW_COUNT:
        raise InvalidInput(f"the table must have from 1 to {_MAX_ROW_COUNT:,} rows, got {row_count:,}")
    require_columns(columns, _KEY_COLUMNS if has_choices else ["candidate"])
    has_case_column = "case" in columns
    cases = parse_name_column(columns, "case") if has_case_column else NameColumn(["1"], np.zeros(row_count, np.int64))
    persons = parse_name_column(columns, "person") if "person" in columns else cases
    candidates = parse_name_column(columns, "candidate")

    row_order = cases.codes.argsort(kind="stable")
    offsets = compute_offsets(np.bincount(cases.codes))
    person_by_case = persons.codes[row_order[offsets[:-1]]]
    _validate_one_person_per_case(cases, persons, person_by_case)
    _validate_unique_candidates(cases, candidates, has_case_column)

    features = {name: values for name, values in columns.items() if name not in _KEY_COLUMNS}
    is_grouped = len(cases.names) == 1 or (cases.codes[1:] >= cases.codes[:-1]).all()
    if not is_grouped:
        features = {name: select_values(values, row_order) for name, values in features.items()}
    choice_sets = ChoiceSets(
        ids=cases.names,
        persons=select_texts(persons.names, person_by_case),
        offsets=offsets,
        candidates=select_texts(candidates.names, candidates.codes[row_order]),
        columns=features,
        chosen=np.zeros(row_count),
    )
    _validate_magnitudes(choice_sets)
    if not has_choices:
        return choice_sets
    return replace(choice_sets, chosen=_parse_chosen(choice_sets, select_values(columns["chosen"], row_order)))


def parse_name_column(columns: Mapping[str, ColumnValues], column_name: str) -> NameColumn:
    """Factorize a column of names, which are case-sensitive.

    Raises:
        InvalidInput: If the column is missing, or a name is empty.
    """
    require_columns(columns, [column_name])
    names, codes = factorize_texts(convert_to_texts(columns[column_name]), _normalize_name)
    if "" in names:
        row = (codes == names.index("")).argmax()
        raise InvalidInput(f"row {row + 1} has no {column_name}; fill it in, or remove the row")
    return NameColumn(names, codes)


def require_columns(available: Collection[str], required: Collection[str], context: str = "") -> None:
    """Check that every name in `required` is in `available`.

    Args:
        available: The names of the columns of a table.
        required: The names that must be among them.
        context: Text that follows "is missing" in the error message.

    Raises:
        InvalidInput: For the first missing column, with a similar name if there is one.
    """
    for name in required:
        if name in available:
            continue
        other_columns = {column.casefold(): column for column in available if column not in required}
        if matches := get_close_matches(name.casefold(), other_columns, n=1, cutoff=_MIN_COLUMN_SIMILARITY):
            hint = f"did you mean {other_columns[matches[0]]!r}?"
        else:
            required_columns = ", ".join(list(required)[:_MAX_LISTED_COLUMNS])
            listed_columns = ", ".join(list(available)[:_MAX_LISTED_COLUMNS]) or "none"
            hint = f"add it (the columns are: {listed_columns}; required: {required_columns})"
        raise InvalidInput(f"the column {name!r} is missing{context}; {hint}")


def _normalize_name(text: str) -> str:
    """Strip whitespace and a decimal zero, and apply Unicode normalization."""
    text = normalize("NFC", text.strip())
    # The suffix test avoids the regular expression for most names.
    match = _INTEGER_AS_DECIMAL_PATTERN.fullmatch(text) if text.endswith("0") else None
    return match[1] if match else text


def _validate_one_person_per_case(cases: NameColumn, persons: NameColumn, person_by_case: Ints) -> None:
    """Reject a row whose person differs from that of the first row of its case."""
    is_mismatch = persons.codes != person_by_case[cases.codes]
    if is_mismatch.any():
        row = is_mismatch.argmax()
        case_index = cases.codes[row]
        first_person = persons.names[person_by_case[case_index]]
        second_person = persons.names[persons.codes[row]]
        raise InvalidInput(
            f"case {cases.names[case_index]} has two persons, {first_person} and {second_person}; "
            "use a separate case id for each person"
        )


def _validate_unique_candidates(cases: NameColumn, candidates: NameColumn, has_case_column: bool) -> None:
    """Reject a case that lists a candidate twice."""
    candidate_count = len(candidates.names)
    if candidate_count == len(candidates.codes):
        return
    pair_keys = np.sort(cases.codes * candidate_count + candidates.codes)
    is_duplicate = np.diff(pair_keys) == 0
    if is_duplicate.any():
        case_index, candidate_index = divmod(pair_keys[is_duplicate.argmax()], candidate_count)
        hint = "keep one row" if has_case_column else "add the column `case`"
        raise InvalidInput(
            f"case {cases.names[case_index]} has the candidate {candidates.names[candidate_index]} twice; {hint}"
        )


def _validate_magnitudes(choice_sets: ChoiceSets) -> None:
    """Reject a numeric feature value that is too large to standardize."""
    for name, values in choice_sets.columns.items():
        if isinstance(values, list):
            continue
        is_too_large = np.abs(values) > _MAX_FEATURE_MAGNITUDE
        if is_too_large.any():
            row = int(is_too_large.argmax())
            raise InvalidInput(
                f"the magnitude must be at most {_MAX_FEATURE_MAGNITUDE:g}, got {values[row]:g}; "
                "correct the value, or leave it empty",
                source=choice_sets.format_location(row, name),
            )


def _parse_chosen(choice_sets: ChoiceSets, values: ColumnValues) -> Floats:
    """Convert the column `chosen`, in the row order of `choice_sets`, to 0 and 1."""
    labels, label_indices = factorize_texts(convert_to_texts(values), canonicalize_label)
    for label_index, label in enumerate(labels):
        if label not in _CHOSEN_BY_LABEL:
            row = int((label_indices == label_index).argmax())
            raise InvalidInput(
                f"expected 1 or 0, got {label[:_MAX_QUOTED_CHARACTERS]!r}",
                source=choice_sets.format_location(row, "chosen"),
            )
    return np.array([_CHOSEN_BY_LABEL[label] for label in labels], np.float64)[label_indices]
