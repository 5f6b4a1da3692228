"""Discrete choice data in long format: a ragged array of cases, with one row for each candidate.

The rows of a case are contiguous, and `offsets` delimits them as in a compressed sparse row (CSR) matrix. A column
is a float array, in which NaN is a missing value, or a list of texts, in which "" is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from itertools import chain, pairwise
from typing import Self
from zlib import crc32

import numpy as np

from stratagem.agent.formats.tables.column_values import (
    ColumnValues,
    canonicalize_label,
    convert_to_texts,
    factorize_texts,
)
from stratagem.agent.formats.tables.table import Table
from stratagem.agent.formats.tables.type_inference import ParsedColumn
from stratagem.agent.runtime.arrays import Floats, Ints, compute_offsets, concatenate_ranges

_FINGERPRINT_BYTES = 12


@dataclass(frozen=True)
class ChoiceSets:
    """A sequence of cases with their candidates, feature columns and choices. `len` gives the number of cases.

    Attributes:
        ids: [case] The id of each case.
        persons: [case] The subject of each case, by which cross-validation groups.
        offsets: [case + 1] The first row of each case, and then the row count.
        candidates: [row] The name of each candidate.
        columns: The other columns by name, each [row].
        chosen: [row] 1 if the candidate was chosen, else 0.
    """

    ids: list[str]
    persons: list[str]
    offsets: Ints
    candidates: list[str]
    columns: dict[str, ColumnValues]
    chosen: Floats

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def sizes(self) -> Ints:
        """[case] The number of candidates."""
        return self.offsets[1:] - self.offsets[:-1]

    @cached_property
    def case_indices(self) -> Ints:
        """[row] The index of the case that contains the row."""
        return np.arange(len(self)).repeat(self.sizes)

    def iterate_row_slices(self) -> Iterator[slice]:
        """Yield the rows of each case as a slice."""
        return (slice(start, end) for start, end in pairwise(self.offsets.tolist()))

    def select_cases(self, case_indices: Ints) -> Self:
        """Return a copy that has the given cases, in the given order."""
        sizes = self.sizes[case_indices]
        rows = concatenate_ranges(self.offsets[case_indices], sizes)
        return type(self)(
            ids=select_texts(self.ids, case_indices),
            persons=select_texts(self.persons, case_indices),
            offsets=compute_offsets(sizes),
            candidates=select_texts(self.candidates, rows),
            columns={name: select_values(values, rows) for name, values in self.columns.items()},
            chosen=self.chosen[rows],
        )

    def iterate_batches(self, max_row_count: int) -> Iterator[Self]:
        """Yield the cases in consecutive batches of about `max_row_count` rows. No case is split."""
        row_count = self.offsets[-1]
        if row_count <= max_row_count:
            yield self
            return
        row_boundaries = np.append(np.arange(0, row_count, max_row_count), row_count)
        case_boundaries = np.unique(self.offsets.searchsorted(row_boundaries))
        for start, end in pairwise([*case_boundaries[:-1], len(self)]):
            yield self.select_cases(np.arange(start, end))

    def iterate_cases(self) -> Iterator[Self]:
        """Yield each case as a `ChoiceSets` of length 1."""
        for case_id, person, rows in zip(self.ids, self.persons, self.iterate_row_slices(), strict=True):
            yield type(self)(
                ids=[case_id],
                persons=[person],
                offsets=np.array([0, rows.stop - rows.start]),
                candidates=self.candidates[rows],
                columns={name: values[rows] for name, values in self.columns.items()},
                chosen=self.chosen[rows],
            )

    def varies_within_cases(self, values: ColumnValues) -> bool:
        """Return whether some case has two different values in the column `values`, [row]. NaN is ignored."""
        comparable = factorize_texts(values)[1] if isinstance(values, list) else values
        minima = np.fmin.reduceat(comparable, self.offsets[:-1])
        maxima = np.fmax.reduceat(comparable, self.offsets[:-1])
        return bool((minima < maxima).any())

    def has_timestamps(self) -> bool:
        """Return whether the column `time` dates the cases. If it varies within a case, it is a feature."""
        return "time" in self.columns and not self.varies_within_cases(self.columns["time"])

    def sort_by_time(self) -> Self:
        """Return the cases in stable order of their timestamps, if there are any. Undated cases come first."""
        if not self.has_timestamps():
            return self
        timestamps = np.fmax.reduceat(self.get_numeric_column("time"), self.offsets[:-1])
        return self.select_cases(np.nan_to_num(timestamps, nan=-np.inf).argsort(kind="stable"))

    def get_numeric_column(self, name: str) -> Floats:
        """Return the column as numbers, [row]. A date is its days since 1970, and a missing value is NaN.

        Raises:
            InvalidInput: If a text is not a number or a date, or is ambiguous.
        """
        values = self.columns[name]
        if isinstance(values, list):
            return ParsedColumn(values).require_numbers(lambda row: self.format_location(row, name))
        return values

    def format_location(self, row: int, column_name: str) -> str:
        """Return the case, candidate and column of one value, for an error message."""
        return f"case {self.ids[self.case_indices[row]]}, candidate {self.candidates[row]}, {column_name}"

    def to_table(self) -> Table:
        """Return the cases as a table with the columns `case`, `person`, `candidate`, `chosen` and the features."""
        key_columns: dict[str, ColumnValues] = {
            "case": select_texts(self.ids, self.case_indices),
            "person": select_texts(self.persons, self.case_indices),
            "candidate": self.candidates,
            "chosen": self.chosen,
        }
        return Table.from_columns(key_columns | self.columns)

    def compute_fingerprints(self) -> list[str]:
        """Return a hash of each case that ignores the order of its rows and what was chosen.

        Fingerprints are stored as the keys of imported decisions, so their definition must not change.
        """
        columns = [self.candidates, *(self.columns[name] for name in sorted(self.columns))]
        matrix = np.column_stack([_canonicalize_column(values) for values in columns])
        candidate_hashes = matrix[:, 0]
        matrix = matrix[np.lexsort((candidate_hashes, self.case_indices))]
        fingerprints = []
        for case_id, person, rows in zip(self.ids, self.persons, self.iterate_row_slices(), strict=True):
            content = f"{case_id}\0{person}\0".encode() + matrix[rows].tobytes()
            fingerprints.append(blake2b(content, digest_size=_FINGERPRINT_BYTES).hexdigest())
        return fingerprints


def _canonicalize_column(values: ColumnValues) -> Floats:
    """Return floats whose bytes are equal for equivalent values. A text becomes the CRC of its label."""
    if isinstance(values, list):
        labels, label_indices = factorize_texts(values, canonicalize_label)
        return np.array([crc32(label.encode()) for label in labels], np.float64)[label_indices]
    # NaN has many bit patterns, and adding 0.0 turns -0.0 into 0.0.
    return np.where(np.isnan(values), np.inf, values + 0.0)


def select_texts(texts: list[str], indices: Ints) -> list[str]:
    """Return the texts at `indices`."""
    return list(map(texts.__getitem__, indices.tolist()))


def select_values(values: ColumnValues, indices: Ints) -> ColumnValues:
    """Return the values at `indices` of a numeric or a text column."""
    return select_texts(values, indices) if isinstance(values, list) else values[indices]


def concatenate_choice_sets(parts: Sequence[ChoiceSets]) -> ChoiceSets:
    """Concatenate the cases of `parts`. A column that a part lacks is filled with missing values."""
    column_names = sorted({name for part in parts for name in part.columns})
    return ChoiceSets(
        ids=list(chain.from_iterable(part.ids for part in parts)),
        persons=list(chain.from_iterable(part.persons for part in parts)),
        offsets=compute_offsets(np.concatenate([part.sizes for part in parts])),
        candidates=list(chain.from_iterable(part.candidates for part in parts)),
        columns={name: _concatenate_column(parts, name) for name in column_names},
        chosen=np.concatenate([part.chosen for part in parts]),
    )


def _concatenate_column(parts: Sequence[ChoiceSets], name: str) -> ColumnValues:
    """Concatenate one column. The result is text if it is text in any part."""
    segments = [part.columns.get(name, np.full(len(part.candidates), np.nan)) for part in parts]
    if any(isinstance(segment, list) for segment in segments):
        return list(chain.from_iterable(map(convert_to_texts, segments)))
    return np.concatenate(segments)
